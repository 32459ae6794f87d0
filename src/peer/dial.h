/* A dial is one connect in progress. It calls every place that may lead to the node at once; the
 * first call to be challenged by the right node goes on alone. */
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
    tow_address address; /* For a host and port: its places, and the instance once it is known. */
    tow_conn_private_data private_data;
    char name[280];

    /* Of the listener that sent us on to the Unix socket. */
    uint64_t listener;
    char our_end[TOW_SOCKADDR_TEXT], their_end[TOW_SOCKADDR_TEXT];

    struct tow_lookup *lookup;
    tow_peer *peer; /* While it opens. */

    /* The most telling failure of this round's calls. */
    tow_status failure;
    int weight;
    bool refused, answered;
    char why[TOW_TEXT_MAX];
} tow_dial;

/* How much a failure says. */
enum { TOW_NO_ROUTE, TOW_REFUSED, TOW_WRONG_NODE, TOW_DECISIVE };

/* handshake_client.c. Each returns whether a call has started, and otherwise notes why. That a node
 * has no Unix socket here is no failure; that its queue is full is TOW_PENDING. */
bool tow_dial_sockaddr(tow_dial *dial, const tow_sockaddr *sockaddr);
bool tow_dial_local_peer(tow_dial *dial);
void tow_dial_hang_up(tow_dial *dial);

/* dial.c. Notes a failure, whose text is this thread's last error. */
void tow_dial_note(tow_dial *dial, tow_status status, int weight);

/* If no call is left, tries again or fails. The dial may be gone on return. */
void tow_dial_progress(tow_dial *dial);

void tow_dial_await_opening(tow_dial *dial, tow_peer *peer);

#endif
