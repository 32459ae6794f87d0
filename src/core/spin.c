/* The spin: how long it lasts, and how it shares the core and the lock. */
#include "core/progress.h"

#include <sched.h>
#include <sys/resource.h>

#define BUDGET_MAX (50 * TOW_US)
/* A peer that is being woken, or is copying its share, answers within this. If both sides gave up
 * sooner, each would keep finding the other asleep. */
#define PATIENCE (250 * TOW_US)
/* After this long without work, the core is offered to others, and again as often. */
#define POLITE_AFTER (3 * TOW_US)
/* A yield that lasts this long gave the core to a thread that computes. */
#define TIME_SLICE TOW_MS
#define HARVEST_EVERY (50 * TOW_US)
#define HARVEST_EAGERLY_EVERY (4 * TOW_US)
#define SWEEP_EVERY TOW_MS

enum { TURNS_PER_CLOCK = 16, YIELDS_PER_VERDICT = 8, WARY_FOR_SLICES = 32 };

typedef struct spin {
    tow_engine *engine;
    tow_op *op;
    tow_habit *habit;
    uint64_t now, idle_at, yielded_at; /* 0 while not known. */
    unsigned found;                    /* Since the clock was last read. */
    bool polite;
} spin;

void tow_habit_learn(tow_habit *habit, uint64_t idle)
{
    habit->budget = idle < PATIENCE + BUDGET_MAX ? BUDGET_MAX : habit->budget / 2;
}

TOW_APART static void let_others_lock(tow_engine *engine)
{
    tow_engine_unlock(engine);
    for (int tries = 0; engine->contenders && tries < 64; tries++)
        sched_yield();
    tow_engine_lock(engine);
}

/* Only the kernel's count tells whether yields let others run: what a yield to nobody takes varies
 * too much between machines. */
static void count_yield(tow_habit *habit)
{
    static _Thread_local long yields, switches;
    struct rusage usage;
    if (++yields % YIELDS_PER_VERDICT || getrusage(RUSAGE_THREAD, &usage) != 0)
        return;
    habit->crowded = usage.ru_nivcsw - switches >= YIELDS_PER_VERDICT / 2;
    switches = usage.ru_nivcsw;
}

/* A sleeper is woken ahead of a thread that computes, where a yield waits out its time slice. One
 * such loss may be chance; after two that came close together, the habit keeps from yielding. */
static void note_lost_slice(tow_habit *habit, uint64_t start, uint64_t end)
{
    uint64_t lost = TOW_MIN(end - start, 10 * TIME_SLICE);
    if (start < TOW_MAX(habit->robbed_at, habit->wary_until) + (2 * lost))
        habit->wary_until = end + (WARY_FOR_SLICES * lost);
    habit->robbed_at = end;
}

TOW_APART static void yield_core(spin *s)
{
    uint64_t start = s->now;
    tow_engine_unlock(s->engine);
    sched_yield();
    s->now = s->yielded_at = tow_now();
    tow_engine_lock(s->engine);
    count_yield(s->habit);
    if (s->now - start > TIME_SLICE)
        note_lost_slice(s->habit, start, s->now);
}

static bool owes_yield(const spin *s)
{
    if (s->now < s->habit->wary_until)
        return false;
    return s->habit->crowded || (s->polite && s->now - s->yielded_at > POLITE_AFTER);
}

/* The lead sleeper alone may harvest, or its wake-up could be taken from it. */
TOW_APART static void look_around(spin *s)
{
    tow_engine *engine = s->engine;
    bool eager = s->polite && !(s->op && s->op->party && s->op->party->poller);
    uint64_t every = eager ? HARVEST_EAGERLY_EVERY : HARVEST_EVERY;
    if (!engine->lead && (s->now - engine->harvested_at > every || tow_list_empty(&engine->hot))) {
        engine->harvested_at = s->now;
        if (tow_engine_harvest(engine, 0, NULL) && !tow_list_empty(&engine->hot))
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
    uint64_t idle = s->now - s->idle_at, budget = s->habit->budget;
    if ((s->found & TOW_EXPECTING) || ((s->found & TOW_ROUSING) && budget == BUDGET_MAX))
        budget = PATIENCE;
    if (s->now < s->habit->wary_until)
        budget = TOW_MIN(budget, POLITE_AFTER);
    s->polite = idle > POLITE_AFTER;
    return (s->found & TOW_WORKED) || idle < budget;
}

static bool wanted(const spin *s)
{
    if (s->op)
        return tow_op_pending(s->op);
    return !s->engine->spinners && !s->engine->lead && !s->engine->background.stopping;
}

static unsigned take_turn(spin *s)
{
    tow_engine *engine = s->engine;
    engine->awaited = s->op;
    unsigned found = tow_engine_poll(engine);
    engine->awaited = NULL;
    if (s->op && !(found & TOW_COPIED)) {
        unsigned activity = atomic_load_explicit(&engine->activity, memory_order_relaxed);
        atomic_store_explicit(&engine->activity, activity + 1, memory_order_relaxed);
    }
    s->found |= found;
    return found;
}

void tow_drive(tow_engine *engine, tow_op *op, tow_habit *habit, uint64_t allowed,
               uint64_t *deadline)
{
    spin s = {.engine = engine, .op = op, .habit = habit};
    while (wanted(&s)) {
        unsigned found = take_turn(&s);
        bool slow = (found & TOW_COPIED) || (!(found & TOW_WORKED) && (s.polite || habit->crowded));
        /* The count runs across waits, so that a run of quick ones still serves the sources. */
        bool due = ++engine->turns % TURNS_PER_CLOCK == 0;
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
        tow_habit_learn(habit, s.idle_at ? s.now - s.idle_at : 0);
}

void tow_drive_once(tow_op *op)
{
    spin s = {.engine = op->engine, .op = op, .now = tow_now(), .polite = true};
    take_turn(&s);
    look_around(&s);
}
