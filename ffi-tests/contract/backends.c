/* IDs, information keys, properties, extension lookup and options. */
#include <stdio.h>

#include "host.h"

static uint64_t number(onnxBackendID id, onnxBackendInfo key) {
    uint64_t value;
    size_t size = 0;
    EXPECT(FALLBACK, onnxGetBackendInfo(id, key, NULL, &size));
    CHECK_EQUAL(sizeof value, size);
    OK(onnxGetBackendInfo(id, key, &value, &size));
    return value;
}

/* Valid until the next call. */
static char *text(onnxBackendID id, onnxBackendInfo key) {
    static char value[2048];
    size_t needed = sizeof value, size;
    EXPECT(FALLBACK, onnxGetBackendInfo(id, key, NULL, &needed));
    size = needed - 1;
    EXPECT(FALLBACK, onnxGetBackendInfo(id, key, value, &size));
    CHECK_EQUAL(needed, size);
    size = sizeof value;
    OK(onnxGetBackendInfo(id, key, value, &size));
    CHECK_EQUAL(needed, size);
    CHECK_EQUAL(needed, strlen(value) + 1);
    return value;
}

TEST(ids_are_a_two_call_query) {
    onnxBackendID ids[MAX_IDS] = {0};
    size_t needed = 0, count = 1;
    EXPECT(FALLBACK, onnxGetBackendIDs(NULL, &needed));
    CHECK(needed >= 2);
    EXPECT(FALLBACK, onnxGetBackendIDs(ids, &count));
    CHECK_EQUAL(needed, count);
    count = MAX_IDS;
    OK(onnxGetBackendIDs(ids, &count));
    CHECK_EQUAL(needed, count);
    CHECK(ids[0] && ids[1] && ids[0] != ids[1]);
    OK(onnxReleaseBackendID(ids[0]));
    EXPECT(INVALID_ID, onnxReleaseBackendID(ids[0]));
}

TEST(each_fetch_of_an_id_is_a_reference) {
    onnxBackendID first = fetch_id(ONNX_ID), second = fetch_id(ONNX_ID);
    OK(onnxReleaseBackendID(first));
    CHECK_EQUAL(1ULL << 32, number(second, ONNXIFI_BACKEND_ONNXIFI_VERSION));
    OK(onnxReleaseBackendID(second));
    fetch_id(ONNX_ID);
    EXPECT(INVALID_ID, onnxReleaseBackendID(second));
}

TEST(every_id_answers_the_required_keys) {
    for (size_t index = CAFFE2_ID; index <= ONNX_ID; index++) {
        onnxBackendID id = fetch_id(index);
        CHECK(*text(id, ONNXIFI_BACKEND_NAME) && *text(id, ONNXIFI_BACKEND_VENDOR) &&
              *text(id, ONNXIFI_BACKEND_VERSION));
        CHECK(strstr(text(id, ONNXIFI_BACKEND_ONNX_IR_VERSION), "3 4 5"));
        CHECK(strstr(text(id, ONNXIFI_BACKEND_OPSET_VERSION), "ai.onnx:"));
        CHECK(strstr(text(id, ONNXIFI_BACKEND_EXTENSIONS), "onnx_extension_function "));
        CHECK(strlen(text(id, ONNXIFI_BACKEND_DEVICE)) < 64);
        CHECK_EQUAL(index == CAFFE2_ID, strstr(text(id, ONNXIFI_BACKEND_DEVICE), "Caffe2") != NULL);
        CHECK_EQUAL(1ULL << 32, number(id, ONNXIFI_BACKEND_ONNXIFI_VERSION));
        CHECK_EQUAL(ONNXIFI_DEVICE_TYPE_CPU, number(id, ONNXIFI_BACKEND_DEVICE_TYPE));
        CHECK(number(id, ONNXIFI_BACKEND_CAPABILITIES) & ONNXIFI_CAPABILITY_THREAD_SAFE);
        number(id, ONNXIFI_BACKEND_INIT_PROPERTIES);
        number(id, ONNXIFI_BACKEND_GRAPH_INIT_PROPERTIES);
        CHECK_EQUAL(ONNXIFI_MEMORY_TYPE_CPU, number(id, ONNXIFI_BACKEND_MEMORY_TYPES));
        CHECK_EQUAL(ONNXIFI_SYNCHRONIZATION_EVENT, number(id, ONNXIFI_BACKEND_SYNCHRONIZATION_TYPES));
        CHECK(number(id, ONNXIFI_BACKEND_MEMORY_SIZE) > 0 && number(id, ONNXIFI_BACKEND_MAX_GRAPH_SIZE) > 0);
        CHECK(number(id, ONNXIFI_BACKEND_MAX_GRAPH_COUNT) > 0);
        size_t size = 0;
        EXPECT(UNSUPPORTED_ATTRIBUTE, onnxGetBackendInfo(id, 9, NULL, &size));
        EXPECT(UNSUPPORTED_ATTRIBUTE, onnxGetBackendInfo(id, -1, NULL, &size));
    }
    CHECK_EQUAL(1 | 2 | 4, number(fetch_id(ONNX_ID), ONNXIFI_BACKEND_CAPABILITIES));
}

