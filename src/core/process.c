#include "core/process.h"

#include "core/status.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <unistd.h>

/* Linux's default ceiling (fs.nr_open). A socket above it falls back on heartbeats. */
enum { MARKED_MAX = 1 << 20 };

unsigned tow_generation;
static _Atomic uint64_t marked[MARKED_MAX / 64];

static void in_child(void)
{
    tow_generation++;
    for (int word = 0; word < MARKED_MAX / 64; word++) {
        uint64_t bits = atomic_load_explicit(&marked[word], memory_order_relaxed);
        if (bits)
            marked[word] = 0;
        for (; bits; bits &= bits - 1)
            close(word * 64 + __builtin_ctzll(bits));
    }
}

static void install_fork_handler(void)
{
    pthread_atfork(NULL, NULL, in_child);
}

unsigned tow_watch_forks(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handler);
    return tow_generation;
}

int tow_socket_adopt(int fd)
{
    if (fd >= 0 && fd < MARKED_MAX)
        marked[fd / 64] |= UINT64_C(1) << (fd % 64);
    return fd;
}

void tow_socket_close(int *fd)
{
    if (*fd < 0)
        return;
    if (*fd < MARKED_MAX)
        marked[*fd / 64] &= ~(UINT64_C(1) << (*fd % 64));
    close(*fd);
    *fd = -1;
}

tow_status tow_thread_start(void *(*run)(void *), void *argument, pthread_t *thread)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        return TOW_OK;
    errno = error;
    return tow_fail(TOW_LIMIT_EXCEEDED, "cannot start a thread: %m. Raise `ulimit -u`");
}

void tow_run_aside(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    if (tow_thread_start(run, argument, &thread) == TOW_OK)
        pthread_detach(thread);
    else
        run(argument);
}

tow_status tow_random(void *bytes, size_t size)
{
    return getentropy(bytes, size) == 0 ? TOW_OK : tow_fail_errno("read random bytes");
}
