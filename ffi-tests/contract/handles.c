/* Null, garbage, stale and wrong-kind handles, and null pointers, in every function that takes one. */
#include "host.h"

static void expect_invalid_id(onnxBackendID id) {
    size_t size = 0;
    onnxBackend backend = GARBAGE;
    onnxExtensionFunctionPointer function = (onnxExtensionFunctionPointer)(void (*)(void))abort;
    EXPECT(INVALID_ID, onnxGetBackendInfo(id, ONNXIFI_BACKEND_NAME, NULL, &size));
    EXPECT(INVALID_ID, onnxGetBackendCompatibility(id, 1, "x"));
    EXPECT(INVALID_ID, onnxInitBackend(id, NULL, &backend));
    EXPECT(INVALID_ID, onnxGetExtensionFunctionAddress(id, "onnxWaitEventForFunction", &function));
    EXPECT(INVALID_ID, onnxReleaseBackendID(id));
    CHECK(!backend && !function);
}

static void expect_invalid_backend(onnxBackend backend) {
    onnxEvent event = GARBAGE;
    onnxGraph graph = GARBAGE;
    EXPECT(INVALID_BACKEND, onnxInitEvent(backend, &event));
    EXPECT(INVALID_BACKEND, try_load(backend, unary_model("Neg", "1"), 0, NULL, &graph));
    EXPECT(INVALID_BACKEND, onnxReleaseBackend(backend));
    CHECK(!event && !graph);
}

static void expect_invalid_graph(onnxGraph graph, onnxEvent event) {
    float value[2];
    size_t count = 0;
    Descriptor x = FLOATS("x", value, 1), y = FLOATS("y", value + 1, 1);
    onnxMemoryFenceV1 ready = fence_of(event), done = fence_of(GARBAGE);
    EXPECT(INVALID_GRAPH, onnxSetGraphIO(graph, 1, &x, 1, &y));
    EXPECT(INVALID_GRAPH, onnxRunGraph(graph, &ready, &done));
    CHECK(!done.event);
    EXPECT(INVALID_GRAPH, onnxSetIOAndRunGraph(graph, 1, &x, 1, &y, &done, NULL));
    EXPECT(INVALID_GRAPH, onnxGlowGetGraphInputs(graph, NULL, &count));
    EXPECT(INVALID_GRAPH, onnxGlowGetGraphOutputs(graph, NULL, &count));
    EXPECT(INVALID_GRAPH, onnxGlowGetOutputShapes(graph, 1, &x, NULL, &count));
    EXPECT(INVALID_GRAPH, onnxReleaseGraph(graph));
}

static void expect_invalid_event(onnxEvent event, onnxGraph bound_graph) {
    onnxEventState state = ONNXIFI_EVENT_STATE_SIGNALLED, timed_state = state;
    onnxStatus status;
    onnxMemoryFenceV1 ready = fence_of(event), done = fence_of(GARBAGE);
    EXPECT(INVALID_EVENT, onnxSignalEvent(event));
    EXPECT(INVALID_EVENT, onnxWaitEvent(event));
    EXPECT(INVALID_EVENT, onnxGetEventState(event, &state));
    EXPECT(INVALID_EVENT, onnxWaitEventFor(event, 1, &timed_state, &status, NULL, NULL));
    EXPECT(INVALID_EVENT, onnxRunGraph(bound_graph, &ready, &done));
    EXPECT(INVALID_EVENT, onnxReleaseEvent(event));
    CHECK(state == ONNXIFI_EVENT_STATE_INVALID && timed_state == ONNXIFI_EVENT_STATE_INVALID && !done.event);
}

static onnxGraph bound_graph(onnxBackend backend) {
    static float input, output;
    onnxGraph graph = load(backend, unary_model("Neg", "1"));
    Descriptor x = FLOATS("x", &input, 1), y = FLOATS("y", &output, 1);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    return graph;
}

TEST(bad_handles_get_the_status_of_the_kind_expected) {
    onnxBackendID stale_id = fetch_id(ONNX_ID);
    OK(onnxReleaseBackendID(stale_id));
    onnxBackend stale_backend = open_backend();
    onnxGraph stale_graph = bound_graph(stale_backend);
    onnxEvent stale_event = new_event(stale_backend);
    OK(onnxReleaseEvent(stale_event));
    OK(onnxReleaseGraph(stale_graph));
    OK(onnxReleaseBackend(stale_backend));

    onnxBackendID id = fetch_id(ONNX_ID);
    onnxBackend backend = open_backend();
    onnxGraph graph = bound_graph(backend);
    onnxEvent event = new_event(backend);
    void *handles[] = {NULL,        (void *)1,   GARBAGE, (void *)-1, &id,   stale_id, stale_backend,
                       stale_graph, stale_event, id,      backend,    graph, event};
    for (size_t i = 0; i < COUNT(handles); i++) {
        if (handles[i] != id) expect_invalid_id(handles[i]);
        if (handles[i] != backend) expect_invalid_backend(handles[i]);
        if (handles[i] != graph) expect_invalid_graph(handles[i], event);
        if (handles[i] != event) expect_invalid_event(handles[i], graph);
    }
    OK(onnxSignalEvent(event));
    OK(finish(start_after(graph, event)));
}

