/* A dial is one connect in progress. It starts an attempt on every socket address that may lead to
 * the node. The first attempt to get a CHALLENGE from the right node goes on, and the others end.
 */
#ifndef TOW_PEER_DIAL_H
#define TOW_PEER_DIAL_H

#include "peer/peer.h"

typedef struct tow_dial {
    tow_op *op;
    tow_conn_manager *cm;
    tow_list link, attempts;
    tow_timer again;
    uint64_t pause;
    bool retry, by_address;
    /* For a host and port: what they resolve to, and the instance once it is known. */
    tow_address address;
    tow_host_port target; /* What the program gave, or the address advertises. It may be empty. */
    bool elsewhere;       /* The address lists the interfaces of another host. */
    tow_conn_private_data private_data;
    char name[280];

    /* The listener's id and the TCP connection's ends, kept across the switch to the Unix socket.
     */
    uint64_t listener;
    char our_end[TOW_SOCKADDR_TEXT], their_end[TOW_SOCKADDR_TEXT];

    struct tow_lookup *lookup;
    bool unknown_host; /* The last lookup failed, for the reason in `why`. */
    tow_peer *peer;    /* While it opens. */

    /* The failure with the most weight among this round's attempts. */
    tow_status failure;
    int weight;
    bool refused, answered;
    char why[TOW_TEXT_MAX];
} tow_dial;

/* The weight of a failure: the error reports the heaviest. */
enum { TOW_OWN_ADDRESS, TOW_NO_ROUTE, TOW_REFUSED, TOW_WRONG_NODE, TOW_DECISIVE };

/* handshake_client.c. Each returns whether an attempt has started, and otherwise notes why. A node
 * without a Unix socket here is no failure, and a full backlog is TOW_PENDING. */
bool tow_dial_sockaddr(tow_dial *dial, const tow_sockaddr *sockaddr);
bool tow_dial_path(tow_dial *dial);
bool tow_dial_local_peer(tow_dial *dial);
void tow_dial_end_attempts(tow_dial *dial);

/* dial.c. Notes a failure, whose text is this thread's last error. */
void tow_dial_note(tow_dial *dial, tow_status status, int weight);

/* If no attempt is left, retries or fails. The dial may be gone on return. */
void tow_dial_progress(tow_dial *dial);

void tow_dial_await_opening(tow_dial *dial, tow_peer *peer);

#endif
