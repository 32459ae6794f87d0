/* The RDMA link, over UCX. This header hides UCX's own. */
#ifndef TOW_LINK_UCX_UCX_H
#define TOW_LINK_UCX_UCX_H

#include "link/link.h"

#define TOW_UNREACHABLE_CURE                                                                       \
    "Name ports that reach each other in interfaces, or leave rdma out of the transports"

/* A node's UCX contexts. There are none until the first link is prepared. */
typedef struct tow_ucx {
    tow_engine *engine;
    const tow_config *config;
    tow_list contexts;
} tow_ucx;

static inline void tow_ucx_init(tow_ucx *ucx, tow_engine *engine, const tow_config *config)
{
    *ucx = (tow_ucx){.engine = engine, .config = config};
    tow_list_init(&ucx->contexts);
}

/* Call it after the last link has reported `closed`. */
void tow_ucx_shut_down(tow_ucx *ucx);

/* Makes a link to the node of that instance, and loads and starts UCX if need be. The link's
 * `attach` also takes -1 for the socket, which then follows with tow_ucx_take_socket(). */
tow_status tow_ucx_prepare(tow_ucx *ucx, uint64_t instance, tow_link **link);

/* After a failure, the caller still has the socket. */
tow_status tow_ucx_take_socket(tow_link *link, int socket);

#endif
