/* Timers live in a pairing heap, which needs no allocation. The timerfd is only ever moved earlier,
 * so that a run of ops with one timeout costs no system calls; it may ring for nothing. */
#include "core/engine.h"

#include <sys/timerfd.h>

static tow_timer *meld(tow_timer *a, tow_timer *b)
{
    if (!a || !b)
        return a ? a : b;
    tow_timer *top = b->due < a->due ? b : a, *under = top == a ? b : a;
    under->prev = top;
    under->next = top->child;
    if (top->child)
        top->child->prev = under;
    top->child = under;
    return top;
}

static tow_timer *detach_first(tow_timer **siblings)
{
    tow_timer *first = *siblings;
    if (first) {
        *siblings = first->next;
        first->next = first->prev = NULL;
    }
    return first;
}

static tow_timer *meld_siblings(tow_timer *siblings)
{
    tow_timer *pairs = NULL, *heap = NULL;
    while (siblings) {
        tow_timer *first = detach_first(&siblings);
        tow_timer *pair = meld(first, detach_first(&siblings));
        pair->next = pairs;
        pairs = pair;
    }
    while (pairs)
        heap = meld(heap, detach_first(&pairs));
    return heap;
}

/* Setting a timerfd also clears it; zero turns it off. */
static void set_timer_fd(tow_engine *engine, uint64_t due)
{
    struct itimerspec setting = {.it_value = tow_timespec(due == TOW_NEVER ? 0 : due)};
    timerfd_settime(engine->timer_fd.fd, TFD_TIMER_ABSTIME, &setting, NULL);
    engine->timer_fd_at = due;
}

void tow_timer_start(tow_engine *engine, tow_timer *timer, uint64_t delay,
                     void (*fire)(tow_timer *))
{
    tow_timer_stop(engine, timer);
    *timer = (tow_timer){.due = tow_now() + delay, .fire = fire};
    engine->timers = meld(engine->timers, timer);
    if (timer->due < engine->timer_fd_at)
        set_timer_fd(engine, timer->due);
}

void tow_timer_stop(tow_engine *engine, tow_timer *timer)
{
    if (!timer->due)
        return;
    if (timer == engine->timers)
        engine->timers = NULL;
    else if (timer->prev->child == timer)
        timer->prev->child = timer->next;
    else
        timer->prev->next = timer->next;
    if (timer->next)
        timer->next->prev = timer->prev;
    engine->timers = meld(engine->timers, meld_siblings(timer->child));
    timer->due = 0;
}

void tow_timers_expire(tow_source *timer_fd)
{
    tow_engine *engine = TOW_CONTAINER_OF(timer_fd, tow_engine, timer_fd);
    uint64_t now = tow_now();
    while (engine->timers && engine->timers->due <= now) {
        tow_timer *timer = engine->timers;
        tow_timer_stop(engine, timer);
        timer->fire(timer);
    }
    set_timer_fd(engine, engine->timers ? TOW_MIN(engine->timers->due, TOW_NEVER) : TOW_NEVER);
}
