/* The spin: how long it lasts, and how it shares the core and the lock. */
#include "core/io.h"
#include "core/progress.h"

#include <sched.h>
#include <sys/resource.h>

#define BUDGET_MAX (50 * TOW_US)
/* A peer that is being woken, or is copying its share, answers within this. If both sides gave up
 * sooner, each would keep finding the other asleep. */
#define BUDGET_EXPECTING (250 * TOW_US)
/* After this long without work, the core is offered to others, and again as often. */
#define YIELDING_AFTER (3 * TOW_US)
/* A yield that lasts this long gave the core to a thread that computes. */
#define TIME_SLICE TOW_MS
#define POLL_EVENTS_EVERY (50 * TOW_US)
#define POLL_EVENTS_EAGERLY_EVERY (4 * TOW_US)
#define SWEEP_EVERY TOW_MS

enum { ITERATIONS_PER_CLOCK = 16, YIELDS_PER_SAMPLE = 8, NO_YIELD_FOR_SLICES = 32 };

typedef struct spin {
    tow_engine *engine;
    tow_op *op;
    tow_spin_state *spin_state;
    uint64_t now, idle_at, yielded_at; /* 0 while not known. */
    unsigned found;                    /* Since the clock was last read. */
    bool yielding;
} spin;

void tow_spin_state_learn(tow_spin_state *spin_state, uint64_t idle)
{
    spin_state->budget = idle < BUDGET_EXPECTING + BUDGET_MAX ? BUDGET_MAX : spin_state->budget / 2;
}

TOW_NOINLINE static void let_others_lock(tow_engine *engine)
{
    tow_engine_unlock(engine);
    for (int tries = 0; engine->contenders && tries < 64; tries++)
        sched_yield();
    tow_engine_lock(engine);
}

/* Only the kernel's count tells whether yields let others run: what a yield to nobody takes varies
 * too much between machines. */
static void count_yield(tow_spin_state *spin_state)
{
    static _Thread_local long yields, switches;
    struct rusage usage;
    if (++yields % YIELDS_PER_SAMPLE || getrusage(RUSAGE_THREAD, &usage) != 0)
        return;
    spin_state->core_shared = usage.ru_nivcsw - switches >= YIELDS_PER_SAMPLE / 2;
    switches = usage.ru_nivcsw;
}

/* A sleeper is woken ahead of a thread that computes, where a yield waits out its time slice. One
 * such loss may be chance; after two that came close together, `no_yield_until` stops the yields.
 */
static void note_lost_slice(tow_spin_state *spin_state, uint64_t start, uint64_t end)
{
    uint64_t lost = TOW_MIN(end - start, 10 * TIME_SLICE);
    if (start < TOW_MAX(spin_state->slice_lost_at, spin_state->no_yield_until) + (2 * lost))
        spin_state->no_yield_until = end + (NO_YIELD_FOR_SLICES * lost);
    spin_state->slice_lost_at = end;
}

TOW_NOINLINE static void yield_core(spin *s)
{
    uint64_t start = s->now;
    tow_engine_unlock(s->engine);
    sched_yield();
    s->now = s->yielded_at = tow_now();
    tow_engine_lock(s->engine);
    count_yield(s->spin_state);
    if (s->now - start > TIME_SLICE)
        note_lost_slice(s->spin_state, start, s->now);
}

static bool owes_yield(const spin *s)
{
    if (s->now < s->spin_state->no_yield_until)
        return false;
    return s->spin_state->core_shared || (s->yielding && s->now - s->yielded_at > YIELDING_AFTER);
}

/* While the lead sleeps, no other thread may poll the epoll set: it could take the lead's wake-up.
 */
TOW_NOINLINE static void look_around(spin *s)
{
    tow_engine *engine = s->engine;
    bool eager = s->yielding && !(s->op && s->op->peer_info && s->op->peer_info->poller);
    uint64_t every = eager ? POLL_EVENTS_EAGERLY_EVERY : POLL_EVENTS_EVERY;
    if (!engine->lead &&
        (s->now - engine->events_polled_at > every || tow_list_empty(&engine->polling))) {
        engine->events_polled_at = s->now;
        if (tow_engine_poll_events(engine, 0, NULL) && !tow_list_empty(&engine->polling))
            s->found |= tow_engine_poll(engine);
    }
    if (s->now - engine->swept_at > SWEEP_EVERY) {
        engine->swept_at = s->now;
        tow_engine_sweep(engine);
    }
}

static bool worth_going_on(spin *s)
{
    if (!s->idle_at || (s->found & TOW_WORKED))
        s->idle_at = s->now;
    uint64_t idle = s->now - s->idle_at, budget = s->spin_state->budget;
    if ((s->found & TOW_EXPECTING) || ((s->found & TOW_PEER_WOKEN) && budget == BUDGET_MAX))
        budget = BUDGET_EXPECTING;
    if (s->now < s->spin_state->no_yield_until)
        budget = TOW_MIN(budget, YIELDING_AFTER);
    s->yielding = idle > YIELDING_AFTER;
    return (s->found & TOW_WORKED) || idle < budget;
}

static bool wanted(const spin *s)
{
    if (s->op)
        return tow_op_pending(s->op);
    return !s->engine->spinners && !s->engine->lead && !s->engine->background.stopping;
}

static unsigned take_iteration(spin *s)
{
    tow_engine *engine = s->engine;
    engine->awaited = s->op;
    unsigned found = tow_engine_poll(engine);
    engine->awaited = NULL;
    if (tow_io_queued(engine) && wanted(s)) {
        tow_io_run_next(engine);
        found |= TOW_WORKED | TOW_COPIED;
    }
    if (s->op && !(found & TOW_COPIED)) {
        unsigned activity = atomic_load_explicit(&engine->activity, memory_order_relaxed);
        atomic_store_explicit(&engine->activity, activity + 1, memory_order_relaxed);
    }
    s->found |= found;
    return found;
}

void tow_drive(tow_engine *engine, tow_op *op, tow_spin_state *spin_state, uint64_t allowed,
               uint64_t *deadline)
{
    spin s = {.engine = engine, .op = op, .spin_state = spin_state};
    while (wanted(&s)) {
        unsigned found = take_iteration(&s);
        bool slow = (found & TOW_COPIED) ||
                    (!(found & TOW_WORKED) && (s.yielding || spin_state->core_shared));
        /* The count runs across waits, so that a run of quick ones still serves the sources. */
        bool due = ++engine->iterations % ITERATIONS_PER_CLOCK == 0;
        if (due || slow) {
            s.now = tow_now();
            look_around(&s);
            if (!wanted(&s))
                break;
            if (!*deadline)
                *deadline = s.now + allowed;
            if (!worth_going_on(&s) || s.now >= *deadline) {
                if (op)
                    op->idle_at = s.idle_at;
                if (!tow_list_empty(&engine->tasks))
                    let_others_lock(engine);
                return;
            }
            if (!(s.found & TOW_WORKED) && owes_yield(&s))
                yield_core(&s);
            s.found = TOW_IDLE;
        } else if (!found) {
            tow_relax();
        }
        if (atomic_load_explicit(&engine->contenders, memory_order_relaxed) ||
            (!tow_list_empty(&engine->tasks) && wanted(&s)))
            let_others_lock(engine);
    }
    if (op)
        tow_spin_state_learn(spin_state, s.idle_at ? s.now - s.idle_at : 0);
}

void tow_drive_once(tow_op *op)
{
    spin s = {.engine = op->engine, .op = op, .now = tow_now(), .yielding = true};
    take_iteration(&s);
    look_around(&s);
}
