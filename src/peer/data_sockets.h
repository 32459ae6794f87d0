/* The data sockets of a TCP peer. The side that connected opens them, once, at the first large
 * transfer in either direction:
 *
 *     caller                              callee
 *     PATHS_QUERY  (control socket)  ->
 *                                    <-   PATHS    its other addresses, if interfaces are named
 *     HELLO        (each new socket) ->
 *                                    <-   CHALLENGE
 *     JOIN         proof of the session ->
 *                                    <-   ANSWER   proof of the session
 *     DATA_SOCKET  (control socket)  ->
 *
 * The callee holds a socket from its ANSWER on, but gives it to the link only at DATA_SOCKET, which
 * says that the caller has done so. Until then, any failure just drops that socket, and the control
 * socket goes on carrying the transfers. */
#ifndef TOW_PEER_DATA_SOCKETS_H
#define TOW_PEER_DATA_SOCKETS_H

#include "link/tcp/tcp.h"
#include "peer/handshake.h"

/* The tail of a JOIN. A DATA_SOCKET has the same `index`. */
typedef struct tow_join {
    uint64_t session_id, index;
} tow_join;

typedef struct tow_data_sockets {
    bool has_paths;                     /* The caller has had its PATHS. */
    tow_list joins;                     /* The caller's handshakes. */
    int held[TOW_TCP_DATA_SOCKETS_MAX]; /* The callee's answered sockets, or -1. */
} tow_data_sockets;

/* data_sockets.c */
void tow_data_sockets_await_demand(tow_peer *peer);
void tow_data_sockets_close(tow_peer *peer); /* Those that the link does not have yet. */

/* False if the frame is not one of these, or is out of turn. */
bool tow_data_sockets_on_frame(tow_peer *peer, const tow_frame *frame, const void *payload,
                               size_t size);

/* data_socket_join.c. The caller's half: a failure is only logged. */
void tow_data_socket_join(tow_peer *peer, const tow_sockaddr *sockaddr, unsigned index);
void tow_data_socket_cancel_joins(tow_peer *peer);

/* The callee's half, for a handshake whose last message is a JOIN. It takes the socket over. */
tow_status tow_data_socket_accept(tow_handshake *handshake);

#endif
