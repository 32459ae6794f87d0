/* A peer: one connection to another node.
 *
 * A peer only moves forward through its states. However it leaves, it passes through
 * TOW_PEER_ENDING. An orderly close is BYE both ways and then FIN both ways: after its BYE a side
 * starts nothing, and its FIN says that nothing it had started is still under way.
 *
 * What the frames from TOW_MESSAGE_FRAMES on mean is left to the protocols (protocol.h). */
#ifndef TOW_PEER_PEER_H
#define TOW_PEER_PEER_H

#include "link/tcp/tcp.h"
#include "link/ucx/ucx.h"
#include "peer/address.h"
#include "peer/auth.h"
#include "peer/interface.h"

/* The default of the connects that a program starts. Those of the library follow peer_timeout. */
#define TOW_CONNECT_TIMEOUT (30 * TOW_SECOND)

enum { TOW_HANDSHAKES_MAX = 256, TOW_UNACCEPTED_MAX = 4096, TOW_LOSSES_MAX = 4096 };

typedef struct tow_conn_manager tow_conn_manager;

typedef enum tow_peer_state {
    TOW_PEER_OPENING, /* The link is attached, and has not yet carried a frame both ways. */
    TOW_PEER_OPEN,
    TOW_PEER_DRAINING, /* One side closes; what was queued still goes. */
    TOW_PEER_LEAVING,  /* Our BYE has gone; transfers finish. */
    TOW_PEER_ENDING,   /* The link is closing, and may still touch the buffers that it has. */
    TOW_PEER_GONE,
} tow_peer_state;

/* In the order of their ranges of frame kinds. */
enum {
    TOW_MESSAGE_PROTOCOL,
    TOW_BULK_PROTOCOL,
    TOW_REGION_PROTOCOL,
    TOW_RPC_PROTOCOL,
    TOW_GROUP_PROTOCOL,
    TOW_GPU_PROTOCOL,
    TOW_PROTOCOLS
};

/* The handlers of a layer above peers. Only `frame` is required.
 *
 * A protocol keeps its state in the `protocol_states` of a peer and of a tow_conn_manager. It may
 * make that state when it first needs it. Until then, it gets no calls but `init` and `frame`. */
typedef struct tow_protocol {
    void (*init)(tow_peer *peer);  /* The peer has just been made. */
    void (*start)(tow_peer *peer); /* The protocol may send from now on. */
    void (*frame)(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size);
    void (*room)(tow_peer *peer); /* The link has room again, after tow_peer_try() failed. */
    /* `state`, `closed_here` or `heard_bye` has changed. By TOW_PEER_GONE every op must end. */
    void (*changed)(tow_peer *peer);
    bool (*drained)(const tow_peer *peer); /* Nothing waits to be sent, so BYE may go. */
    bool (*quiet)(const tow_peer *peer);   /* Nothing is under way, so FIN may go. */
    bool (*holds)(const tow_peer *peer);   /* Something from the peer waits for the program. */
    void (*free_peer)(void *state);        /* Frees the protocol's state for a peer. */

    tow_status (*admit)(tow_conn_manager *cm); /* Whether the node can take another peer. */
    void (*close)(tow_conn_manager *cm); /* Before the peers are closed. May be called again. */
    void (*free)(tow_conn_manager *cm);  /* Without the lock, as the node is freed. */
} tow_protocol;

/* What a connection is for. A `key` of 0 is the program's own; any other names a tow_acceptor. */
typedef struct tow_conn_private_data {
    uint64_t key, detail;
    bool hidden; /* From the program's list of peers, on both sides. */
} tow_conn_private_data;

typedef enum tow_accept_decision {
    TOW_REJECT,
    TOW_ACCEPT,
    TOW_DEFER, /* Ask again shortly. The caller's connect stays pending meanwhile. */
} tow_accept_decision;

/* Takes the connections that come with its key, in place of an accept. Its owner appends it to the
 * `acceptors` of the tow_conn_manager, and removes it. */
typedef struct tow_acceptor {
    tow_list link;
    uint64_t key;
    /* The peer is still opening, and may be used once `opened` is called. */
    tow_accept_decision (*admits)(struct tow_acceptor *acceptor, const tow_peer *peer);
    void (*opened)(struct tow_acceptor *acceptor, tow_peer *peer);
    void (*closed)(struct tow_acceptor *acceptor); /* The node closes, and has removed it. */
} tow_acceptor;

/* Counts of the frames whose ops end without an answer: see ack.c. */
typedef struct tow_acks {
    uint64_t sent, acknowledged;
    uint64_t required; /* `sent` at the last message or tell. A caller notices a missing reply. */
    uint64_t received, announced, received_at_tick;
    unsigned quick_left;
    tow_timer timer;
} tow_acks;

