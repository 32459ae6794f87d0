/* A group's connections: at most one to each rank in each traffic class, opened by whichever side
 * first needs it (peer/connect_once.h). The lower rank has priority. A connection that ends is
 * never replaced: its rank has gone. */
#include "collective/conn.h"

#include "collective/agree.h"
#include "collective/p2p.h"
#include "collective/probe.h"
#include "collective/revoke.h"
#include "collective/shrink.h"
#include "collective/stall_check.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"

/* A peer refers to its tow_conn for as long as that holds a reference to it. */
static tow_conn *conn_of(const tow_peer *peer)
{
    return peer->protocol_states[TOW_GROUP_PROTOCOL];
}

static tow_conn *find_or_make(tow_group *group, int rank, tow_traffic_class traffic_class)
{
    tow_conn **conn = &group->members[rank].conns[traffic_class];
    if (*conn)
        return *conn;
    *conn = malloc(sizeof **conn);
    if (*conn) {
        **conn = (tow_conn){.group = group, .rank = rank, .traffic_class = traffic_class};
        tow_list_append(&group->conns->list, &(*conn)->link);
    }
    return *conn;
}

static void on_connected(tow_connect_once *once)
{
    tow_conn *conn = TOW_CONTAINER_OF(once, tow_conn, once);
    char label[TOW_LABEL_MAX];
    tow_format(label, sizeof label, "rank %d", conn->rank);
    tow_peer_set_label(once->peer, label);
    once->peer->protocol_states[TOW_GROUP_PROTOCOL] = conn;
    tow_any_source_add(&conn->group->conns->any_source, once->peer);
    tow_revoke_catch_up(conn);
    /* Receives that wait for this connection are posted before its first message, which a later
     * receive from any rank would otherwise take. */
    tow_p2p_progress(conn->group);
    tow_group_note(conn->group);
}

static void on_failed(tow_connect_once *once, const tow_op *op)
{
    const tow_conn *conn = TOW_CONTAINER_OF(once, tow_conn, once);
    tow_group *group = conn->group;
    tow_status status = op->status;
    char why[TOW_CAUSE_MAX];
    if (status == TOW_TIMEOUT)
        tow_format(why, sizeof why,
                   "nothing came from it for %g s, so it is frozen or cut off. If such pauses are "
                   "normal, raise peer_timeout (%s)",
                   tow_to_seconds(op->timeout), tow_op_error(op));
    else
        tow_format(why, sizeof why, "%s", tow_op_error(op));
    group->members[conn->rank].silent |= status == TOW_TIMEOUT;
    if (status == TOW_CONNECT_ERROR || status == TOW_TIMEOUT || status == TOW_PEER_LOST)
        tow_member_goes(group, conn->rank, TOW_UNREACHABLE, why);
    else
        tow_revoke(group, 0, 0, status, "rank %d could not connect to rank %d: %s", group->rank,
                   conn->rank, tow_op_error(op));
    tow_group_note(group);
}

void tow_conn_open(tow_group *group, int rank, tow_traffic_class traffic_class)
{
    static const tow_connect_once_events events = {on_connected, on_failed};
    const tow_group_member *member = &group->members[rank];
    const tow_rank_info *info = member->rank_info;
    tow_conn *conn = find_or_make(group, rank, traffic_class);
    if (conn && (conn->once.peer || conn->once.op || member->state || group->closed))
        return;
    tow_address address;
    uint64_t detail = (uint64_t)group->conns->epoch << 32 |
                      ((uint64_t)group->rank * TOW_TRAFFIC_CLASSES + traffic_class);
    tow_conn_private_data private_data = {tow_group_acceptor_key(group, info->nonce), detail, true,
                                          ""};
    if (!conn || tow_address_decode(info->address, info->address_size, &address) != TOW_OK ||
        !tow_connect_once_start(&conn->once, group->mailbox->cm, &address, &private_data, &events))
        tow_revoke(group, 0, 0, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
}

bool tow_conn_hopeless(const tow_group *group, int rank, tow_traffic_class traffic_class)
{
    const tow_conn *conn = group->members[rank].conns[traffic_class];
    return group->members[rank].state && !(conn && (conn->once.peer || conn->once.op));
}

/* A rank that has gone may have accepted our connect, and sent on it. So a connect to one that has
 * left runs to its end, and a connect to one that is lost runs until this tick. */
void tow_conns_tick(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->conns->list) {
        tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        if (conn->once.op && group->members[conn->rank].state >= TOW_LOST) {
            tow_connect_once_cancel(&conn->once);
            tow_group_note(group);
        }
    }
}

