/* The callback threads: they run on_done() functions, free the buffers of dropped ops, and pass on
 * the library's log records, so that the background thread never needs the GIL.
 *
 * 1. Only one thread, the leader, starts callbacks: one at a time, in the order their ops ended.
 * 2. A monitor thread watches it. When a callback has stalled and other work is ready, the monitor
 *    starts a new leader. The old one ends when its callback returns.
 * 3. The monitor counts a tick against a callback only after it has had the GIL itself, so a third
 *    thread that keeps the GIL does not make a callback look stalled. Nor does the lack of a core.
 * 4. The GIL guards whatever is not atomic, except that `lock` guards starting and stopping.
 *
 * The threads start when first needed, from any thread, and are like daemon threads of Python's. */
#include "ext.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

enum {
    MAX_THREADS = 256,
    TICK_MILLISECONDS = 10,
    BLOCKED_TICKS =
        5, /* A callback has stalled after this many ticks in which it used hardly any CPU time, */
    BUSY_TICKS = 100, /* or after this many ticks in all, since it may be polling. */
};

#define BLOCKED_CPU_SECONDS 2e-3 /* In one tick. */

typedef struct Callback {
    struct Callback *next;
    tow_op *op;
    tow_callback function;
    void *context;
} Callback;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sigset_t program_signals;
static atomic_bool stopped;

static struct Pool {
    tow_queue *queue;       /* NULL until the monitor has started. */
    int log_fd, monitor_fd; /* They wake the leader and the monitor. */
    atomic_int attaching;   /* Threads that the interpreter does not know yet. */
    Callback *first, *last; /* The callbacks whose ops have ended. */
    atomic_int threads;     /* How many there are, not counting the monitor. */
    const void *leader;     /* The `identity` of that thread. */
    clockid_t leader_clock;
    _Atomic pid_t leader_tid;
    atomic_uint started;      /* How many callbacks have started. */
    atomic_bool running;      /* The leader is in a callback. */
    atomic_bool stalled;      /* Later callbacks may start before that one returns. */
    atomic_bool monitor_idle; /* The monitor is not ticking, and must be woken. */
    bool logging, logs_waiting, warned;
} pool;

/* Its address tells the threads apart, and it is true on those that run callbacks. */
static _Thread_local bool identity;

void callbacks_init(void)
{
    pthread_sigmask(SIG_SETMASK, NULL, &program_signals);
}

bool callbacks_stopped(void)
{
    return stopped;
}

bool callbacks_run_here(void)
{
    return pool.threads > 0 && identity;
}

static bool leads(void)
{
    return pool.leader == &identity;
}

static void wake_monitor(void)
{
    if (pool.monitor_idle && atomic_exchange(&pool.monitor_idle, false))
        eventfd_write(pool.monitor_fd, 1);
}

void callbacks_let_others_run(void)
{
    if (leads() && !atomic_exchange(&pool.stalled, true))
        eventfd_write(pool.monitor_fd, 1);
}

static void block_signals(void)
{
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
}

/* Returns an errno. */
static int start_thread(void *(*function)(void *))
{
    pthread_t thread;
    pool.attaching++;
    int error = pthread_create(&thread, NULL, function, NULL);
    if (error == 0)
        return pthread_detach(thread);
    pool.attaching--;
    return error;
}

/* The leader */

static void run_watched(tow_callback function, tow_op *op, void *context)
{
    pool.started++;
    pool.running = true;
    wake_monitor();
    function(op, context);
    if (leads())
        pool.running = pool.stalled = false;
}

/* A handler of the logger may stall too. Records then wait for it, so that they keep their order.
 */
static void pass_on_records(tow_op *op UNUSED, void *context UNUSED)
{
    pool.logging = true;
    while (pool.logs_waiting) {
        pool.logs_waiting = false;
        log_drain();
    }
    pool.logging = false;
}

static void enqueue(tow_op *op UNUSED, void *context)
{
    Callback *callback = context;
    *(pool.first ? &pool.last->next : &pool.first) = callback;
    pool.last = callback;
}

static void run_ready(void)
{
    while (leads() && pool.first) {
        Callback callback = *pool.first;
        PyMem_Free(pool.first);
        pool.first = callback.next;
        run_watched(callback.function, callback.op, callback.context);
    }
}

