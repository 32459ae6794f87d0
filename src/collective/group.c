/* Creating, closing and freeing a group, and the poller that advances it. */
#include "collective/agree.h"
#include "collective/coll_op.h"
#include "collective/conn.h"
#include "collective/create.h"
#include "collective/hosts.h"
#include "collective/p2p.h"
#include "collective/probe.h"
#include "collective/revoke.h"
#include "collective/shm.h"
#include "collective/shrink.h"
#include "collective/stall_check.h"

/* One allocation holds a group and all its parts. */
typedef struct whole_group {
    tow_group group;
    tow_address_table *address_table;
    tow_timer tick;
    tow_list close_ops;
    tow_task free_task;

    tow_hosts hosts;
    tow_conns conns;
    tow_p2p p2p;
    tow_agreements agreements;
    tow_shrink shrink;
    tow_lineage lineage;
    tow_revocation revocation;
    tow_colls colls;
} whole_group;

typedef struct close_op {
    tow_listed_op listed;
    tow_group *group;
} close_op;

static whole_group *whole_of(tow_group *group)
{
    return TOW_CONTAINER_OF(group, whole_group, group);
}

static void end_close_ops(tow_group *group)
{
    if (!tow_list_empty(&group->colls->busy) || !tow_list_empty(&group->p2p->posted) ||
        !tow_conns_gone(group))
        return;
    tow_coll_shm_close(group);
    tow_plan_free(group->colls->spare);
    group->colls->spare = NULL;
    for (tow_op *op; (op = tow_listed_pop(&whole_of(group)->close_ops));)
        tow_conns_end_close(group, op);
}

unsigned tow_group_advance(tow_group *group)
{
    unsigned found = TOW_IDLE;
    group->scheduled = false;
    if (group->news) {
        group->news = false;
        tow_p2p_progress(group);
        tow_agreements_progress(group);
    }
    TOW_LIST_EACH (entry, &group->colls->busy)
        found |= tow_tag_queue_advance(group, TOW_CONTAINER_OF(entry, tow_tag_queue, link));
    if (group->closed)
        end_close_ops(group);
    return found;
}

static unsigned poll_group(tow_poller *poller)
{
    tow_group *group = TOW_CONTAINER_OF(poller, tow_group, poller);
    tow_coll_shm *shm = group->shm;
    bool waiting = shm && shm->waiting;
    /* While a large message is pending, its other rank is probably copying, which takes longer than
     * a usual spin. TOW_EXPECTING makes the spin longer. */
    if (!group->scheduled && !(waiting && tow_coll_shm_arrived(shm)))
        return (waiting ? shm->poll_flags : TOW_IDLE) |
               (group->colls->bulky ? TOW_EXPECTING : TOW_IDLE);
    poller->used = true;
    return tow_group_advance(group);
}

static bool arm(tow_poller *poller)
{
    tow_group *group = TOW_CONTAINER_OF(poller, tow_group, poller);
    return !group->scheduled && (!group->shm || tow_coll_shm_arm(group->shm));
}

static void disarm(tow_poller *poller)
{
    tow_group *group = TOW_CONTAINER_OF(poller, tow_group, poller);
    if (group->shm)
        tow_coll_shm_disarm(group->shm);
}

static void on_tick(tow_timer *timer)
{
    tow_group *group = &TOW_CONTAINER_OF(timer, whole_group, tick)->group;
    tow_conns_tick(group);
    /* In case a doorbell's datagram was lost. */
    if (group->shm)
        tow_group_schedule(group);
    bool waiting = tow_agreements_tick(group);
    waiting |= tow_stall_check_tick(group);
    waiting |= tow_p2p_tick(group);
    if (waiting)
        tow_group_keep_ticking(group);
}

void tow_group_keep_ticking(tow_group *group)
{
    tow_timer *tick = &whole_of(group)->tick;
    if (!tick->due && !group->closed)
        tow_timer_start(group->engine, tick, TOW_GROUP_TICK, on_tick);
}

tow_group *tow_group_new(tow_mailbox *mailbox, uint64_t id, uint64_t nonce, int capacity,
                         uint64_t timeout)
{
    whole_group *whole = calloc(1, sizeof *whole + (size_t)capacity * sizeof(tow_group_member));
    if (!whole)
        return NULL;
    tow_group *group = &whole->group;
    *group = (tow_group){.engine = mailbox->engine,
                         .mailbox = mailbox,
                         .references = 1,
                         .id = id,
                         .nonce = nonce,
                         .timeout = timeout,
                         .capacity = capacity,
                         .members = (tow_group_member *)(whole + 1),
                         .poller = {.poll = poll_group, .arm = arm, .disarm = disarm},
                         .colls = &whole->colls,
                         .conns = &whole->conns,
                         .revocation = &whole->revocation,
                         .hosts = &whole->hosts,
                         .p2p = &whole->p2p,
                         .agreements = &whole->agreements,
                         .shrink = &whole->shrink,
                         .lineage = &whole->lineage};
    if (!tow_lineage_init(group)) {
        free(whole);
        return NULL;
    }
    tow_engine_retain(group->engine);
    tow_list_init(&whole->close_ops);
    tow_list_init(&whole->agreements.list);
    whole->agreements.recall = tow_create_op_recall;
    tow_colls_init(group);
    tow_p2p_init(group->p2p);
    tow_conns_init(group);
    return group;
}

