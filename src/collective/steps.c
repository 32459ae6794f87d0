/* Running a plan. Each call does a bounded amount of work, so that the rest of the node never waits
 * long.
 *
 * A step of more than TOW_IO_INLINE_MAX bytes runs outside the node's lock, a slice or a round at a
 * time (core/io.h). The plan stands still meanwhile, and counts the request as pending, so neither
 * it nor its buffers go away before the request is done. */
#include "collective/coll_op.h"
#include "collective/conn.h"
#include "collective/revoke.h"
#include "collective/shm.h"
#include "core/copy.h"
#include "peer/conn_manager.h"

enum { SLICE = 512 << 10, BULK = 32 << 10, STEPS_PER_POLL = 256 };

typedef enum outcome { BLOCKED, DONE, YIELDED } outcome;

TOW_NOINLINE static void report_mismatch(tow_plan *plan, tow_mismatch found)
{
    const tow_coll_op *coll = plan->coll;
    size_t unit = tow_type_size(coll->signature.type);
    tow_coll_revoke(coll, TOW_MISMATCH,
                    "in the %s, rank %d sends %zu elements to rank %d, which expects %zu. Pass "
                    "counts and buffers that agree",
                    coll->op.kind->name, found.rank, found.given / unit, coll->group->rank,
                    found.expected / unit);
    plan->halted = true;
}

static outcome give_up_on(tow_plan *plan, int rank)
{
    tow_revoke_for_member(plan->coll, rank);
    plan->halted = true;
    return BLOCKED;
}

/* The message has the wrong size. That is a mismatch, unless its sender has gone: then a large
 * message that was lost with the sender may have let a later, small one match in its place. */
TOW_NOINLINE static void refuse_message(const tow_step *step, size_t size)
{
    tow_group *group = step->plan->coll->group;
    if (tow_recv_may_have_skipped(tow_conn_peer(group, step->rank, TOW_COLL_TRAFFIC)) &&
        tow_member_gone_from(group, step->rank, TOW_COLL_TRAFFIC))
        give_up_on(step->plan, step->rank);
    else
        report_mismatch(step->plan, (tow_mismatch){step->rank, size, step->run.size});
}

static void complete(tow_step *step, const tow_op *op)
{
    tow_plan *plan = step->plan;
    const tow_coll_op *coll = plan->coll;
    plan->moves++;
    if (plan->halted)
        return;
    if (op->has_message && op->message.size != step->run.size) {
        refuse_message(step, op->message.size);
    } else if (op->status != TOW_OK) {
        plan->halted = true;
        if (tow_member_gone_from(coll->group, step->rank, TOW_COLL_TRAFFIC))
            tow_revoke_for_member(coll, step->rank);
        else
            tow_coll_revoke(coll, op->status, "on rank %d, %s", coll->group->rank,
                            tow_op_error(op));
    }
}

static void on_ended(tow_watch *watch, tow_op *op)
{
    tow_step *step = TOW_CONTAINER_OF(watch, tow_step, watch);
    complete(step, op);
    step->op = NULL;
    step->plan->pending--;
    step->plan->coll->group->colls->bulky -= step->run.size > BULK;
    tow_group_schedule(step->plan->coll->group);
    tow_op_unref(op);
}

