/* One op for many.
 *
 * A gather lives on the engine of its first pending member, and its count is under that lock.
 * Whatever touches a member under another lock, or could cancel one in the middle of the code that
 * ended another, is a task. Such a task counts as a member, so the gather outlasts it. */
#include "core/progress.h"

typedef struct gather gather;

typedef struct member {
    union {
        tow_watch watch;
        tow_task report;
    };
    gather *owner;
    tow_op *op;
} member;

struct gather {
    tow_op op;
    member *members;
    size_t count, outstanding;
    const tow_op *failed;
    bool cancelling;
    tow_task task;
};

/* Moves from the lock of `*held`, if any, to that of `wanted`, if any. */
static void switch_lock(tow_engine **held, tow_engine *wanted)
{
    if (*held == wanted)
        return;
    if (*held)
        tow_engine_unlock(*held);
    if (wanted)
        tow_engine_lock(wanted);
    *held = wanted;
}

static void release_members(tow_task *task)
{
    gather *all = TOW_CONTAINER_OF(task, gather, task);
    tow_engine *held = NULL;
    for (size_t i = 0; i < all->count; i++) {
        switch_lock(&held, all->members[i].op->engine);
        tow_op_unref(all->members[i].op);
    }
    free(all->members);
    switch_lock(&held, all->op.engine);
    tow_op_unref(&all->op);
    switch_lock(&held, NULL);
}

static void count_down(gather *all)
{
    if (--all->outstanding)
        return;
    all->op.peer_info = NULL;
    all->op.references++;
    tow_engine_defer(all->op.engine, &all->task, release_members);
    if (!all->failed)
        tow_op_finish(&all->op, TOW_OK);
    else if (all->op.stopping && all->failed->status == TOW_CANCELLED)
        tow_op_stopped(&all->op);
    else
        tow_op_fail(&all->op, all->failed->status, "%s", tow_op_error(all->failed));
}

static void cancel_members(tow_task *task)
{
    gather *all = TOW_CONTAINER_OF(task, gather, task);
    tow_engine *held = NULL;
    /* Last to first, so that no later send or receive takes the place of an earlier one. */
    for (size_t i = all->count; i--;) {
        switch_lock(&held, all->members[i].op->engine);
        tow_op_stop(all->members[i].op, TOW_CANCELLED);
    }
    switch_lock(&held, all->op.engine);
    count_down(all);
    switch_lock(&held, NULL);
}

static void stop(tow_op *op)
{
    gather *all = (gather *)op;
    if (all->cancelling)
        return;
    all->cancelling = true;
    all->outstanding++;
    tow_engine_defer(op->engine, &all->task, cancel_members);
}

static void take_note(member *one)
{
    gather *all = one->owner;
    if (one->op->status != TOW_OK && !all->failed) {
        all->failed = one->op;
        stop(&all->op);
    }
    count_down(all);
}

static void report(tow_task *task)
{
    member *one = TOW_CONTAINER_OF(task, member, report);
    tow_engine *engine = one->owner->op.engine;
    tow_engine_lock(engine);
    take_note(one);
    tow_engine_unlock(engine);
}

static void member_ended(tow_watch *watch, tow_op *op)
{
    member *one = TOW_CONTAINER_OF(watch, member, watch);
    if (op->engine == one->owner->op.engine)
        take_note(one);
    else
        tow_engine_defer(op->engine, &one->report, report);
}

/* No member may be cancelled before all are referenced, so a stop during this is put off. */
static void attach_members(gather *all)
{
    tow_engine *home = all->op.engine, *held = home;
    all->cancelling = true;
    for (size_t i = 0; i < all->count; i++) {
        member *one = &all->members[i];
        switch_lock(&held, one->op->engine);
        one->op->references++;
        tow_op_watch(one->op, &one->watch, member_ended);
        if (!tow_op_pending(one->op))
            continue;
        if (held != home)
            tow_background_take_over(held);
        else if (!all->op.peer_info)
            all->op.peer_info = one->op->peer_info;
    }
    switch_lock(&held, home);
    all->cancelling = false;
    if (all->failed || all->op.stopping)
        stop(&all->op);
    count_down(all);
}

/* Lists the ops that have not succeeded yet. Returns an engine of theirs, or NULL if none is left.
 */
static tow_engine *enlist(tow_op *const *ops, size_t count, member *members, size_t *listed)
{
    tow_engine *home = NULL;
    for (size_t i = 0; i < count; i++) {
        if (tow_op_status(ops[i]) == TOW_OK)
            continue;
        members[(*listed)++] = (member){.op = ops[i]};
        if (!home || tow_engine_inherited(ops[i]->engine))
            home = ops[i]->engine;
    }
    return home;
}

tow_status tow_op_gather(tow_op *const *ops, size_t count, const tow_op_options *options,
                         tow_op **op)
{
    static const tow_op_kind kind = {.name = "gather", .stop = stop};
    _Static_assert(sizeof(gather) <= TOW_OP_SIZE, "a gather fits an op");
    for (size_t i = 0; i < count; i++)
        if (!ops || !ops[i])
            return tow_fail(TOW_INVALID, "op %zu of the gather is NULL", i);
    member *members = reallocarray(NULL, TOW_MAX(count, 1), sizeof *members);
    if (!members)
        return tow_fail_memory();
    size_t listed = 0;
    tow_op_settings settings;
    tow_engine *home = enlist(ops, count, members, &listed);
    tow_status status = home      ? tow_op_enter(home, options, &settings)
                        : options ? tow_op_read_options(options, &settings)
                                  : TOW_OK;
    if (status != TOW_OK || !home) {
        free(members);
        if (status == TOW_OK)
            *op = &tow_op_done;
        return status;
    }
    gather *all = (gather *)tow_op_begin(home, &kind, &settings);
    if (!all) {
        free(members);
        return tow_op_leave(home, NULL, op);
    }
    all->members = members;
    all->count = listed;
    all->outstanding = listed + 1;
    all->failed = NULL;
    for (size_t i = 0; i < listed; i++)
        members[i].owner = all;
    attach_members(all);
    return tow_op_leave(home, &all->op, op);
}
