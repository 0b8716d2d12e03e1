#include "files.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(1);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail("no memory for %zu elements of %zu bytes", count, size);
    return memory;
}

static FILE *open_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot open %s: %s", path, strerror(errno));
    return file;
}

void *read_file(const char *path, size_t *size) {
    FILE *file = open_file(path);
    struct stat facts;
    if (fstat(fileno(file), &facts) != 0 || !S_ISREG(facts.st_mode)) fail("%s is not a regular file", path);
    *size = (size_t)facts.st_size;
    void *bytes = allocate(*size, 1);
    if (fread(bytes, 1, *size, file) != *size) fail("cannot read %s", path);
    fclose(file);
    return bytes;
}

/* A number of the header, after any spaces and comments. */
static size_t header_number(FILE *file, const char *path) {
    int next;
    while ((next = fgetc(file)) == '#' || isspace(next)) {
        if (next == '#')
            while ((next = fgetc(file)) != '\n' && next != EOF) continue;
    }
    ungetc(next, file);
    unsigned number;
    if (fscanf(file, "%6u", &number) != 1 || number < 1 || number > 65535) fail("%s has a damaged header", path);
    return number;
}

Image read_image(const char *path) {
    FILE *file = open_file(path);
    int format = fgetc(file) == 'P' ? fgetc(file) : 0;
    if (format != '5' && format != '6') fail("%s is not a binary PGM or PPM image; convert it first", path);
    Image image = {.channels = format == '5' ? 1 : 3};
    image.width = header_number(file, path);
    image.height = header_number(file, path);
    size_t white = header_number(file, path), count = image.width * image.height * image.channels;
    fgetc(file);
    image.values = allocate(count, sizeof(float));
    for (size_t i = 0; i < count; i++) {
        int high = white > 255 ? fgetc(file) : 0, low = fgetc(file);
        if (low == EOF) fail("%s ends after %zu of its %zu values", path, i, count);
        image.values[i] = (float)(high * 256 + low) / (float)white;
    }
    fclose(file);
    return image;
}