TOW_NOINLINE static outcome start_message(tow_plan *plan, tow_step *step)
{
    static const tow_op_settings settings = {.timeout = TOW_NEVER, .space = TOW_COLL_TRAFFIC};
    tow_group *group = plan->coll->group;
    tow_peer *peer = tow_conn_peer(group, step->rank, TOW_COLL_TRAFFIC);
    if (!peer)
        return tow_conn_hopeless(group, step->rank, TOW_COLL_TRAFFIC) ? give_up_on(plan, step->rank)
                                                                      : BLOCKED;
    tow_span span = tow_span_of(step->run.data, step->run.size);
    tow_wanted wanted = {peer, &group->conns->any_source, plan->stamp, TOW_EXACT_TAG,
                         ++group->mailbox->seq};
    tow_op *op = step->kind == TOW_STEP_SEND
                     ? tow_send_message(peer, &span, plan->stamp, &settings)
                     : tow_recv_message(group->mailbox, &wanted, &span, &settings);
    if (!op) {
        tow_coll_revoke(plan->coll, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
        plan->halted = true;
    } else if (tow_op_pending(op)) {
        step->op = op;
        step->watch.ended = on_ended;
        tow_list_append(&op->watches, &step->watch.link);
        plan->pending++;
        group->colls->bulky += step->run.size > BULK;
        if (peer->peer_info.poller)
            tow_poller_disarm(group->engine, peer->peer_info.poller);
    } else {
        complete(step, op);
        tow_op_unref(op);
    }
    return DONE;
}

TOW_NOINLINE static void convert(tow_plan *plan, const tow_step *step, size_t at, size_t size)
{
    const tow_group *group = plan->coll->group;
    tow_type type = plan->coll->signature.type;
    tow_arithmetic arithmetic = {group->colls->kernels, type, TOW_AVERAGE};
    char *data = step->run.data + at;
    size_t wide_at = at / tow_type_size(type) * tow_wide_size(type);
    if (step->kind == TOW_STEP_WIDEN)
        tow_widen(&arithmetic, step->wide + wide_at, data, size);
    else if (step->kind == TOW_STEP_NARROW)
        tow_narrow(&arithmetic, data, step->wide + wide_at, size, group->size);
    else if (step->kind == TOW_STEP_DIVIDE)
        tow_divide(&arithmetic, data, size, group->size);
    else if (tow_has_large(&arithmetic, data, size))
        plan->average.large = 1;
}

static void compute(tow_plan *plan, const tow_step *step, size_t at, size_t size)
{
    char *out = step->run.data + at;
    if (step->kind == TOW_STEP_COPY)
        tow_copy_bytes(out, step->a + at, size);
    else if (step->kind == TOW_STEP_COMBINE)
        tow_combine(&plan->arithmetic, out, step->a + at, step->b + at, size);
    else
        convert(plan, step, at, size);
}

static size_t size_of(const tow_shm_step *shm_step)
{
    return TOW_MAX(shm_step->data.size, shm_step->out.size);
}

/* Follows `run_round`, under the lock. Returns `more_rounds`. */
static bool end_round(tow_plan *plan, const tow_shm_step *shm_step, bool more_rounds)
{
    plan->progress++;
    if (more_rounds)
        tow_coll_shm_publish(plan->coll->group->shm, plan->stamp, size_of(shm_step) > BULK);
    else if (plan->mismatch.given != plan->mismatch.expected)
        report_mismatch(plan, plan->mismatch);
    return more_rounds;
}

static size_t slice_size(const tow_plan *plan, const tow_step *step)
{
    return TOW_MIN(step->run.size - plan->progress, SLICE);
}

static void run_unlocked(tow_io *io)
{
    tow_plan *plan = TOW_CONTAINER_OF(io, tow_plan, io);
    const tow_step *step = &plan->steps[plan->next];
    if (step->kind == TOW_STEP_SHM) {
        const tow_shm_step *shm_step = &plan->shm_steps[step->target];
        plan->more_rounds = shm_step->run_round(plan, shm_step, plan->progress);
    } else {
        compute(plan, step, plan->progress, slice_size(plan, step));
    }
}

/* Takes account of what run_unlocked() has done. Returns whether the step has more to do. */
static bool end_piece(tow_plan *plan)
{
    const tow_step *step = &plan->steps[plan->next];
    if (step->kind == TOW_STEP_SHM)
        return end_round(plan, &plan->shm_steps[step->target], plan->more_rounds);
    plan->progress += slice_size(plan, step);
    return plan->progress < step->run.size;
}

static void on_io_done(tow_io *io)
{
    tow_plan *plan = TOW_CONTAINER_OF(io, tow_plan, io);
    tow_group *group = plan->coll->group;
    tow_conn_manager *cm = group->mailbox->cm;
    plan->pending--;
    plan->moves++;
    if (!plan->halted && !end_piece(plan)) {
        plan->next++;
        plan->progress = 0;
    }
    /* A node that is closing may never run the poller again. */
    if (group->closed)
        tow_group_advance(group);
    else
        tow_group_schedule(group);
    cm->close_holds--;
    tow_cm_progress(cm);
}

TOW_NOINLINE static outcome start_io(tow_plan *plan)
{
    tow_group *group = plan->coll->group;
    plan->io.run = run_unlocked;
    plan->io.done = on_io_done;
    plan->pending++;
    plan->moves++;
    group->mailbox->cm->close_holds++;
    tow_io_submit(group->engine, &plan->io);
    return BLOCKED;
}

static outcome run_local_step(tow_plan *plan, const tow_step *step)
{
    if (step->run.size > TOW_IO_INLINE_MAX)
        return start_io(plan);
    compute(plan, step, 0, step->run.size);
    return DONE;
}

static outcome run_shm_step(tow_plan *plan, const tow_shm_step *shm_step)
{
    tow_group *group = plan->coll->group;
    tow_coll_shm *shm = group->shm;
    for (;;) {
        if (plan->progress && !tow_coll_shm_arrived(shm)) {
            int rank = shm->ranks[shm->seen];
            /* What a rank published before it went is visible by the time that we hear of that. */
            return group->members[rank].state ? give_up_on(plan, rank) : BLOCKED;
        }
        plan->moves++;
        shm->waiting = false;
        if (size_of(shm_step) > TOW_IO_INLINE_MAX)
            return start_io(plan);
        if (!end_round(plan, shm_step, shm_step->run_round(plan, shm_step, plan->progress)))
            return DONE;
        if (size_of(shm_step) > BULK)
            return YIELDED;
    }
}

/* Replaces the plan's steps. It does not return DONE, since `next` already names the first new
 * step. */
TOW_NOINLINE static outcome plan_anew(tow_plan *plan, void (*planner)(tow_plan *))
{
    TOW_ASSERT(!plan->pending);
    plan->count = plan->awaited = plan->next = 0;
    plan->scratches = plan->kept_scratches;
    plan->shm_step_count = 0;
    planner(plan);
    if (plan->out_of_memory) {
        tow_coll_revoke(plan->coll, TOW_NO_MEMORY, "rank %d ran out of memory",
                        plan->coll->group->rank);
        plan->halted = true;
    }
    return YIELDED;
}

static outcome run_step(tow_plan *plan, tow_step *step)
{
    switch (step->kind) {
    case TOW_STEP_SEND:
    case TOW_STEP_RECV:
        return start_message(plan, step);
    case TOW_STEP_AWAIT:
        return plan->steps[step->target].op ? BLOCKED : DONE;
    case TOW_STEP_SHM:
        return run_shm_step(plan, &plan->shm_steps[step->target]);
    case TOW_STEP_CALL:
        step->call(plan->coll->group);
        return DONE;
    case TOW_STEP_CONTINUE:
        return plan_anew(plan, step->planner);
    default:
        return run_local_step(plan, step);
    }
}

unsigned tow_plan_advance(tow_plan *plan)
{
    uint64_t before = plan->moves;
    size_t computed = 0;
    if (plan->io.busy)
        return TOW_IDLE;
    for (int taken = 0; plan->next < plan->count && !plan->halted; taken++) {
        tow_step *step = &plan->steps[plan->next];
        bool has_budget = taken < STEPS_PER_POLL && computed < TOW_IO_INLINE_MAX;
        outcome result = has_budget ? run_step(plan, step) : YIELDED;
        if (result == BLOCKED)
            break;
        plan->moves++;
        if (result == YIELDED) {
            tow_group_schedule(plan->coll->group);
            return TOW_WORKED | TOW_COPIED;
        }
        computed += step->kind > TOW_STEP_RECV ? step->run.size : 0;
        plan->next++;
        plan->progress = 0;
    }
    return plan->moves != before ? TOW_WORKED : TOW_IDLE;
}

void tow_plan_halt(tow_plan *plan)
{
    plan->halted = true;
    if (plan->next < plan->count && plan->steps[plan->next].kind == TOW_STEP_SHM)
        plan->coll->group->shm->waiting = false;
    for (size_t i = plan->next; i-- && plan->pending;)
        if (plan->steps[i].kind <= TOW_STEP_RECV && plan->steps[i].op)
            tow_op_stop(plan->steps[i].op, TOW_CANCELLED);
}

int tow_plan_awaits(const tow_plan *plan)
{
    if (plan->next == plan->count || plan->halted)
        return -1;
    const tow_step *step = &plan->steps[plan->next];
    const tow_coll_shm *shm = plan->coll->group->shm;
    if (step->kind == TOW_STEP_SHM)
        return shm->waiting && shm->seen < shm->size ? shm->ranks[shm->seen] : -1;
    if (step->kind == TOW_STEP_AWAIT)
        step = &plan->steps[step->target];
    return step->kind <= TOW_STEP_RECV ? step->rank : -1;
}
