/* Classifies an image through a library that is opened at run time.
 *
 *     classify path/to/libonnxifi.so MODEL.onnx IMAGE.ppm
 */
#include <dlfcn.h>
#include <onnxifi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "files.h"
#include "floats.h"

enum { MAX_IDS = 32, ONNX_ID = 1, MAX_RANK = 8, TIMED_RUNS = 10, CLASSES_SHOWN = 3 };

static void *library;

static void *core_function(const char *name) {
    void *function = dlsym(library, name);
    if (!function) fail("%s", dlerror());
    return function;
}

#define CORE(name) ((name##Function)core_function(#name))

static onnxExtensionFunctionPointer extension(onnxBackendID id, const char *name) {
    onnxExtensionFunctionPointer function;
    if (CORE(onnxGetExtensionFunctionAddress)(id, name, &function) != ONNXIFI_STATUS_SUCCESS)
        fail("no extension %s", name);
    return function;
}

#define EXTENSION(id, name) ((name##Function)(void (*)(void))extension(id, #name "Function"))

static void check(onnxStatus status) {
    if (status == ONNXIFI_STATUS_SUCCESS) return;
    size_t size = 0;
    EXTENSION(NULL, onnxGlowGetLastError)(NULL, &size);
    char *message = allocate(size, 1);
    EXTENSION(NULL, onnxGlowGetLastError)(message, &size);
    fail("%s (status %#x)", message, (unsigned)status);
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Takes onnxGlowGetGraphInputs or onnxGlowGetGraphOutputs. */
static onnxGlowTensorInfo only_tensor(onnxGlowGetGraphInputsFunction list, onnxGraph graph, const char *what) {
    onnxGlowTensorInfo info;
    size_t count = 1;
    onnxStatus status = list(graph, &info, &count);
    if (count != 1) fail("expected a model with one %s, found %zu", what, count);
    check(status);
    return info;
}

/* The image as a network takes it: colours normalized as for ImageNet, and one plane per channel unless told otherwise.
 */
static float *network_input(Image image, int channels_last) {
    const float mean[] = {0.485f, 0.456f, 0.406f}, deviation[] = {0.229f, 0.224f, 0.225f};
    size_t pixels = image.width * image.height;
    float *input = allocate(pixels * image.channels, sizeof(float));
    for (size_t i = 0; i < pixels * image.channels; i++) {
        size_t pixel = i / image.channels, channel = i % image.channels;
        float value = image.channels == 3 ? (image.values[i] - mean[channel]) / deviation[channel] : image.values[i];
        input[channels_last ? i : channel * pixels + pixel] = value;
    }
    return input;
}

/* Runs once to warm up and then several times, and returns the best time. */
static double time_runs(onnxBackendID id, onnxGraph graph, onnxTensorDescriptorV1 input,
                        onnxTensorDescriptorV1 output) {
    onnxSetIOAndRunGraphFunction run = EXTENSION(id, onnxSetIOAndRunGraph);
    onnxWaitEventFunction wait_for = CORE(onnxWaitEvent);
    double best = 0;
    for (int round = 0; round <= TIMED_RUNS; round++) {
        onnxMemoryFenceV1 done = {.tag = ONNXIFI_TAG_MEMORY_FENCE_V1, .type = ONNXIFI_SYNCHRONIZATION_EVENT};
        double start = milliseconds();
        check(run(graph, 1, &input, 1, &output, &done, NULL));
        check(wait_for(done.event));
        double elapsed = milliseconds() - start;
        check(CORE(onnxReleaseEvent)(done.event));
        if (round <= 1 || elapsed < best) best = elapsed;
    }
    return best;
}

/* Overwrites the scores that it prints. */
static void print_best(float *scores, size_t count) {
    for (size_t place = 0; place < CLASSES_SHOWN && place < count; place++) {
        size_t best = 0;
        for (size_t i = 1; i < count; i++) best = scores[i] > scores[best] ? i : best;
        printf("%s class %zu, score %.4f\n", place == 0 ? "answer:" : "  then:", best, scores[best]);
        scores[best] = -__builtin_inff();
    }
}

static void classify(onnxBackendID id, onnxGraph graph, Image image) {
    onnxGlowTensorInfo in = only_tensor(EXTENSION(id, onnxGlowGetGraphInputs), graph, "input");
    onnxGlowTensorInfo out = only_tensor(EXTENSION(id, onnxGlowGetGraphOutputs), graph, "output");
    int channels_last = in.dimensions == 4 && in.shape[3] == (int64_t)image.channels;
    uint64_t planar[] = {1, image.channels, image.height, image.width};
    uint64_t interleaved[] = {1, image.height, image.width, image.channels};
    float *values = network_input(image, channels_last);
    onnxTensorDescriptorV1 input = floats(in.name, 4, channels_last ? interleaved : planar, values);

    uint64_t rank_and_shape[1 + MAX_RANK];
    size_t words = 1 + MAX_RANK, classes = 1;
    check(EXTENSION(id, onnxGlowGetOutputShapes)(graph, 1, &input, rank_and_shape, &words));
    for (size_t axis = 1; axis < words; axis++) classes *= rank_and_shape[axis];
    float *scores = allocate(classes, sizeof(float));

    double best =
        time_runs(id, graph, input, floats(out.name, (uint32_t)rank_and_shape[0], rank_and_shape + 1, scores));
    print_best(scores, classes);
    printf("  time: %.3f ms, the best of %d runs\n", best, TIMED_RUNS);
    free(values);
    free(scores);
}

int main(int argc, char **argv) {
    if (argc != 4) fail("usage: %s LIBRARY MODEL.onnx IMAGE.ppm", argv[0]);
    library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("%s", dlerror());
    Image image = read_image(argv[3]);
    size_t model_size, id_count = MAX_IDS;
    void *model = read_file(argv[2], &model_size);

    onnxBackendID ids[MAX_IDS];
    onnxBackend backend;
    onnxGraph graph;
    check(CORE(onnxGetBackendIDs)(ids, &id_count));
    check(CORE(onnxInitBackend)(ids[ONNX_ID], NULL, &backend));
    double start = milliseconds();
    check(CORE(onnxInitGraph)(backend, NULL, model_size, model, 0, NULL, &graph, 0, NULL));
    printf(" model: %s, loaded in %.1f ms\n image: %s\n", argv[2], milliseconds() - start, argv[3]);
    free(model);

    classify(ids[ONNX_ID], graph, image);

    free(image.values);
    check(CORE(onnxReleaseGraph)(graph));
    check(CORE(onnxReleaseBackend)(backend));
    for (size_t i = 0; i < id_count; i++) check(CORE(onnxReleaseBackendID)(ids[i]));
    return dlclose(library);
}
