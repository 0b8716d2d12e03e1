#include "harness.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct {
    const char *name;
    void (*body)(void);
} tests[512];
static size_t test_count;

void register_test(const char *name, void (*body)(void)) {
    CHECK(test_count < COUNT(tests));
    tests[test_count].name = name;
    tests[test_count++].body = body;
}

void check_equal(long long expected, long long found, const char *expression, const char *file, int line) {
    if (expected != found) {
        fprintf(stderr, "%s:%d: %s\n  expected %#llx, found %#llx\n", file, line, expression, expected, found);
        _exit(1);
    }
}

static int thread_count(void) {
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(tasks));) count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

/* The kernel lists a thread for a moment after it has been joined. */
int settled_thread_count(int expected) {
    for (int attempt = 0; attempt < 2000 && thread_count() != expected; attempt++) usleep(1000);
    return thread_count();
}

int main(int argc, char **argv) {
    int listing = argc == 2 && strcmp(argv[1], "--list") == 0;
    for (size_t i = 0; i < test_count; i++) {
        if (listing) {
            puts(tests[i].name);
        } else if (argc == 2 && strcmp(argv[1], tests[i].name) == 0) {
            tests[i].body();
            return 0;
        }
    }
    if (!listing) fprintf(stderr, "usage: %s --list | TEST\n", argv[0]);
    return listing ? 0 : 2;
}
