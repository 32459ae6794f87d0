/* Tests and their checks.
 *
 * Each test runs in a process of its own, under a deadline, so a failed check just ends it. A test
 * program takes words, and runs the tests whose "file.name[link]" contains any of them. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/types.h>

typedef struct test_case {
    const char *file, *name;
    void (*run)(void);
    bool on_each_link;
    struct test_case *next;
} test_case;

void test_register(test_case *test);

/* "shm" or "tcp", in a LINK_TEST; otherwise "shm". */
extern const char *test_link;

#define DEFINE_TEST(name, on_each_link)                                                            \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        static test_case test = {__FILE__, #name, name, on_each_link, NULL};                       \
        test_register(&test);                                                                      \
    }                                                                                              \
    static void name(void)

#define TEST(name) DEFINE_TEST(name, false)
#define LINK_TEST(name) DEFINE_TEST(name, true)

_Noreturn void test_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

#define CHECK_EQUAL(actual, expected)                                                              \
    do {                                                                                           \
        unsigned long long actual_ = (actual), expected_ = (expected);                             \
        if (actual_ != expected_)                                                                  \
            FAIL("%s is %llu, not %llu", #actual, actual_, expected_);                             \
    } while (0)

#define CHECK_TEXT(actual, expected)                                                               \
    do {                                                                                           \
        if (strcmp(actual, expected) != 0)                                                         \
            FAIL("%s is \"%s\", not \"%s\"", #actual, actual, expected);                           \
    } while (0)

#define CHECK_MENTIONS(text, part)                                                                 \
    (strstr(text, part) ? (void)0 : FAIL("\"%s\" does not mention \"%s\"", text, part))

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Starts the deadline anew, for a test of many rounds. */
void test_renew_deadline(void);

/* Runs a function in a second process, which does not outlive this one. The caller has no other
 * thread. */
pid_t test_fork(void (*run)(void));

/* Waits for that process, and checks that it passed. */
void test_join(pid_t child);

/* A number below `bound`, from a sequence that is the same in every run. For one thread. */
uint64_t test_random(uint64_t bound);

#endif
