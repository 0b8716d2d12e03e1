/* Runs a model through ONNX Runtime's C API, with inputs and outputs wrapped once, which is its fastest way.
 *
 * The Python wheel holds the library but no header. The API is a table of functions whose positions never change,
 * so the few that are needed are declared here. */
#include "caller.h"

typedef void *Object;
typedef void (*Function)(void);

typedef struct {
    const Function *(*get_api)(uint32_t version);
} ApiBase;

extern const ApiBase *OrtGetApiBase(void);

enum { API_VERSION = 16, LOG_ERRORS = 3, ARENA_ALLOCATOR = 1, DEFAULT_MEMORY = 0 };

static const Function *api;

#define GetErrorMessage ((const char *(*)(Object))api[2])
#define CreateEnv ((Object (*)(int, const char *, Object *))api[3])
#define CreateSession ((Object (*)(Object, const char *, Object, Object *))api[7])
#define Run ((Object (*)(Object, Object, const char **, Object *, size_t, const char **, size_t, Object *))api[9])
#define CreateSessionOptions ((Object (*)(Object *))api[10])
#define SetIntraOpNumThreads ((Object (*)(Object, int))api[24])
#define CreateTensorWithData ((Object (*)(Object, void *, size_t, const int64_t *, size_t, int, Object *))api[49])
#define CreateCpuMemoryInfo ((Object (*)(int, int, Object *))api[69])

#define TRY(call) \
    for (Object status = (call); status;) return GetErrorMessage(status)

static Object environment, options, memory, session;
static const char *names[MAX_TENSORS];
static Object values[MAX_TENSORS];
static size_t input_count, output_count;

const char *caller_start(int threads) {
    api = OrtGetApiBase()->get_api(API_VERSION);
    TRY(CreateEnv(LOG_ERRORS, "bench", &environment));
    TRY(CreateSessionOptions(&options));
    TRY(SetIntraOpNumThreads(options, threads));
    TRY(CreateCpuMemoryInfo(ARENA_ALLOCATOR, DEFAULT_MEMORY, &memory));
    return NULL;
}

const char *caller_load(const char *path) {
    TRY(CreateSession(environment, path, options, &session));
    return NULL;
}

const char *caller_bind(const Tensor *tensors, size_t inputs, size_t outputs) {
    if (inputs + outputs > MAX_TENSORS) return "too many tensors";
    for (size_t i = 0; i < inputs + outputs; i++) {
        const Tensor *tensor = &tensors[i];
        names[i] = tensor->name;
        TRY(CreateTensorWithData(memory, tensor->data, tensor->bytes, tensor->shape, tensor->rank, tensor->onnx_type,
                                 &values[i]));
    }
    input_count = inputs;
    output_count = outputs;
    return NULL;
}

const char *caller_run(size_t repeats) {
    while (repeats--) {
        TRY(Run(session, NULL, names, values, input_count, names + input_count, output_count, values + input_count));
    }
    return NULL;
}
