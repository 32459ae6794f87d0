#include "core/engine.h"

#include "core/io.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

static void drain_waker(tow_source *waker)
{
    eventfd_t count;
    eventfd_read(waker->fd, &count);
}

static tow_status watch_new(tow_engine *engine, tow_source *source, int fd)
{
    source->fd = fd;
    return fd < 0 ? tow_fail_errno("create a node") : tow_source_watch(engine, source, EPOLLIN);
}

tow_status tow_engine_init(tow_engine *engine, void (*destroy)(tow_task *task))
{
    *engine = (tow_engine){.generation = tow_watch_forks(),
                           .references = 1,
                           .op_clock = CLOCK_MONOTONIC_COARSE,
                           .waker = {-1, drain_waker},
                           .timer_fd = {-1, tow_timers_expire},
                           .timer_fd_at = TOW_NEVER,
                           .background = {.epoll = -1, .timer_fd = -1},
                           .destroy.run = destroy};
    tow_list_init(&engine->tasks);
    tow_list_init(&engine->polling);
    tow_list_init(&engine->followers);
    tow_list_init(&engine->ops);
    tow_list_init(&engine->deferred);
    tow_io_init(engine);
    engine->epoll = epoll_create1(EPOLL_CLOEXEC);
    if (engine->epoll < 0)
        return tow_fail_errno("create a node");
    tow_status status = watch_new(engine, &engine->waker, eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (status != TOW_OK)
        return status;
    return watch_new(engine, &engine->timer_fd,
                     timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
}

void tow_engine_free(tow_engine *engine)
{
    int fds[] = {engine->background.epoll, engine->background.timer_fd, engine->timer_fd.fd,
                 engine->waker.fd, engine->epoll};
    for (size_t i = 0; i < TOW_COUNT(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    free((void *)engine->sources);
    tow_pool_free(&engine->op_pool);
}

TOW_NOINLINE void tow_engine_contend(tow_engine *engine)
{
    engine->contenders++;
    /* A spinner gives the lock up within one iteration, which is far quicker than a sleep. */
    int tries = 100;
    for (; tries && !tow_lock_try(&engine->lock); tries--)
        tow_relax();
    if (!tries)
        tow_lock_wait(&engine->lock);
    engine->contenders--;
}

TOW_NOINLINE void tow_engine_unlock_slow(tow_engine *engine)
{
    if (tow_engine_slept_on(engine) && !engine->spinners && !tow_engine_arm(engine))
        tow_engine_wake(engine);
    tow_list tasks;
    tow_list_take(&tasks, &engine->tasks);
    tow_lock_release(&engine->lock);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each task is unlinked as it is run.
    for (tow_list *entry; (entry = tow_list_pop(&tasks));) {
        tow_task *task = TOW_CONTAINER_OF(entry, tow_task, link);
        task->run(task);
    }
}

void tow_engine_wake(tow_engine *engine)
{
    eventfd_write(engine->waker.fd, 1);
}

static tow_source *source_at(const tow_engine *engine, int fd)
{
    return (size_t)fd < engine->source_capacity ? engine->sources[fd] : NULL;
}

static bool make_room_for(tow_engine *engine, int fd)
{
    size_t before = engine->source_capacity, capacity = 2 * (size_t)fd + 16;
    if ((size_t)fd < before)
        return true;
    tow_source **sources = (tow_source **)calloc(capacity, sizeof *sources);
    if (!sources)
        return false;
    if (before)
        memcpy((void *)sources, (void *)engine->sources, before * sizeof *sources);
    free((void *)engine->sources);
    engine->sources = sources;
    engine->source_capacity = capacity;
    return true;
}

tow_status tow_source_watch(tow_engine *engine, tow_source *source, uint32_t events)
{
    if (!make_room_for(engine, source->fd))
        return tow_fail_memory();
    struct epoll_event event = {.events = events, .data.fd = source->fd};
    int change = source_at(engine, source->fd) ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(engine->epoll, change, source->fd, &event) != 0)
        return tow_fail_errno("watch a descriptor");
    engine->sources[source->fd] = source;
    return TOW_OK;
}

void tow_source_stop(tow_engine *engine, tow_source *source)
{
    if (source_at(engine, source->fd) != source)
        return;
    epoll_ctl(engine->epoll, EPOLL_CTL_DEL, source->fd, NULL);
    engine->sources[source->fd] = NULL;
}

bool tow_engine_poll_events(tow_engine *engine, int timeout_ms, bool *interrupted)
{
    struct epoll_event events[64];
    if (timeout_ms)
        tow_engine_unlock(engine);
    int count = epoll_wait(engine->epoll, events, TOW_COUNT(events), timeout_ms);
    if (timeout_ms) {
        *interrupted = count < 0 && errno == EINTR;
        tow_engine_lock(engine);
    }
    bool expired = false;
    for (int i = 0; i < count; i++) {
        tow_source *source = source_at(engine, events[i].data.fd);
        if (source == &engine->timer_fd)
            expired = true;
        else if (source)
            source->ready(source);
    }
    /* Timers go last, so that none fails an op whose answer has already arrived. */
    if (expired) {
        const tow_op *awaited = engine->awaited;
        engine->awaited = NULL;
        tow_engine_poll(engine);
        engine->awaited = awaited;
        engine->timer_fd.ready(&engine->timer_fd);
    }
    return count > 0;
}

unsigned tow_engine_poll(tow_engine *engine)
{
    unsigned found = TOW_IDLE;
    TOW_LIST_EACH (entry, &engine->polling) {
        tow_poller *poller = TOW_CONTAINER_OF(entry, tow_poller, link);
        found |= poller->poll(poller);
    }
    /* A poller that ends the awaited op keeps the later ones from being polled, so their order
     * rotates. */
    if (found && engine->polling.next != engine->polling.prev)
        tow_list_move(&engine->polling, engine->polling.next);
    return found;
}

bool tow_engine_arm(tow_engine *engine)
{
    TOW_LIST_EACH (entry, &engine->polling) {
        tow_poller *poller = TOW_CONTAINER_OF(entry, tow_poller, link);
        if (poller->arm(poller))
            tow_poller_remove(poller);
    }
    return tow_list_empty(&engine->polling);
}

void tow_engine_sweep(tow_engine *engine)
{
    TOW_LIST_EACH (entry, &engine->polling) {
        tow_poller *poller = TOW_CONTAINER_OF(entry, tow_poller, link);
        if (!poller->used && poller->arm(poller))
            tow_poller_remove(poller);
        poller->used = false;
    }
}
