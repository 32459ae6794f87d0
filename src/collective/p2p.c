/* Sends and receives between two ranks. Each wraps a message op, so that it can wait for its
 * connection and name ranks in its errors. */
#include "collective/p2p.h"

#include "collective/conn.h"
#include "collective/revoke.h"
#include "gpu/span.h"

typedef struct p2p_op {
    tow_op op;
    tow_list link;
    tow_group *group;
    tow_span span; /* Until it is posted. */
    tow_op *inner;
    tow_watch watch;
    uint64_t seq; /* Its place in the order of the node's receives. */
    int rank;
    int missed; /* The lost rank that has failed a receive from any rank; otherwise -1. */
} p2p_op;

_Static_assert(sizeof(p2p_op) <= TOW_OP_SIZE, "it fits an op");

static const tow_op_kind sending, receiving;

void tow_p2p_init(tow_p2p *p2p)
{
    tow_list_init(&p2p->posted);
    tow_list_init(&p2p->unposted);
}

static void fail_for(p2p_op *p2p, int rank)
{
    char cause[TOW_CAUSE_MAX];
    tow_status status = tow_member_explain(p2p->group, rank, cause);
    p2p->group->members[rank].reported = true;
    tow_op_fail(&p2p->op, status, "the %s failed: %s", p2p->op.kind->name, cause);
}

static void time_out(p2p_op *p2p)
{
    char other[32] = "some rank";
    if (p2p->rank != TOW_ANY_RANK)
        tow_format(other, sizeof other, "rank %d", p2p->rank);
    tow_op_fail(&p2p->op, TOW_TIMEOUT,
                "the %s (tag %llu) did not end within %g s. Check that %s does its part, or allow "
                "more time",
                p2p->op.kind->name, (unsigned long long)p2p->op.tag,
                tow_to_seconds(p2p->op.timeout), other);
}

/* Fails an op that has moved no message. */
static void give_up(p2p_op *p2p)
{
    int rank = p2p->rank == TOW_ANY_RANK ? p2p->missed : p2p->rank;
    tow_list_remove(&p2p->link);
    if (p2p->op.stopping == TOW_TIMEOUT)
        time_out(p2p);
    else if (p2p->op.stopping)
        tow_op_stopped(&p2p->op);
    else if (p2p->group->error)
        tow_group_fail(p2p->group, &p2p->op);
    else if (rank >= 0 && p2p->group->members[rank].state)
        fail_for(p2p, rank);
    else if (p2p->inner)
        tow_op_fail(&p2p->op, p2p->inner->status, "%s", tow_op_error(p2p->inner));
    else
        tow_op_fail(&p2p->op, TOW_NO_MEMORY, "there is no memory to start it: free some");
}

static const tow_conn *conn_with(const tow_group *group, const tow_peer *peer)
{
    TOW_LIST_EACH (entry, &group->conns->list)
        if (TOW_CONTAINER_OF(entry, tow_conn, link)->once.peer == peer)
            return TOW_CONTAINER_OF(entry, tow_conn, link);
    return NULL;
}

static void on_ended(tow_watch *watch, tow_op *inner)
{
    p2p_op *p2p = TOW_CONTAINER_OF(watch, p2p_op, watch);
    tow_op *op = &p2p->op;
    if (p2p->rank == TOW_ANY_RANK && inner->message.peer)
        p2p->rank = conn_with(p2p->group, inner->message.peer)->rank;
    if (p2p->rank >= 0)
        tow_member_gone_from(p2p->group, p2p->rank, TOW_P2P_TRAFFIC);
    if (p2p->group->closed)
        tow_group_schedule(p2p->group);
    if (inner->status != TOW_OK && inner->status != TOW_TRUNCATED) {
        give_up(p2p);
        return;
    }
    tow_list_remove(&p2p->link);
    op->has_message = inner->has_message;
    if (inner->has_message)
        op->message = (tow_message){NULL, inner->message.tag, inner->message.size};
    if (inner->status == TOW_OK)
        tow_op_finish(op, TOW_OK);
    else
        tow_op_fail(op, TOW_TRUNCATED,
                    "the message from rank %d (tag %llu) has %llu bytes, the buffer %llu. It is "
                    "still queued: receive it into a larger buffer",
                    p2p->rank, (unsigned long long)op->tag, (unsigned long long)op->message.size,
                    (unsigned long long)op->size);
}

static void post(p2p_op *p2p, tow_peer *peer)
{
    static const tow_op_settings settings = {.timeout = TOW_NEVER, .space = TOW_P2P_TRAFFIC};
    tow_group *group = p2p->group;
    tow_wanted wanted = {peer, &group->conns->any_source, p2p->op.tag, TOW_EXACT_TAG, p2p->seq};
    tow_list_move(&group->p2p->posted, &p2p->link);
    p2p->op.peer_info = peer ? &peer->peer_info : NULL;
    p2p->inner = p2p->op.kind == &sending
                     ? tow_send_message(peer, &p2p->span, p2p->op.tag, &settings)
                     : tow_recv_message(group->mailbox, &wanted, &p2p->span, &settings);
    if (p2p->inner)
        tow_op_watch(p2p->inner, &p2p->watch, on_ended);
    else
        give_up(p2p);
}

