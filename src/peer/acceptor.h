/* Connections that the library makes for itself, which bypass the program's accepts. */
#ifndef TOW_PEER_ACCEPTOR_H
#define TOW_PEER_ACCEPTOR_H

#include "link/link.h"

enum { TOW_LABEL_MAX = 36 }; /* A name that users gave a peer is cut to fewer bytes. */

/* What a connection is for. A `key` of 0 is the program's own; any other names a tow_acceptor. */
typedef struct tow_conn_private_data {
    uint64_t key, detail;
    bool hidden;                   /* From the program's list of peers, on both sides. */
    char label[TOW_LABEL_MAX + 1]; /* What the callee is to call the caller, or empty. */
} tow_conn_private_data;

/* A connection with this key only tests the path: the node opens it and tells no one. Both OPEN
 * frames carry `detail` bytes, up to TOW_PAYLOAD_MAX. */
#define TOW_PATH_TEST_KEY UINT64_C(2)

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

#endif
