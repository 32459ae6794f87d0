#include "check.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 30 };

const char *test_link = "shm";
static test_case *first, **last = &first;

void test_register(test_case *test)
{
    *last = test;
    last = &test->next;
}

void test_fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _Exit(EXIT_FAILURE);
}

void test_renew_deadline(void)
{
    alarm(DEADLINE_SECONDS);
}

pid_t test_fork(void (*run)(void))
{
    fflush(NULL);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child)
        return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    test_renew_deadline();
    run();
    exit(EXIT_SUCCESS); /* Not _Exit: sanitizers give their verdict on the way out. */
}

static bool passed(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status))
        fprintf(stderr, "%s\n",
                WTERMSIG(status) == SIGALRM ? "The deadline passed" : strsignal(WTERMSIG(status)));
    return status == 0;
}

void test_join(pid_t child)
{
    CHECK(passed(child));
}

uint64_t test_random(uint64_t bound)
{
    static unsigned short state[3] = {1, 2, 3};
    return (uint64_t)nrand48(state) % bound;
}

static bool wanted(const char *title, char **words)
{
    for (char **word = words; *word; word++)
        if (strstr(title, *word))
            return true;
    return !*words;
}

int main(int argc, char **argv)
{
    static const char *const links[] = {"shm", "tcp"};
    int ran = 0, failed = 0;
    (void)argc;
    setenv("XDG_CONFIG_HOME", TEST_CONFIG_HOME, 1); /* The user's token file is left alone. */
    for (const test_case *test = first; test; test = test->next) {
        const char *file = strrchr(test->file, '/') ? strrchr(test->file, '/') + 1 : test->file;
        for (size_t i = 0; i < (test->on_each_link ? COUNT(links) : 1); i++) {
            char title[256];
            test_link = links[i];
            snprintf(title, sizeof title, test->on_each_link ? "%.*s.%s[%s]" : "%.*s.%s%.0s",
                     (int)strcspn(file, "."), file, test->name, test_link);
            if (!wanted(title, argv + 1))
                continue;
            bool ok = passed(test_fork(test->run));
            printf("%s %s\n", ok ? "ok    " : "FAILED", title);
            ran++;
            failed += !ok;
        }
    }
    printf("%d of %d tests passed\n", ran - failed, ran);
    return ran && !failed ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* LeakSanitizer's guess at the thread-local blocks of a loaded library, such as UCX, can crash it.
 * Without the guess, it still follows whatever the loader has allocated. */
__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
    return "intercept_tls_get_addr=0";
}