static void try_to_post(p2p_op *p2p)
{
    tow_group *group = p2p->group;
    bool any = p2p->rank == TOW_ANY_RANK;
    tow_peer *peer = any ? NULL : tow_conn_peer(group, p2p->rank, TOW_P2P_TRAFFIC);
    if (group->error || (!any && tow_conn_hopeless(group, p2p->rank, TOW_P2P_TRAFFIC))) {
        give_up(p2p);
        return;
    }
    if (any ? group->gone > 0 : !peer)
        tow_group_keep_ticking(group);
    if (any || peer)
        post(p2p, peer);
    else
        tow_conn_open(group, p2p->rank, TOW_P2P_TRAFFIC);
}

/* Cancels the posted ops: all of them, or the receives from any rank if `missed` is a rank.
 * Stopping one op may end others, so the list is taken over first. */
static void cancel_each(tow_group *group, int missed)
{
    tow_list rest;
    tow_list_take(&rest, &group->p2p->posted);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each is unlinked in its turn.
    for (tow_list *entry; (entry = tow_list_pop(&rest));) {
        p2p_op *p2p = TOW_CONTAINER_OF(entry, p2p_op, link);
        tow_list_append(&group->p2p->posted, entry);
        if (missed >= 0 && p2p->rank != TOW_ANY_RANK)
            continue;
        p2p->missed = missed;
        tow_op_stop(p2p->inner, TOW_CANCELLED);
    }
}

void tow_p2p_progress(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->p2p->unposted)
        try_to_post(TOW_CONTAINER_OF(entry, p2p_op, link));
    if (group->error)
        cancel_each(group, -1);
}

/* Fails the receives from any rank once a rank is lost, or all others have gone. A rank whose
 * connection is still open may have messages on their way, whatever others report of it. */
bool tow_p2p_tick(tow_group *group)
{
    int missed = -1, silent = 0;
    bool lingering = false;
    for (int rank = 0; group->gone && !tow_list_empty(&group->p2p->posted) && rank < group->size;
         rank++) {
        const tow_peer *peer = tow_conn_peer(group, rank, TOW_P2P_TRAFFIC);
        tow_member_state state = group->members[rank].state;
        if (state && peer && peer->state == TOW_PEER_OPEN)
            lingering = true;
        else if (state && (++silent == group->size - 1 || state == TOW_LOST) && missed < 0)
            missed = rank;
    }
    if (missed >= 0)
        cancel_each(group, missed);
    return lingering || !tow_list_empty(&group->p2p->unposted);
}

static void stop(tow_op *op)
{
    p2p_op *p2p = (p2p_op *)op;
    if (p2p->inner)
        tow_op_stop(p2p->inner, TOW_CANCELLED);
    else
        give_up(p2p);
}

static void dispose(tow_op *op)
{
    p2p_op *p2p = (p2p_op *)op;
    tow_span_free(&p2p->span);
    if (p2p->inner)
        tow_op_unref(p2p->inner);
    tow_group_unref(p2p->group);
}

static tow_status put_back(tow_op *op)
{
    tow_op *inner = ((p2p_op *)op)->inner;
    return inner->kind->put_back(inner);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    int rank = ((const p2p_op *)op)->rank;
    if (rank == TOW_ANY_RANK)
        tow_format(text, capacity, "any rank to send");
    else
        tow_format(text, capacity, "rank %d to %s", rank,
                   op->kind == &sending ? "receive" : "send");
}

static const tow_op_kind sending = {"send", stop, dispose, NULL, awaits};
static const tow_op_kind receiving = {"recv", stop, dispose, put_back, awaits};

static tow_op *begin(tow_group *group, const tow_op_kind *kind, tow_span *span, int rank,
                     uint64_t tag, const tow_op_settings *settings)
{
    p2p_op *p2p = (p2p_op *)tow_op_begin(group->engine, kind, settings);
    if (!p2p)
        return NULL;
    p2p->op.tag = tag;
    p2p->op.mask = TOW_EXACT_TAG;
    p2p->op.size = span->size;
    p2p->group = group;
    p2p->span = *span;
    p2p->inner = NULL;
    p2p->seq = ++group->mailbox->seq;
    p2p->rank = rank;
    p2p->missed = -1;
    *span = tow_span_of(NULL, 0);
    group->references++;
    tow_list_append(&group->p2p->unposted, &p2p->link);
    try_to_post(p2p);
    return &p2p->op;
}

static tow_status start(tow_group *group, const tow_op_kind *kind, const tow_buffer *parts,
                        size_t count, int rank, const tow_collective_options *options, tow_op **op)
{
    bool any = kind == &receiving && rank == TOW_ANY_RANK && group->size > 1;
    if (!any && (rank < 0 || rank >= group->size || rank == group->rank))
        return tow_fail(TOW_INVALID,
                        "a %s needs another rank than this one (%d) from 0 to %d, not %d",
                        kind->name, group->rank, group->size - 1, rank);
    tow_collective_options asked;
    tow_op_settings settings;
    tow_span span;
    tow_status status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_group_enter(group, options, &asked, &settings);
    if (status == TOW_OK)
        status =
            tow_op_leave(group->engine, begin(group, kind, &span, rank, asked.tag, &settings), op);
    tow_span_free(&span);
    return status;
}

tow_status tow_group_send(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                          const tow_collective_options *options, tow_op **op)
{
    return start(group, &sending, parts, count, rank, options, op);
}

tow_status tow_group_recv(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                          const tow_collective_options *options, tow_op **op)
{
    return start(group, &receiving, parts, count, rank, options, op);
}

int tow_op_rank(const tow_op *op)
{
    bool received = op->kind == &receiving && tow_op_status(op) == TOW_OK;
    return received ? ((const p2p_op *)op)->rank : TOW_ANY_RANK;
}
