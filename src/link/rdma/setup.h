/* Setting up RDMA between two nodes whose handshake has agreed to try it. */
#ifndef TOW_LINK_RDMA_SETUP_H
#define TOW_LINK_RDMA_SETUP_H

#include "link/ucx/ucx.h"

typedef struct tow_rdma_terms {
    bool caller;           /* This node connects, and the other accepts. */
    uint64_t instance;     /* Of the other node. */
    uint64_t peer_timeout; /* Likewise. */
} tow_rdma_terms;

/* Makes a link that carries no frame itself. Once attached, it tests RDMA and reports `replaced`:
 * by a UCX link if RDMA works, and otherwise by `fallback`, which gets the same socket.
 *
 * It takes over `fallback`, a prepared link, also if it fails. If that is NULL, whatever rules RDMA
 * out fails this call or `attach`, or breaks the link. */
tow_status tow_rdma_prepare(tow_ucx *ucx, const tow_rdma_terms *terms, tow_link *fallback,
                            tow_link **link);

#endif
