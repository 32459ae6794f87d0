/* The inside of an op. Each kind of op is a struct that begins with a tow_op.
 *
 * An op is pending from tow_op_begin() until tow_op_finish(), which its kind calls exactly once,
 * and only when nothing can touch its buffer any more. Being pending holds a reference. */
#ifndef TOW_CORE_OP_H
#define TOW_CORE_OP_H

#include "core/engine.h"

#include <towline/message.h>

/* What the core needs to know of a peer. */
typedef struct tow_peer_info {
    tow_poller *poller; /* That of its link; NULL once the peer has gone. */
    bool same_process;
    const char *link; /* The name of its first transport, or NULL. */
    char name[64];    /* What errors call it. */
} tow_peer_info;

typedef struct tow_op_kind {
    const char *name;
    /* A cancel or a timeout. Calls tow_op_stopped() now, or lets the op end later. */
    void (*stop)(tow_op *op);
    void (*dispose)(tow_op *op);        /* Optional. */
    tow_status (*put_back)(tow_op *op); /* Optional. It succeeds at most once. */
    /* Optional. For a pending op that was not asked to stop: writes what is to follow the words
     * "waits for". */
    void (*awaits)(const tow_op *op, char *text, size_t capacity);
} tow_op_kind;

/* Told, under the lock, that an op has ended. It may defer a task, but not start or stop ops. */
typedef struct tow_watch {
    tow_list link;
    void (*ended)(struct tow_watch *watch, tow_op *op);
} tow_watch;

struct tow_op {
    _Atomic tow_status status;
    tow_status stopping; /* TOW_CANCELLED or TOW_TIMEOUT, once asked; until then TOW_OK. */
    unsigned references;
    bool has_message;
    bool was_put_back : 1;
    bool ignored : 1;       /* The program will not look at how it ends. */
    bool tells_of_loss : 1; /* Its failure has told the program that its peer is lost. */
    /* Its buffer is still in use. A failure then only sets `stopping` and the text, and whoever
     * has set this finishes the op. */
    bool ends_later : 1;
    bool takes_gpu_tail : 1;
    uint8_t space;
    tow_engine *engine; /* NULL for tow_op_done. */
    const tow_op_kind *kind;
    const tow_peer_info *peer_info; /* Whom it waits for, if that is one peer. */
    tow_list link, watches;
    tow_timer deadline;
    uint64_t timeout, began_at;
    uint64_t idle_at;         /* When a waiter last saw work, before it stopped spinning. */
    uint64_t tag, mask, size; /* What was asked for. */
    tow_message message;      /* The result. */
    void *data;
    char *error;
    struct tow_gpu_tail *gpu_tail; /* The end of `data`, if that is on a GPU: bulk/gpu/tail.h. */
};

enum { TOW_OP_SIZE = 512 };

/* Stands for every op that succeeds within the call and has no result. */
extern tow_op tow_op_done;

typedef struct tow_op_settings {
    uint64_t timeout; /* TOW_NEVER for none. */
    uint64_t flags;
    bool has_timeout;
    uint8_t space;
} tow_op_settings;

/* Checks a user's options, which may be NULL. Takes no lock. */
tow_status tow_op_read_options(const tow_op_options *options, tow_op_settings *settings);

/* The start of a public function that gives an op: checks the options and takes the lock. */
static inline tow_status tow_op_enter(tow_engine *engine, const tow_op_options *options,
                                      tow_op_settings *settings)
{
    *settings = (tow_op_settings){.timeout = TOW_NEVER};
    tow_status status = options ? tow_op_read_options(options, settings) : TOW_OK;
    return status == TOW_OK ? tow_engine_enter(engine) : status;
}

/* Its end: releases the lock, and hands out `started`, which is NULL if memory ran out. */
static inline tow_status tow_op_leave(tow_engine *engine, tow_op *started, tow_op **op)
{
    tow_engine_unlock(engine);
    if (!started)
        return tow_fail_memory();
    *op = started;
    return TOW_OK;
}

/* Makes a pending op with a reference for the caller, or returns NULL. The kind sets whatever
 * follows the tow_op, in up to TOW_OP_SIZE bytes. */
tow_op *tow_op_begin(tow_engine *engine, const tow_op_kind *kind, const tow_op_settings *settings);

void tow_op_finish(tow_op *op, tow_status status);
void tow_op_fail(tow_op *op, tow_status status, const char *format, ...) TOW_PRINTF(3);

/* Ends an op for the reason that it was asked to stop. */
void tow_op_stopped(tow_op *op);

void tow_op_stop(tow_op *op, tow_status reason);
void tow_op_unref(tow_op *op);

static inline bool tow_op_pending(const tow_op *op)
{
    return atomic_load_explicit(&op->status, memory_order_acquire) == TOW_PENDING;
}

static inline double tow_op_age(const tow_op *op)
{
    return tow_to_seconds(tow_clock(op->engine->op_clock) - op->began_at);
}

/* Calls `ended` once the op has ended, which may be now. Removing `watch->link` undoes this. */
static inline void tow_op_watch(tow_op *op, tow_watch *watch, void (*ended)(tow_watch *, tow_op *))
{
    watch->ended = ended;
    tow_list_init(&watch->link);
    if (tow_op_pending(op))
        tow_list_append(&op->watches, &watch->link);
    else
        ended(watch, op);
}

/* An op that only waits in a list, until the list's owner pops it and ends it. */
typedef struct tow_listed_op {
    tow_op op;
    tow_list link;
} tow_listed_op;

static inline void tow_listed_add(tow_list *list, tow_op *op)
{
    tow_list_append(list, &((tow_listed_op *)op)->link);
}

/* The oldest, or NULL. */
static inline tow_op *tow_listed_pop(tow_list *list)
{
    tow_list *entry = tow_list_pop(list);
    return entry ? &TOW_CONTAINER_OF(entry, tow_listed_op, link)->op : NULL;
}

/* The `stop` of such an op. */
void tow_listed_stop(tow_op *op);

/* Whether a poller should leave the rest for later, since the waiter has what it came for. A
 * message that stays in its ring until its receive is posted is copied once less. */
static inline bool tow_engine_satisfied(const tow_engine *engine)
{
    return engine->awaited && !tow_op_pending(engine->awaited);
}

/* Whether the program waits for something, rather than computes. */
static inline bool tow_engine_awaited(const tow_engine *engine)
{
    return engine->spinners || engine->lead || engine->watchers;
}

#endif