/* What a peer has gone without, and whether the program knows: see loss.c. */
typedef struct tow_loss {
    bool unacknowledged; /* A send or a tell that had succeeded is not known to have arrived. */
    bool send_failed;    /* A send has failed because the peer went. */
    bool interrupted;    /* It went while our close waited for a transfer. */
    bool aborted;        /* The program has given up what the peer may lack. */
    bool group_closed;   /* It is a rank of a group that no longer reports it. */
    bool dismissed;      /* The node has nothing more to report of it. */
    size_t told;         /* Ops that have told the program of the loss. */
    tow_list link;       /* In its node's tow_losses, with a reference. */
} tow_loss;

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
    tow_list backlog;  /* Control frames that the link had no room for. */
    size_t backlog_count;
    uint64_t progress; /* Counts what has come from it, but for heartbeats. */
    tow_acks acks;
    bool closed_here, keeps_messages, heard_bye, heard_fin, sent_fin;
    tow_peer_info peer_info;

    tow_status error;        /* What its ops end with, once it is no longer open. */
    tow_status close_status; /* What a close ends with. */
    char why[200];           /* How it was lost. */
    tow_loss loss;
    tow_timer heartbeat, exit_timer;
    uint64_t beat, progress_at_beat, progress_at_exit_timer;
    bool heard_heartbeat, heard_of_progress; /* Since our last beat. */
    uint64_t silence, standstill; /* Time in which nothing has come; in which nothing has moved. */

    tow_list member, unaccepted;
    tow_list close_waiters; /* Ops that wait for it to go. */
    /* Told once that it has opened, or else that it is ending. Set by whoever connected. */
    void (*opened)(void *opener, tow_peer *peer);
    void *opener;
    tow_timer deferral; /* Runs while an acceptor defers it. */
    bool called_us;
    bool trusted;      /* By the rules in auth.h. */
    uint64_t instance; /* Of its node. */
    uint64_t began_at; /* When the handshake ended on this side. */
    tow_session session;
    struct tow_data_sockets *data_sockets; /* NULL until they are asked for. */
    tow_conn_private_data private_data;
    void *protocol_states[TOW_PROTOCOLS]; /* Freed with the peer. */
    unsigned turn;                        /* Which layer is the first to hear of room. */

    tow_listener *listener;
    char local_address[TOW_SOCKADDR_TEXT], remote_address[TOW_SOCKADDR_TEXT];
    double latency, bandwidth;
    size_t transport_count;
    tow_transport transports[TOW_TRANSPORTS_MAX];
    void *context;
};

struct tow_listener {
    tow_conn_manager *cm;
    size_t references;
    uint64_t id;
    struct tow_listen_socket *listen_socket; /* NULL once closed. */
    tow_sockaddr bound;    /* Its socket may take more, if the node's address shares it. */
    bool host_only;        /* It asked for port 0 on loopback, or for a Unix socket. */
    tow_host_port contact; /* What callers are to connect to. */
    char address[TOW_HOST_PORT_TEXT], local_address[TOW_HOST_PORT_TEXT];
    void *context;
};

struct tow_conn_manager {
    tow_engine *engine;
    const tow_config *config;
    size_t peer_size;                      /* Of a zeroed struct that begins with a tow_peer. */
    void (*emptied)(tow_conn_manager *cm); /* It is closed, and has no peer or hold left. */
    tow_tcp tcp;
    tow_ucx ucx;
    uint64_t instance;
    uint8_t secret[TOW_SECRET_SIZE];
    tow_auth auth;
    bool closed, aborted;
    bool exiting;   /* It closes with TOW_AT_EXIT. */
    bool discarded; /* The abort has cut off a message that was on its way. */

    tow_list peers;      /* All that have not gone, oldest first. */
    tow_list unaccepted; /* Each with a reference. */
    tow_list accepts, dials, acceptors;
    const tow_protocol *protocols[TOW_PROTOCOLS];
    void *protocol_states[TOW_PROTOCOLS];
    size_t unaccepted_count, arriving_count;
    tow_list losses;
    size_t loss_count, unlisted_losses; /* The latter came past TOW_LOSSES_MAX. */

    tow_port_range ports;    /* The option's, or what `advertise` implies. */
    tow_host_port advertise; /* Its host is empty if the option was not given. */
    tow_interface interface; /* That of the last TCP handshake. */
    tow_list listen_sockets, pending_conns;
    size_t pending_conn_count;
    uint64_t warned_until; /* Paces the warnings about callers that lack the token. */
    int spare;        /* A descriptor to give up, in order to tell a caller that none is left. */
    tow_timer reopen; /* Runs while the listening sockets are not watched. */
    uint8_t address[TOW_ADDRESS_MAX];
    size_t address_size;

    size_t close_holds; /* A close waits for these: directories, and I/O requests of groups. */
    uint64_t refused_handshakes, peers_lost;
};

