/* Runs the model on standard input, which maps three floats "x" to three floats "y". */
#include <onnxifi.h>
#include <stdio.h>

#define CHECK(call) \
    if ((call) != ONNXIFI_STATUS_SUCCESS) return fputs(#call " failed\n", stderr), 1

static onnxTensorDescriptorV1 describe(const char *name, float *values) {
    static const uint64_t shape[] = {3};
    return (onnxTensorDescriptorV1){.tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1,
                                    .name = name,
                                    .dataType = ONNXIFI_DATATYPE_FLOAT32,
                                    .memoryType = ONNXIFI_MEMORY_TYPE_CPU,
                                    .dimensions = 1,
                                    .shape = shape,
                                    .buffer = (onnxPointer)values};
}

int main(void) {
    char model[4096];
    size_t model_size = fread(model, 1, sizeof model, stdin), count = 32;
    float x[] = {-1, 2, 3}, y[3];
    onnxTensorDescriptorV1 input = describe("x", x), output = describe("y", y);
    onnxMemoryFenceV1 done = {.tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT};
    onnxBackendID ids[32];
    onnxBackend backend;
    onnxGraph graph;

    CHECK(onnxGetBackendIDs(ids, &count));
    CHECK(onnxInitBackend(ids[1], NULL, &backend));
    CHECK(onnxInitGraph(backend, NULL, model_size, model, 0, NULL, &graph, 0, NULL));
    CHECK(onnxSetIOAndRunGraph(graph, 1, &input, 1, &output, &done, NULL));
    CHECK(onnxWaitEvent(done.event));
    printf("%g %g %g\n", y[0], y[1], y[2]);
    return 0;
}
