/* Descriptors and fences, with garbage wherever real hosts leave garbage. */
#ifndef TENSORS_H
#define TENSORS_H

#include <onnxifi.h>

typedef onnxTensorDescriptorV1 Descriptor;

#define GARBAGE ((void *)0xDEADBEEF)
/* A rank and a shape, as two arguments. The shape lives until the end of the enclosing block. */
#define SHAPE(...) sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t), ((uint64_t[]){__VA_ARGS__})
#define FLOATS(name, buffer, ...) describe(name, ONNXIFI_DATATYPE_FLOAT32, buffer, SHAPE(__VA_ARGS__))
#define INT64S(name, buffer, ...) describe(name, ONNXIFI_DATATYPE_INT64, buffer, SHAPE(__VA_ARGS__))

Descriptor describe(const char *name, onnxEnum type, void *buffer, uint32_t rank, const uint64_t *shape);
onnxMemoryFenceV1 fence_of(onnxEvent event);

#endif
