/* Listening sockets. A listener has one, and the node's address has one for each interface. Both
 * share one Unix socket for peers on this host. A pending connection has been accepted from one of
 * them, and has not finished its handshake. */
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

/* The callback of every listening socket. */
void tow_listen_socket_accept(tow_source *source);

/* Stops accepting for a moment. Callers wait in the kernel's backlog meanwhile. */
void tow_listen_sockets_pause(tow_conn_manager *cm);

tow_listener *tow_listen_sockets_find_listener(const tow_conn_manager *cm, uint64_t id);
void tow_listen_sockets_keep_spare(tow_conn_manager *cm);
void tow_pending_conns_close(tow_conn_manager *cm);

#endif
