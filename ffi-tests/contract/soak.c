/* Long use by a busy server. SOAK_SECONDS and SOAK_SHAPES make these tests longer. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "host.h"

enum { THREADS = 32, LARGEST_BATCH = 50000, TABLE_LEN = 3 };
/* Kept workspaces and scratch grow until every thread has once been at its largest. A leak goes on from there. */
enum { SETTLING_BYTES = 2 << 20, SETTLING_RESIDENT_KIB = 16 << 10 };

static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

/* Small allocations, exactly. The resident size is coarser, but has the mapped buffers too. */
static long heap_bytes(void) {
    struct mallinfo2 figures = mallinfo2();
    return figures.uordblks + figures.hblkhd;
}

/* A figure of /proc/self/status. */
static long status_figure(const char *format) {
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    long figure = -1;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, format, &figure);
    fclose(status);
    return figure;
}

typedef struct {
    unsigned seed;
    float *in, *out;
} Client;

static onnxBackend shared_backend;
static onnxGraph shared_negation, shared_lookup, shared_slow;
static atomic_long requests, timeouts;
static atomic_bool stopping;

static void negate(Client *client, onnxGraph graph) {
    uint64_t batch = 1 + rand_r(&client->seed) % (rand_r(&client->seed) % 8 ? 100 : LARGEST_BATCH);
    float mark = rand_r(&client->seed) % 1000;
    for (uint64_t i = 0; i < batch; i++) client->in[i] = mark + i;
    Descriptor x = FLOATS("x", client->in, batch), y = FLOATS("y", client->out, batch);
    OK(finish(start(graph, 1, &x, &y)));
    for (uint64_t i = 0; i < batch; i++) CHECK(client->out[i] == -(mark + i));
}

/* One index in four is out of range, which only the run finds. */
static void look_up(Client *client) {
    int64_t index = rand_r(&client->seed) % (TABLE_LEN + 1);
    Descriptor in = INT64S("index", &index, 1), y = FLOATS("y", client->out, 1);
    onnxStatus status = finish(start(shared_lookup, 1, &in, &y));
    CHECK_EQUAL(index < TABLE_LEN ? ONNXIFI_STATUS_SUCCESS : ONNXIFI_STATUS_INTERNAL_ERROR, status);
    CHECK(index == TABLE_LEN || client->out[0] == 10 * (index + 1));
}

static onnxEventState wait_a_millisecond(onnxEvent event) {
    onnxEventState state;
    onnxStatus status;
    char message[64];
    size_t size = sizeof message;
    OK(onnxWaitEventFor(event, 1, &state, &status, message, &size));
    timeouts += state != ONNXIFI_EVENT_STATE_SIGNALLED;
    return state;
}

/* With a graph of its own, the client gives up on the event and relies on the release to wait. */
static void run_slow(Client *client, onnxGraph own) {
    float mark = rand_r(&client->seed) % 1000;
    for (int i = 0; i < SLOW_COUNT; i++) client->in[i] = mark + i;
    Descriptor x = FLOATS("x", client->in, SLOW_SIDE, SLOW_SIDE), y = FLOATS("y", client->out, SLOW_SIDE, SLOW_SIDE);
    onnxEvent done = start(own ? own : shared_slow, 1, &x, &y);
    wait_a_millisecond(done);
    OK(own ? onnxReleaseEvent(done) : finish(done));
    if (own) OK(onnxReleaseGraph(own));
    for (int i = 0; i < SLOW_COUNT; i++) CHECK(client->out[i] == mark + i);
}

static void time_out_behind_a_fence(Client *client) {
    onnxGraph graph = load(shared_backend, unary_model("Neg", "1"));
    Descriptor x = FLOATS("x", client->in, 1), y = FLOATS("y", client->out, 1);
    OK(onnxSetGraphIO(graph, 1, &x, 1, &y));
    onnxEvent ready = new_event(shared_backend), done = start_after(graph, ready);
    CHECK_EQUAL(ONNXIFI_EVENT_STATE_NONSIGNALLED, wait_a_millisecond(done));
    client->in[0] = rand_r(&client->seed) % 1000;
    OK(onnxSignalEvent(ready));
    OK(finish(done));
    CHECK(client->out[0] == -client->in[0]);
    OK(onnxReleaseEvent(ready));
    OK(onnxReleaseGraph(graph));
}

static void live_a_whole_life(Client *client) {
    onnxBackend backend = open_backend();
    onnxGraph graph = load(backend, unary_model("Neg", "batch"));
    negate(client, graph);
    OK(onnxReleaseBackend(backend));
    OK(onnxReleaseGraph(graph));
    EXPECT(INVALID_GRAPH, onnxReleaseGraph(graph));
}

static void ask_wrongly(Client *client) {
    onnxMemoryFenceV1 done = fence_of(GARBAGE);
    Descriptor x = FLOATS("x", client->in, 2), y = FLOATS("y", client->out, 3), z = FLOATS("z", client->out, 2);
    EXPECT(MISMATCHING_SHAPE, onnxSetIOAndRunGraph(shared_negation, 1, &x, 1, &y, &done, NULL));
    EXPECT(INVALID_NAME, onnxSetIOAndRunGraph(shared_negation, 1, &x, 1, &z, &done, NULL));
    onnxGraph graph;
    EXPECT(UNSUPPORTED_OPERATOR, try_load(shared_backend, unary_model("Unheard", "1"), 0, NULL, &graph));
    Message cut = unary_model("Neg", "1");
    cut.size -= 1;
    EXPECT(INVALID_PROTOBUF, try_load(shared_backend, cut, 0, NULL, &graph));
}

