/* The link between hosts, over TCP. */
#ifndef TOW_LINK_TCP_TCP_H
#define TOW_LINK_TCP_TCP_H

#include "link/link.h"
#include "link/tls/tls.h"

enum { TOW_TCP_DATA_SOCKETS_MAX = 8 };

/* What the TCP links of a node share. */
typedef struct tow_tcp {
    tow_engine *engine;
    tow_list polling; /* Links whose pollers are not armed. */
} tow_tcp;

void tow_tcp_init(tow_tcp *tcp, tow_engine *engine);

/* Makes a link that is yet to be attached to a socket, which goes out by that interface.
 * `bandwidth` is the interface's in bytes a second, or 0 if that is not known. */
tow_status tow_tcp_prepare(tow_tcp *tcp, const char *interface, double bandwidth, tow_link **link);

/* The socket that a link was attached to, or -1 if it is not a TCP link. */
int tow_tcp_control_socket(const tow_link *link);

/* Has `on_demand` called once, from a timer, when a large transfer starts in either direction. */
void tow_tcp_watch_demand(tow_link *link, void (*on_demand)(void *user));

/* Has a link that is not yet attached run TLS on each of its sockets. It follows tow_tls_load().
 * One side is the `client`. */
void tow_tcp_encrypt(tow_link *link, const tow_tls_key *key, bool client);

/* Gives an attached link another socket to the same peer, for large transfers. The link takes the
 * socket over, unless this fails. */
tow_status tow_tcp_add_data_socket(tow_link *link, int socket);

#endif
