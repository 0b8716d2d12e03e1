/* A host that opens the library with dlopen, as Caffe2 does. ONNXIFI_LIBRARY holds its path. */
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "harness.h"
#include "model.h"
#include "tensors.h"

static void *library;

static void *symbol(const char *name) {
    void *address = dlsym(library, name);
    check_equal(1, address != NULL, name, __FILE__, __LINE__);
    return address;
}

#define CALL(name) (__extension__(name##Function) symbol(#name))

static void open_library(void) {
    library = dlopen(getenv("ONNXIFI_LIBRARY"), RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
}

static struct {
    onnxBackendID ids[32];
    size_t id_count;
    onnxBackend backend;
    onnxGraph graph;
    onnxMemoryFenceV1 done;
    float x[SLOW_COUNT], y[SLOW_COUNT];
} host;

static void start_a_run(void) {
    host.id_count = COUNT(host.ids);
    OK(CALL(onnxGetBackendIDs)(host.ids, &host.id_count));
    OK(CALL(onnxInitBackend)(host.ids[1], NULL, &host.backend));
    Message model = slow_model();
    OK(CALL(onnxInitGraph)(host.backend, NULL, model.size, model.data, 0, NULL, &host.graph, 0, NULL));
    free(model.data);
    Descriptor x = FLOATS("x", host.x, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", host.y, SLOW_SIDE, SLOW_SIDE);
    host.x[5] += 1;
    host.done = fence_of(GARBAGE);
    OK(CALL(onnxSetIOAndRunGraph)(host.graph, 1, &x, 1, &y, &host.done, NULL));
}

TEST(every_function_is_exported) {
    const char *names[] = {
        "onnxGetBackendIDs",    "onnxReleaseBackendID", "onnxGetBackendInfo",     "onnxGetBackendCompatibility",
        "onnxInitBackend",      "onnxReleaseBackend",   "onnxInitEvent",          "onnxSignalEvent",
        "onnxWaitEvent",        "onnxGetEventState",    "onnxReleaseEvent",       "onnxInitGraph",
        "onnxSetGraphIO",       "onnxRunGraph",         "onnxReleaseGraph",       "onnxGetExtensionFunctionAddress",
        "onnxSetIOAndRunGraph", "onnxWaitEventFor",     "onnxReleaseTraceEvents", "onnxGetCurrentBatchSize",
        "onnxSetOption",        "onnxGetOption",
    };
    open_library();
    for (size_t i = 0; i < COUNT(names); i++) symbol(names[i]);
}

TEST(the_library_unloads_and_loads_again) {
    for (int round = 0; round < 3; round++) {
        open_library();
        onnxGraph earlier_graph = host.graph;
        start_a_run();
        EXPECT(INVALID_GRAPH, CALL(onnxReleaseGraph)(earlier_graph));
        OK(CALL(onnxWaitEvent)(host.done.event));
        CHECK(host.y[5] == round + 1);
        OK(CALL(onnxReleaseEvent)(host.done.event));
        OK(CALL(onnxReleaseGraph)(host.graph));
        OK(CALL(onnxReleaseBackend)(host.backend));
        for (size_t i = 0; i < host.id_count; i++) OK(CALL(onnxReleaseBackendID)(host.ids[i]));
        CHECK_EQUAL(0, dlclose(library));
        CHECK_EQUAL(1, settled_thread_count(1));
    }
}

TEST(dlclose_during_a_run_lets_it_finish) {
    open_library();
    start_a_run();
    CHECK_EQUAL(0, dlclose(library));
    while (*(volatile float *)&host.y[5] != 1) usleep(1000);
}

TEST(exit_during_a_run_is_clean) {
    open_library();
    start_a_run();
    exit(0);
}
