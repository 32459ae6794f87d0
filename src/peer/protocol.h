/* The table of protocols: the layers above peers, each with a range of frame kinds. */
#ifndef TOW_PEER_PROTOCOL_H
#define TOW_PEER_PROTOCOL_H

#include "link/link.h"

typedef struct tow_conn_manager tow_conn_manager;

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

/* These call the handler of that name in each protocol. */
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

#endif
