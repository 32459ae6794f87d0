/* The engine under a node: its lock, descriptors, timers and pollers.
 *
 * One lock guards everything that belongs to a node. Internal functions expect it to be held
 * unless they say otherwise. No thread holds two engines' locks, and no user's code runs under one:
 * such work is a task, which runs when the lock is next released.
 *
 * Work comes from three places.
 * - A source is a descriptor in the engine's epoll set.
 * - A timer is a deadline. The earliest is on a timerfd, which is a source.
 * - A poller is something that is quicker to look at than to be told about: a ring, a UCX worker.
 *   While it is `polling`, every iteration polls it. Once armed, a source fires when it has work.
 *
 * So a thread may sleep on the epoll set if and only if every poller is armed. If one is disarmed
 * while a thread sleeps, releasing the lock arms it again or wakes that thread. */
#ifndef TOW_CORE_ENGINE_H
#define TOW_CORE_ENGINE_H

#include "core/assert.h"
#include "core/clock.h"
#include "core/list.h"
#include "core/lock.h"
#include "core/pool.h"
#include "core/process.h"
#include "core/status.h"

#include <stdatomic.h>
#include <towline/log.h>

typedef struct tow_engine tow_engine;

typedef struct tow_task {
    tow_list link;
    void (*run)(struct tow_task *task);
} tow_task;

/* `ready` may be called when nothing is. */
typedef struct tow_source {
    int fd;
    void (*ready)(struct tow_source *source);
} tow_source;

/* A node of a pairing heap. All zero is a stopped timer. */
typedef struct tow_timer {
    struct tow_timer *child, *next, *prev;
    uint64_t due;
    void (*fire)(struct tow_timer *timer);
} tow_timer;

/* What a poll found, as bits. */
enum {
    TOW_IDLE = 0,
    TOW_WORKED = 1 << 0,
    TOW_COPIED = 1 << 1,     /* Bulk data moved, and more may be waiting. */
    TOW_EXPECTING = 1 << 2,  /* A transfer is under way or due; it is the peer's move. */
    TOW_PEER_WOKEN = 1 << 3, /* The peer had to be woken, so its answer will be late. */
};

typedef struct tow_poller {
    tow_list link;
    bool polling, used;
    bool deferred;                               /* It is in the engine's `deferred` list. */
    unsigned (*poll)(struct tow_poller *poller); /* May remove this poller, and no other. */
    bool (*arm)(struct tow_poller *poller);      /* False if there is work. Calls nothing above. */
    void (*disarm)(struct tow_poller *poller);   /* Optional. */
} tow_poller;

/* What a spinning thread has learnt from its last waits. */
typedef struct tow_spin_state {
    uint64_t budget;         /* How long to spin with nothing to do. */
    bool core_shared;        /* The peer seems to need this core. */
    uint64_t slice_lost_at;  /* When a yield last lost a time slice. */
    uint64_t no_yield_until; /* Till then, it sleeps where it would have yielded. */
} tow_spin_state;

typedef struct tow_background {
    pthread_t thread;
    int epoll, timer_fd;
    uint64_t rings_at; /* Its timerfd expires no sooner. */
    bool stopping;
    bool watching; /* The engine's epoll set wakes it. */
    bool ticking;  /* It will look, within a tick, whether anyone still drives. */
    tow_spin_state spin_state;
} tow_background;

enum { TOW_IO_THREADS_MAX = 4 };

/* See io.h. */
typedef struct tow_io_queue {
    tow_list queue;
    tow_poller poller;
    unsigned unfinished; /* Requests that are queued or running. */
    unsigned thread_count, thread_limit, idle_threads;
    bool stopping;
    _Atomic uint32_t wake_ups; /* A futex, on which idle threads sleep. */
    pthread_t threads[TOW_IO_THREADS_MAX];
} tow_io_queue;

/* Told of each op as it ends. */
typedef struct tow_tracer {
    void (*record)(struct tow_tracer *tracer, const tow_op *op, tow_status status);
} tow_tracer;

struct tow_engine {
    tow_lock lock;
    _Atomic unsigned contenders; /* Threads that want the lock, which a spinner then gives up. */
    unsigned generation;
    size_t references;
    tow_list tasks, polling;
    tow_list
        deferred; /* Armed pollers that the next driver disarms: see tow_poller_disarm_soon(). */

    unsigned spinners;         /* Users' threads that are driving now. */
    struct tow_sleeper *lead;  /* The one that sleeps on the epoll set. */
    tow_list followers;        /* Those that sleep until their op ends or the lead leaves. */
    const tow_op *awaited;     /* The op that the driving thread waits for. */
    _Atomic unsigned activity; /* Changes while users' threads keep up with the work. */
    unsigned iterations;
    uint64_t events_polled_at, swept_at;
    tow_spin_state spin_state;

    tow_pool op_pool;
    tow_list ops;       /* Pending, oldest first. */
    size_t watchers;    /* Callbacks that wait for an op. */
    tow_tracer *tracer; /* Or NULL. */
    clockid_t op_clock; /* It is coarse, and so cheap, unless there is a tracer. */