static Message new_slow_model(void) {
    /* It fills a table that all callers share. */
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    Message model = slow_model();
    pthread_mutex_unlock(&lock);
    return model;
}

static void *serve(void *argument) {
    Client *client = argument;
    do {
        switch (rand_r(&client->seed) % 16) {
        case 0: run_slow(client, NULL); break;
        case 1: run_slow(client, load(shared_backend, new_slow_model())); break;
        case 2: time_out_behind_a_fence(client); break;
        case 3: live_a_whole_life(client); break;
        case 4: ask_wrongly(client); break;
        case 5: look_up(client); break;
        default: negate(client, shared_negation);
        }
        requests++;
    } while (!stopping);
    return NULL;
}

/* Returns with no request under way. */
static void serve_for(Client *clients, long milliseconds) {
    pthread_t threads[THREADS];
    stopping = 0;
    for (int i = 0; i < THREADS; i++) CHECK_EQUAL(0, pthread_create(&threads[i], NULL, serve, &clients[i]));
    nanosleep(&(struct timespec){milliseconds / 1000, milliseconds % 1000 * 1000000}, NULL);
    stopping = 1;
    for (int i = 0; i < THREADS; i++) CHECK_EQUAL(0, pthread_join(threads[i], NULL));
}

TEST(soak_with_many_clients_keeps_memory_and_threads_flat) {
    enum { ROUNDS = 10 };
    static float buffers[THREADS][2][LARGEST_BATCH];
    explicit_bzero(buffers, sizeof buffers);
    Client clients[THREADS];
    for (unsigned i = 0; i < THREADS; i++) clients[i] = (Client){i, buffers[i][0], buffers[i][1]};
    OK(onnxSetOption("glow_num_threads", "4"));
    shared_backend = open_backend();
    shared_negation = load(shared_backend, unary_model("Neg", "batch"));
    shared_lookup = load(shared_backend, gather_model());
    shared_slow = load(shared_backend, slow_model());

    long first_heap = 0, first_resident = 0;
    for (int round = 1; round <= ROUNDS; round++) {
        serve_for(clients, setting("SOAK_SECONDS", 5) * 1000 / ROUNDS);
        long heap = heap_bytes(), resident = status_figure("VmRSS: %ld"), threads = status_figure("Threads: %ld");
        printf("%ld requests, %ld timeouts: heap %ld KiB, resident %ld KiB, %ld threads\n", requests, timeouts,
               heap >> 10, resident, threads);
        fflush(stdout);
        if (round == ROUNDS / 2) first_heap = heap, first_resident = resident;
        CHECK(round <= ROUNDS / 2 || heap <= first_heap + SETTLING_BYTES);
        CHECK(round <= ROUNDS / 2 || resident <= first_resident + SETTLING_RESIDENT_KIB);
        /* The kernel lists the clients for a moment after they have been joined. */
        CHECK(threads <= THREADS + 8);
    }
    OK(onnxReleaseGraph(shared_negation));
    OK(onnxReleaseGraph(shared_lookup));
    OK(onnxReleaseGraph(shared_slow));
    OK(onnxReleaseBackend(shared_backend));
    CHECK_EQUAL(1, settled_thread_count(1));
}

TEST(soak_with_ever_new_shapes_keeps_memory_flat) {
    enum { LONGEST = 100 };
    float a[LONGEST] = {0}, b[LONGEST] = {0}, c[LONGEST] = {0}, out[3 * LONGEST];
    Message model = {0};
    add_input(&model, "a", ONNXIFI_DATATYPE_FLOAT32, "i");
    add_input(&model, "b", ONNXIFI_DATATYPE_FLOAT32, "j");
    add_input(&model, "c", ONNXIFI_DATATYPE_FLOAT32, "k");
    add_node_with(&model, "Concat", "a,b,c", "joined", "axis", 0);
    add_node(&model, "Neg", "joined", "y");
    add_output(&model, "y", ONNXIFI_DATATYPE_FLOAT32, "all");
    onnxGraph graph = load(open_backend(), model_of(model, 17));
    long count = setting("SOAK_SHAPES", 20000), first_heap = 0, first_resident = 0;
    CHECK(count <= LONGEST * LONGEST * LONGEST);
    for (long left = count - 1; left >= 0; left--) {
        uint64_t i = 1 + left / (LONGEST * LONGEST), j = 1 + left / LONGEST % LONGEST, k = 1 + left % LONGEST;
        Descriptor inputs[] = {FLOATS("a", a, i), FLOATS("b", b, j), FLOATS("c", c, k)};
        Descriptor y = FLOATS("y", out, i + j + k);
        b[0] = c[k - 1] = left;
        OK(finish(start(graph, 3, inputs, &y)));
        CHECK(out[i] == -left && out[i + j + k - 1] == -left);
        if (left == count / 2) first_heap = heap_bytes(), first_resident = status_figure("VmRSS: %ld");
    }
    long heap = heap_bytes() - first_heap, resident = status_figure("VmRSS: %ld") - first_resident;
    printf("over the last %ld shapes the heap grew by %ld bytes, resident memory by %ld KiB\n", count / 2, heap,
           resident);
    CHECK(heap <= 16 << 10 && resident <= SETTLING_BYTES >> 10);
}
