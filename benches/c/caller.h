/* One engine's C interface, driven as a C program would drive it. A process holds one model and frees nothing.
 * Each function returns NULL, or the text of an error. */
#ifndef BENCH_CALLER_H
#define BENCH_CALLER_H

#include <stddef.h>
#include <stdint.h>

enum { MAX_TENSORS = 32 };

typedef struct {
    const char *name;
    int32_t onnx_type;
    uint32_t rank;
    const int64_t *shape;
    void *data;
    size_t bytes;
} Tensor;

/* What a program does once, before it knows its model. */
const char *caller_start(int threads);
const char *caller_load(const char *path);
/* Takes the inputs, then the outputs. They stay valid until the next call. */
const char *caller_bind(const Tensor *tensors, size_t inputs, size_t outputs);
const char *caller_run(size_t repeats);

#endif
