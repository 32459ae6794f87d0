/* I/O requests: work that moves bytes, and so runs outside the node's lock.
 *
 * A poller prepares a request under the lock and starts it. The next thread that drives the engine
 * releases the lock and calls `run`. Back under the lock, it calls `done`. When requests queue up
 * behind one that is running, I/O threads take them too. Those start on demand.
 *
 * `run` may touch only what nobody else changes while the request is busy. It never sleeps, and
 * takes about a millisecond at most, so whatever must stop can wait for `done`. */
#ifndef TOW_CORE_IO_H
#define TOW_CORE_IO_H

#include "core/engine.h"

typedef struct tow_io {
    tow_list link;
    void (*run)(struct tow_io *io);
    void (*done)(struct tow_io *io); /* May free the request. */
    bool busy;                       /* From its start until `done` is called. */
} tow_io;

/* Up to this many bytes move in less time than it takes to hand them to another thread. */
enum { TOW_IO_INLINE_MAX = 128 << 10 };

void tow_io_init(tow_engine *engine);
void tow_io_submit(tow_engine *engine, tow_io *io);

/* Starts a request that moves up to `size` bytes. A small one runs, and is done, within the call.
 */
static inline void tow_io_start(tow_engine *engine, tow_io *io, size_t size)
{
    if (size > TOW_IO_INLINE_MAX) {
        tow_io_submit(engine, io);
        return;
    }
    io->run(io);
    io->done(io);
}

static inline bool tow_io_queued(const tow_engine *engine)
{
    return !tow_list_empty(&engine->io.queue);
}

/* How many threads may run requests side by side: a driver, and the I/O threads. */
static inline unsigned tow_io_width(const tow_engine *engine)
{
    return 1 + engine->io.thread_limit;
}

/* Whether a poller that began when `unfinished` requests were had better make another now: it has
 * made one, and a further one need not wait for a thread. */
static inline bool tow_io_wants_more(const tow_engine *engine, unsigned unfinished)
{
    return unfinished < engine->io.unfinished && engine->io.unfinished < tow_io_width(engine);
}

/* Runs the oldest queued request, if there is one, with the lock released meanwhile. */
void tow_io_run_next(tow_engine *engine);

/* Ends the I/O threads, once no request is left. It releases the lock while it waits for them. */
void tow_io_shut_down(tow_engine *engine);

#endif
