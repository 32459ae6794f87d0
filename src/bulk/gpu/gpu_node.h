/* A node's part in GPU transfers, and the copies that are too small to need the pipeline. */
#ifndef TOW_BULK_GPU_GPU_NODE_H
#define TOW_BULK_GPU_GPU_NODE_H

#include "core/backoff_poller.h"
#include "link/window.h"
#include "peer/conn_manager.h"
#include "peer/peer.h"

typedef struct tow_gpu_node {
    tow_backoff_poller backoff_poller; /* For all that waits for a GPU. */
    tow_list h2d_copies;               /* Those that wait for their buffer's stream. */
    uint64_t staged_bytes, ipc_bytes, direct_bytes;
} tow_gpu_node;

/* Adds the GPU pipeline to the protocols of `cm`. */
void tow_gpu_node_init(tow_gpu_node *gpu, tow_conn_manager *cm);

static inline tow_gpu_node *tow_gpu_node_of(const tow_conn_manager *cm)
{
    return cm->protocol_states[TOW_GPU_PROTOCOL];
}

/* Has the entry's `look` called after a pause. */
static inline void tow_gpu_poll_later(tow_conn_manager *cm, tow_poll_entry *entry)
{
    tow_poll_entry_keep(entry, &tow_gpu_node_of(cm)->backoff_poller);
}

/* Copies `size` bytes from host memory into a GPU buffer, and waits for that. If the buffer's
 * stream has not finished, it keeps the bytes, returns TOW_PENDING and calls `ended` later. `*into`
 * must last until then. A failure sets this thread's last error. */
tow_status tow_h2d_copy(tow_conn_manager *cm, const tow_span *into, const tow_span *from,
                        size_t size, void (*ended)(void *user, tow_status status), void *user);

/* Ends the copies that are pending with TOW_CLOSED. */
void tow_h2d_copies_close(tow_conn_manager *cm);

/* Copies `size` bytes of a GPU buffer that is ready to new host memory. The caller frees `*bytes`,
 * also after a failure. */
tow_status tow_d2h_copy(const tow_span *from, size_t size, char **bytes);

/* tow_atomic_apply() on a word of GPU memory: a copy out and one back, both under the node's lock.
 * TOW_PENDING if the span's stream has not finished. */
tow_status tow_gpu_atomic(const tow_span *span, size_t offset, tow_access_opcode opcode,
                          const uint64_t operands[2], uint64_t *old_value);

#endif
