/* Traces, and the extensions that describe a graph. */
#include <time.h>

#include "host.h"

enum { FLOAT = ONNXIFI_DATATYPE_FLOAT32 };

TEST(a_graph_lists_its_inputs_and_outputs) {
    onnxGraph graph = load(open_backend(), binary_model("Sub", FLOAT, "batch,3"));
    onnxGlowTensorInfo infos[4];
    size_t count = 1;
    EXPECT(FALLBACK, onnxGlowGetGraphInputs(graph, infos, &count));
    CHECK_EQUAL(2, count);
    OK(onnxGlowGetGraphInputs(graph, infos, &count));
    CHECK(strcmp(infos[0].name, "a") == 0 && strcmp(infos[1].name, "b") == 0);
    CHECK(infos[1].dataType == FLOAT && infos[1].dimensions == 2 && infos[1].shape[0] == -1 && infos[1].shape[1] == 3);
    CHECK(strcmp(infos[1].description, "float32[batch, 3]") == 0);
    OK(onnxGlowGetGraphOutputs(graph, infos, &count));
    CHECK(count == 1 && strcmp(infos[0].name, "y") == 0 && infos[0].shape[1] == 3);
    OK(onnxGlowGetGraphInputs(load(open_backend(), unary_model("Neg", NULL)), infos, &count));
    CHECK_EQUAL(-1, infos[0].dimensions);
}

TEST(output_shapes_follow_from_input_shapes_without_buffers) {
    Message model = {0};
    add_input(&model, "x", FLOAT, "rows,columns");
    add_node(&model, "Transpose", "x", "turned");
    add_node_with(&model, "Concat", "x,x", "doubled", "axis", 0);
    add_output(&model, "turned", FLOAT, NULL);
    add_output(&model, "doubled", FLOAT, NULL);
    onnxGraph graph = load(open_backend(), model_of(model, 17));
    Descriptor x = FLOATS("x", NULL, 5, 7), vector = FLOATS("x", NULL, 5);
    uint64_t shapes[6], expected[] = {2, 7, 5, 2, 10, 7};
    size_t count = 0;
    EXPECT(FALLBACK, onnxGlowGetOutputShapes(graph, 1, &x, NULL, &count));
    CHECK_EQUAL(6, count);
    OK(onnxGlowGetOutputShapes(graph, 1, &x, shapes, &count));
    CHECK(memcmp(shapes, expected, sizeof shapes) == 0);
    EXPECT(MISMATCHING_SHAPE, onnxGlowGetOutputShapes(graph, 1, &vector, shapes, &count));
}

TEST(output_shapes_that_depend_on_data_need_the_data) {
    Message model = {0};
    add_input(&model, "x", FLOAT, "4");
    add_node(&model, "NonZero", "x", "y");
    add_output(&model, "y", ONNXIFI_DATATYPE_INT64, "1,found");
    onnxGraph graph = load(open_backend(), model_of(model, 17));
    float values[] = {0, 3, 0, 4};
    Descriptor x = FLOATS("x", values, 4), no_data = FLOATS("x", NULL, 4);
    uint64_t shapes[8];
    size_t count = COUNT(shapes);
    EXPECT(INVALID_MEMORY_LOCATION, onnxGlowGetOutputShapes(graph, 1, &no_data, shapes, &count));
    OK(onnxGlowGetOutputShapes(graph, 1, &x, shapes, &count));
    CHECK(count == 3 && shapes[1] == 1 && shapes[2] == 2);

    int64_t found[] = {-1, -1};
    Descriptor y = INT64S("y", found, 1, 2), too_small = INT64S("y", found, 1, 1);
    EXPECT(MISMATCHING_SHAPE, finish(start(graph, 1, &x, &too_small)));
    CHECK(found[1] == -1);
    OK(finish(start(graph, 1, &x, &y)));
    CHECK(found[0] == 1 && found[1] == 3);
}

TEST(a_trace_holds_the_run_and_its_operators) {
    static float input[SLOW_COUNT], output[SLOW_COUNT];
    onnxGraph graph = load(open_backend(), slow_model());
    Descriptor x = FLOATS("x", input, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", output, SLOW_SIDE, SLOW_SIDE);
    onnxMemoryFenceV1 done = fence_of(GARBAGE);
    onnxTraceEventList trace = {77, GARBAGE};
    uint64_t before = (uint64_t)time(NULL) - 1;
    OK(onnxSetIOAndRunGraph(graph, 1, &x, 1, &y, &done, &trace));
    OK(finish(done.event));
    int products = 0;
    for (uint64_t i = 0; i < trace.numEvents; i++) {
        const onnxTraceEvent *event = trace.traceEvents[i];
        CHECK(event->eventType == 'X' && memchr(event->eventName, 0, sizeof event->eventName));
        CHECK(event->timestamp / 1000000 >= before && event->timestamp / 1000000 <= (uint64_t)time(NULL) + 1);
        CHECK(event->duration <= trace.traceEvents[0]->duration);
        products += strstr(event->eventName, "mirrored") != NULL;
    }
    CHECK(products > 0 && strcmp(trace.traceEvents[0]->eventName, "run") == 0);
    OK(onnxReleaseTraceEvents(&trace));
    CHECK(trace.numEvents == 0 && !trace.traceEvents);
    OK(onnxReleaseTraceEvents(&trace));

    trace = (onnxTraceEventList){77, GARBAGE};
    EXPECT(UNIDENTIFIED_NAME, onnxSetIOAndRunGraph(graph, 0, NULL, 1, &y, &done, &trace));
    OK(onnxReleaseTraceEvents(&trace));
}
