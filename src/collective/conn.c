/* A group's connections: at most one to each rank in each traffic class.
 *
 * Either side may call. The callee decides: it welcomes the call, or closes it because there is a
 * connection already or its own call is under way. Of two calls that cross, the lower rank's
 * wins. */
#include "collective/state.h"

/* What a peer that is, or may become, a connection keeps at its protocol state. */
typedef struct conn_ref {
    tow_conn *conn;
} conn_ref;

static tow_conn *conn_of(const tow_peer *peer)
{
    const conn_ref *state = peer->protocol_states[TOW_GROUP_PROTOCOL];
    return state ? state->conn : NULL;
}

static bool attach_conn_ref(tow_peer *peer, tow_conn *conn)
{
    conn_ref *state = malloc(sizeof *state);
    if (state)
        state->conn = conn;
    peer->protocol_states[TOW_GROUP_PROTOCOL] = state;
    return state;
}

static void unplug(tow_peer *peer)
{
    free(peer->protocol_states[TOW_GROUP_PROTOCOL]);
    peer->protocol_states[TOW_GROUP_PROTOCOL] = NULL;
}

static tow_conn *find_or_make(tow_group *group, int rank, tow_traffic_class traffic_class)
{
    tow_conn **conn = &group->members[rank].conns[traffic_class];
    if (*conn)
        return *conn;
    *conn = malloc(sizeof **conn);
    if (*conn) {
        **conn = (tow_conn){.group = group, .rank = rank, .traffic_class = traffic_class};
        tow_list_append(&group->conns, &(*conn)->link);
    }
    return *conn;
}

static void drop_dial(tow_conn *conn)
{
    tow_op *dial = conn->dial;
    if (!dial)
        return;
    conn->dial = NULL;
    tow_list_remove(&conn->dialled.link);
    tow_op_stop(dial, TOW_CANCELLED);
    tow_peer *candidate = dial->message.peer;
    if (candidate && candidate != conn->peer) {
        unplug(candidate);
        tow_peer_start_closing(candidate, false);
    }
    tow_op_unref(dial);
}

/* A call of ours that has lost is left to be turned down: cut off, it would look like a death. */
static void adopt(tow_conn *conn, tow_peer *peer)
{
    conn->peer = tow_peer_ref(peer);
    tow_any_source_add(&conn->group->any_source, peer);
    tow_revoke_catch_up(conn);
    /* Before its first message, which a later receive from any rank would otherwise take. */
    tow_p2p_progress(conn->group);
    tow_group_note(conn->group);
}

static void on_dialled(tow_watch *watch, tow_op *dial)
{
    tow_conn *conn = TOW_CONTAINER_OF(watch, tow_conn, dialled);
    if (dial->status == TOW_OK && !attach_conn_ref(dial->message.peer, conn))
        tow_peer_lose(dial->message.peer, "memory ran out on this side");
    tow_group_note(conn->group);
}

