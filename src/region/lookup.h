/* Finding a peer's region, and the handle that stands for it. */
#ifndef TOW_REGION_LOOKUP_H
#define TOW_REGION_LOOKUP_H

#include "bulk/gpu/read.h"
#include "region/state.h"

typedef struct tow_concat_member {
    tow_remote *remote; /* Of one region. */
    uint64_t start;
} tow_concat_member;

/* A concatenation has `members`. It has no id and no window, and is never `revoked`. */
struct tow_remote {
    tow_peer *peer;
    size_t
        references; /* One is held by its tow_region_peer, until the region or the peer has gone. */
    tow_list link;
    tow_keyed by_id;
    uint64_t id, size;
    bool writable, on_gpu, revoked;
    uint32_t device;  /* The owner's number for its GPU, if it is on one. */
    unsigned threads; /* How many of ours can copy out of it at once, or 0. It never changes. */
    tow_concat_member *members;
    size_t member_count;
    tow_window *window;
    size_t users; /* Of the window. */
    char name[];
};

void tow_lookup_on_frame(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_lookup_on_change(tow_region_peer *region_peer);
void tow_remote_unref(tow_remote *remote);
void tow_remote_leave_window(tow_remote *remote);

/* A GPU reads a region that is mapped here, in the place of that window's own methods. */
static inline bool tow_is_gpu_read(const tow_window *window, const tow_batch *batch)
{
    return tow_span_on_gpu(&batch->local) && window->methods->mapping_at;
}

static inline bool tow_remote_window_suits(const tow_remote *remote, const tow_batch *batch)
{
    const tow_window *window = remote->window;
    return window && (tow_is_gpu_read(window, batch) ? tow_gpu_read_suits(window, batch)
                                                     : window->methods->suits(window, batch));
}

/* Of a batch that goes through the region's window. */
static inline tow_batch_result tow_remote_step(const tow_remote *remote, tow_batch *batch,
                                               bool halt)
{
    if (remote->peer->state == TOW_PEER_GONE)
        return TOW_BATCH_HALTED;
    return tow_is_gpu_read(batch->window, batch)
               ? tow_gpu_read_step(batch->window, batch, halt)
               : batch->window->methods->step(batch->window, batch, halt);
}

#endif