void tow_conn_say(const tow_conn *conn, const tow_frame *frame, const void *payload, size_t size)
{
    if (conn->once.peer && conn->once.peer->state == TOW_PEER_OPEN)
        tow_peer_signal(conn->once.peer, frame, payload, size);
}

typedef struct caller {
    uint32_t epoch;
    int rank;
    tow_traffic_class traffic_class;
} caller;

static caller caller_of(const tow_peer *peer)
{
    uint32_t place = (uint32_t)peer->private_data.detail;
    return (caller){(uint32_t)(peer->private_data.detail >> 32), (int)(place / TOW_TRAFFIC_CLASSES),
                    (tow_traffic_class)(place % TOW_TRAFFIC_CLASSES)};
}

/* A group that has no ranks yet takes on the epoch of its first caller. It defers callers of other
 * epochs until it knows its own. */
static tow_accept_decision admits(tow_acceptor *acceptor, const tow_peer *peer)
{
    tow_group *group = TOW_CONTAINER_OF(acceptor, tow_conns, acceptor)->group;
    caller who = caller_of(peer);
    if (group->size ? who.rank >= group->size || who.rank == group->rank
                    : who.rank >= group->capacity)
        return TOW_REJECT;
    if (!group->size && !group->conns->epoch)
        group->conns->epoch = who.epoch;
    if (who.epoch != group->conns->epoch)
        return group->size ? TOW_REJECT : TOW_DEFER;
    const tow_conn *conn = find_or_make(group, who.rank, who.traffic_class);
    if (!conn)
        return TOW_DEFER;
    return conn->once.peer ? TOW_REJECT
                           : tow_connect_once_admits(&conn->once, peer, group->rank < who.rank);
}

static void on_accepted(tow_acceptor *acceptor, tow_peer *peer)
{
    const tow_group *group = TOW_CONTAINER_OF(acceptor, tow_conns, acceptor)->group;
    caller who = caller_of(peer);
    tow_conn *conn = group->members[who.rank].conns[who.traffic_class];
    TOW_ASSERT(!conn->once.peer);
    tow_connect_once_accept(&conn->once, peer);
    on_connected(&conn->once);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    tow_group_leave(TOW_CONTAINER_OF(acceptor, tow_conns, acceptor)->group, false);
}

tow_group *tow_group_of_acceptor(tow_acceptor *acceptor)
{
    return acceptor->admits == admits ? TOW_CONTAINER_OF(acceptor, tow_conns, acceptor)->group
                                      : NULL;
}

void tow_conns_init(tow_group *group)
{
    tow_conn_manager *cm = group->mailbox->cm;
    group->conns->group = group;
    tow_list_init(&group->conns->list);
    tow_any_source_init(&group->conns->any_source);
    group->conns->acceptor = (tow_acceptor){.key = tow_group_acceptor_key(group, group->nonce),
                                            .admits = admits,
                                            .opened = on_accepted,
                                            .closed = on_node_closed};
    tow_list_append(&cm->acceptors, &group->conns->acceptor.link);
    if (cm->closed)
        tow_group_leave(group, true);
}

/* From here on, what a rank may lack is reported by the group's close or else by the node, unless
 * the program has heard that the rank is gone, or has given it up. */
static void account_for(tow_conn *conn, bool abort)
{
    const tow_group *group = conn->group;
    const tow_group_member *member = &group->members[conn->rank];
    tow_peer *peer = conn->once.peer;
    bool known = group->revocation->reported || member->reported || peer->cm->aborted;
    conn->excused |= abort || !group->formed || (member->state && known);
    if (conn->excused) {
        tow_loss_dismiss(peer);
    } else if (!peer->loss.group_closed) {
        peer->loss.group_closed = true;
        peer->loss.dismissed = false;
        tow_loss_progress(peer);
    }
}

/* The other rank may have accepted the connect already. Without a BYE it would take this one for
 * lost, and tell all the others so. */
static void cancel_connect(tow_conn *conn, bool abort)
{
    const tow_group *group = conn->group;
    tow_peer *peer = conn->once.op ? tow_connect_opening_peer(conn->once.op) : NULL;
    if (peer && !abort && group->members[conn->rank].state != TOW_LOST) {
        if (group->shrink->decided)
            tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_GOES_ON}, NULL, 0);
        tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_BYE}, NULL, 0);
    }
    tow_connect_once_cancel(&conn->once);
}

