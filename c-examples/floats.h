/* Describes the examples' tensors. */
#ifndef FLOATS_H
#define FLOATS_H

#include <onnxifi.h>

/* Float32 values in the host's memory. Without values, it describes an offline weight. */
static inline onnxTensorDescriptorV1 floats(const char *name, uint32_t rank, const uint64_t *shape, float *values) {
    return (onnxTensorDescriptorV1){
        .tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1,
        .name = name,
        .dataType = ONNXIFI_DATATYPE_FLOAT32,
        .memoryType = ONNXIFI_MEMORY_TYPE_CPU,
        .dimensions = rank,
        .shape = shape,
        .isOffline = values == NULL,
        .buffer = (onnxPointer)(uintptr_t)values,
    };
}

#endif
