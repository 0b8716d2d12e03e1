/* Offline weights, and the loaders that bring them. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "host.h"

enum { FLOAT = ONNXIFI_DATATYPE_FLOAT32 };

/* A reader: the names to hand over, in which "!" fails and "c" is a "b" of the wrong shape. */
typedef struct {
    const char *script;
    float value;
    int closings;
} Reader;

typedef struct {
    Reader *reader;
    size_t position;
    char name[2];
    float values[3];
    uint64_t size;
} Cursor;

static onnxStatus open_cursor(void *context, void *reader, uint32_t count, const Descriptor *expected, void **cursor) {
    CHECK(context == GARBAGE && count == 2 && strcmp(expected[1].name, "b") == 0 && expected[1].shape[0] == 2);
    Cursor *own = *cursor = calloc(1, sizeof(Cursor));
    own->reader = reader;
    return ONNXIFI_STATUS_SUCCESS;
}

static onnxStatus next_weight(void *cursor, Descriptor *weight) {
    Cursor *own = cursor;
    char step = own->reader->script[own->position++];
    if (step == '!') return ONNXIFI_STATUS_NO_SYSTEM_RESOURCES;
    if (step == 0) return ONNXIFI_STATUS_SUCCESS;
    own->name[0] = step == 'c' ? 'b' : step;
    own->size = step == 'c' ? 3 : 2;
    /* One buffer serves all weights, so the library must not keep it. */
    own->values[0] = own->values[1] = step == 'a' ? own->reader->value : 1;
    *weight = describe(own->name, FLOAT, own->values, 1, &own->size);
    return ONNXIFI_STATUS_SUCCESS;
}

static void close_cursor(void *cursor) {
    ((Cursor *)cursor)->reader->closings++;
    free(cursor);
}

static const onnxGlowWeightLoader LOADER = {GARBAGE, open_cursor, next_weight, close_cursor};

/* y = x * a + b, with a and b offline. */
static onnxStatus load_offline(onnxBackend backend, void *reader, onnxGraph *graph) {
    Message body = {0};
    add_input(&body, "x", FLOAT, "2");
    add_input(&body, "a", FLOAT, "2");
    add_input(&body, "b", FLOAT, "2");
    add_output(&body, "y", FLOAT, "2");
    add_node(&body, "Mul", "x,a", "product");
    add_node(&body, "Add", "product,b", "y");
    Message model = model_of(body, 17);
    Descriptor weights[] = {FLOATS("a", GARBAGE, 2), FLOATS("b", NULL, 2)};
    weights[0].isOffline = weights[1].isOffline = 1;
    onnxStatus status = onnxInitGraph(backend, NULL, model.size, model.data, 2, weights, graph, 0, reader);
    free(model.data);
    return status;
}

static void check_result(onnxGraph graph, float a) {
    float x[] = {1, 2}, y[2];
    Descriptor input = FLOATS("x", x, 2), output = FLOATS("y", y, 2);
    OK(finish(start(graph, 1, &input, &output)));
    CHECK(y[0] == a + 1 && y[1] == 2 * a + 1);
    OK(onnxReleaseGraph(graph));
}

static int devices_are_empty(onnxBackend backend) {
    char text[4096];
    size_t size = sizeof text;
    OK(onnxGlowGetStatistics(backend, text, &size));
    return strstr(text, "glow.devices.used_memory.total 0\n") != NULL;
}

TEST(a_failed_stream_leaves_the_devices_as_they_were) {
    const struct {
        const char *script, *message;
        onnxStatus status;
    } failures[] = {
        {"a", "\"b\" (8 bytes)", ONNXIFI_STATUS_UNIDENTIFIED_NAME},
        {"aab", "\"a\" arrived twice", ONNXIFI_STATUS_INVALID_NAME},
        {"abx", "no deferred weight \"x\"", ONNXIFI_STATUS_INVALID_NAME},
        {"ac", "(12 bytes)", ONNXIFI_STATUS_MISMATCHING_SHAPE},
        {"a!", "after \"a\": next returned the status 0x403", ONNXIFI_STATUS_INTERNAL_ERROR},
    };
    onnxBackend backend = open_backend();
    onnxGraph graph;
    OK(onnxGlowRegisterWeightLoader(&LOADER));
    for (size_t i = 0; i < COUNT(failures); i++) {
        Reader reader = {failures[i].script, 3, 0};
        CHECK_EQUAL(failures[i].status, load_offline(backend, &reader, &graph));
        CHECK(error_mentions(failures[i].message) && reader.closings == 1 && devices_are_empty(backend));
    }
    OK(load_offline(backend, &(Reader){"ba", 3, 0}, &graph));
    CHECK(!devices_are_empty(backend));
    check_result(graph, 3);
    OK(onnxGlowRegisterWeightLoader(NULL));
    EXPECT(INTERNAL_ERROR, load_offline(backend, GARBAGE, &graph));
    EXPECT(INVALID_POINTER, onnxGlowRegisterWeightLoader(&(onnxGlowWeightLoader){0}));
}

static void *load_repeatedly(void *reader) {
    onnxBackend backend = open_backend();
    for (int round = 0; round < 20; round++) {
        onnxGraph graph;
        OK(load_offline(backend, reader, &graph));
        check_result(graph, ((Reader *)reader)->value);
    }
    return NULL;
}

TEST(graphs_that_load_together_have_their_own_cursors) {
    Reader readers[] = {{"ab", 2, 0}, {"ba", 3, 0}, {"ab", 4, 0}};
    pthread_t threads[COUNT(readers)];
    OK(onnxGlowRegisterWeightLoader(&LOADER));
    for (size_t i = 0; i < COUNT(readers); i++) pthread_create(&threads[i], NULL, load_repeatedly, &readers[i]);
    for (size_t i = 0; i < COUNT(readers); i++) {
        pthread_join(threads[i], NULL);
        CHECK_EQUAL(20, readers[i].closings);
    }
}

TEST(the_built_in_loader_reads_the_path_that_the_reader_is) {
    const char header[] = "{\"a\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
                          "\"b\":{\"dtype\":\"F64\",\"shape\":[2],\"data_offsets\":[8,24]}}";
    char path[] = "/tmp/onnxifi-weights-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "wb");
    fwrite(&(uint64_t){strlen(header)}, 8, 1, file);
    fputs(header, file);
    fwrite((float[]){5, 5}, 4, 2, file);
    fwrite((double[]){1, 1}, 8, 2, file);
    fclose(file);

    onnxGraph graph;
    EXPECT(INVALID_NAME, onnxGlowSelectWeightLoader("pickle"));
    OK(onnxGlowSelectWeightLoader("safetensors"));
    EXPECT(INVALID_MODEL, load_offline(open_backend(), NULL, &graph));
    onnxStatus status = load_offline(open_backend(), path, &graph);
    unlink(path);
    OK(status);
    check_result(graph, 5);
}