TEST(a_released_handle_never_returns) {
    onnxBackend backend = open_backend();
    onnxEvent first = new_event(backend);
    OK(onnxReleaseEvent(first));
    for (int i = 0; i < 10000; i++) {
        onnxEvent event = new_event(backend);
        CHECK(event != first);
        OK(onnxReleaseEvent(event));
    }
}

TEST(a_graph_outlives_its_backend_and_an_event_its_graph) {
    onnxBackend backend = open_backend();
    onnxGraph graph = bound_graph(backend);
    onnxEvent ready = new_event(backend);
    OK(onnxReleaseBackend(backend));
    onnxEvent done = start_after(graph, ready);
    OK(onnxSignalEvent(ready));
    OK(onnxReleaseGraph(graph));
    OK(finish(done));
    OK(finish(ready));
}

TEST(null_pointers_are_refused) {
    onnxBackendID id = fetch_id(ONNX_ID);
    onnxBackend backend = open_backend();
    onnxGraph graph = bound_graph(backend), other;
    onnxEvent event = new_event(backend);
    onnxMemoryFenceV1 fence = fence_of(event), done = fence_of(GARBAGE);
    onnxExtensionFunctionPointer function;
    onnxEventState state;
    onnxStatus status;
    char text[8];
    size_t size = sizeof text;
    float value[2];
    Descriptor x = FLOATS("x", value, 1), y = FLOATS("y", value + 1, 1);
    EXPECT(INVALID_POINTER, onnxGetBackendIDs(&id, NULL));
    EXPECT(INVALID_POINTER, onnxGetBackendInfo(id, ONNXIFI_BACKEND_NAME, text, NULL));
    EXPECT(INVALID_POINTER, onnxGetBackendCompatibility(id, 1, NULL));
    EXPECT(INVALID_POINTER, onnxInitBackend(id, NULL, NULL));
    EXPECT(INVALID_POINTER, onnxInitEvent(backend, NULL));
    EXPECT(INVALID_POINTER, onnxGetEventState(event, NULL));
    EXPECT(INVALID_POINTER, onnxWaitEventFor(event, 1, NULL, &status, text, &size));
    EXPECT(INVALID_POINTER, onnxWaitEventFor(event, 1, &state, NULL, text, &size));
    EXPECT(INVALID_POINTER, onnxInitGraph(backend, NULL, 1, NULL, 0, NULL, &other, 0, NULL));
    EXPECT(INVALID_POINTER, try_load(backend, unary_model("Neg", "1"), 0, NULL, NULL));
    EXPECT(INVALID_POINTER, try_load(backend, unary_model("Neg", "1"), 1, NULL, &other));
    EXPECT(INVALID_POINTER, onnxRunGraph(graph, NULL, &done));
    EXPECT(INVALID_POINTER, onnxRunGraph(graph, &fence, NULL));
    EXPECT(INVALID_POINTER, onnxSetGraphIO(graph, 1, NULL, 1, &y));
    EXPECT(INVALID_POINTER, onnxSetGraphIO(graph, 1, &x, 1, NULL));
    EXPECT(INVALID_POINTER, onnxSetIOAndRunGraph(graph, 1, &x, 1, &y, NULL, NULL));
    EXPECT(INVALID_POINTER, onnxGetExtensionFunctionAddress(id, NULL, &function));
    EXPECT(INVALID_POINTER, onnxGetExtensionFunctionAddress(id, "onnxSetOptionFunction", NULL));
    EXPECT(INVALID_POINTER, onnxReleaseTraceEvents(NULL));
    EXPECT(INVALID_POINTER, onnxGetCurrentBatchSize(NULL));
    EXPECT(INVALID_POINTER, onnxSetOption(NULL, "1"));
    EXPECT(INVALID_POINTER, onnxSetOption("glow_num_devices", NULL));
    EXPECT(INVALID_POINTER, onnxGetOption(NULL, text, &size));
    EXPECT(INVALID_POINTER, onnxGetOption("glow_num_devices", NULL, &size));
    EXPECT(INVALID_POINTER, onnxGetOption("glow_num_devices", text, NULL));
    EXPECT(INVALID_POINTER, onnxGlowGetLastError(text, NULL));
    EXPECT(INVALID_POINTER, onnxGlowGetGraphInputs(graph, NULL, NULL));
    EXPECT(INVALID_POINTER, onnxGlowGetOutputShapes(graph, 1, &x, NULL, NULL));
}