void tow_conn_open(tow_group *group, int rank, tow_traffic_class traffic_class)
{
    const tow_group_member *member = &group->members[rank];
    tow_conn *conn = find_or_make(group, rank, traffic_class);
    if (conn && (conn->peer || conn->dial || member->state || group->closed))
        return;
    tow_address address;
    uint64_t detail = (uint64_t)group->epoch << 32 |
                      ((uint64_t)group->rank * TOW_TRAFFIC_CLASSES + traffic_class);
    tow_conn_private_data private_data = {tow_group_acceptor_key(group, member->rank_info->nonce),
                                          detail, true};
    /* A shrink calls ranks to learn whether they are there, and silence is an answer. */
    tow_op_settings settings = {.timeout = group->mailbox->cm.config->peer_timeout,
                                .has_timeout = group->shrunk};
    if (conn && tow_address_decode(member->rank_info->address, member->rank_info->address_size,
                                   &address) == TOW_OK)
        conn->dial = tow_cm_connect(&group->mailbox->cm, NULL, &address, &private_data, &settings);
    if (!conn || !conn->dial) {
        tow_revoke(group, 0, 0, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
        return;
    }
    tow_op_watch(conn->dial, &conn->dialled, on_dialled);
}

bool tow_conn_hopeless(const tow_group *group, int rank, tow_traffic_class traffic_class)
{
    const tow_conn *conn = group->members[rank].conns[traffic_class];
    return group->members[rank].state && !(conn && (conn->peer || conn->dial));
}

/* Whether a call may still be welcomed. A rank that has left may have taken it, and sent on it. */
static bool has_prospects(const tow_conn *conn)
{
    if (conn->dial->status == TOW_OK)
        return conn->dial->message.peer->state == TOW_PEER_OPEN;
    tow_member_state state = conn->group->members[conn->rank].state;
    return state == TOW_HERE || state == TOW_LEFT;
}

/* A call without prospects is kept until a tick. That leaves time for the other side's call, or for
 * its welcome. */
void tow_conns_progress(tow_group *group, bool ticked)
{
    TOW_LIST_EACH (entry, &group->conns) {
        tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        const tow_op *dial = conn->dial;
        if (!dial)
            continue;
        tow_status status = dial->status;
        if (conn->peer) {
            if (status != TOW_PENDING)
                drop_dial(conn);
            continue;
        }
        group->members[conn->rank].silent |= status == TOW_TIMEOUT;
        if (status == TOW_CONNECT_ERROR || status == TOW_TIMEOUT || status == TOW_PEER_LOST)
            tow_member_goes(group, conn->rank, TOW_UNREACHABLE, tow_op_error(dial));
        /* The callee may have taken it as the connection, and would then turn down every other. */
        else if (status == TOW_OK && dial->message.peer->error == TOW_PEER_LOST)
            tow_member_goes(group, conn->rank, TOW_UNREACHABLE, dial->message.peer->why);
        else if (status != TOW_OK && status != TOW_PENDING)
            tow_revoke(group, 0, 0, status, "rank %d could not call rank %d: %s", group->rank,
                       conn->rank, tow_op_error(dial));
        else if (!ticked || has_prospects(conn))
            continue;
        drop_dial(conn);
        tow_group_note(group);
    }
}

void tow_conn_say(const tow_conn *conn, const tow_frame *frame, const void *payload, size_t size)
{
    if (conn->peer && conn->peer->state == TOW_PEER_OPEN)
        tow_peer_signal(conn->peer, frame, payload, size);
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

static bool admits(tow_acceptor *acceptor, const tow_peer *peer)
{
    const tow_group *group = TOW_CONTAINER_OF(acceptor, tow_group, acceptor);
    caller who = caller_of(peer);
    if (!group->size)
        return who.rank < group->capacity;
    return who.epoch == group->epoch && who.rank < group->size && who.rank != group->rank;
}

static void on_called(tow_acceptor *acceptor, tow_peer *peer)
{
    tow_group *group = TOW_CONTAINER_OF(acceptor, tow_group, acceptor);
    caller who = caller_of(peer);
    if (!group->epoch)
        group->epoch = who.epoch;
    tow_conn *conn =
        who.epoch == group->epoch ? find_or_make(group, who.rank, who.traffic_class) : NULL;
    if (!conn || conn->peer || (conn->dial && group->rank < who.rank) ||
        !attach_conn_ref(peer, conn)) {
        tow_peer_start_closing(peer, false);
        return;
    }
    tow_peer_signal(peer, &(tow_frame){.kind = TOW_FRAME_WELCOME}, NULL, 0);
    adopt(conn, peer);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    tow_group_leave(TOW_CONTAINER_OF(acceptor, tow_group, acceptor), false);
}

void tow_conns_open(tow_group *group)
{
    tow_conn_manager *cm = &group->mailbox->cm;
    group->acceptor = (tow_acceptor){.key = tow_group_acceptor_key(group, group->nonce),
                                     .admits = admits,
                                     .opened = on_called,
                                     .closed = on_node_closed};
    tow_list_append(&cm->acceptors, &group->acceptor.link);
    if (cm->closed)
        tow_group_leave(group, true);
}

/* From here on, what a rank may lack is reported by the group's close or else by the node, unless
 * the program has heard that the rank is gone, or has given it up. */
static void account_for(tow_conn *conn, bool abort)
{
    const tow_group *group = conn->group;
    const tow_group_member *member = &group->members[conn->rank];
    tow_peer *peer = conn->peer;
    bool known = group->reported || member->reported || peer->cm->aborted;
    conn->excused |= abort || !group->formed || (member->state && known);
    if (conn->excused) {
        tow_loss_dismiss(peer);
    } else if (!peer->loss.group_closed) {
        peer->loss.group_closed = true;
        peer->loss.dismissed = false;
        tow_loss_progress(peer);
    }
}

static void close_conn(tow_conn *conn, bool abort)
{
    const tow_group *group = conn->group;
    const tow_group_member *member = &group->members[conn->rank];
    /* A rank that another has lost would not answer either. */
    bool lost = member->state == TOW_LOST;
    if (group->shrunk && group->listed)
        tow_conn_say(conn, &(tow_frame){.kind = TOW_FRAME_GOES_ON}, NULL, 0);
    if (lost && !conn->excused)
        tow_peer_lose(conn->peer, member->why ? member->why : "another rank has lost it");
    tow_peer_start_closing(conn->peer, abort || lost);
}

void tow_conns_close(tow_group *group, bool abort)
{
    tow_list_remove(&group->acceptor.link);
    /* All first, since closing one connection may end the group's close. */
    TOW_LIST_EACH (entry, &group->conns)
        if (TOW_CONTAINER_OF(entry, tow_conn, link)->peer)
            account_for(TOW_CONTAINER_OF(entry, tow_conn, link), abort);
    TOW_LIST_EACH (entry, &group->conns)
        drop_dial(TOW_CONTAINER_OF(entry, tow_conn, link));
    TOW_LIST_EACH (entry, &group->conns)
        if (TOW_CONTAINER_OF(entry, tow_conn, link)->peer)
            close_conn(TOW_CONTAINER_OF(entry, tow_conn, link), abort);
}

void tow_conns_free(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->conns) {
        tow_conn *conn = TOW_CONTAINER_OF(entry, tow_conn, link);
        if (conn->peer) {
            unplug(conn->peer);
            tow_any_source_add(&group->mailbox->any_source, conn->peer);
            tow_peer_unref(conn->peer);
        }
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
    } else if (conn && frame->kind == TOW_FRAME_WELCOME && !conn->peer) {
        adopt(conn, peer);
    } else if (!conn || conn->peer != peer) {
        tow_peer_lose(peer, "it sent a frame of a group that it has no place in");
    } else if (frame->kind == TOW_FRAME_ASK && size >= sizeof(tow_signature)) {
        tow_stall_check_on_ask(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_ANSWER) {
        tow_stall_check_on_answer(conn, frame);
    } else if (frame->kind == TOW_FRAME_GROUP_REVOKE) {
        tow_revoke_on_frame(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_LOST) {
        tow_revoke_on_loss(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_JOIN || frame->kind == TOW_FRAME_SURVIVORS) {
        tow_shrink_on_frame(conn, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_GOES_ON) {
        conn->group->members[conn->rank].goes_on = true;
    } else if (frame->kind == TOW_FRAME_AGREE) {
        tow_agree_on_question(conn, frame);
    } else if (frame->kind == TOW_FRAME_REPLY) {
        tow_agree_on_reply(conn, frame);
    } else {
        tow_peer_lose(peer, "it sent a frame out of turn");
    }
}

static void on_change(tow_peer *peer)
{
    tow_conn *conn = conn_of(peer);
    tow_group *group = conn->group;
    if (conn->peer != peer)
        return;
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