#define TOW_PATH_NEEDS_SHM_TEXT "a unix: address leads to shared memory: add shm to the transports"
#define TOW_NODE_CLOSED_TEXT "this node was closed: make a new one"

/* conn_manager.c */
tow_status tow_cm_init(tow_conn_manager *cm, tow_engine *engine, const tow_config *config,
                       void (*emptied)(tow_conn_manager *));
void tow_cm_close(tow_conn_manager *cm, uint64_t flags); /* Takes TOW_ABORT and TOW_AT_EXIT. */
void tow_cm_progress(tow_conn_manager *cm);              /* Calls `emptied`, if that is due. */
bool tow_cm_make_room(tow_conn_manager *cm);
void tow_cm_announce(tow_conn_manager *cm, tow_peer *peer);
tow_acceptor *tow_cm_acceptor(tow_conn_manager *cm, uint64_t key);
tow_op *tow_cm_accept(tow_conn_manager *cm, const tow_op_settings *settings);

/* listener.c, node_address.c and listen_socket.c; the first two take the lock. */
tow_status tow_cm_listen(tow_conn_manager *cm, const char *address, tow_listener **listener);
tow_status tow_cm_address(tow_conn_manager *cm, const void **address, size_t *size);
void tow_listen_sockets_close(tow_conn_manager *cm);
void tow_listener_unref(tow_listener *listener);

/* protocols.c: these call the handler of that name in each protocol. */
void tow_protocols_init(tow_peer *peer);
void tow_protocols_start(tow_peer *peer);
void tow_protocols_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size);
void tow_protocols_room(tow_peer *peer);
void tow_protocols_changed(tow_peer *peer);
bool tow_protocols_drained(const tow_peer *peer);
bool tow_protocols_quiet(const tow_peer *peer);
bool tow_protocols_hold(const tow_peer *peer);
void tow_protocols_free_peer(tow_peer *peer);
tow_status tow_protocols_admit(tow_conn_manager *cm);
void tow_protocols_close(tow_conn_manager *cm);
void tow_protocols_free(tow_conn_manager *cm);

/* dial.c; one of `target` and `address` is NULL, and `private_data` may be. */
tow_op *tow_cm_connect(tow_conn_manager *cm, const tow_host_port *target,
                       const tow_address *address, const tow_conn_private_data *private_data,
                       const tow_op_settings *settings);
void tow_dials_close(tow_conn_manager *cm);

/* Whether a connect by address has failed since nobody is there to take it: the call was refused,
 * reached another node, or was turned away. Other failures may be this side's own. */
bool tow_connect_found_nobody(const tow_op *op);

/* Gives a pending connect another key. Once its handshake has ended, that comes too late. */
void tow_connect_redirect(tow_op *op, uint64_t key);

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

/* Has a closing peer dropped soon if it falls silent with no traffic. */
void tow_peer_prepare_exit(tow_peer *peer);

/* Whether anything waits to be sent, is moving, or is not known to have arrived. */
bool tow_peer_has_traffic(const tow_peer *peer);

/* Sends a control frame, now or as soon as there is room. */
void tow_peer_signal(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size);

/* Takes a close as far as it can go. A protocol calls it when it may have become drained. */
void tow_peer_advance(tow_peer *peer);

/* Sends a frame, or returns false; each protocol's `room` then follows. */
static inline bool tow_peer_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return !peer->backlog_count && peer->link->methods->send(peer->link, frame, payload);
}

/* ack.c */
void tow_ack_schedule(tow_peer *peer);
void tow_ack_now(tow_peer *peer);             /* Sends the count, unless the peer has it. */
uint64_t tow_ack_count(const tow_peer *peer); /* Of our frames, those known to have arrived. */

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

/* loss.c */
void tow_loss_progress(tow_peer *peer);         /* Lists or prints its loss, if that is due. */
void tow_loss_dismiss(tow_peer *peer);          /* The node is not to report it. */
void tow_loss_tell(tow_peer *peer, tow_op *op); /* The op is about to fail for the peer's loss. */
void tow_loss_fail(tow_peer *peer, tow_op *op); /* Fails it with the peer's `close_status`. */
void tow_losses_dismiss(tow_conn_manager *cm);
void tow_losses_print(tow_conn_manager *cm);

/* Ends the op with the oldest loss, or else with TOW_OK. It disposes with tow_op_drop_peer(). */
void tow_losses_report(tow_conn_manager *cm, tow_op *op);

/* peer.c */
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

/* Whether a peer that is lost was lost because nothing came from it for peer_timeout. The answer no
 * longer changes, so this needs no lock. */
static inline bool tow_peer_fell_silent(const tow_peer *peer)
{
    return peer->silence >= peer->cm->config->peer_timeout;
}

/* The `dispose` of an op whose result is a peer. */
void tow_op_drop_peer(tow_op *op);

#endif
