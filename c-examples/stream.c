/* Gives the demo network a new last layer through a loader of deferred weights, and classifies an image with it.
 * The file holds that layer's bias and then its matrix, as 10 and 10 x 512 raw floats.
 *
 *     stream digits/digits.onnx LAYER.bin IMAGE.pgm
 */
#include <onnxifi.h>
#include <stdio.h>
#include <stdlib.h>

#include "check.h"
#include "files.h"
#include "floats.h"

enum { MAX_IDS = 32, ONNX_ID = 1, CLASSES = 10, FEATURES = 512 };

/* One graph's place in its file. Only the current weight is in memory. */
typedef struct {
    FILE *file;
    const onnxTensorDescriptorV1 *next, *end;
    float *values;
} Cursor;

/* `reader` is what main gave to onnxInitGraph. `expected` is in the order of the names. */
static onnxStatus open_layer(void *context, void *reader, uint32_t count, const onnxTensorDescriptorV1 *expected,
                             void **cursor) {
    (void)context;
    FILE *file = fopen(reader, "rb");
    if (!file) return ONNXIFI_STATUS_INVALID_NAME;
    Cursor *own = *cursor = allocate(1, sizeof *own);
    *own = (Cursor){.file = file, .next = expected, .end = expected + count};
    return ONNXIFI_STATUS_SUCCESS;
}

static onnxStatus next_weight(void *cursor, onnxTensorDescriptorV1 *weight) {
    Cursor *own = cursor;
    free(own->values);
    own->values = NULL;
    if (own->next == own->end) return ONNXIFI_STATUS_SUCCESS;
    *weight = *own->next++;
    size_t count = 1;
    for (uint32_t axis = 0; axis < weight->dimensions; axis++) count *= weight->shape[axis];
    own->values = allocate(count, sizeof(float));
    weight->buffer = (onnxPointer)(uintptr_t)own->values;
    return fread(own->values, sizeof(float), count, own->file) == count ? ONNXIFI_STATUS_SUCCESS
                                                                        : ONNXIFI_STATUS_INVALID_SIZE;
}

static void close_layer(void *cursor) {
    Cursor *own = cursor;
    fclose(own->file);
    free(own->values);
    free(own);
}

static void classify(onnxGraph graph, Image image) {
    float probabilities[CLASSES];
    const uint64_t image_shape[] = {1, image.channels, image.height, image.width}, result_shape[] = {1, CLASSES};
    onnxTensorDescriptorV1 input = floats("image", 4, image_shape, image.values);
    onnxTensorDescriptorV1 output = floats("probabilities", 2, result_shape, probabilities);
    onnxMemoryFenceV1 done = {.tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT};
    check(onnxSetIOAndRunGraph(graph, 1, &input, 1, &output, &done, NULL));
    check(onnxWaitEvent(done.event));
    check(onnxReleaseEvent(done.event));
    for (int digit = 0; digit < CLASSES; digit++) printf("%d: %.3f\n", digit, probabilities[digit]);
    free(image.values);
}

int main(int argc, char **argv) {
    if (argc != 4) fail("usage: %s digits.onnx LAYER.bin IMAGE.pgm", argv[0]);
    size_t model_size, id_count = MAX_IDS;
    void *model = read_file(argv[1], &model_size);
    onnxBackendID ids[MAX_IDS];
    onnxBackend backend;
    onnxGraph graph;
    check(onnxGetBackendIDs(ids, &id_count));
    check(onnxInitBackend(ids[ONNX_ID], NULL, &backend));

    const onnxGlowWeightLoader loader = {.open = open_layer, .next = next_weight, .close = close_layer};
    const uint64_t shape[] = {CLASSES, FEATURES};
    const onnxTensorDescriptorV1 offline[] = {floats("0.12.bias", 1, shape, NULL), floats("0.12.weight", 2, shape, NULL)};
    check(onnxGlowRegisterWeightLoader(&loader));
    check(onnxInitGraph(backend, NULL, model_size, model, 2, offline, &graph, 0, argv[2]));
    free(model);
    classify(graph, read_image(argv[3]));

    check(onnxReleaseGraph(graph));
    check(onnxReleaseBackend(backend));
    for (size_t i = 0; i < id_count; i++) check(onnxReleaseBackendID(ids[i]));
    return 0;
}
