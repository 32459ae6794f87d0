#include "core/io.h"

#include <limits.h>
#include <sched.h>

/* While requests are queued, this poller refuses to be armed, so no thread sleeps past them. */
static unsigned poll_queue(tow_poller *poller)
{
    if (!tow_list_empty(&TOW_CONTAINER_OF(poller, tow_io_queue, poller)->queue))
        return TOW_EXPECTING;
    tow_poller_remove(poller);
    return TOW_IDLE;
}

static bool arm(tow_poller *poller)
{
    return tow_list_empty(&TOW_CONTAINER_OF(poller, tow_io_queue, poller)->queue);
}

/* Half of the cores are left to the program, and to the peers on this host. */
static unsigned thread_limit(void)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0)
        return TOW_IO_THREADS_MAX;
    return TOW_MIN((unsigned)CPU_COUNT(&cores) / 2, TOW_IO_THREADS_MAX);
}

void tow_io_init(tow_engine *engine)
{
    tow_io_queue *io = &engine->io;
    *io =
        (tow_io_queue){.poller = {.poll = poll_queue, .arm = arm}, .thread_limit = thread_limit()};
    tow_list_init(&io->queue);
}

/* Tasks run first. They are the program's code, for which a request that was taken would wait. */
void tow_io_run_next(tow_engine *engine)
{
    if (!tow_list_empty(&engine->tasks)) {
        tow_engine_unlock(engine);
        tow_engine_lock(engine);
    }
    if (!tow_io_queued(engine))
        return;
    tow_io *io = TOW_CONTAINER_OF(tow_list_pop(&engine->io.queue), tow_io, link);
    tow_engine_unlock(engine);
    io->run(io);
    tow_engine_lock(engine);
    engine->io.unfinished--;
    io->busy = false;
    io->done(io);
}

static void sleep_until_needed(tow_engine *engine)
{
    uint32_t seen = engine->io.wake_ups;
    engine->io.idle_threads++;
    tow_engine_unlock(engine);
    syscall(SYS_futex, &engine->io.wake_ups, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
    tow_engine_lock(engine);
    engine->io.idle_threads--;
}

static void wake_threads(tow_io_queue *io, int count)
{
    io->wake_ups++;
    syscall(SYS_futex, &io->wake_ups, FUTEX_WAKE_PRIVATE, count, NULL, NULL, 0);
}

/* The pollers turn what a request has finished into the next one. */
static void *run_thread(void *argument)
{
    tow_engine *engine = argument;
    pthread_setname_np(pthread_self(), "towline-io");
    tow_engine_lock(engine);
    while (!engine->io.stopping) {
        if (!tow_io_queued(engine)) {
            sleep_until_needed(engine);
            continue;
        }
        tow_io_run_next(engine);
        tow_engine_poll(engine);
    }
    tow_engine_unlock(engine);
    return NULL;
}

/* Without a thread, the request only waits its turn. */
static void call_for_help(tow_engine *engine)
{
    tow_io_queue *io = &engine->io;
    if (io->idle_threads)
        wake_threads(io, 1);
    else if (io->thread_count < io->thread_limit &&
             tow_thread_start(run_thread, engine, &io->threads[io->thread_count]) == TOW_OK)
        io->thread_count++;
    else
        io->thread_limit = io->thread_count;
}

TOW_NOINLINE void tow_io_submit(tow_engine *engine, tow_io *io)
{
    TOW_ASSERT(!io->busy);
    TOW_ASSERT_LOCKED(engine);
    io->busy = true;
    tow_list_append(&engine->io.queue, &io->link);
    tow_poller_disarm(engine, &engine->io.poller);
    unsigned drivers = TOW_MAX(engine->spinners, 1);
    unsigned working = engine->io.thread_count - engine->io.idle_threads;
    if (++engine->io.unfinished > drivers + working)
        call_for_help(engine);
}

void tow_io_shut_down(tow_engine *engine)
{
    tow_io_queue *io = &engine->io;
    io->stopping = true;
    if (!io->thread_count)
        return;
    wake_threads(io, INT_MAX);
    tow_engine_unlock(engine);
    for (unsigned i = 0; i < io->thread_count; i++)
        pthread_join(io->threads[i], NULL);
    tow_engine_lock(engine);
}
