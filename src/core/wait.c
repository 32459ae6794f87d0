/* Users' threads as drivers: polling, spinning and sleeping for an op. */
#include "core/progress.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct tow_sleeper {
    tow_watch watch;
    tow_list link;
    pthread_t thread;
    _Atomic uint32_t woken;
} tow_sleeper;

static void wake_follower(tow_sleeper *sleeper)
{
    sleeper->woken = 1;
    syscall(SYS_futex, &sleeper->woken, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void wake_sleeper(tow_watch *watch, tow_op *op)
{
    tow_sleeper *sleeper = TOW_CONTAINER_OF(watch, tow_sleeper, watch);
    if (sleeper != op->engine->lead)
        wake_follower(sleeper);
    else if (!pthread_equal(sleeper->thread, pthread_self()))
        tow_engine_wake(op->engine);
}

/* These two return whether a signal cut the sleep short. */
static bool lead(tow_engine *engine, tow_sleeper *sleeper, uint64_t left)
{
    bool interrupted = false;
    /* A task that ran on the way to sleep could end the op, and nobody would wake us. */
    if (!tow_list_empty(&engine->tasks) || !tow_engine_arm(engine))
        return false;
    engine->lead = sleeper;
    tow_engine_poll_events(engine, (int)TOW_MIN((left + TOW_MS - 1) / TOW_MS, INT_MAX),
                           &interrupted);
    engine->lead = NULL;
    engine->events_polled_at = tow_now();
    return interrupted;
}

static bool follow(tow_engine *engine, tow_sleeper *sleeper, uint64_t left)
{
    struct timespec timeout = tow_timespec(left);
    tow_list_append(&engine->followers, &sleeper->link);
    tow_engine_unlock(engine);
    long result = syscall(SYS_futex, &sleeper->woken, FUTEX_WAIT_PRIVATE, 0, &timeout, NULL, 0);
    bool interrupted = result != 0 && errno == EINTR;
    tow_engine_lock(engine);
    tow_list_remove(&sleeper->link);
    return interrupted;
}

TOW_NOINLINE static bool sleep_for(tow_op *op, uint64_t left)
{
    tow_engine *engine = op->engine;
    tow_sleeper sleeper = {.watch.ended = wake_sleeper, .thread = pthread_self()};
    tow_list_append(&op->watches, &sleeper.watch.link);
    engine->spinners--;
    bool interrupted = engine->lead ? follow(engine, &sleeper, left) : lead(engine, &sleeper, left);
    engine->spinners++;
    tow_list_remove(&sleeper.watch.link);
    return interrupted;
}

static void arrive(tow_op *op)
{
    tow_engine *engine = op->engine;
    tow_engine_lock(engine);
    engine->spinners++;
    tow_engine_disarm_deferred(engine);
    if (engine->background.watching || !engine->background.ticking)
        tow_background_step_back(engine);
    if (tow_op_pending(op) && op->peer_info && op->peer_info->poller)
        tow_poller_disarm(engine, op->peer_info->poller);
}

static tow_status depart(tow_op *op)
{
    tow_engine *engine = op->engine;
    engine->spinners--;
    if (!engine->lead && !tow_list_empty(&engine->followers))
        wake_follower(TOW_CONTAINER_OF(engine->followers.next, tow_sleeper, link));
    if (!engine->background.ticking)
        tow_background_step_back(engine);
    tow_engine_unlock(engine);
    return tow_op_status(op);
}

TOW_HOT tow_status tow_op_wait_for(tow_op *op, double seconds)
{
    tow_status status = tow_op_status(op);
    if (status != TOW_PENDING)
        return status;
    tow_engine *engine = op->engine;
    uint64_t allowed = tow_from_seconds(seconds), deadline = 0;
    arrive(op);
    for (;;) {
        tow_drive(engine, op, &engine->spin_state, allowed, &deadline);
        if (!tow_op_pending(op))
            break;
        uint64_t now = tow_now();
        if (now >= deadline || sleep_for(op, deadline - now))
            break;
    }
    return depart(op);
}

tow_status tow_op_wait(tow_op *op)
{
    tow_status status;
    do
        status = tow_op_wait_for(op, TOW_FOREVER);
    while (status == TOW_PENDING);
    return status;
}

tow_status tow_op_spin(tow_op *op, double seconds)
{
    tow_status status = tow_op_status(op);
    if (status != TOW_PENDING)
        return status;
    tow_engine *engine = op->engine;
    uint64_t deadline = 0;
    arrive(op);
    /* A peer in this process may need this very thread's event loop in order to answer. */
    tow_spin_state impatient = {0};
    bool nearby = tow_op_pending(op) && op->peer_info && op->peer_info->same_process;
    tow_drive(engine, op, nearby ? &impatient : &engine->spin_state, tow_from_seconds(seconds),
              &deadline);
    return depart(op);
}

void tow_engine_catch_up(tow_engine *engine, const tow_peer_info *peer_info)
{
    if (peer_info && peer_info->poller)
        tow_poller_disarm(engine, peer_info->poller);
    tow_engine_disarm_deferred(engine);
    if (!engine->lead)
        tow_engine_poll_events(engine, 0, NULL);
    tow_engine_poll(engine);
}

tow_status tow_op_poll(tow_op *op)
{
    tow_status status = tow_op_status(op);
    if (status != TOW_PENDING)
        return status;
    arrive(op);
    tow_drive_once(op);
    return depart(op);
}