/* Signals are blocked in the sleep, since the program may count on getting them itself, but not in
 * callbacks, whose subprocesses would inherit that. Returns whether there are log records. */
static bool sleep_until_needed(bool needed)
{
    block_signals();
    struct pollfd sources[] = {{pool.log_fd, POLLIN, 0}, {tow_queue_fd(pool.queue), POLLIN, 0}};
    eventfd_t count;
    bool records = poll(sources, 2, needed ? 0 : -1) > 0 && sources[0].revents &&
                   eventfd_read(pool.log_fd, &count) == 0;
    pthread_sigmask(SIG_SETMASK, &program_signals, NULL);
    return records;
}

static void *lead(void *unused UNUSED)
{
    pthread_setname_np(pthread_self(), "towline-calls");
    PyGILState_STATE state = PyGILState_Ensure();
    pool.attaching--;
    identity = true;
    pool.leader = &identity;
    pthread_getcpuclockid(pthread_self(), &pool.leader_clock);
    pool.leader_tid = gettid();
    while (leads()) {
        bool needed = pool.first != NULL;
        PyThreadState *thread = PyEval_SaveThread();
        bool records = sleep_until_needed(needed);
        if (stopped)
            return NULL;
        PyEval_RestoreThread(thread);
        tow_queue_run(pool.queue);
        pool.logs_waiting |= records;
        if (pool.logs_waiting && !pool.logging)
            run_watched(pass_on_records, NULL, NULL);
        run_ready();
    }
    if (identity) /* A callback may have forked. */
        pool.threads--;
    PyGILState_Release(state);
    return NULL;
}

/* The monitor */

/* What the monitor has seen of the leader's callback. */
typedef struct Samples {
    unsigned started;
    int ticks, blocked_ticks;
    double cpu_seconds;
} Samples;

