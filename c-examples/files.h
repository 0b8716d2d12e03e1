/* Reading the examples' input files. Each function prints a message and exits if it fails. */
#ifndef FILES_H
#define FILES_H

#include <stddef.h>

typedef struct {
    size_t width, height, channels;
    /* Row by row, with the channels of a pixel side by side, from 0 to 1. */
    float *values;
} Image;

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Zeroed memory. */
void *allocate(size_t count, size_t size);
void *read_file(const char *path, size_t *size);
/* Reads a binary PGM or PPM file. */
Image read_image(const char *path);

#endif