static void close_conn(tow_conn *conn, bool abort)
{
    const tow_group *group = conn->group;
    const tow_group_member *member = &group->members[conn->rank];
    /* A rank that another rank has lost would not answer this one's close either. */
    bool lost = member->state == TOW_LOST;
    if (group->shrink->decided)
        tow_conn_say(conn, &(tow_frame){.kind = TOW_FRAME_GOES_ON}, NULL, 0);
    if (lost && !conn->excused)
        tow_peer_lose(conn->once.peer, member->why ? member->why : "another rank has lost it");
    tow_peer_start_closing(conn->once.peer, abort || lost);
}

void tow_conns_close(tow_group *group, bool abort)
{
    tow_list_remove(&group->conns->acceptor.link);
    /* All first, since closing one connection may end the group's close. */
    TOW_LIST_EACH (entry, &group->conns->list)
        if (TOW_CONTAINER_OF(entry, tow_conn, link)->once.peer)
            account_for(TOW_CONTAINER_OF(entry, tow_conn, link), abort);
    TOW_LIST_EACH (entry, &group->conns->list)
        cancel_connect(TOW_CONTAINER_OF(entry, tow_conn, link), abort);
    TOW_LIST_EACH (entry, &group->conns->list)
        if (TOW_CONTAINER_OF(entry, tow_conn, link)->once.peer)
            close_conn(TOW_CONTAINER_OF(entry, tow_conn, link), abort);
}

static bool lacks_messages(const tow_conn *conn)
{
    const tow_peer *peer = conn->once.peer;
    return peer && !conn->excused && peer->close_status != TOW_CLOSED &&
           (peer->loss.unacknowledged || peer->loss.interrupted);
}

void tow_conns_end_close(tow_group *group, tow_op *op)
{
    const tow_conn *lacking = NULL;
    TOW_LIST_EACH (entry, &group->conns->list) {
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

bool tow_conns_gone(const tow_group *group)
{
    TOW_LIST_EACH (entry, &group->conns->list) {
        const tow_peer *peer = TOW_CONTAINER_OF(entry, tow_conn, link)->once.peer;
        if (peer && peer->state != TOW_PEER_GONE)
            return false;
    }
    return true;
}

void tow_conns_free(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->conns->list) {
        tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        if (conn->once.peer) {
            conn->once.peer->protocol_states[TOW_GROUP_PROTOCOL] = NULL;
            tow_any_source_add(&group->mailbox->any_source, conn->once.peer);
        }
        tow_connect_once_free(&conn->once);
        free(conn);
    }
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_conn *conn = conn_of(peer);
    if (peer->closed_here)
        return;
    if (!conn && frame->kind == TOW_FRAME_MEMBER_STATE) {
        tow_probe_on_answer(peer, frame);
    } else if (!conn) {
        tow_peer_lose(peer, "it sent a frame of a group that it has no place in");
    } else if (frame->kind == TOW_FRAME_STALL_QUERY && size >= sizeof(tow_signature)) {
        tow_stall_check_on_ask(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_STALL_STATUS) {
        tow_stall_check_on_answer(conn, frame);
    } else if (frame->kind == TOW_FRAME_GROUP_REVOKE) {
        tow_revoke_on_frame(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_LOST) {
        tow_revoke_on_loss(conn, frame, payload, size);
    } else if (frame->kind >= TOW_FRAME_JOIN && frame->kind <= TOW_FRAME_ABSTAIN) {
        tow_agreements_on_frame(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_GOES_ON) {
        conn->group->members[conn->rank].goes_on = true;
    } else {
        tow_peer_lose(peer, "it sent a frame out of turn");
    }
}

static void on_change(tow_peer *peer)
{
    tow_conn *conn = conn_of(peer);
    tow_group *group = conn->group;
    if (!peer->closed_here)
        tow_member_goes_with(group, conn->rank, peer);
    else if (peer->state == TOW_PEER_GONE && group->closed)
        tow_group_advance(group);
}

const tow_protocol *tow_group_protocol(void)
{
    static const tow_protocol protocol = {
        .frame = on_frame, .changed = on_change, .free = tow_probes_free};
    return &protocol;
}
