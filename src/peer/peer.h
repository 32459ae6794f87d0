/* A peer: one connection to another node.
 *
 * A peer only moves forward through its states. However it leaves, it passes through
 * TOW_PEER_ENDING. An orderly close is BYE both ways and then FIN both ways: after its BYE a side
 * starts nothing, and its FIN says that nothing it had started is still under way.
 *
 * What the frames from TOW_MESSAGE_FRAMES on mean is left to the protocols (protocol.h). */
#ifndef TOW_PEER_PEER_H
#define TOW_PEER_PEER_H

#include "peer/acceptor.h"
#include "peer/ack.h"
#include "peer/address.h"
#include "peer/backlog.h"
#include "peer/liveness.h"
#include "peer/loss.h"
#include "peer/net.h"
#include "peer/protocol.h"

enum { TOW_HANDSHAKES_MAX = 256, TOW_UNACCEPTED_MAX = 4096, TOW_LOSSES_MAX = 4096 };

typedef enum tow_peer_state {
    TOW_PEER_OPENING, /* The link is attached, and has not yet carried a frame both ways. */
    TOW_PEER_OPEN,
    TOW_PEER_DRAINING, /* One side closes; what was queued still goes. */
    TOW_PEER_LEAVING,  /* Our BYE has gone; transfers finish. */
    TOW_PEER_ENDING,   /* The link is closing, and may still touch the buffers that it has. */
    TOW_PEER_GONE,
} tow_peer_state;

/* What both sides derive from a TCP handshake. A data socket proves the key. */
typedef struct tow_session {
    uint64_t id;
    uint8_t key[TOW_SECRET_SIZE];
} tow_session;

struct tow_peer {
    _Atomic tow_peer_state state;
    tow_link *link; /* NULL once gone. */
    tow_engine *engine;
    tow_conn_manager *cm;
    size_t references; /* One is held by `cm`, until it has gone. */
    tow_backlog backlog;
    tow_liveness liveness;
    tow_acks acks;
    bool closed_here, keeps_messages, heard_bye, heard_fin, sent_fin;
    tow_peer_info peer_info;
    char name[TOW_SOCKADDR_TEXT]; /* Its address or its node's id. It never changes. */

    tow_status error;        /* What its ops end with, once it is no longer open. */
    tow_status close_status; /* What a close ends with. */
    char why[200];           /* How it was lost. */
    tow_loss loss;

    tow_list member, unaccepted;
    tow_list close_waiters; /* Ops that wait for it to go. */
    /* Told once that it has opened, or else that it is ending. Set by whoever connected. */
    void (*opened)(void *opener, tow_peer *peer);
    void *opener;
    tow_timer deferral; /* Runs while an acceptor defers it. */
    bool called_us;
    bool encrypted;
    bool trusted;      /* By the rules in auth.h. */
    uint64_t instance; /* Of its node. */
    uint64_t began_at; /* When the handshake ended on this side. */
    tow_session session;
    struct tow_data_sockets *data_sockets; /* NULL until they are asked for. */
    tow_conn_private_data private_data;
    void *protocol_states[TOW_PROTOCOLS]; /* See protocol.h. */
    unsigned turn;                        /* Which layer is the first to hear of room. */

    tow_listener *listener;
    char local_address[TOW_SOCKADDR_TEXT], remote_address[TOW_SOCKADDR_TEXT];
    double latency, bandwidth;
    size_t transport_count;
    tow_transport transports[TOW_TRANSPORTS_MAX];
    void *context;
};

#define TOW_NODE_CLOSED_TEXT "this node was closed: make a new one"

/* What a handshake has found out. The texts are empty for a peer that came by an address. */
typedef struct tow_handshake_result {
    bool called_us;
    uint64_t instance, peer_timeout;
    const char *local_address, *remote_address;
    tow_listener *listener;
    tow_conn_private_data private_data; /* The caller's. */
    bool trusted;
} tow_handshake_result;

/* session.c */
void tow_peer_begin(tow_peer *peer, tow_conn_manager *cm, tow_link *link,
                    const tow_handshake_result *handshake_result);
void tow_peer_start_closing(tow_peer *peer, bool abort);
void tow_peer_lose(tow_peer *peer, const char *why);
void tow_peer_time_out(tow_peer *peer); /* Ends a close that has stood still. */

/* Whether anything waits to be sent, is moving, or is not known to have arrived. */
bool tow_peer_has_traffic(const tow_peer *peer);

/* Takes a close as far as it can go. A protocol calls it when it may have become drained. */
void tow_peer_advance(tow_peer *peer);

/* Sends a frame, or returns false; each protocol's `room` then follows. */
static inline bool tow_peer_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return !tow_backlog_pending(&peer->backlog) &&
           peer->link->methods->send(peer->link, frame, payload);
}

/* Follows the sending of a frame whose op ends without an answer. */
static inline void tow_ack_sent(tow_peer *peer, bool required)
{
    peer->acks.sent++;
    if (required)
        peer->acks.required = peer->acks.sent;
}

/* Follows the delivery of such a frame. */
static inline void tow_ack_received(tow_peer *peer)
{
    tow_acks *acks = &peer->acks;
    acks->received++;
    if (peer->link->our_count)
        atomic_store_explicit(peer->link->our_count, acks->received, memory_order_relaxed);
    else if (acks->quick_left || !acks->timer.due)
        tow_ack_schedule(peer);
}

/* peer.c */
/* Has errors call the peer by `label` too, such as its member's name or its rank. */
void tow_peer_set_label(tow_peer *peer, const char *label);
tow_op *tow_peer_await_departure(tow_peer *peer, const tow_op_settings *settings);
void tow_peer_free(tow_peer *peer);
void tow_peer_end_close_waiters(tow_peer *peer);

/* Ends an op with the peer's `error`. */
void tow_peer_fail(tow_peer *peer, tow_op *op);

static inline tow_peer *tow_peer_ref(tow_peer *peer)
{
    peer->references++;
    return peer;
}

static inline void tow_peer_unref(tow_peer *peer)
{
    if (!--peer->references)
        tow_peer_free(peer);
}

static inline tow_peer_state tow_peer_state_of(const tow_peer *peer)
{
    return atomic_load_explicit(&peer->state, memory_order_relaxed);
}

/* The `dispose` of an op whose result is a peer. */
void tow_op_drop_peer(tow_op *op);

#endif
