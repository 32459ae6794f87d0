/* A node's part in GPU transfers, and the copies that are too small to need the pipeline. */
#ifndef TOW_BULK_GPU_GPU_NODE_H
#define TOW_BULK_GPU_GPU_NODE_H

#include "core/backoff_poller.h"
#include "link/window.h"
#include "peer/conn_manager.h"
#include "peer/peer.h"

typedef struct tow_gpu_node {
    tow_backoff_poller backoff_poller; /* For all that waits for a GPU. */
    tow_list h2d_copies;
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

/* Told how a copy to a GPU has ended, and of its bytes. A failure has set the last error. */
typedef void tow_h2d_ended(void *user, tow_status status, const tow_span *bytes);

/* Keeps `size` bytes of host memory, and copies them into a GPU buffer once its stream has
 * finished. Unless this fails, it calls `ended` later. `*into` must last until then. */
tow_status tow_h2d_copy(tow_conn_manager *cm, const tow_span *into, const tow_span *from,
                        size_t size, tow_h2d_ended *ended, void *user);

/* Has the copies that may wait for a stream end with TOW_CLOSED. The node's close waits for all. */
void tow_h2d_copies_close(tow_conn_manager *cm);

/* Copies `size` bytes of a GPU buffer that is ready to new host memory, and releases the node's
 * lock meanwhile. The caller frees `*bytes`, also after a failure. */
tow_status tow_d2h_copy(tow_engine *engine, const tow_span *from, size_t size, char **bytes);

/* tow_atomic_apply() on a word of GPU memory: a copy out and one back. The GPU thread makes both
 * before it does anything else, so the atomics of a process exclude each other. */
typedef struct tow_gpu_atomic {
    tow_access_opcode opcode;
    uint64_t operands[2], old_value;
    bool applied;
} tow_gpu_atomic;

/* Starts it on a span of that word, or polls it. With `halt`, it may end as TOW_CANCELLED. */
tow_status tow_gpu_atomic_step(tow_gpu_atomic *atomic, const tow_span *word, bool halt);

#endif
