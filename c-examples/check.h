/* For the examples that are linked against the library. */
#ifndef CHECK_H
#define CHECK_H

#include <onnxifi.h>

#include "files.h"

/* Prints the thread's last error and exits, unless the call succeeded. */
static inline void check(onnxStatus status) {
    if (status == ONNXIFI_STATUS_SUCCESS) return;
    size_t size = 0;
    onnxGlowGetLastError(NULL, &size);
    char *message = allocate(size, 1);
    onnxGlowGetLastError(message, &size);
    fail("%s (status %#x)", message, (unsigned)status);
}

#endif
