/* Reading and writing a GPU region over RDMA, without its owner's help.
 *
 * The owner registers the region with its cards when it exposes it (direct_key.c). Its key is the
 * link's own, and is revoked as that of a host region is. It goes to a peer only once the region's
 * stream has done what it had queued at the expose.
 *
 * A batch waits for its own buffer's stream, and then goes as far as it can in each of these ways:
 *
 * 1. In place, if the buffer is in host memory or lies in a region that this node has registered.
 * 2. Through bounce buffers on this side's GPU (direct_bounce.c).
 * 3. In fragments, which the owner serves. So do small blocks, which it packs. */
#ifndef TOW_BULK_GPU_DIRECT_WINDOW_H
#define TOW_BULK_GPU_DIRECT_WINDOW_H

#include "link/window.h"
#include "peer/conn_manager.h"

/* Up to this size, a request for each block costs more than packing them. */
enum { TOW_PACKED_BLOCK_MAX = 4 << 10 };

/* A peer's state. */
typedef struct tow_direct_windows {
    tow_list waiting; /* Jobs that wait for a bounce buffer, in order. */
    unsigned bounces; /* How many are in use. */
} tow_direct_windows;

/* For links that have `direct`, and whose user is a peer. */
extern const tow_window_methods tow_direct_window_methods;

/* direct_key.c. Calls the driver, and takes the node's lock. If the cards reach a GPU region that
 * is about to be exposed, this adds to its `registrations`. */
void tow_direct_register(tow_conn_manager *cm, tow_mr *mr);

bool tow_direct_key_ready(const tow_mr *mr);
size_t tow_direct_key_grant(tow_link *link, tow_mr *mr, uint32_t *number, char *key);
bool tow_direct_key_revoke(tow_link *link, uint32_t number);

#endif
