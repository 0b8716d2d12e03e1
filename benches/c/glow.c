/* Runs a model through libonnxifi.so. Every run passes its descriptors anew, as a server's would. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "caller.h"
#include "onnxifi.h"

enum { MAX_IDS = 64, ONNX_ID = 1 };

static onnxBackend backend;
static onnxGraph graph;
static onnxTensorDescriptorV1 descriptors[MAX_TENSORS];
static uint32_t input_count, output_count;

static const char *last_error(void) {
    static char message[4096];
    size_t size = sizeof message;
    return onnxGlowGetLastError(message, &size) == ONNXIFI_STATUS_SUCCESS ? message : "an error too long to show";
}

#define TRY(call) \
    if ((call) != ONNXIFI_STATUS_SUCCESS) return last_error()

const char *caller_start(int threads) {
    char text[16];
    snprintf(text, sizeof text, "%d", threads);
    TRY(onnxSetOption("glow_num_threads", text));
    onnxBackendID ids[MAX_IDS];
    size_t count = MAX_IDS;
    TRY(onnxGetBackendIDs(ids, &count));
    TRY(onnxInitBackend(ids[ONNX_ID], NULL, &backend));
    return NULL;
}

const char *caller_load(const char *path) {
    struct stat info;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &info) != 0) return "cannot open the model";
    void *model = mmap(NULL, info.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    if (model == MAP_FAILED) return "cannot map the model";
    TRY(onnxInitGraph(backend, NULL, info.st_size, model, 0, NULL, &graph, 0, NULL));
    munmap(model, info.st_size);
    return NULL;
}

const char *caller_bind(const Tensor *tensors, size_t inputs, size_t outputs) {
    if (inputs + outputs > MAX_TENSORS) return "too many tensors";
    for (size_t i = 0; i < inputs + outputs; i++) {
        descriptors[i] = (onnxTensorDescriptorV1){
            .tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1,
            .name = tensors[i].name,
            .dataType = tensors[i].onnx_type,
            .memoryType = ONNXIFI_MEMORY_TYPE_CPU,
            .dimensions = tensors[i].rank,
            .shape = (const uint64_t *)tensors[i].shape,
            .buffer = (uintptr_t)tensors[i].data,
        };
    }
    input_count = inputs;
    output_count = outputs;
    return NULL;
}

const char *caller_run(size_t repeats) {
    while (repeats--) {
        onnxMemoryFenceV1 done = {.tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT};
        TRY(onnxSetIOAndRunGraph(graph, input_count, descriptors, output_count, descriptors + input_count, &done, NULL));
        TRY(onnxWaitEvent(done.event));
        TRY(onnxReleaseEvent(done.event));
    }
    return NULL;
}
