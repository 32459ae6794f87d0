/* The callback thread: it runs on_done() functions, frees the buffers of dropped ops, and passes on
 * the library's log records, so that the background thread never needs the GIL.
 *
 * It starts when first needed, from any thread, and is then like a daemon thread of Python's. */
#include "ext.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards starting and stopping. */
static tow_queue *queue;                                 /* NULL until the thread has started. */
static int wake_fd = -1;
static atomic_bool attaching; /* The thread is started, but the interpreter does not know it yet. */
static atomic_bool stopped;
static sigset_t program_signals;

void callbacks_init(void)
{
    pthread_sigmask(SIG_SETMASK, NULL, &program_signals);
}

bool callbacks_stopped(void)
{
    return stopped;
}

/* Signals are blocked in the sleep, since the program may count on getting them itself, but not in
 * callbacks, whose subprocesses would inherit that. */
static void sleep_until_needed(void)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    struct pollfd sources[] = {{wake_fd, POLLIN, 0}, {tow_queue_fd(queue), POLLIN, 0}};
    eventfd_t count;
    if (poll(sources, 2, -1) > 0 && sources[0].revents)
        eventfd_read(wake_fd, &count);
    pthread_sigmask(SIG_SETMASK, &program_signals, NULL);
}

static void *run(void *unused UNUSED)
{
    pthread_setname_np(pthread_self(), "towline-calls");
    PyGILState_Ensure();
    attaching = false;
    for (;;) {
        PyThreadState *thread = PyEval_SaveThread();
        sleep_until_needed();
        if (stopped)
            return NULL;
        PyEval_RestoreThread(thread);
        log_drain();
        tow_queue_run(queue);
    }
}

/* Returns an errno. */
static int start(void)
{
    pthread_t thread;
    wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0)
        return errno;
    tow_status status = tow_queue_create(&queue);
    int error = status == TOW_LIMIT_EXCEEDED ? EMFILE : ENOMEM;
    if (status == TOW_OK) {
        attaching = true;
        error = pthread_create(&thread, NULL, run, NULL);
        if (error == 0)
            return pthread_detach(thread);
        attaching = false;
    }
    tow_queue_destroy(queue);
    queue = NULL;
    close(wake_fd);
    wake_fd = -1;
    return error;
}

static int ensure_started(void)
{
    pthread_mutex_lock(&lock);
    int error = stopped ? ESHUTDOWN : 0;
    if (error == 0 && !queue)
        error = start();
    pthread_mutex_unlock(&lock);
    return error;
}

int callbacks_add(tow_op *op, tow_callback callback, void *context)
{
    int error = ensure_started();
    if (error == ESHUTDOWN) {
        PyErr_SetString(error_class(TOW_CLOSED),
                        "no callback runs once the interpreter is exiting");
        return -1;
    }
    if (error != 0) {
        PyErr_Format(error_class(TOW_LIMIT_EXCEEDED),
                     "cannot start the callback thread (%s): raise `ulimit -n` or `ulimit -u`",
                     strerror(error));
        return -1;
    }
    tow_status status = tow_op_on_done(op, queue, callback, context);
    if (status != TOW_OK)
        raise_status(status);
    return status == TOW_OK ? 0 : -1;
}

void callbacks_wake(void)
{
    if (ensure_started() == 0)
        eventfd_write(wake_fd, 1);
}

/* Python ends the threads that it knows of safely, but a new one must not arrive as it exits. */
void callbacks_stop(void)
{
    pthread_mutex_lock(&lock);
    stopped = true;
    pthread_mutex_unlock(&lock);
    while (attaching)
        WITHOUT_GIL(poll(NULL, 0, 1));
}

/* The parent's queue may have been in use at the fork, so it is left alone. */
void callbacks_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    if (queue)
        close(wake_fd);
    queue = NULL;
    wake_fd = -1;
    attaching = false;
}
