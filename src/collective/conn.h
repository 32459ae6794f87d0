/* A group's connections, and the frames on them. */
#ifndef TOW_COLLECTIVE_CONN_H
#define TOW_COLLECTIVE_CONN_H

#include "collective/state.h"
#include "peer/connect_once.h"

typedef struct tow_conn {
    tow_list link;
    tow_group *group;
    int rank;
    tow_traffic_class traffic_class;
    tow_connect_once once; /* Its peer is never replaced. */
    bool excused;          /* A close does not report what its rank may lack. */
} tow_conn;

typedef struct tow_conns {
    tow_group *group;
    tow_list list;
    tow_acceptor acceptor;
    tow_any_source_queues any_source; /* For receives from any rank. */
    /* Only ranks of one epoch connect. It is 0, or after a shrink a hash of the survivors. */
    uint32_t epoch;
} tow_conns;

static inline tow_peer *tow_conn_peer(const tow_group *group, int rank,
                                      tow_traffic_class traffic_class)
{
    const tow_conn *conn = group->members[rank].conns[traffic_class];
    return conn ? conn->once.peer : NULL;
}

/* Starts to open a connection, unless it is open or opening, or the rank has gone. */
void tow_conn_open(tow_group *group, int rank, tow_traffic_class traffic_class);
/* Whether the connection is not open, and never will be. */
bool tow_conn_hopeless(const tow_group *group, int rank, tow_traffic_class traffic_class);
/* Sends a control frame, unless the connection is not open. */
void tow_conn_say(const tow_conn *conn, const tow_frame *frame, const void *payload, size_t size);

/* Starts to accept connections. */
void tow_conns_init(tow_group *group);
/* The open group that has this acceptor, or NULL if it is not a group's. */
tow_group *tow_group_of_acceptor(tow_acceptor *acceptor);
void tow_conns_tick(tow_group *group);
void tow_conns_close(tow_group *group, bool abort);
bool tow_conns_gone(const tow_group *group);
/* Ends a close, with an error if a rank may lack what was sent to it. */
void tow_conns_end_close(tow_group *group, tow_op *op);
void tow_conns_free(tow_group *group);

#endif
