#include "gpu.h"

#include <dlfcn.h>
#include <unistd.h>

static void *library;
static int is_cuda;
static void *context, *queue;

static void (*find(const char *name))(void) {
    void (*function)(void);
    void *address = dlsym(library, name);
    CHECK(address);
    memcpy(&function, &address, sizeof function);
    return function;
}

/* A call of the driver's function `name`, whose parameter types stand in brackets. */
#define MAKE(name, types, ...) ((void *(*)types)find(#name))(__VA_ARGS__)
#define CALL(name, types, ...) CHECK_EQUAL(0, ((int (*) types)find(#name))(__VA_ARGS__))

static uint64_t number(onnxBackendInfo key) {
    uint64_t value;
    size_t size = sizeof value;
    OK(onnxGetBackendInfo(fetch_id(ONNX_ID), key, &value, &size));
    return value;
}

static Gpu open_cuda(void) {
    enum { NON_BLOCKING = 1 };
    int device;
    CALL(cuInit, (unsigned), 0);
    CALL(cuDeviceGet, (int *, int), &device, (int)number(ONNXIFI_BACKEND_CUDA_INDEX));
    /* Not the primary context, so that the library has to find it from the stream. */
    CALL(cuCtxCreate_v2, (void **, unsigned, int), &context, 0, device);
    CALL(cuStreamCreate, (void **, unsigned), &queue, NON_BLOCKING);
    return (Gpu){"CUDA", ONNXIFI_MEMORY_TYPE_CUDA_BUFFER, ONNXIFI_BACKEND_CUDA_STREAM, (uintptr_t)queue};
}

static Gpu open_opencl(void) {
    void *device = (void *)number(ONNXIFI_BACKEND_OPENCL_DEVICE_ID);
    context = MAKE(clCreateContext, (void *, unsigned, void **, void *, void *, int *), 0, 1, &device, 0, 0, 0);
    queue = MAKE(clCreateCommandQueue, (void *, void *, uint64_t, int *), context, device, 0, NULL);
    CHECK(context && queue);
    return (Gpu){"OpenCL", ONNXIFI_MEMORY_TYPE_OPENCL_BUFFER, ONNXIFI_BACKEND_OPENCL_CONTEXT, (uintptr_t)context};
}

Gpu open_gpu(void) {
    const char *kind = getenv("GLOW_TEST_GPU") ? getenv("GLOW_TEST_GPU") : "OpenCL";
    OK(onnxSetOption("glow_onnxifi_backend", kind));
    is_cuda = strcmp(kind, "CUDA") == 0;
    library = dlopen(is_cuda ? "libcuda.so.1" : "libOpenCL.so.1", RTLD_NOW);
    CHECK(library);
    return is_cuda ? open_cuda() : open_opencl();
}

uint64_t gpu_allocate(size_t size) {
    enum { READ_WRITE = 1 };
    void *buffer = NULL;
    if (is_cuda) {
        CALL(cuMemAlloc_v2, (void **, size_t), &buffer, size);
    } else {
        buffer = MAKE(clCreateBuffer, (void *, uint64_t, size_t, void *, int *), context, READ_WRITE, size, 0, 0);
    }
    CHECK(buffer);
    return (uintptr_t)buffer;
}

static void dawdle(void *unused) {
    (void)unused;
    usleep(50 * 1000);
}

void gpu_write(uint64_t buffer, const void *data, size_t size) {
    if (is_cuda) {
        void *pinned;
        CALL(cuMemHostAlloc, (void **, size_t, unsigned), &pinned, size, 0);
        memcpy(pinned, data, size);
        CALL(cuLaunchHostFunc, (void *, void (*)(void *), void *), queue, dawdle, NULL);
        CALL(cuMemcpyHtoDAsync_v2, (uint64_t, void *, size_t, void *), buffer, pinned, size, queue);
    } else {
        CALL(clEnqueueWriteBuffer, (void *, uint64_t, unsigned, size_t, size_t, const void *, unsigned, void *, void *),
             queue, buffer, 1, 0, size, data, 0, NULL, NULL);
    }
}

void gpu_read(uint64_t buffer, void *data, size_t size) {
    if (is_cuda) {
        CALL(cuMemcpyDtoH_v2, (void *, uint64_t, size_t), data, buffer, size);
    } else {
        CALL(clEnqueueReadBuffer, (void *, uint64_t, unsigned, size_t, size_t, void *, unsigned, void *, void *), queue,
             buffer, 1, 0, size, data, 0, NULL, NULL);
    }
}
