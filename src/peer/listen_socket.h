/* A door is a listening socket. A listener has one; the node's address has one for each interface;
 * and both share one Unix socket for neighbours. A visitor is a connection that has come through a
 * door and is not a peer yet. */
#ifndef TOW_PEER_LISTEN_SOCKET_H
#define TOW_PEER_LISTEN_SOCKET_H

#include "peer/peer.h"

typedef struct tow_listen_socket {
    tow_list link;
    tow_source source;
    tow_conn_manager *cm;
    tow_listener *listener; /* With a reference, or NULL. */
    bool local, loopback;
} tow_listen_socket;

/* The source of every door. */
void tow_listen_socket_admit(tow_source *source);

/* Stops watching the doors for a moment. The kernel keeps callers waiting meanwhile. */
void tow_listen_sockets_pause(tow_conn_manager *cm);

tow_listener *tow_listen_sockets_find_listener(const tow_conn_manager *cm, uint64_t id);
void tow_listen_sockets_keep_spare(tow_conn_manager *cm);
void tow_pending_conns_dismiss(tow_conn_manager *cm);

#endif
