/* The RDMA link, over UCX. This header hides UCX's own. */
#ifndef TOW_LINK_UCX_UCX_H
#define TOW_LINK_UCX_UCX_H

#include "link/window.h"

#define TOW_UNREACHABLE_CURE                                                                       \
    "Name ports that reach each other in interfaces, or leave rdma out of the transports"

/* A node's UCX contexts. There are none until a link or a GPU region needs one. */
typedef struct tow_ucx {
    tow_engine *engine;
    const tow_config *config;
    tow_list contexts;
    bool shut_down;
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

/* Whether the node has an RDMA port, and a UCX that takes GPU memory, which this loads. */
bool tow_ucx_may_register_gpu(const tow_ucx *ucx);

/* Registers a region's GPU memory with the cards, and starts UCX if need be. The caller must not
 * have the lock, since pinning may wait for the GPU's driver. NULL if it is refused. */
tow_registration *tow_ucx_register_gpu(tow_ucx *ucx, const tow_span *span, bool takes_writes);

#endif
