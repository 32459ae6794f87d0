/* Listening sockets. A listener has one. The node's address has one for each interface, or a
 * wildcard, all on one port. A listener and the address share a socket if they need the same port.
 * Both use one abstract Unix socket for peers on this host. A pending connection has been accepted
 * from one of these, and has not finished its handshake. */
#ifndef TOW_PEER_LISTEN_SOCKET_H
#define TOW_PEER_LISTEN_SOCKET_H

#include "peer/peer.h"

typedef struct tow_listen_socket {
    tow_list link;
    tow_source source;
    tow_conn_manager *cm;
    tow_listener *listener; /* With a reference, or NULL. */
    bool for_address;
    bool local;         /* A Unix socket. */
    tow_sockaddr bound; /* Unless it is local. */
    ino_t inode;        /* Of a Unix socket's file, or 0. */
} tow_listen_socket;

/* Prepares what a listener and the node's address both need. */
tow_status tow_listen_sockets_prepare(tow_conn_manager *cm);

/* A port that is taken fails with TOW_CONNECT_ERROR, and errno is EADDRINUSE. If `exclusive`, so
 * does one that is only reserved, or that connections of an earlier listener still hold. */
tow_status tow_listen_socket_open(tow_conn_manager *cm, const tow_sockaddr *sockaddr,
                                  bool exclusive, tow_listen_socket **listen_socket);
tow_status tow_listen_socket_open_path(tow_conn_manager *cm, const char *path,
                                       tow_listen_socket **listen_socket);

/* Closes it, unless a listener or the node's address uses it. */
void tow_listen_socket_close_if_unused(tow_listen_socket *listen_socket);

/* The one that takes connections to `sockaddr`, or NULL. */
tow_listen_socket *tow_listen_socket_find(const tow_conn_manager *cm, const tow_sockaddr *sockaddr);

/* Calls `try_port` for each of the node's ports, until one is not in use. */
typedef tow_status (*tow_port_trial)(void *context, uint16_t port, bool exclusive);
tow_status tow_listen_in_range(tow_conn_manager *cm, tow_port_trial try_port, void *context);

/* What the `advertise` option makes of a port that this node listens on. */
tow_host_port tow_advertised_for(tow_conn_manager *cm, uint16_t port);

/* The callback of every listening socket. */
void tow_listen_socket_accept(tow_source *source);

/* Stops accepting for a moment. Callers wait in the kernel's backlog meanwhile. */
void tow_listen_sockets_pause(tow_conn_manager *cm);

tow_listener *tow_listen_sockets_find_listener(const tow_conn_manager *cm, uint64_t id);
void tow_listen_sockets_keep_spare(tow_conn_manager *cm);
void tow_pending_conns_close(tow_conn_manager *cm);

#endif
