/* A node's connection manager, or cm: its peers, listening sockets and table of protocols. */
#ifndef TOW_PEER_CONN_MANAGER_H
#define TOW_PEER_CONN_MANAGER_H

#include "link/tcp/tcp.h"
#include "link/ucx/ucx.h"
#include "peer/address.h"
#include "peer/auth.h"
#include "peer/interface.h"
#include "peer/peer.h"

struct tow_conn_manager {
    tow_engine *engine;
    const tow_config *config;
    size_t peer_size;                      /* Of a zeroed struct that begins with a tow_peer. */
    void (*emptied)(tow_conn_manager *cm); /* It is closed, and has no peer or hold left. */
    tow_tcp tcp;
    tow_ucx ucx;
    uint64_t last_rdma_failure; /* A hash of the reason for the last fallback to TCP. */
    uint64_t instance;
    uint8_t secret[TOW_SECRET_SIZE];
    tow_auth auth;
    bool closed, aborted;
    bool exiting;   /* It closes with TOW_AT_EXIT. */
    bool discarded; /* The abort has cut off a message that was on its way. */

    tow_list peers;      /* All that have not gone, oldest first. */
    tow_list unaccepted; /* Each with a reference. */
    tow_list accepts, dials, acceptors;
    const tow_protocol *protocols[TOW_PROTOCOLS];
    void *protocol_states[TOW_PROTOCOLS];
    size_t unaccepted_count, arriving_count;
    tow_losses losses;

    tow_port_range ports;    /* The option's, or what `advertise` implies. */
    tow_host_port advertise; /* Its host is empty if the option was not given. */
    tow_interface interface; /* That of the last TCP handshake. */

    size_t close_holds; /* A close waits for these: directories, and I/O requests of groups. */
    uint64_t refused_handshakes, peers_lost;
    /* Counters of the layers above that have no state in the node until they are used. */
    struct {
        uint64_t call_bytes_sent, call_bytes_received, collective_bytes;
    } moved;

    /* See listen_socket.c, handshake_server.c and node_address.c. */
    struct {
        tow_list listen_sockets, pending_conns;
        size_t pending_conn_count;
        uint64_t warned_until; /* Paces the warnings about callers that lack the token. */
        int spare; /* A descriptor to give up, in order to tell a caller that none is left. */
        tow_timer reopen; /* Runs while the listening sockets are not watched. */
        uint8_t address[TOW_ADDRESS_MAX];
        size_t address_size;
    } listening;
};

#define TOW_PATH_NEEDS_SHM_TEXT "a unix: address leads to shared memory: add shm to the transports"

tow_status tow_cm_init(tow_conn_manager *cm, tow_engine *engine, const tow_config *config,
                       void (*emptied)(tow_conn_manager *));
void tow_cm_close(tow_conn_manager *cm, uint64_t flags); /* Takes TOW_ABORT and TOW_AT_EXIT. */
void tow_cm_progress(tow_conn_manager *cm);              /* Calls `emptied`, if that is due. */
bool tow_cm_make_room(tow_conn_manager *cm);
void tow_cm_announce(tow_conn_manager *cm, tow_peer *peer);
tow_acceptor *tow_cm_acceptor(tow_conn_manager *cm, uint64_t key);
tow_op *tow_cm_accept(tow_conn_manager *cm, const tow_op_settings *settings);

/* The first two take the lock. */
tow_status tow_cm_listen(tow_conn_manager *cm, const char *address, tow_listener **listener);
tow_status tow_cm_address(tow_conn_manager *cm, const void **address, size_t *size);
void tow_listen_sockets_close(tow_conn_manager *cm);

#endif
