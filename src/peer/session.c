/* A peer's life on its link: opening, control frames and the ways to leave. */
#include "peer/conn_manager.h"
#include "peer/data_sockets.h"
#include "peer/listener.h"

/* How soon an acceptor that has deferred a peer is asked again. */
#define DEFERRAL (10 * TOW_MS)

static void enter(tow_peer *peer, tow_peer_state state)
{
    TOW_ASSERT(state > peer->state);
    if (peer->state == TOW_PEER_OPENING && peer->called_us)
        peer->cm->arriving_count--;
    peer->state = state;
    void (*opened)(void *, tow_peer *) = peer->opened;
    peer->opened = NULL;
    if (opened)
        opened(peer->opener, peer);
}

bool tow_peer_has_traffic(const tow_peer *peer)
{
    return tow_ack_count(peer) < peer->acks.sent || !tow_protocols_drained(peer) ||
           !tow_protocols_quiet(peer);
}

/* A peer that has said BYE wants no more messages, so it lacks none. */
static void note_loss(tow_peer *peer)
{
    tow_conn_manager *cm = peer->cm;
    tow_loss *loss = &peer->loss;
    loss->unacknowledged = !peer->heard_bye && tow_ack_count(peer) < peer->acks.required;
    loss->interrupted = peer->closed_here && !tow_protocols_quiet(peer);
    cm->discarded |= cm->aborted && loss->unacknowledged;
    /* A group reports the loss of its ranks, for as long as it and its node are open. */
    loss->dismissed |= peer->private_data.hidden && !cm->closed && !loss->group_closed;
    tow_loss_progress(peer);
}

static void end(tow_peer *peer, tow_status close_status)
{
    if (peer->state >= TOW_PEER_ENDING)
        return;
    peer->close_status = close_status;
    tow_liveness_stop(peer);
    if (close_status != TOW_OK)
        note_loss(peer);
    tow_timer_stop(peer->engine, &peer->deferral);
    tow_timer_stop(peer->engine, &peer->acks.timer);
    tow_backlog_clear(peer);
    tow_data_sockets_close(peer);
    peer->link->methods->close(peer->link);
    enter(peer, TOW_PEER_ENDING);
    tow_protocols_changed(peer);
}

void tow_peer_time_out(tow_peer *peer)
{
    end(peer, TOW_TIMEOUT);
}

TOW_NOINLINE void tow_peer_lose(tow_peer *peer, const char *why)
{
    TOW_ASSERT_LOCKED(peer->engine);
    if (peer->state >= TOW_PEER_ENDING)
        return;
    tow_format(peer->why, sizeof peer->why, "%s", why);
    peer->error = TOW_PEER_LOST;
    peer->cm->peers_lost += peer->state != TOW_PEER_OPENING;
    tow_log(peer->engine, peer->state == TOW_PEER_OPENING ? TOW_LOG_INFO : TOW_LOG_WARNING,
            "lost the peer %s: %s", peer->peer_info.name, why);
    end(peer, TOW_PEER_LOST);
}

static void send_kind(tow_peer *peer, uint32_t kind)
{
    tow_peer_signal(peer, &(tow_frame){.kind = kind}, NULL, 0);
}

static bool finished(const tow_peer *peer)
{
    return peer->state == TOW_PEER_LEAVING && peer->heard_bye && tow_protocols_quiet(peer);
}

void tow_peer_advance(tow_peer *peer)
{
    if (peer->state == TOW_PEER_DRAINING && tow_protocols_drained(peer)) {
        enter(peer, TOW_PEER_LEAVING);
        send_kind(peer, TOW_FRAME_BYE);
    }
    if (!finished(peer))
        return;
    if (!peer->sent_fin)
        send_kind(peer, TOW_FRAME_FIN);
    peer->sent_fin = true;
    if (peer->heard_fin && !tow_backlog_pending(&peer->backlog))
        end(peer, TOW_OK);
}

void tow_peer_start_closing(tow_peer *peer, bool abort)
{
    TOW_ASSERT_LOCKED(peer->engine);
    tow_peer_state state = peer->state;
    bool first = !peer->closed_here;
    peer->closed_here = true;
    peer->error = TOW_CLOSED;
    if (state < TOW_PEER_ENDING && (abort || state == TOW_PEER_OPENING)) {
        end(peer, TOW_CLOSED);
        return;
    }
    if (first)
        tow_liveness_on_closing(peer);
    if (state == TOW_PEER_OPEN)
        enter(peer, TOW_PEER_DRAINING);
    tow_protocols_changed(peer);
    tow_peer_advance(peer);
}

