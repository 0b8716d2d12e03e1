/* Events, fences, timeouts and runs that fail. */
#include <unistd.h>

#include "host.h"

/* Binds y = -x over single floats. */
static onnxGraph negation(onnxBackend backend, float *input, float *output) {
    onnxGraph graph = load(backend, unary_model("Neg", "1"));
    Descriptor x = FLOATS("x", input, 1), y = FLOATS("y", output, 1);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    return graph;
}

TEST(an_event_fires_once) {
    onnxEvent event = new_event(open_backend());
    CHECK_EQUAL(ONNXIFI_EVENT_STATE_NONSIGNALLED, state_of(event));
    OK(onnxSignalEvent(event));
    CHECK_EQUAL(ONNXIFI_EVENT_STATE_SIGNALLED, state_of(event));
    EXPECT(INVALID_STATE, onnxSignalEvent(event));
    OK(onnxWaitEvent(event));
    OK(finish(event));
}

TEST(a_run_reads_no_input_before_its_fence) {
    onnxBackend backend = open_backend();
    float input, output = 0;
    onnxGraph graph = negation(backend, &input, &output);
    for (int round = 1; round <= 20; round++) {
        input = 1000;
        onnxEvent ready = new_event(backend), done = start_after(graph, ready);
        usleep(round == 1 ? 20000 : 0);
        CHECK_EQUAL(ONNXIFI_EVENT_STATE_NONSIGNALLED, state_of(done));
        EXPECT(INVALID_STATE, onnxSignalEvent(done));
        input = round;
        OK(onnxSignalEvent(ready));
        OK(onnxReleaseEvent(ready));
        OK(finish(done));
        CHECK(output == -round);
    }
}

TEST(a_run_behind_a_fence_holds_up_no_other) {
    OK(onnxSetOption("glow_max_active_requests", "1"));
    onnxBackend backend = open_backend();
    float input = 1, outputs[2] = {0};
    onnxEvent never = new_event(backend), now = new_event(backend);
    onnxEvent held = start_after(negation(backend, &input, outputs), never);
    OK(onnxSignalEvent(now));
    OK(finish(start_after(negation(backend, &input, outputs + 1), now)));
    CHECK(outputs[0] == 0 && outputs[1] == -1 && state_of(held) == ONNXIFI_EVENT_STATE_NONSIGNALLED);
}

TEST(a_run_keeps_the_buffers_that_it_started_with) {
    onnxBackend backend = open_backend();
    float inputs[] = {1, 2}, outputs[2] = {0};
    onnxGraph graph = negation(backend, inputs, outputs);
    onnxEvent ready = new_event(backend), first = start_after(graph, ready);
    Descriptor x = FLOATS("x", inputs + 1, 1), y = FLOATS("y", outputs + 1, 1);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    onnxEvent second = start_after(graph, ready);
    OK(onnxSignalEvent(ready));
    OK(finish(first));
    OK(finish(second));
    CHECK(outputs[0] == -1 && outputs[1] == -2);
}

TEST(output_events_chain_runs_to_any_length) {
    onnxBackend backend = open_backend();
    float first = 3, second = 0;
    onnxGraph graphs[] = {negation(backend, &first, &second), negation(backend, &second, &first)};
    onnxEvent ready = new_event(backend), last = start_after(graphs[0], ready);
    for (int link = 1; link < 50000; link++) {
        onnxEvent next = start_after(graphs[link % 2], last);
        OK(onnxReleaseEvent(last));
        last = next;
    }
    first = 5;
    OK(onnxSignalEvent(ready));
    OK(finish(last));
    CHECK(first == 5 && second == -5);
}

TEST(releasing_an_unsignalled_fence_fails_its_runs) {
    onnxBackend backend = open_backend();
    float input = 1, output = 0;
    onnxGraph graph = negation(backend, &input, &output);
    onnxEvent ready = new_event(backend), done = start_after(graph, ready);
    OK(onnxReleaseEvent(ready));
    EXPECT(INVALID_EVENT, finish(done));
    OK(onnxReleaseGraph(graph));
    CHECK(output == 0);
}

