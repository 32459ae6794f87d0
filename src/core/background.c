/* The thread that drives while the program computes. It sleeps on an epoll set of its own, which
 * holds its timerfd and the engine's set; turning the latter on and off hands the work over without
 * waking anyone. */
#include "core/io.h"
#include "core/progress.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#define LATELY (100 * TOW_MS)

enum { TICK_MS = 1 };

static void set_watching(tow_engine *engine, bool watching)
{
    tow_background *background = &engine->background;
    if (background->watching == watching)
        return;
    struct epoll_event event = {.events = watching ? EPOLLIN : 0, .data.fd = engine->epoll};
    epoll_ctl(background->epoll, EPOLL_CTL_MOD, engine->epoll, &event);
    background->watching = watching;
}

/* The timerfd is edge-triggered, so it is never read. */
static void ring_in(tow_background *background, uint64_t delay)
{
    struct itimerspec setting = {.it_value = tow_timespec(delay)};
    background->rings_at = tow_now() + delay;
    timerfd_settime(background->timer_fd, 0, &setting, NULL);
}

void tow_background_step_back(tow_engine *engine)
{
    set_watching(engine, false);
    if (!engine->background.ticking)
        ring_in(&engine->background, TICK_MS * TOW_MS);
    engine->background.ticking = true;
}

void tow_poller_disarm_soon(tow_engine *engine, tow_poller *poller, uint64_t delay)
{
    if (!poller->polling && !poller->deferred) {
        poller->deferred = true;
        tow_list_append(&engine->deferred, &poller->link);
    }
    /* To set the timer costs as much as to send a message, so one that fits is left alone. */
    uint64_t now = tow_now(), due = engine->background.rings_at;
    if (!engine->background.stopping && (due < now + delay / 2 || due > now + delay))
        ring_in(&engine->background, delay);
}

void tow_background_take_over(tow_engine *engine)
{
    if (!engine->spinners && !engine->lead)
        set_watching(engine, true);
}

bool tow_background_lacks_core(const tow_engine *engine)
{
    const tow_spin_state *spin_state = &engine->background.spin_state;
    return tow_now() < TOW_MAX(spin_state->slice_lost_at, spin_state->no_yield_until) + LATELY;
}

/* Ticks pass without the lock for as long as users' threads keep up. */
static void await_wake_up(tow_engine *engine)
{
    bool ticking = engine->background.ticking;
    struct epoll_event events[2];
    unsigned seen;
    tow_engine_unlock(engine);
    do
        seen = atomic_load_explicit(&engine->activity, memory_order_relaxed);
    while (epoll_wait(engine->background.epoll, events, 2, ticking ? TICK_MS : -1) == 0 &&
           seen != atomic_load_explicit(&engine->activity, memory_order_relaxed));
    tow_engine_lock(engine);
}

static bool left_alone(const tow_engine *engine)
{
    return !engine->spinners && !engine->lead && !engine->background.stopping;
}

static void serve(tow_engine *engine)
{
    tow_background *background = &engine->background;
    /* While this thread is awake, nobody needs to arm pollers or to wake it. */
    set_watching(engine, false);
    background->ticking = true;
    tow_engine_poll_events(engine, 0, NULL);
    do {
        uint64_t deadline = 0;
        tow_drive(engine, NULL, &background->spin_state, TOW_NEVER, &deadline);
    } while (left_alone(engine) && !tow_engine_arm(engine));
    tow_background_take_over(engine);
}

static void *run(void *argument)
{
    tow_engine *engine = argument;
    tow_background *background = &engine->background;
    pthread_setname_np(pthread_self(), "towline");
    tow_engine_lock(engine);
    while (!background->stopping) {
        tow_engine_disarm_deferred(engine);
        if (left_alone(engine))
            serve(engine);
        /* A lead sleeper starts the ticks again when it leaves. */
        background->ticking = !background->watching && !engine->lead;
        if (!background->stopping)
            await_wake_up(engine);
    }
    tow_io_shut_down(engine);
    tow_engine_unlock(engine);
    return NULL;
}

static bool add(int epoll, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.fd = fd};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

tow_status tow_background_start(tow_engine *engine)
{
    tow_background *background = &engine->background;
    background->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (background->epoll >= 0)
        background->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (background->timer_fd < 0 ||
        !add(background->epoll, background->timer_fd, EPOLLIN | EPOLLET) ||
        !add(background->epoll, engine->epoll, 0))
        return tow_fail_errno("create a node");
    return tow_thread_start(run, engine, &background->thread);
}

void tow_background_stop(tow_engine *engine)
{
    if (engine->background.stopping)
        return;
    engine->background.stopping = true;
    ring_in(&engine->background, 1);
}

void tow_background_join(tow_engine *engine)
{
    pthread_join(engine->background.thread, NULL);
}