static void send_open(tow_peer *peer)
{
    tow_protocols_start(peer);
    const tow_conn_private_data *private_data = &peer->private_data;
    tow_frame frame = {.open = {TOW_FRAME_OPEN, .detail = private_data->detail,
                                .key = private_data->key, .hidden = private_data->hidden}};
    static char padding[TOW_PAYLOAD_MAX];
    if (private_data->key == TOW_PATH_TEST_KEY)
        tow_peer_signal(peer, &frame, padding, TOW_MIN(private_data->detail, sizeof padding));
    else
        tow_peer_signal(peer, &frame, private_data->label, strlen(private_data->label));
}

static void enter_open(tow_peer *peer)
{
    tow_log(peer->engine, TOW_LOG_INFO, "connected with %s over %s", peer->peer_info.name,
            peer->transports[0].name);
    enter(peer, TOW_PEER_OPEN);
    if (peer->called_us)
        send_open(peer);
    else
        tow_data_sockets_await_demand(peer);
}

static void ask_acceptor(tow_timer *deferral)
{
    tow_peer *peer = TOW_CONTAINER_OF(deferral, tow_peer, deferral);
    tow_acceptor *acceptor = tow_cm_acceptor(peer->cm, peer->private_data.key);
    tow_accept_decision decision = acceptor ? acceptor->admits(acceptor, peer) : TOW_REJECT;
    if (decision == TOW_REJECT) {
        tow_peer_start_closing(peer, true);
    } else if (decision == TOW_DEFER) {
        tow_timer_start(peer->engine, deferral, DEFERRAL, ask_acceptor);
    } else {
        enter_open(peer);
        acceptor->opened(acceptor, peer);
    }
}

static void on_open(tow_peer *peer, const tow_frame *frame, const char *payload, size_t size)
{
    if (peer->called_us && frame->open.key) {
        peer->private_data = (tow_conn_private_data){frame->open.key, frame->open.detail,
                                                     frame->open.hidden != 0, ""};
        char label[TOW_LABEL_MAX + 1] = "";
        if (size)
            memcpy(label, payload, TOW_MIN(size, TOW_LABEL_MAX));
        if (*label)
            tow_peer_set_label(peer, label);
        if (frame->open.key == TOW_PATH_TEST_KEY)
            enter_open(peer);
        else
            ask_acceptor(&peer->deferral);
        return;
    }
    enter_open(peer);
    if (peer->called_us)
        tow_cm_announce(peer->cm, peer);
}

static void on_bye(tow_peer *peer)
{
    peer->heard_bye = true;
    if (peer->state == TOW_PEER_OPEN) {
        peer->error = TOW_PEER_CLOSED;
        enter(peer, TOW_PEER_DRAINING);
    }
    tow_protocols_changed(peer);
}

TOW_NOINLINE static void on_own_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                                      size_t size)
{
    uint32_t kind = frame->kind;
    bool opening = peer->state == TOW_PEER_OPENING;
    if (kind == TOW_FRAME_HEARTBEAT)
        tow_liveness_on_heartbeat(peer, frame);
    else if (kind == TOW_FRAME_ACK)
        peer->acks.acknowledged = frame->ack.count;
    else if (kind == TOW_FRAME_OPEN && opening && !peer->deferral.due)
        on_open(peer, frame, payload, size);
    else if (kind == TOW_FRAME_BYE && !opening && !peer->heard_bye)
        on_bye(peer);
    else if (kind == TOW_FRAME_FIN && peer->heard_bye)
        peer->heard_fin = true;
    else if (opening || !tow_data_sockets_on_frame(peer, frame, payload, size))
        tow_peer_lose(peer, "it sent a frame out of turn");
}

/* Message frames skip the checks of tow_protocols_frame(): they may come while the peer opens. */
static void on_frame(void *user, const tow_frame *frame, const void *payload, size_t size)
{
    tow_peer *peer = user;
    tow_liveness_count(&peer->liveness, frame->kind != TOW_FRAME_HEARTBEAT);
    if (frame->kind >= TOW_BULK_FRAMES)
        tow_protocols_frame(peer, frame, payload, size);
    else if (frame->kind >= TOW_MESSAGE_FRAMES)
        peer->cm->protocols[TOW_MESSAGE_PROTOCOL]->frame(peer, frame, payload, size);
    else
        on_own_frame(peer, frame, payload, size);
    if (tow_peer_state_of(peer) != TOW_PEER_OPEN)
        tow_peer_advance(peer);
}

