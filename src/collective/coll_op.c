/* Collectives in progress. Each tag has a queue of them, and only the front one of a queue runs. */
#include "collective/coll_op.h"

#include "collective/choice.h"
#include "collective/host_staging.h"
#include "collective/revoke.h"
#include "collective/stall_check.h"
#include "peer/conn_manager.h"

static void stop(tow_op *op)
{
    const tow_coll_op *coll = (tow_coll_op *)op;
    char blame[100];
    if (op->stopping == TOW_CANCELLED) {
        tow_coll_revoke(coll, TOW_CANCELLED, "rank %d cancelled its %s", coll->group->rank,
                        op->kind->name);
        return;
    }
    bool known = tow_stall_check_blame(coll, blame, sizeof blame);
    tow_coll_revoke(coll, TOW_TIMEOUT,
                    "the %s did not end within %g s on rank %d%s%s. Check that every rank does its "
                    "part, or allow more time",
                    op->kind->name, tow_to_seconds(op->timeout), coll->group->rank,
                    known ? ": it waits for " : "", blame);
}

static void dispose(tow_op *op)
{
    tow_coll_op *coll = (tow_coll_op *)op;
    if (coll->starts)
        free(coll->starts);
    if (coll->label)
        free(coll->label);
    if (coll->host_staging)
        tow_host_staging_free(coll->host_staging);
    tow_group_unref(coll->group);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    tow_stall_check_blame((const tow_coll_op *)op, text, capacity);
}

#define KIND(text) {.name = (text), .stop = stop, .dispose = dispose, .awaits = awaits}
static const tow_op_kind kinds[TOW_COLL_KINDS] = {
    KIND("allreduce"), KIND("reduce"), KIND("reduce_scatter"), KIND("broadcast"),
    KIND("allgather"), KIND("gather"), KIND("scatter"),        KIND("all_to_all"),
    KIND("barrier"),   KIND("split"),  KIND("forming")};

const char *tow_coll_kind_name(unsigned kind)
{
    return kind < TOW_COLL_KINDS ? kinds[kind].name : "?";
}

static void init_tag_queue(tow_group *group, tow_tag_queue *tag_queue, uint64_t tag)
{
    tag_queue->started = 0;
    tag_queue->failed = UINT64_MAX;
    tow_list_init(&tag_queue->colls);
    tow_list_append(&group->colls->idle, &tag_queue->link);
    tow_index_add(&group->colls->by_tag, &tag_queue->keyed, group, tag, 0);
}

void tow_colls_init(tow_group *group)
{
    tow_colls *colls = group->colls;
    colls->kernels = tow_kernels_best();
    colls->peer_info = (tow_peer_info){.poller = &group->poller, .name = "the group"};
    tow_list_init(&colls->busy);
    tow_list_init(&colls->idle);
    tow_index_init(&colls->by_tag);
    init_tag_queue(group, &colls->first, 0);
}

void tow_colls_free(tow_group *group)
{
    TOW_ASSERT(tow_list_empty(&group->colls->busy) && !group->colls->bulky);
    tow_colls *colls = group->colls;
    tow_list_remove(&colls->first.link);
    TOW_LIST_EACH (entry, &colls->idle)
        free(TOW_CONTAINER_OF(entry, tow_tag_queue, link));
    tow_index_free(&colls->by_tag);
    tow_plan_free(colls->spare);
    for (size_t i = 0; i < TOW_HISTORY; i++)
        free(colls->history[i].label);
}

tow_tag_queue *tow_tag_queue_find(tow_group *group, uint64_t tag)
{
    if (!tag)
        return &group->colls->first;
    tow_keyed *found = tow_index_find(&group->colls->by_tag, group, tag);
    return found ? TOW_CONTAINER_OF(found, tow_tag_queue, keyed) : NULL;
}

static tow_tag_queue *find_or_make(tow_group *group, uint64_t tag)
{
    tow_tag_queue *tag_queue = tow_tag_queue_find(group, tag);
    if (tag_queue)
        return tag_queue;
    tag_queue = malloc(sizeof *tag_queue);
    if (tag_queue)
        init_tag_queue(group, tag_queue, tag);
    return tag_queue;
}