tow_address_table *tow_group_address_table(tow_group *group)
{
    return whole_of(group)->address_table;
}

tow_op *tow_group_set_ranks(tow_group *group, tow_address_table *address_table, int rank, int size,
                            uint64_t timeout)
{
    TOW_ASSERT(!group->size && rank < size && size <= group->capacity);
    static const tow_signature forming = {TOW_FORMING, TOW_UINT8, TOW_MINIMUM, .root = 0};
    const tow_rank_info *ours = group->members[rank].rank_info;
    whole_of(group)->address_table = address_table;
    address_table->references++;
    group->rank = rank;
    group->size = size;
    for (int other = 0; other < size; other++)
        group->colls->peer_info.same_process |=
            other != rank && group->members[other].rank_info->host == ours->host &&
            group->members[other].rank_info->process == ours->process;
    if (!tow_shrink_init(group))
        return NULL;
    tow_coll_op *coll = tow_coll_begin(group, 0, &forming, &(tow_op_settings){.timeout = timeout});
    if (!coll)
        return NULL;
    coll->data = coll->out = (tow_shares){(char *)&group->hosts->shm_works, 1, NULL, 1, size};
    tow_group_schedule(group);
    /* If the node has closed, no thread may be left to run the poller. */
    if (group->closed)
        tow_group_advance(group);
    return &coll->op;
}

/* This advances the group itself, since a node that is closing may never run the poller again. */
void tow_group_leave(tow_group *group, bool abort)
{
    group->closed = group->news = true;
    group->error = TOW_CLOSED;
    group->revocation->info = (tow_revoke_info){
        .cause = "the group or its node was closed on this rank. Wait for ops before closing"};
    tow_timer_stop(group->engine, &whole_of(group)->tick);
    tow_lineage_leave(group->lineage);
    tow_conns_close(group, abort);
    tow_group_advance(group);
}

static void free_group(tow_task *task)
{
    whole_group *whole = TOW_CONTAINER_OF(task, whole_group, free_task);
    tow_group *group = &whole->group;
    tow_engine *engine = group->engine;
    tow_engine_lock(engine);
    tow_group_leave(group, false);
    tow_shrink_free(group);
    TOW_ASSERT(tow_list_empty(&whole->agreements.list) && tow_list_empty(&whole->p2p.posted) &&
               tow_list_empty(&whole->p2p.unposted));
    tow_conns_free(group);
    tow_coll_shm_close(group);
    tow_poller_remove(&group->poller);
    if (whole->address_table && !--whole->address_table->references) {
        free(whole->address_table->bytes);
        free(whole->address_table);
    }
    tow_engine_release(engine);
    tow_engine_unlock(engine);
    tow_colls_free(group);
    tow_hosts_free(group->hosts);
    for (int rank = 0; rank < group->capacity; rank++)
        free(group->members[rank].why);
    free(whole);
}

void tow_group_unref(tow_group *group)
{
    TOW_ASSERT(group->references);
    if (!--group->references)
        tow_engine_defer(group->engine, &whole_of(group)->free_task, free_group);
}

static void dispose(tow_op *op)
{
    tow_group_unref(((close_op *)op)->group);
}

tow_status tow_group_close(tow_group *group, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "close", .stop = tow_listed_stop, .dispose = dispose};
    tow_op_settings settings;
    tow_status status = tow_op_enter(group->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = tow_op_begin(group->engine, &kind, &settings);
    if (started) {
        ((close_op *)started)->group = group;
        group->references++;
        tow_listed_add(&whole_of(group)->close_ops, started);
        tow_group_leave(group, settings.flags & TOW_ABORT);
    }
    return tow_op_leave(group->engine, started, op);
}

int tow_group_rank(const tow_group *group)
{
    return group->rank;
}

int tow_group_size(const tow_group *group)
{
    return group->size;
}

tow_group *tow_group_retain(tow_group *group)
{
    if (tow_engine_inherited(group->engine))
        return group;
    tow_engine_lock(group->engine);
    group->references++;
    tow_engine_unlock(group->engine);
    return group;
}

void tow_group_release(tow_group *group)
{
    if (!group || tow_engine_inherited(group->engine))
        return;
    tow_engine *engine = group->engine;
    tow_engine_lock(engine);
    tow_group_unref(group);
    tow_engine_unlock(engine);
}
