/* Loading: good and bad models, compatibility queries, weights and graph properties. */
#include "host.h"

enum { FLOAT = ONNXIFI_DATATYPE_FLOAT32 };

/* Checks that the query and the load agree, and returns their status. */
static onnxStatus verdict(Message model) {
    onnxStatus status = onnxGetBackendCompatibility(fetch_id(ONNX_ID), model.size, model.data);
    onnxGraph graph = GARBAGE;
    CHECK_EQUAL(status, try_load(open_backend(), model, 0, NULL, &graph));
    CHECK_EQUAL(status == ONNXIFI_STATUS_SUCCESS, graph != NULL);
    return status;
}

/* A graph from x to y that has no nodes yet. */
static Message ports(void) {
    Message graph = {0};
    add_input(&graph, "x", FLOAT, "2");
    add_output(&graph, "y", FLOAT, "2");
    return graph;
}

TEST(both_ids_take_onnx) {
    for (size_t index = CAFFE2_ID; index <= ONNX_ID; index++) {
        onnxBackendID id = fetch_id(index);
        onnxBackend backend;
        Message model = unary_model("Relu", "2");
        OK(onnxGetBackendCompatibility(id, model.size, model.data));
        OK(onnxInitBackend(id, NULL, &backend));
        float input[] = {-1, 2}, output[2];
        Descriptor x = FLOATS("x", input, 2), y = FLOATS("y", output, 2);
        OK(finish(start(load(backend, model), 1, &x, &y)));
        CHECK(output[0] == 0 && output[1] == 2);
    }
}

TEST(an_empty_or_unparsable_model_is_refused) {
    onnxGraph graph;
    EXPECT(INVALID_SIZE, onnxGetBackendCompatibility(fetch_id(ONNX_ID), 0, ""));
    EXPECT(INVALID_SIZE, onnxInitGraph(open_backend(), NULL, 0, "", 0, NULL, &graph, 0, NULL));
    Message model = gather_model();
    model.size /= 2;
    EXPECT(INVALID_PROTOBUF, verdict(model));
}

TEST(a_model_against_the_rules_is_invalid) {
    Message cycle = ports(), dangling = ports(), short_weight = ports();
    add_node(&cycle, "Add", "x,later", "y");
    add_node(&cycle, "Neg", "y", "later");
    EXPECT(INVALID_MODEL, verdict(model_of(cycle, 17)));
    add_node(&dangling, "Add", "x,nowhere", "y");
    EXPECT(INVALID_MODEL, verdict(model_of(dangling, 17)));
    CHECK(error_mentions("nowhere"));
    add_initializer(&short_weight, "w", FLOAT, "2", "1234", 4);
    add_node(&short_weight, "Add", "x,w", "y");
    EXPECT(INVALID_MODEL, verdict(model_of(short_weight, 17)));
}

TEST(a_model_beyond_the_backend_is_unsupported) {
    Message future = ports(), unknown = ports(), attribute = ports();
    add_node(&future, "Neg", "x", "y");
    EXPECT(UNSUPPORTED_VERSION, verdict(model_of(future, 999)));
    add_node(&unknown, "Frobnicate", "x", "between");
    add_node(&unknown, "Transmogrify", "between", "y");
    EXPECT(UNSUPPORTED_OPERATOR, verdict(model_of(unknown, 17)));
    CHECK(error_mentions("Frobnicate") && error_mentions("Transmogrify"));
    add_node_with(&attribute, "Neg", "x", "y", "flavour", 1);
    EXPECT(UNSUPPORTED_ATTRIBUTE, verdict(model_of(attribute, 17)));
    EXPECT(UNSUPPORTED_DATATYPE, verdict(binary_model("Add", 200, "2")));
    OK(verdict(unary_model("Neg", "2")));
}

