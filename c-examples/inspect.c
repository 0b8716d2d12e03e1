/* Lists a model's inputs and outputs and runs it on zeros, with every symbolic size set to 1. The run takes
 * ONNXIFI's core path: bind, queue behind a fence, signal, wait.
 *
 *     inspect MODEL.onnx
 */
#include <inttypes.h>
#include <onnxifi.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "files.h"

enum { MAX_IDS = 32, ONNX_ID = 1, WIDEST_ELEMENT = 16 };

/* The first call of a two-call query returns FALLBACK with the size needed. */
static void check_sized(onnxStatus status) {
    check(status == ONNXIFI_STATUS_FALLBACK ? ONNXIFI_STATUS_SUCCESS : status);
}

typedef struct {
    size_t count;
    onnxGlowTensorInfo *infos;
    onnxTensorDescriptorV1 *descriptors;
} Tensors;

static Tensors list(onnxGlowGetGraphInputsFunction query, onnxGraph graph, const char *role) {
    Tensors tensors = {0};
    check_sized(query(graph, NULL, &tensors.count));
    tensors.infos = allocate(tensors.count, sizeof *tensors.infos);
    tensors.descriptors = allocate(tensors.count, sizeof *tensors.descriptors);
    check(query(graph, tensors.infos, &tensors.count));
    for (size_t i = 0; i < tensors.count; i++)
        printf("%s %s: %s\n", role, tensors.infos[i].name, tensors.infos[i].description);
    return tensors;
}

/* Gives tensor `index` a shape, in which -1 becomes 1, and a buffer of zeros. */
static void provide(Tensors tensors, size_t index, uint32_t rank, const int64_t *sizes) {
    uint64_t *shape = allocate(rank, sizeof *shape), elements = 1;
    for (uint32_t axis = 0; axis < rank; axis++) elements *= shape[axis] = sizes[axis] < 0 ? 1 : (uint64_t)sizes[axis];
    tensors.descriptors[index] = (onnxTensorDescriptorV1){
        .tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1,
        .name = tensors.infos[index].name,
        .dataType = tensors.infos[index].dataType,
        .memoryType = ONNXIFI_MEMORY_TYPE_CPU,
        .dimensions = rank,
        .shape = shape,
        .buffer = (onnxPointer)(uintptr_t)allocate(elements, WIDEST_ELEMENT),
    };
}

static void provide_outputs(onnxGraph graph, Tensors inputs, Tensors outputs) {
    size_t words = 0;
    check_sized(onnxGlowGetOutputShapes(graph, (uint32_t)inputs.count, inputs.descriptors, NULL, &words));
    uint64_t *shapes = allocate(words, sizeof *shapes), *next = shapes;
    check(onnxGlowGetOutputShapes(graph, (uint32_t)inputs.count, inputs.descriptors, shapes, &words));
    for (size_t i = 0; i < outputs.count; i++, next += 1 + *next)
        provide(outputs, i, (uint32_t)*next, (int64_t *)next + 1);
    free(shapes);
}

static void run(onnxBackend backend, onnxGraph graph, Tensors inputs, Tensors outputs) {
    onnxMemoryFenceV1 ready = {.tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT}, done = ready;
    check(onnxSetGraphIO(graph, (uint32_t)inputs.count, inputs.descriptors, (uint32_t)outputs.count,
                         outputs.descriptors));
    check(onnxInitEvent(backend, &ready.event));
    check(onnxRunGraph(graph, &ready, &done));
    /* A host may still fill the inputs here. */
    check(onnxSignalEvent(ready.event));
    check(onnxWaitEvent(done.event));
    check(onnxReleaseEvent(ready.event));
    check(onnxReleaseEvent(done.event));
}

static void print_shape(const onnxTensorDescriptorV1 *tensor) {
    printf("computed %s: [", tensor->name);
    for (uint32_t axis = 0; axis < tensor->dimensions; axis++)
        printf("%s%" PRIu64, axis ? ", " : "", tensor->shape[axis]);
    puts("]");
}

static void release(Tensors tensors) {
    for (size_t i = 0; i < tensors.count; i++) {
        free((void *)tensors.descriptors[i].shape);
        free((void *)(uintptr_t)tensors.descriptors[i].buffer);
    }
    free(tensors.descriptors);
    free(tensors.infos);
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage: %s MODEL.onnx", argv[0]);
    size_t model_size, id_count = MAX_IDS;
    void *model = read_file(argv[1], &model_size);
    onnxBackendID ids[MAX_IDS];
    onnxBackend backend;
    onnxGraph graph;
    check(onnxGetBackendIDs(ids, &id_count));
    check(onnxInitBackend(ids[ONNX_ID], NULL, &backend));
    check(onnxInitGraph(backend, NULL, model_size, model, 0, NULL, &graph, 0, NULL));
    free(model);

    Tensors inputs = list(onnxGlowGetGraphInputs, graph, "input"),
            outputs = list(onnxGlowGetGraphOutputs, graph, "output");
    for (size_t i = 0; i < inputs.count; i++) {
        if (inputs.infos[i].dimensions < 0) fail("the model does not tell the rank of %s", inputs.infos[i].name);
        provide(inputs, i, (uint32_t)inputs.infos[i].dimensions, inputs.infos[i].shape);
    }
    provide_outputs(graph, inputs, outputs);
    run(backend, graph, inputs, outputs);
    for (size_t i = 0; i < outputs.count; i++) print_shape(&outputs.descriptors[i]);

    check(onnxReleaseGraph(graph));
    check(onnxReleaseBackend(backend));
    for (size_t i = 0; i < id_count; i++) check(onnxReleaseBackendID(ids[i]));
    release(inputs);
    release(outputs);
    return 0;
}
