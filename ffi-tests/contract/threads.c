/* Many threads, releases during a run, fork, and the library's own threads. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

static float input[SLOW_COUNT], output[SLOW_COUNT];

static onnxEvent start_slow(onnxGraph graph, float mark) {
    Descriptor x = FLOATS("x", input, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", output, SLOW_SIDE, SLOW_SIDE);
    input[SLOW_COUNT - 1] = mark;
    return start(graph, 1, &x, &y);
}

static void run_slow(onnxGraph graph, float mark) {
    OK(finish(start_slow(graph, mark)));
    CHECK(output[SLOW_COUNT - 1] == mark);
}

static void on_threads(void *(*body)(void *), void *argument) {
    pthread_t threads[8];
    for (size_t i = 0; i < COUNT(threads); i++) CHECK_EQUAL(0, pthread_create(&threads[i], NULL, body, argument));
    for (size_t i = 0; i < COUNT(threads); i++) CHECK_EQUAL(0, pthread_join(threads[i], NULL));
}

/* Batches of very different sizes, so that some runs stay on the caller and others go through the queue. */
static void *negate_many_batches(void *graph) {
    enum { LARGEST = 20000 };
    float *in = calloc(LARGEST, sizeof(float)), *out = calloc(LARGEST, sizeof(float)), mark = gettid() % 1000;
    for (int round = 1; round <= 100; round++) {
        uint64_t batch = round % 10 ? round : LARGEST;
        Descriptor x = FLOATS("x", in, batch), y = FLOATS("y", out, batch);
        in[batch - 1] = mark * round;
        OK(finish(start(graph, 1, &x, &y)));
        CHECK(out[batch - 1] == -mark * round);
    }
    free(in);
    free(out);
    return NULL;
}

TEST(many_threads_share_one_graph) {
    on_threads(negate_many_batches, load(open_backend(), unary_model("Neg", "batch")));
}

static void *live_whole_lives(void *unused) {
    for (int round = 0; round < 20; round++) {
        onnxBackend backend = open_backend();
        onnxGraph graph = load(backend, unary_model("Neg", "1"));
        float in = round, out;
        Descriptor x = FLOATS("x", &in, 1), y = FLOATS("y", &out, 1);
        OK(finish(start(graph, 1, &x, &y)));
        CHECK(out == -round);
        OK(onnxReleaseGraph(graph));
        OK(onnxReleaseBackend(backend));
    }
    return unused;
}

TEST(backends_and_graphs_come_and_go_on_many_threads) {
    on_threads(live_whole_lives, NULL);
    CHECK_EQUAL(1, settled_thread_count(1));
}

/* Runs until the graph is gone; one of the threads is the one that releases it. */
static void *run_until_released(void *graph) {
    for (int round = 1;; round++) {
        float in = round, out = 0;
        Descriptor x = FLOATS("x", &in, 1), y = FLOATS("y", &out, 1);
        onnxMemoryFenceV1 done = fence_of(GARBAGE);
        onnxStatus status = onnxSetIOAndRunGraph(graph, 1, &x, 1, &y, &done, NULL);
        if (status == ONNXIFI_STATUS_INVALID_GRAPH) return NULL;
        OK(status);
        if (round == 200 && onnxReleaseGraph(graph) == ONNXIFI_STATUS_SUCCESS) CHECK(out == -round);
        OK(finish(done.event));
        CHECK(out == -round);
    }
}

TEST(a_release_may_race_with_runs) { on_threads(run_until_released, load(open_backend(), unary_model("Neg", "1"))); }

TEST(releasing_a_graph_waits_for_its_runs) {
    onnxGraph graph = load(open_backend(), slow_model());
    OK(onnxReleaseEvent(start_slow(graph, 4)));
    OK(onnxReleaseGraph(graph));
    CHECK(output[SLOW_COUNT - 1] == 4);
}

static void *signal_later(void *event) {
    usleep(30000);
    OK(onnxSignalEvent(event));
    return NULL;
}

