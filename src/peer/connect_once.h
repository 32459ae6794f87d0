/* One connection between two parties, either of which may connect, even at the same time.
 *
 * Each party keeps a tow_connect_once for the other, and finds it by the private data of an
 * incoming connection. Exactly one of the two has priority. The side that is called decides:
 *
 * 1. It rejects a connection if the two have a live peer.
 * 2. It defers one while its own connect is pending, if it has priority. Should its own fail, it
 *    accepts the other after all.
 * 3. Otherwise it accepts, and withdraws its own connect.
 *
 * So of two connects that cross exactly one succeeds, and a connect never fails because of the
 * crossing. A withdrawn connect is never accepted, even once the peer that beat it has closed: if
 * its handshake has not ended it now names no acceptor, and otherwise it is older than that peer.
 *
 * A connect fails with TOW_TIMEOUT after peer_timeout. All of this runs under the node's lock. */
#ifndef TOW_PEER_CONNECT_ONCE_H
#define TOW_PEER_CONNECT_ONCE_H

#include "peer/peer.h"

typedef struct tow_connect_once tow_connect_once;

/* How a connect of this side has ended. Neither is called for one that was withdrawn. */
typedef struct tow_connect_once_events {
    void (*connected)(tow_connect_once *once); /* Before the first frame of `once->peer`. */
    void (*failed)(tow_connect_once *once, const tow_op *op);
} tow_connect_once_events;

/* It starts as zeros. */
struct tow_connect_once {
    tow_peer *peer; /* The latest, with a reference. It may have gone. */
    uint64_t opened_at;
    tow_op *op; /* This side's connect, until its end has been dealt with. */
    const tow_connect_once_events *events;
    tow_watch watch;
    tow_timer timer;
    unsigned beats;
};

/* Starts a connect. `once->op` must be NULL. Returns false if memory ran out. */
bool tow_connect_once_start(tow_connect_once *once, tow_conn_manager *cm,
                            const tow_address *address, const tow_conn_private_data *private_data,
                            const tow_connect_once_events *events);

/* For an acceptor's `admits` and `opened`. */
tow_accept_decision tow_connect_once_admits(const tow_connect_once *once, const tow_peer *peer,
                                            bool has_priority);
void tow_connect_once_accept(tow_connect_once *once, tow_peer *peer);

/* Ends this side's connect, if there is one. It must not be called from a peer's frame. */
void tow_connect_once_cancel(tow_connect_once *once);

/* Also releases the peer, without closing it. */
void tow_connect_once_free(tow_connect_once *once);

static inline tow_peer *tow_connect_once_live_peer(const tow_connect_once *once)
{
    return once->peer && once->peer->state == TOW_PEER_OPEN ? once->peer : NULL;
}

#endif
