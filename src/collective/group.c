/* Creating, closing and freeing a group, and the poller that advances it. */
#include "collective/shm.h"

typedef struct close_op {
    tow_listed_op listed;
    tow_group *group;
} close_op;

static bool lacks_messages(const tow_conn *conn)
{
    const tow_peer *peer = conn->once.peer;
    return peer && !conn->excused && peer->close_status != TOW_CLOSED &&
           (peer->loss.unacknowledged || peer->loss.interrupted);
}

static void end_close_op(tow_group *group, tow_op *op)
{
    const tow_conn *lacking = NULL;
    TOW_LIST_EACH (entry, &group->conns) {
        const tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        if (!lacks_messages(conn))
            continue;
        lacking = conn;
        tow_loss_tell(conn->once.peer, op);
    }
    if (!lacking)
        tow_op_finish(op, TOW_OK);
    else if (lacking->once.peer->close_status == TOW_TIMEOUT)
        tow_op_fail(
            op, TOW_TIMEOUT,
            "the group is closed, but rank %d may lack the last messages: nothing moved for "
            "peer_timeout. If such pauses are normal, raise that",
            lacking->rank);
    else
        tow_op_fail(op, TOW_PEER_LOST,
                    "the group is closed, but rank %d is lost, and may lack the last messages: %s",
                    lacking->rank, lacking->once.peer->why);
}

static void end_close_ops(tow_group *group)
{
    if (!tow_list_empty(&group->busy) || !tow_list_empty(&group->p2p))
        return;
    TOW_LIST_EACH (entry, &group->conns) {
        const tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        if (conn->once.peer && conn->once.peer->state != TOW_PEER_GONE)
            return;
    }
    tow_coll_shm_close(group);
    tow_plan_free(group->spare);
    group->spare = NULL;
    for (tow_op *op; (op = tow_listed_pop(&group->close_ops));)
        end_close_op(group, op);
}

unsigned tow_group_advance(tow_group *group)
{
    unsigned found = TOW_IDLE;
    group->scheduled = false;
    if (group->news) {
        group->news = false;
        tow_p2p_progress(group);
        tow_shrink_progress(group);
        tow_agree_progress(group, false);
    }
    TOW_LIST_EACH (entry, &group->busy)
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
        return (waiting ? shm->poll_flags : TOW_IDLE) | (group->bulky ? TOW_EXPECTING : TOW_IDLE);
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

tow_group *tow_group_new(tow_mailbox *mailbox, uint64_t id, uint64_t nonce, int capacity,
                         uint64_t timeout)
{
    tow_group *group = calloc(1, sizeof *group + ((size_t)capacity + 7) / 8);
    tow_group_member *members = calloc((size_t)capacity, sizeof *members);
    if (!group || !members || !tow_probes_register(group, &mailbox->cm)) {
        free(members);
        free(group);
        return NULL;
    }
    group->engine = mailbox->cm.engine;
    group->mailbox = mailbox;
    group->references = 1;
    group->id = group->lineage = id;
    group->nonce = nonce;
    group->timeout = timeout;
    group->kernels = tow_kernels_best();
    group->poller = (tow_poller){.poll = poll_group, .arm = arm, .disarm = disarm};
    group->peer_info = (tow_peer_info){.poller = &group->poller, .name = "the group"};
    group->capacity = capacity;
    group->members = members;
    group->coordinator = -1;
    tow_list *lists[] = {&group->busy,     &group->idle,      &group->conns,     &group->p2p,
                         &group->unposted, &group->close_ops, &group->create_ops};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    tow_index_init(&group->tag_queues);
    tow_tag_queue_init(group, &group->first, 0);
    tow_any_source_init(&group->any_source);
    tow_engine_retain(group->engine);
    tow_conns_open(group);
    return group;
}

tow_op *tow_group_set_ranks(tow_group *group, tow_address_table *address_table, int rank, int size,
                            uint64_t timeout)
{
    static const tow_signature forming = {TOW_FORMING, TOW_UINT8, TOW_MINIMUM, .root = 0};
    const tow_rank_info *ours = group->members[rank].rank_info;
    group->address_table = address_table;
    address_table->references++;
    group->rank = rank;
    group->size = size;
    for (int other = 0; other < size; other++)
        group->peer_info.same_process |= other != rank &&
                                         group->members[other].rank_info->host == ours->host &&
                                         group->members[other].rank_info->process == ours->process;
    tow_coll_op *coll = tow_coll_begin(group, 0, &forming, &(tow_op_settings){.timeout = timeout});
    if (!coll)
        return NULL;
    coll->data = coll->out = (tow_shares){(char *)&group->shm_works, 1, NULL, 1, size};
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
    group->revoke_info = (tow_revoke_info){
        .cause = "the group or its node was closed on this rank. Wait for ops before closing"};
    tow_timer_stop(group->engine, &group->tick);
    tow_list_remove(&group->link);
    tow_probes_drop(group, true);
    tow_conns_close(group, abort);
    tow_group_advance(group);
}

static void free_group(tow_task *task)
{
    tow_group *group = TOW_CONTAINER_OF(task, tow_group, last_step);
    tow_engine *engine = group->engine;
    tow_engine_lock(engine);
    tow_group_leave(group, false);
    tow_conns_free(group);
    tow_coll_shm_close(group);
    tow_poller_remove(&group->poller);
    if (group->address_table && !--group->address_table->references) {
        free(group->address_table->bytes);
        free(group->address_table);
    }
    tow_engine_release(engine);
    tow_engine_unlock(engine);
    tow_list_remove(&group->first.link);
    TOW_LIST_EACH (entry, &group->idle)
        free(TOW_CONTAINER_OF(entry, tow_tag_queue, link));
    tow_index_free(&group->tag_queues);
    tow_plan_free(group->spare);
    for (int rank = 0; rank < group->capacity; rank++)
        free(group->members[rank].why);
    free(group->members);
    for (size_t i = 0; i < TOW_HISTORY; i++)
        free(group->history[i].label);
    free((void *)group->leaders.ranks);
    free((void *)group->column.ranks);
    free(group);
}

void tow_group_unref(tow_group *group)
{
    if (!--group->references)
        tow_engine_defer(group->engine, &group->last_step, free_group);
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
        tow_listed_add(&group->close_ops, started);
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