TEST(releasing_a_graph_waits_for_a_run_behind_a_fence) {
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, unary_model("Neg", "1"));
    Descriptor x = FLOATS("x", input, 1), y = FLOATS("y", output, 1);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    input[0] = 6;
    onnxEvent ready = new_event(backend), done = start_after(graph, ready);
    pthread_t signaller;
    CHECK_EQUAL(0, pthread_create(&signaller, NULL, signal_later, ready));
    OK(onnxReleaseGraph(graph));
    CHECK(output[0] == -6 && state_of(done) == ONNXIFI_EVENT_STATE_SIGNALLED);
    CHECK_EQUAL(0, pthread_join(signaller, NULL));
}

TEST(a_full_queue_refuses_and_recovers) {
    OK(onnxSetOption("glow_max_active_requests", "1"));
    OK(onnxSetOption("glow_max_queue_size", "1"));
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, slow_model());
    Descriptor x = FLOATS("x", input, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", output, SLOW_SIDE, SLOW_SIDE);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    onnxMemoryFenceV1 ready = fence_of(new_event(backend)), done = fence_of(GARBAGE);
    OK(onnxSignalEvent(ready.event));
    onnxEvent last = NULL;
    onnxStatus status;
    while ((status = onnxRunGraph(graph, &ready, &done)) == ONNXIFI_STATUS_SUCCESS) last = done.event;
    EXPECT(NO_SYSTEM_RESOURCES, status);
    CHECK(!done.event && error_mentions("max_queue_size"));
    OK(finish(last));
    run_slow(graph, 2);
}

/* All runs write one buffer, so it shows which of them came last. */
TEST(an_urgent_run_overtakes_the_queue) {
    static float urgent_input[SLOW_COUNT] = {[SLOW_COUNT - 1] = 2};
    OK(onnxSetOption("glow_max_active_requests", "1"));
    onnxGraph graph = load(open_backend(), slow_model());
    Descriptor x = FLOATS("x", urgent_input, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", output, SLOW_SIDE, SLOW_SIDE);
    for (int had_to_wait = 0; !had_to_wait;) {
        OK(onnxGlowSetRunPriority(7));
        onnxEvent first = start_slow(graph, 1);
        Descriptor patient_x = FLOATS("x", input, SLOW_SIDE, SLOW_SIDE);
        onnxEvent patient = start(graph, 1, &patient_x, &y);
        OK(onnxGlowSetRunPriority(1));
        onnxEvent urgent = start(graph, 1, &x, &y);
        had_to_wait = state_of(first) != ONNXIFI_EVENT_STATE_SIGNALLED;
        OK(finish(urgent));
        OK(finish(patient));
        OK(finish(first));
    }
    CHECK(output[SLOW_COUNT - 1] == 1);
}

TEST(no_thread_is_left_after_the_last_release) {
    OK(onnxSetOption("glow_num_threads", "3"));
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, slow_model());
    run_slow(graph, 1);
    OK(onnxReleaseGraph(graph));
    OK(onnxReleaseBackend(backend));
    CHECK_EQUAL(1, settled_thread_count(1));
}

TEST(a_forked_child_runs_and_releases_the_graphs_of_its_parent) {
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, slow_model());
    for (int round = 1; round <= 2; round++) {
        run_slow(graph, round);
        pid_t child = fork();
        if (child == 0) {
            onnxEvent done = start_slow(graph, -1);
            while (state_of(done) != ONNXIFI_EVENT_STATE_SIGNALLED) usleep(200);
            CHECK(output[SLOW_COUNT - 1] == -1);
            OK(onnxReleaseGraph(graph));
            OK(onnxReleaseBackend(backend));
            _exit(0);
        }
        int status;
        CHECK_EQUAL(child, waitpid(child, &status, 0));
        CHECK_EQUAL(0, status);
    }
}

static void *make_an_error(void *unused) {
    EXPECT(INVALID_NAME, onnxSetOption("elsewhere", "1"));
    return unused;
}

TEST(the_last_error_belongs_to_its_thread) {
    size_t size = 0;
    EXPECT(FALLBACK, onnxGlowGetLastError(NULL, &size));
    CHECK_EQUAL(1, size);
    EXPECT(INVALID_NAME, onnxSetOption("right_here", "1"));
    on_threads(make_an_error, NULL);
    CHECK(error_mentions("right_here"));
}