static void on_room(void *user)
{
    tow_peer *peer = user;
    if (!tow_backlog_flush(peer))
        return;
    tow_protocols_room(peer);
    tow_peer_advance(peer);
}

static void on_released(void *user, tow_transfer *transfer)
{
    tow_peer *peer = user;
    tow_liveness_count(&peer->liveness, true);
    transfer->released(transfer);
    tow_peer_advance(peer);
}

/* The side that hears FIN first closes its link, which may overtake its own FIN. */
static void on_broken(void *user, const char *why)
{
    tow_peer *peer = user;
    if (finished(peer))
        end(peer, TOW_OK);
    else
        tow_peer_lose(peer, why);
}

static void on_closed(void *user)
{
    TOW_ASSERT(((tow_peer *)user)->state == TOW_PEER_ENDING);
    tow_peer *peer = user;
    tow_conn_manager *cm = peer->cm;
    enter(peer, TOW_PEER_GONE);
    tow_protocols_changed(peer);
    peer->link = NULL;
    peer->peer_info.poller = NULL;
    if (peer->closed_here)
        peer->error = TOW_CLOSED;
    if (peer->close_status != TOW_PEER_LOST)
        tow_log(peer->engine, TOW_LOG_INFO, "closed the peer %s", peer->peer_info.name);
    tow_list_remove(&peer->member);
    tow_peer_end_close_waiters(peer);
    tow_cm_progress(cm);
    tow_peer_unref(peer);
}

static void on_replaced(void *user, tow_link *link, const char *why);

static void use_link(tow_peer *peer, tow_link *link)
{
    static const tow_link_events events = {on_frame,  on_room,   on_released,
                                           on_broken, on_closed, on_replaced};
    link->events = &events;
    link->user = peer;
    peer->link = link;
    peer->peer_info.poller = link->poller;
    peer->peer_info.same_process = link->same_process;
    peer->peer_info.link = peer->transports[0].name;
    peer->latency = link->latency;
    peer->bandwidth = link->bandwidth;
    peer->transport_count = link->transport_count;
    memcpy(peer->transports, link->transports, sizeof peer->transports);
}

/* One cause usually holds for many peers, so only the first of them gets a warning. */
static void on_replaced(void *user, tow_link *link, const char *why)
{
    tow_peer *peer = user;
    if (why) {
        uint64_t cause = tow_hash(why, strlen(why));
        tow_log(peer->engine, cause == peer->cm->last_rdma_failure ? TOW_LOG_INFO : TOW_LOG_WARNING,
                "%s is reached over TCP in place of RDMA: %s", peer->peer_info.name, why);
        peer->cm->last_rdma_failure = cause;
    }
    use_link(peer, link);
    on_room(peer);
}

static void describe(tow_peer *peer, const tow_handshake_result *result)
{
    if (*result->remote_address)
        tow_format(peer->name, sizeof peer->name, "%s", result->remote_address);
    else
        tow_format(peer->name, sizeof peer->name, "node %08x", tow_short_id(result->instance));
    tow_format(peer->peer_info.name, sizeof peer->peer_info.name, "%s", peer->name);
    tow_format(peer->local_address, TOW_SOCKADDR_TEXT, "%s", result->local_address);
    tow_format(peer->remote_address, TOW_SOCKADDR_TEXT, "%s", result->remote_address);
    peer->called_us = result->called_us;
    peer->instance = result->instance;
    peer->private_data = result->private_data;
    peer->trusted = result->trusted;
    peer->encrypted = peer->link->encrypted;
    peer->listener = result->listener;
    if (peer->listener)
        peer->listener->references++;
}

void tow_peer_begin(tow_peer *peer, tow_conn_manager *cm, tow_link *link,
                    const tow_handshake_result *result)
{
    TOW_ASSERT_LOCKED(cm->engine);
    use_link(peer, link);
    peer->engine = cm->engine;
    peer->cm = cm;
    peer->references = 1;
    peer->began_at = tow_now();
    tow_engine_retain(peer->engine);
    tow_backlog_init(peer);
    tow_list_init(&peer->unaccepted);
    tow_list_init(&peer->close_waiters);
    tow_list_init(&peer->loss.link);
    tow_list_append(&cm->peers, &peer->member);
    describe(peer, result);
    tow_liveness_start(peer, result->peer_timeout);
    tow_protocols_init(peer);
    if (peer->called_us)
        cm->arriving_count++;
    else
        send_open(peer);
}