TEST(backend_properties_are_checked) {
    const struct {
        uint64_t list[5];
        onnxStatus status;
    } cases[] = {
        {{0}, ONNXIFI_STATUS_SUCCESS},
        {{ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION, 0, ONNXIFI_BACKEND_PROPERTY_LOG_LEVEL, 4}, ONNXIFI_STATUS_SUCCESS},
        {{ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION, 0, 99, 1}, ONNXIFI_STATUS_UNSUPPORTED_PROPERTY},
        {{ONNXIFI_BACKEND_CUDA_STREAM, 1}, ONNXIFI_STATUS_UNSUPPORTED_PROPERTY},
        {{ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION, 5}, ONNXIFI_STATUS_INVALID_PROPERTY},
        {{ONNXIFI_BACKEND_PROPERTY_LOG_LEVEL, 0}, ONNXIFI_STATUS_INVALID_PROPERTY},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        onnxBackend backend = GARBAGE;
        CHECK_EQUAL(cases[i].status, onnxInitBackend(fetch_id(ONNX_ID), cases[i].list, &backend));
        CHECK_EQUAL(cases[i].status == ONNXIFI_STATUS_SUCCESS, backend != NULL);
    }
}

TEST(every_listed_extension_can_be_looked_up) {
    onnxBackendID id = fetch_id(ONNX_ID);
    onnxExtensionFunctionPointer function;
    strtok(text(id, ONNXIFI_BACKEND_EXTENSIONS), " ");
    int listed = 0;
    for (char *name; (name = strtok(NULL, " ")); listed++) {
        OK(onnxGetExtensionFunctionAddress(id, name, &function));
        CHECK(function);
    }
    CHECK(listed >= 10);
    OK(onnxGetExtensionFunctionAddress(id, "onnxGetCurrentBatchSizeFunction", &function));
    int64_t batch;
    EXPECT(INVALID_STATE, ((onnxGetCurrentBatchSizeFunction)(void (*)(void))function)(&batch));
    EXPECT(UNIDENTIFIED_NAME, onnxGetExtensionFunctionAddress(id, "onnxSetOption", &function));
    CHECK(!function);
}

TEST(options_work_before_any_id_exists) {
    onnxExtensionFunctionPointer function;
    OK(onnxGetExtensionFunctionAddress(NULL, "onnxSetOptionFunction", &function));
    OK(((onnxSetOptionFunction)(void (*)(void))function)("glow_num_devices", "12"));
    OK(onnxGetExtensionFunctionAddress(NULL, "onnxGetOptionFunction", &function));
    EXPECT(UNSUPPORTED_ATTRIBUTE, onnxSetOption("glow_num_devices", "many"));
    CHECK(error_mentions("many"));
    char value[16] = "xxxxxxxx";
    size_t length = 2;
    EXPECT(FALLBACK, onnxGetOption("glow_num_devices", value, &length));
    CHECK(length == 3 && value[2] == 'x');
    OK(onnxGetOption("glow_num_devices", value, &length));
    CHECK(length == 2 && strcmp(value, "12") == 0);
    EXPECT(INVALID_NAME, onnxSetOption("glow_nothing", "1"));
    EXPECT(INVALID_NAME, onnxGetOption("glow_nothing", value, &length));
}

TEST(a_set_option_overrides_the_environment) {
    setenv("GLOW_ONNXIFI_BACKEND", "Abacus", 1);
    onnxBackendID ids[MAX_IDS];
    size_t count = MAX_IDS;
    EXPECT(UNSUPPORTED_ATTRIBUTE, onnxGetBackendIDs(ids, &count));
    CHECK(error_mentions("GLOW_ONNXIFI_BACKEND"));
    setenv("GLOW_ONNXIFI_BACKEND", "Interpreter", 1);
    CHECK(strstr(text(fetch_id(ONNX_ID), ONNXIFI_BACKEND_DEVICE), "Interpreter"));
    OK(onnxSetOption("glow_onnxifi_backend", "CPU"));
    CHECK(strstr(text(fetch_id(ONNX_ID), ONNXIFI_BACKEND_DEVICE), "CPU"));
}

TEST(a_device_holds_no_more_than_its_budget) {
    OK(onnxSetOption("glow_cpu_memory", "100"));
    OK(onnxSetOption("glow_interpreter_memory", "100"));
    CHECK_EQUAL(100 * 1024, number(fetch_id(ONNX_ID), ONNXIFI_BACKEND_MEMORY_SIZE));
    onnxGraph first = load(open_backend(), slow_model()), second;
    EXPECT(NO_DEVICE_MEMORY, try_load(open_backend(), slow_model(), 0, NULL, &second));
    OK(onnxReleaseGraph(first));
    load(open_backend(), slow_model());
}