/* Whether the leader runs or waits for a core. With the GIL taken from it, it would do neither. */
static bool leader_is_runnable(void)
{
    char path[64], state = 0;
    PyOS_snprintf(path, sizeof path, "/proc/self/task/%d/stat", pool.leader_tid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool known = fscanf(file, "%*s (%*[^)]) %c", &state) == 1;
    fclose(file);
    return known && state == 'R';
}

static void count_tick(Samples *samples)
{
    struct timespec time = {0};
    clock_gettime(pool.leader_clock, &time);
    double cpu_seconds = (double)time.tv_sec + ((double)time.tv_nsec * 1e-9);
    bool blocked = samples->ticks++ > 0 && cpu_seconds - samples->cpu_seconds < BLOCKED_CPU_SECONDS;
    samples->cpu_seconds = cpu_seconds;
    samples->blocked_ticks = blocked ? samples->blocked_ticks + 1 : 0;
    if (samples->blocked_ticks >= BLOCKED_TICKS || samples->ticks >= BUSY_TICKS)
        pool.stalled = true;
}

/* It goes to standard error: the logger's handlers could stall the monitor too. */
static void warn_once(const char *cause)
{
    if (!pool.warned)
        fprintf(stderr,
                "towline: %d callbacks are waiting and no further one can start (%s), so the "
                "others run when one of those returns. Wait on a thread of your own, or use an "
                "async handler\n",
                pool.threads, cause);
    pool.warned = true;
}

static void replace_leader(void)
{
    if (pool.threads >= MAX_THREADS) {
        warn_once("that is the limit");
        return;
    }
    int error = start_thread(lead);
    if (error != 0) {
        warn_once(strerror(error));
        return;
    }
    pool.threads++;
    pool.leader = NULL;
    pool.running = pool.stalled = false;
}

/* Sleeps until the monitor is woken or the time is up, or with `for_work` until work comes. */
static void sleep_until_woken(int milliseconds, bool for_work)
{
    struct pollfd sources[] = {{pool.monitor_fd, POLLIN, 0},
                               {pool.log_fd, POLLIN, 0},
                               {tow_queue_fd(pool.queue), POLLIN, 0}};
    eventfd_t count;
    if (poll(sources, for_work ? 3 : 1, milliseconds) > 0 && sources[0].revents)
        eventfd_read(pool.monitor_fd, &count);
}

/* Sleeps without ticking, unless a callback has started since the monitor last looked. */
static void sleep_while_idle(const Samples *samples, bool for_work)
{
    pool.monitor_idle = true;
    if (pool.started == samples->started)
        sleep_until_woken(-1, for_work);
    pool.monitor_idle = false;
}

static bool work_is_ready(void)
{
    struct pollfd sources[] = {{pool.log_fd, POLLIN, 0}, {tow_queue_fd(pool.queue), POLLIN, 0}};
    return pool.first || poll(sources, 2, 0) > 0;
}

/* Returns whether the callback has stalled and there is nothing else to run. */
static bool inspect(Samples *samples)
{
    if (!pool.running || pool.started != samples->started)
        return false;
    count_tick(samples);
    if (!pool.stalled)
        return false;
    if (!work_is_ready())
        return true;
    replace_leader();
    return false;
}

static void *monitor(void *unused UNUSED)
{
    pthread_setname_np(pthread_self(), "towline-monitor");
    block_signals();
    PyGILState_Ensure();
    pool.attaching--;
    PyThreadState *thread = PyEval_SaveThread();
    for (Samples samples = {0}; !stopped;) {
        unsigned started = pool.started;
        bool same = started == samples.started, idle = same && !pool.running, alone = false;
        if (!same)
            samples = (Samples){.started = started};
        if (samples.blocked_ticks == BLOCKED_TICKS - 1 && leader_is_runnable())
            samples.blocked_ticks = 0;
        if (!idle && (same || pool.stalled)) {
            PyEval_RestoreThread(thread);
            alone = !stopped && inspect(&samples);
            PyEval_SaveThread();
        }
        if (idle || alone)
            sleep_while_idle(&samples, alone);
        else
            sleep_until_woken(TICK_MILLISECONDS, false);
    }
    return NULL;
}

/* Starting and stopping */

/* These return an errno. */
static int start_monitor(void)
{
    int error = 0;
    pool.log_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pool.log_fd < 0)
        return errno;
    pool.monitor_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (pool.monitor_fd < 0) {
        error = errno;
        goto close_log;
    }
    tow_status status = tow_queue_create(&pool.queue);
    if (status != TOW_OK) {
        error = status == TOW_LIMIT_EXCEEDED ? EMFILE : ENOMEM;
        goto close_monitor;
    }
    error = start_thread(monitor);
    if (error == 0)
        return 0;
    tow_queue_destroy(pool.queue);
    pool.queue = NULL;
close_monitor:
    close(pool.monitor_fd);
close_log:
    close(pool.log_fd);
    return error;
}

static int start_first_leader(void)
{
    pool.threads = 1;
    int error = start_thread(lead);
    if (error != 0)
        pool.threads = 0;
    return error;
}

static int ensure_started(void)
{
    pthread_mutex_lock(&lock);
    int error = stopped ? ESHUTDOWN : 0;
    if (error == 0 && !pool.queue)
        error = start_monitor();
    if (error == 0 && pool.threads == 0)
        error = start_first_leader();
    pthread_mutex_unlock(&lock);
    return error;
}

int callbacks_add(tow_op *op, tow_callback function, void *context)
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
    Callback *callback = PyMem_Malloc(sizeof *callback);
    if (!callback) {
        PyErr_NoMemory();
        return -1;
    }
    *callback = (Callback){.op = op, .function = function, .context = context};
    tow_status status = tow_op_on_done(op, pool.queue, enqueue, callback);
    if (status == TOW_OK)
        return 0;
    PyMem_Free(callback);
    raise_status(status);
    return -1;
}

void callbacks_wake(void)
{
    if (ensure_started() == 0)
        eventfd_write(pool.log_fd, 1);
}

/* At exit, Python stops the threads that it knows safely. But no new thread may attach to the
 * interpreter by then. */
void callbacks_stop(void)
{
    pthread_mutex_lock(&lock);
    stopped = true;
    pthread_mutex_unlock(&lock);
    while (pool.attaching > 0)
        WITHOUT_GIL(poll(NULL, 0, 1));
}

/* The parent's queue may have been in use at the fork, so it is left alone. */
void callbacks_after_fork(void)
{
    pthread_mutex_init(&lock, NULL);
    if (pool.queue) {
        close(pool.log_fd);
        close(pool.monitor_fd);
    }
    pool = (struct Pool){0};
    identity = false;
}
