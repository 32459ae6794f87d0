/* A listener, as the program holds it. It outlasts its socket. */
#ifndef TOW_PEER_LISTENER_H
#define TOW_PEER_LISTENER_H

#include "link/link.h"
#include "peer/net.h"

typedef struct tow_conn_manager tow_conn_manager;

struct tow_listener {
    tow_conn_manager *cm;
    size_t references;
    uint64_t id;
    struct tow_listen_socket *listen_socket; /* NULL once closed. */
    tow_sockaddr bound;    /* Its socket may take more, if the node's address shares it. */
    bool host_only;        /* It asked for port 0 on loopback, or for a Unix socket. */
    tow_host_port contact; /* What callers are to connect to. */
    char address[TOW_HOST_PORT_TEXT], local_address[TOW_HOST_PORT_TEXT];
    void *context;
};

void tow_listener_unref(tow_listener *listener);

#endif
