/* The link to other hosts, over UCX. This header hides UCX's own. */
#ifndef TOW_LINK_UCX_UCX_H
#define TOW_LINK_UCX_UCX_H

#include "link/link.h"

/* What a node has of UCX. It is nothing until the first link is prepared. */
typedef struct tow_ucx {
    tow_engine *engine;
    const tow_config *config;
    tow_list contexts;
} tow_ucx;

void tow_ucx_init(tow_ucx *ucx, tow_engine *engine, const tow_config *config);

/* After the last link has reported `closed`. */
void tow_ucx_shut_down(tow_ucx *ucx);

/* Whether the node has an RDMA port that it may use, or has asked for UCX by its settings. */
bool tow_ucx_is_wanted(const tow_config *config);

/* Which way a link goes. */
typedef struct tow_route {
    const char *interface; /* The one that carries the handshake's socket. */
    bool ipv6, loopback;
    unsigned transports; /* That both nodes allow. */
    uint64_t instance;   /* Of the other node. */
} tow_route;

/* Makes a link that is yet to be attached to a TCP socket. Loads and starts UCX if need be. */
tow_status tow_ucx_prepare(tow_ucx *ucx, const tow_route *route, tow_link **link);

#endif