    int epoll;
    tow_source waker, timer_fd;
    tow_source **sources; /* By descriptor, so that a stale event finds nothing. */
    size_t source_capacity;
    tow_timer *timers;
    uint64_t timer_fd_at;

    tow_background background;
    tow_io_queue io;
    tow_task destroy;
};

/* Takes no lock. `destroy` runs, unlocked, after the last reference has gone; it calls
 * tow_engine_free(), as does the caller if this fails. The first reference is the caller's. */
tow_status tow_engine_init(tow_engine *engine, void (*destroy)(tow_task *task));
void tow_engine_free(tow_engine *engine);

/* For the entry points of layers, but for those that every small message passes. It cannot tell
 * which thread has the lock. */
#define TOW_ASSERT_LOCKED(engine) TOW_ASSERT(atomic_load(&(engine)->lock) != TOW_LOCK_FREE)

static inline void tow_engine_defer(tow_engine *engine, tow_task *task, void (*run)(tow_task *))
{
    task->run = run;
    tow_list_append(&engine->tasks, &task->link);
}

static inline void tow_engine_retain(tow_engine *engine)
{
    engine->references++;
}

static inline void tow_engine_release(tow_engine *engine)
{
    if (--engine->references == 0)
        tow_list_append(&engine->tasks, &engine->destroy.link);
}

static inline bool tow_engine_inherited(const tow_engine *engine)
{
    return engine->generation != tow_generation;
}

static inline void tow_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void tow_engine_contend(tow_engine *engine);
void tow_engine_unlock_slow(tow_engine *engine);

static inline void tow_engine_lock(tow_engine *engine)
{
    if (!tow_lock_try(&engine->lock))
        tow_engine_contend(engine);
}

static inline bool tow_engine_slept_on(const tow_engine *engine)
{
    return engine->lead || engine->background.watching;
}

static inline void tow_engine_unlock(tow_engine *engine)
{
    if (tow_list_empty(&engine->tasks) && !tow_engine_slept_on(engine))
        tow_lock_release(&engine->lock);
    else
        tow_engine_unlock_slow(engine);
}

#define TOW_INHERITED_TEXT                                                                         \
    "this object belongs to the process that forked this one: make a new node here"

/* Takes the lock for a public function, unless a fork has left it in an unknown state. */
static inline tow_status tow_engine_enter(tow_engine *engine)
{
    if (tow_engine_inherited(engine))
        return tow_fail(TOW_CLOSED, TOW_INHERITED_TEXT);
    tow_engine_lock(engine);
    return TOW_OK;
}

/* Wakes whoever sleeps on the epoll set. */
void tow_engine_wake(tow_engine *engine);

/* `events` are epoll's; calling again changes them. A source is stopped before its descriptor is
 * closed; stopping one that is not watched does nothing. */
tow_status tow_source_watch(tow_engine *engine, tow_source *source, uint32_t events);
void tow_source_stop(tow_engine *engine, tow_source *source);

/* Serves the sources that are ready, and returns whether any was. A `timeout` other than 0 sleeps
 * for them with the lock released; `*interrupted` then tells of a signal. */
bool tow_engine_poll_events(tow_engine *engine, int timeout_ms, bool *interrupted);

void tow_timer_start(tow_engine *engine, tow_timer *timer, uint64_t delay,
                     void (*fire)(tow_timer *));
void tow_timer_stop(tow_engine *engine, tow_timer *timer);
void tow_timers_expire(tow_source *timer_fd);

static inline void tow_poller_disarm(tow_engine *engine, tow_poller *poller)
{
    poller->used = true;
    if (poller->polling)
        return;
    if (poller->deferred)
        tow_list_remove(&poller->link);
    poller->polling = true;
    poller->deferred = false;
    tow_list_append(&engine->polling, &poller->link);
    if (poller->disarm)
        poller->disarm(poller);
}

static inline void tow_engine_disarm_deferred(tow_engine *engine)
{
    while (!tow_list_empty(&engine->deferred))
        tow_poller_disarm(engine, TOW_CONTAINER_OF(engine->deferred.next, tow_poller, link));
}

static inline void tow_poller_remove(tow_poller *poller)
{
    if (poller->polling)
        tow_list_remove(&poller->link);
    poller->polling = false;
}

/* Polls each poller that is not armed, once. */
unsigned tow_engine_poll(tow_engine *engine);

/* Arms every poller that allows it, and returns whether all did. */
bool tow_engine_arm(tow_engine *engine);

/* Arms the pollers that had no work since the last sweep, so that idle peers cost nothing. */
void tow_engine_sweep(tow_engine *engine);

void tow_log(tow_engine *engine, tow_log_level level, const char *format, ...) TOW_PRINTF(3);

/* Has records of `level` and above written to standard error too, for the whole process. 0 ends
 * that. */
void tow_log_set_echo(int level);
const char *tow_log_level_name(tow_log_level level);

/* Writes to standard error, whatever the log's handler and level are. */
void tow_print_error(const char *text);

#endif