TEST(damaged_models_never_crash) {
    onnxBackend backend = open_backend();
    Message model = gather_model();
    int refused = 0;
    for (size_t bit = 0; bit < 8 * model.size; bit++) {
        onnxGraph graph;
        model.data[bit / 8] ^= 1 << bit % 8;
        onnxStatus status = onnxInitGraph(backend, NULL, model.size, model.data, 0, NULL, &graph, 0, NULL);
        model.data[bit / 8] ^= 1 << bit % 8;
        CHECK(status != ONNXIFI_STATUS_INTERNAL_ERROR || !error_mentions(""));
        if (status == ONNXIFI_STATUS_SUCCESS)
            OK(onnxReleaseGraph(graph));
        else
            refused++;
    }
    CHECK(refused > 0);
    load(backend, model);
}

TEST(deep_nesting_is_refused) {
    Message graph = {0};
    for (int depth = 0; depth < 3000; depth++) {
        Message attribute = {0}, node = {0}, outer = {0};
        put_message(&attribute, 6, graph);
        put_text(&node, 4, "If");
        put_message(&node, 5, attribute);
        put_message(&outer, 1, node);
        graph = outer;
    }
    EXPECT(INVALID_PROTOBUF, verdict(model_of(graph, 17)));
}

TEST(weight_descriptors_are_copied) {
    float weights[] = {10, 20}, input[] = {1, 2}, output[2];
    char name[] = "a";
    uint64_t shape[] = {2};
    Descriptor a = describe(name, FLOAT, weights, 1, shape);
    onnxGraph graph;
    OK(try_load(open_backend(), binary_model("Sub", FLOAT, "2"), 1, &a, &graph));
    weights[0] = shape[0] = name[0] = 0;
    Descriptor b = FLOATS("b", input, 2), y = FLOATS("y", output, 2);
    OK(finish(start(graph, 1, &b, &y)));
    CHECK(output[0] == 9 && output[1] == 18);

    Descriptor weight_again[] = {b, FLOATS("a", input, 2)};
    EXPECT(INVALID_NAME, onnxSetGraphIO(graph, 2, weight_again, 1, &y));
    b.name = "first", y.name = "result", input[0] = 3;
    OK(finish(start(graph, 1, &b, &y)));
    CHECK(output[0] == 7);
}

static onnxStatus load_with(uint32_t count, const Descriptor *weights) {
    onnxGraph graph;
    return try_load(open_backend(), binary_model("Sub", FLOAT, "2"), count, weights, &graph);
}

TEST(bad_weight_descriptors_are_refused) {
    float values[4] = {0};
    Descriptor good = FLOATS("a", values, 2), twice[] = {good, good}, bad;
    EXPECT(INVALID_NAME, load_with(2, twice));
    bad = good, bad.name = "stranger";
    EXPECT(INVALID_NAME, load_with(1, &bad));
    bad = good, bad.tag = 0;
    EXPECT(UNSUPPORTED_TAG, load_with(1, &bad));
    bad = good, bad.buffer = 0;
    EXPECT(INVALID_MEMORY_LOCATION, load_with(1, &bad));
    bad = FLOATS("a", values, 3);
    EXPECT(MISMATCHING_SHAPE, load_with(1, &bad));
    bad = good, bad.dataType = ONNXIFI_DATATYPE_INT32;
    EXPECT(MISMATCHING_DATATYPE, load_with(1, &bad));
    bad = good, bad.isOffline = 1, bad.buffer = 1;
    EXPECT(INTERNAL_ERROR, load_with(1, &bad));
    CHECK(error_mentions("offline"));
}

TEST(graph_properties_are_checked) {
    const uint64_t known[] = {ONNXIFI_GRAPH_PROPERTY_AUTO_INSTRUMENT_NODES, ONNXIFI_OPTIMIZATION_AOT, 0},
                   unknown[] = {77, 0};
    Message model = unary_model("Neg", "2");
    onnxGraph graph;
    OK(onnxInitGraph(open_backend(), known, model.size, model.data, 0, NULL, &graph, 0, NULL));
    EXPECT(UNSUPPORTED_PROPERTY,
           onnxInitGraph(open_backend(), unknown, model.size, model.data, 0, NULL, &graph, 0, NULL));
    free(model.data);
}