tow_coll_op *tow_coll_begin(tow_group *group, uint64_t tag, const tow_signature *signature,
                            const tow_op_settings *settings)
{
    tow_tag_queue *tag_queue = tag ? find_or_make(group, tag) : &group->colls->first;
    tow_coll_op *coll =
        tag_queue ? (tow_coll_op *)tow_op_begin(group->engine, &kinds[signature->kind], settings)
                  : NULL;
    if (!coll)
        return NULL;
    coll->op.peer_info = &group->colls->peer_info;
    coll->op.tag = tag;
    coll->op.mask = TOW_EXACT_TAG;
    coll->group = group;
    coll->tag_queue = tag_queue;
    coll->plan = NULL;
    coll->number = tag_queue->started++;
    coll->signature = *signature;
    coll->label = NULL;
    coll->starts = NULL;
    coll->host_staging = NULL;
    group->references++;
    if (tow_list_empty(&tag_queue->colls))
        tow_list_move(&group->colls->busy, &tag_queue->link);
    tow_list_append(&tag_queue->colls, &coll->link);
    tow_poller_disarm(group->engine, &group->poller);
    tow_group_keep_ticking(group);
    return coll;
}

/* Takes the collective off its queue. Returns its op, for the caller to end. */
static tow_op *retire(tow_coll_op *coll)
{
    tow_tag_queue *tag_queue = coll->tag_queue;
    if (coll->plan)
        tow_plan_retire(coll->plan);
    tow_list_remove(&coll->link);
    if (tow_list_empty(&tag_queue->colls))
        tow_list_move(&coll->group->colls->idle, &tag_queue->link);
    else
        coll->group->scheduled = true;
    return &coll->op;
}

static bool is_revoked(const tow_coll_op *coll)
{
    const tow_group *group = coll->group;
    return group->error &&
           coll->number >= tow_revoke_info_spares(&group->revocation->info, tow_coll_tag(coll));
}

TOW_NOINLINE static unsigned fail_revoked(tow_group *group, tow_tag_queue *tag_queue)
{
    unsigned found = TOW_IDLE;
    TOW_LIST_EACH (entry, &tag_queue->colls) {
        tow_coll_op *coll = TOW_CONTAINER_OF(entry, tow_coll_op, link);
        if (!is_revoked(coll))
            continue;
        if (coll->plan)
            tow_plan_halt(coll->plan);
        if ((coll->host_staging && !tow_host_staging_let_go(coll->host_staging)) ||
            (coll->plan && coll->plan->pending))
            continue;
        tag_queue->failed = TOW_MIN(tag_queue->failed, coll->number);
        if (coll->op.stopping && coll->op.stopping != group->error)
            tow_op_stopped(retire(coll));
        else
            tow_group_fail(group, retire(coll));
        found = TOW_WORKED;
    }
    return found;
}

static void add_to_history(tow_coll_op *coll)
{
    tow_history_entry *oldest =
        &coll->group->colls->history[coll->group->colls->finished++ % TOW_HISTORY];
    if (oldest->label)
        free(oldest->label);
    *oldest = (tow_history_entry){tow_coll_tag(coll), coll->number, coll->signature, coll->label};
    coll->label = NULL;
    coll->group->colls->finished_bytes += coll->op.size;
    coll->group->mailbox->cm->moved.collective_bytes += coll->op.size;
}

static unsigned run(tow_coll_op *coll)
{
    TOW_ASSERT(tow_tag_queue_front(coll->tag_queue) == coll);
    tow_group *group = coll->group;
    unsigned found = TOW_IDLE;
    if (!coll->plan) {
        if (coll->host_staging && !tow_host_staging_copy(coll, false, &found))
            return found;
        coll->plan = tow_plan_new(coll);
        if (coll->plan)
            tow_choose(coll->plan, coll);
        if (!coll->plan || coll->plan->out_of_memory) {
            tow_coll_revoke(coll, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
            return TOW_WORKED;
        }
    }
    found = tow_plan_advance(coll->plan);
    if (!tow_plan_done(coll->plan) ||
        (coll->host_staging && !tow_host_staging_copy(coll, true, &found)))
        return found;
    add_to_history(coll);
    tow_op_finish(retire(coll), TOW_OK);
    return TOW_WORKED;
}

unsigned tow_tag_queue_advance(tow_group *group, tow_tag_queue *tag_queue)
{
    tow_coll_op *front = tow_tag_queue_front(tag_queue);
    unsigned found = is_revoked(front) ? TOW_IDLE : run(front);
    return group->error ? found | fail_revoked(group, tag_queue) : found;
}
