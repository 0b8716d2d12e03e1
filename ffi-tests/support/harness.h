/* Declares tests and checks. A program takes a test's name and runs it, or lists the names with --list. */
#ifndef HARNESS_H
#define HARNESS_H

#ifdef __cplusplus
extern "C" {
#endif

void register_test(const char *name, void (*body)(void));
void check_equal(long long expected, long long found, const char *expression, const char *file, int line);
/* The number of threads in this process, once those that are exiting have gone. */
int settled_thread_count(int expected);

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) { register_test(#name, name); } \
    static void name(void)

#define CHECK_EQUAL(expected, found) check_equal((long long)(expected), (long long)(found), #found, __FILE__, __LINE__)
#define CHECK(condition) check_equal(1, !!(condition), #condition, __FILE__, __LINE__)
#define EXPECT(status, call) check_equal(ONNXIFI_STATUS_##status, call, #call, __FILE__, __LINE__)
#define OK(call) check_equal(ONNXIFI_STATUS_SUCCESS, call, #call, __FILE__, __LINE__)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

#ifdef __cplusplus
}
#endif

#endif
