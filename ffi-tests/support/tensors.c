#include "tensors.h"

Descriptor describe(const char *name, onnxEnum type, void *buffer, uint32_t rank, const uint64_t *shape) {
    return (Descriptor){
        .tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1,
        .name = name,
        .dataType = type,
        .memoryType = ONNXIFI_MEMORY_TYPE_CPU,
        .dimensions = rank,
        .shape = shape,
        .quantizationAxis = 0xDEAD,
        .scales = GARBAGE,
        .biases = GARBAGE,
        .buffer = (onnxPointer)(uintptr_t)buffer,
    };
}

onnxMemoryFenceV1 fence_of(onnxEvent event) {
    return (onnxMemoryFenceV1){
        .tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT, .event = event};
}