TEST(runs_finish_for_a_host_that_only_polls) {
    static float input[SLOW_COUNT], output[SLOW_COUNT];
    onnxGraph graph = load(open_backend(), slow_model());
    Descriptor x = FLOATS("x", input, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", output, SLOW_SIDE, SLOW_SIDE);
    for (int round = 1; round <= 4; round++) {
        input[7] = round;
        onnxEvent done = start(graph, 1, &x, &y);
        while (round % 2 == 0 && state_of(done) != ONNXIFI_EVENT_STATE_SIGNALLED) usleep(200);
        OK(finish(done));
        CHECK(output[7] == round);
    }
}

TEST(a_timeout_is_not_an_error) {
    onnxEvent event = new_event(open_backend());
    onnxEventState state;
    onnxStatus status = -1;
    char message[8] = "stale";
    size_t length = sizeof message;
    OK(onnxWaitEventFor(event, 5, &state, &status, message, &length));
    CHECK(state == ONNXIFI_EVENT_STATE_NONSIGNALLED && status == ONNXIFI_STATUS_SUCCESS && length == 0 && !*message);
    OK(onnxSignalEvent(event));
    OK(onnxWaitEventFor(event, 0, &state, &status, NULL, NULL));
    CHECK(state == ONNXIFI_EVENT_STATE_SIGNALLED && status == ONNXIFI_STATUS_SUCCESS);
}

TEST(a_failed_run_reports_through_its_event_and_the_next_is_served) {
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, gather_model());
    int64_t position = 12345;
    float value, unused = 0;
    Descriptor index = INT64S("index", &position, 1), y = FLOATS("y", &value, 1);
    onnxEvent done = start(graph, 1, &index, &y);

    onnxEventState state;
    onnxStatus status;
    char message[512];
    size_t length = sizeof message;
    OK(onnxWaitEventFor(done, 0, &state, &status, message, &length));
    CHECK(state == ONNXIFI_EVENT_STATE_SIGNALLED && status == ONNXIFI_STATUS_INTERNAL_ERROR);
    CHECK(length == strlen(message) && strstr(message, "12345"));
    for (size_t capacity = 0; capacity < 4; capacity++) {
        memset(message, '#', 8);
        length = capacity;
        OK(onnxWaitEventFor(done, 0, &state, &status, message, &length));
        CHECK(message[capacity] == '#' && (capacity == 0 || strlen(message) == capacity - 1));
    }
    EXPECT(INTERNAL_ERROR, finish(start_after(negation(backend, &value, &unused), done)));
    EXPECT(INTERNAL_ERROR, finish(done));
    CHECK(error_mentions("12345") && unused == 0);

    position = -1;
    OK(finish(start(graph, 1, &index, &y)));
    CHECK(value == 30);
}

TEST(integer_division_raises_no_signal) {
    int64_t a[] = {INT64_MIN, 1, 6}, b[] = {-1, 0, 3}, quotient[3];
    onnxGraph graph = load(open_backend(), binary_model("Div", ONNXIFI_DATATYPE_INT64, "3"));
    Descriptor inputs[] = {INT64S("a", a, 3), INT64S("b", b, 3)}, y = INT64S("y", quotient, 3);
    onnxStatus status = finish(start(graph, 2, inputs, &y));
    CHECK(status == ONNXIFI_STATUS_SUCCESS || status == ONNXIFI_STATUS_INTERNAL_ERROR);
    b[0] = b[1] = 1;
    OK(finish(start(graph, 2, inputs, &y)));
    CHECK(quotient[0] == INT64_MIN && quotient[2] == 2);
}

TEST(a_refused_allocation_fails_the_run) {
    Message model = {0};
    add_input(&model, "x", ONNXIFI_DATATYPE_FLOAT32, "1");
    add_input(&model, "size", ONNXIFI_DATATYPE_INT64, "1");
    add_node(&model, "Expand", "x,size", "wide");
    add_node(&model, "Softmax", "wide", "shares");
    add_node(&model, "ReduceMax", "shares", "y");
    add_output(&model, "y", ONNXIFI_DATATYPE_FLOAT32, "1");
    onnxGraph graph = load(open_backend(), model_of(model, 17));
    float input = 1, output;
    int64_t size = 1LL << 46;
    Descriptor inputs[] = {FLOATS("x", &input, 1), INT64S("size", &size, 1)}, y = FLOATS("y", &output, 1);
    EXPECT(NO_SYSTEM_MEMORY, finish(start(graph, 2, inputs, &y)));
    size = 4;
    OK(finish(start(graph, 2, inputs, &y)));
    CHECK(output == 0.25f);
}

TEST(bad_fences_are_refused) {
    onnxBackend backend = open_backend();
    float input = 0, output;
    onnxGraph graph = negation(backend, &input, &output);
    Descriptor x = FLOATS("x", &input, 1), y = FLOATS("y", &output, 1);
    const struct {
        int32_t tag;
        onnxEnum type;
        onnxStatus status;
    } cases[] = {
        {0, ONNXIFI_SYNCHRONIZATION_EVENT, ONNXIFI_STATUS_UNSUPPORTED_TAG},
        {ONNXIFI_TAG_MEMORY_FENCE_V1, 1, ONNXIFI_STATUS_INVALID_FENCE_TYPE},
        {ONNXIFI_TAG_MEMORY_FENCE_V1, ONNXIFI_SYNCHRONIZATION_IMPLICIT, ONNXIFI_STATUS_UNSUPPORTED_FENCE_TYPE},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        onnxMemoryFenceV1 good = fence_of(new_event(backend)), bad = {cases[i].tag, cases[i].type, good.event};
        CHECK_EQUAL(cases[i].status, onnxRunGraph(graph, &good, &bad));
        CHECK_EQUAL(cases[i].status, onnxRunGraph(graph, &bad, &good));
        CHECK_EQUAL(cases[i].status, onnxSetIOAndRunGraph(graph, 1, &x, 1, &y, &bad, NULL));
    }
}

TEST(one_structure_may_serve_as_both_fences) {
    onnxBackend backend = open_backend();
    float input = 2, output = 0;
    onnxMemoryFenceV1 fence = fence_of(new_event(backend));
    OK(onnxSignalEvent(fence.event));
    OK(onnxRunGraph(negation(backend, &input, &output), &fence, &fence));
    OK(finish(fence.event));
    CHECK(output == -2);
}
