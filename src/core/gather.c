/* One op for many: tow_op_gather() waits for all of its members, and tow_op_first() for any.
 *
 * A gather lives on the engine of its first pending member, and its count is under that lock.
 * Whatever touches a member under another lock, or could cancel one in the middle of the code that
 * ended another, is a task. Such a task counts as a member, so the gather outlasts it. */
#include "core/progress.h"

#define FIRST_NAME "wait for the first op"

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
    const member *decider; /* The first to fail; with `any`, the first to end. */
    bool any;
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

static void end_gather(gather *all)
{
    const tow_op *failed = all->decider ? all->decider->op : NULL;
    if (!failed)
        tow_op_finish(&all->op, TOW_OK);
    else if (all->op.stopping && failed->status == TOW_CANCELLED)
        tow_op_stopped(&all->op);
    else
        tow_op_fail(&all->op, failed->status, "%s", tow_op_error(failed));
}

/* The op's `tag` holds the index. It has no `mask`, so no report shows that. */
static void end_first(gather *all)
{
    if (!all->decider) {
        tow_op_stopped(&all->op);
        return;
    }
    all->op.tag = (uint64_t)(all->decider - all->members);
    tow_op_finish(&all->op, TOW_OK);
}

static void count_down(gather *all)
{
    if (--all->outstanding)
        return;
    all->op.peer_info = NULL;
    all->op.references++;
    tow_engine_defer(all->op.engine, &all->task, release_members);
    (all->any ? end_first : end_gather)(all);
}

/* Stops watching the members that are pending, and counts them down. */
static void detach_members(tow_task *task)
{
    gather *all = TOW_CONTAINER_OF(task, gather, task);
    tow_engine *held = NULL;
    size_t detached = 0;
    for (size_t i = 0; i < all->count; i++) {
        switch_lock(&held, all->members[i].op->engine);
        if (tow_op_pending(all->members[i].op)) {
            tow_list_remove(&all->members[i].watch.link);
            detached++;
        }
    }
    switch_lock(&held, all->op.engine);
    all->outstanding -= detached;
    count_down(all);
    switch_lock(&held, NULL);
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
    tow_engine_defer(op->engine, &all->task, all->any ? detach_members : cancel_members);
}

/* The op's `peer_info` would not do: it stays when that peer's member has ended. */
static void awaits(const tow_op *op, char *text, size_t capacity)
{
    const gather *all = (const gather *)op;
    size_t pending = 0;
    for (size_t i = 0; i < all->count; i++)
        pending += tow_op_pending(all->members[i].op);
    tow_format(text, capacity, "%zu of its ops", all->any ? 1 : pending);
}

static void take_note(member *one)
{
    gather *all = one->owner;
    if ((all->any || one->op->status != TOW_OK) && !all->decider) {
        all->decider = one;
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
    if (all->decider || all->op.stopping)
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

static tow_status check_members(tow_op *const *ops, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!ops || !ops[i])
            return tow_fail(TOW_INVALID, "op %zu of the list is NULL", i);
    return TOW_OK;
}

/* For a list that needs no waiting. */
static tow_status give_done(const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = options ? tow_op_read_options(options, &settings) : TOW_OK;
    if (status == TOW_OK)
        *op = &tow_op_done;
    return status;
}

/* Takes `members` over. */
static tow_status start(tow_engine *home, bool any, member *members, size_t count,
                        const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kinds[] = {{.name = "gather", .stop = stop, .awaits = awaits},
                                        {.name = FIRST_NAME, .stop = stop, .awaits = awaits}};
    _Static_assert(sizeof(gather) <= TOW_OP_SIZE, "a gather fits an op");
    tow_op_settings settings;
    tow_status status = tow_op_enter(home, options, &settings);
    gather *all = status == TOW_OK ? (gather *)tow_op_begin(home, &kinds[any], &settings) : NULL;
    if (!all) {
        free(members);
        return status == TOW_OK ? tow_op_leave(home, NULL, op) : status;
    }
    all->members = members;
    all->count = count;
    all->outstanding = count + 1;
    all->decider = NULL;
    all->any = any;
    for (size_t i = 0; i < count; i++)
        members[i].owner = all;
    attach_members(all);
    return tow_op_leave(home, &all->op, op);
}

tow_status tow_op_gather(tow_op *const *ops, size_t count, const tow_op_options *options,
                         tow_op **op)
{
    tow_status status = check_members(ops, count);
    if (status != TOW_OK)
        return status;
    member *members = reallocarray(NULL, TOW_MAX(count, 1), sizeof *members);
    if (!members)
        return tow_fail_memory();
    size_t listed = 0;
    tow_engine *home = enlist(ops, count, members, &listed);
    if (home)
        return start(home, false, members, listed, options, op);
    free(members);
    return give_done(options, op);
}

/* tow_op_done has the index 0. For any other, `ops[0]` was pending and so has an engine. */
static tow_status give_index(tow_op *const *ops, size_t index, const tow_op_options *options,
                             tow_op **op)
{
    static const tow_op_kind kind = {.name = FIRST_NAME};
    if (index == 0)
        return give_done(options, op);
    tow_op_settings settings;
    tow_status status = tow_op_enter(ops[0]->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *first = tow_op_begin(ops[0]->engine, &kind, &settings);
    if (first) {
        first->tag = index;
        tow_op_finish(first, TOW_OK);
    }
    return tow_op_leave(ops[0]->engine, first, op);
}

tow_status tow_op_first(tow_op *const *ops, size_t count, const tow_op_options *options,
                        tow_op **op)
{
    if (count == 0)
        return tow_fail(TOW_INVALID, "an empty list has no first op to end: give at least one");
    tow_status status = check_members(ops, count);
    if (status != TOW_OK)
        return status;
    for (size_t i = 0; i < count; i++)
        if (tow_op_status(ops[i]) != TOW_PENDING)
            return give_index(ops, i, options, op);
    member *members = reallocarray(NULL, count, sizeof *members);
    if (!members)
        return tow_fail_memory();
    for (size_t i = 0; i < count; i++)
        members[i] = (member){.op = ops[i]};
    return start(ops[0]->engine, true, members, count, options, op);
}

size_t tow_op_first_index(const tow_op *op)
{
    return tow_op_status(op) == TOW_OK ? (size_t)op->tag : 0;
}
