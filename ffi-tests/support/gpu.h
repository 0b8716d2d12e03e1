/* The host's own use of the GPU that GLOW_TEST_GPU names: OpenCL by default, or CUDA. It needs no vendor header. */
#ifndef GPU_H
#define GPU_H

#include "host.h"

typedef struct {
    const char *kind;
    onnxEnum memory_type;
    /* The backend property, and the stream or context that is its value. */
    uint64_t property, handle;
} Gpu;

/* Puts IDs 0 and 1 on the GPU, and makes a stream or context of the host's on it. */
Gpu open_gpu(void);
/* A CUdeviceptr or a cl_mem. */
uint64_t gpu_allocate(size_t size);
/* With CUDA, the write waits on the host's stream behind slow work, and has not begun when this returns. */
void gpu_write(uint64_t buffer, const void *data, size_t size);
void gpu_read(uint64_t buffer, void *data, size_t size);

#endif
