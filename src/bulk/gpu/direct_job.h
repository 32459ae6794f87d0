/* A batch that has begun in a window to a GPU region over RDMA. */
#ifndef TOW_BULK_GPU_DIRECT_JOB_H
#define TOW_BULK_GPU_DIRECT_JOB_H

#include "bulk/gpu/state.h"

typedef enum tow_direct_state {
    TOW_DIRECT_AWAITING_STREAM,
    TOW_DIRECT_IN_PLACE,
    TOW_DIRECT_BOUNCING
} tow_direct_state;

typedef struct tow_direct_job {
    tow_list link; /* In its window's `jobs`. */
    tow_poll_entry poll_entry;
    tow_gpu_pipeline *pipeline;
    tow_batch *batch;
    /* The link's view of the batch, through the link's own window. It has the same `blocks`, and
     * ends before the small ones. */
    tow_batch large;
    tow_direct_state state;
    bool holds_link; /* It has been halted, and the GPU thread has yet to let go of it. */

    /* For direct_bounce.c. A block leaves the batch only once its bytes have arrived. */
    tow_list waiting_link;
    tow_list bounces; /* In the order of their blocks. */
    tow_block rest;   /* What no bounce has taken yet: this, and the blocks from `next` on. */
    size_t next;
    bool stopping;  /* It starts no further bounce. */
    bool cut_short; /* A bounce has not moved all its bytes, so no later one counts. */
} tow_direct_job;

/* Whether `status` is TOW_OK. If it is pending, the job takes another step later; otherwise the
 * link breaks. */
bool tow_direct_job_passes(tow_direct_job *job, tow_status status);

/* Moves the large blocks that are left. TOW_BATCH_DONE once it will move no more of them. */
tow_batch_result tow_direct_bounce(tow_direct_job *job, bool halt);

/* Returns whether a copy has ended. */
bool tow_direct_poll_copies(tow_direct_job *job);

/* Starts no further bounce, and returns whether every copy has ended. Only the link may go on after
 * that, and it touches nothing but the copiers' buffers. */
bool tow_direct_cancel_copies(tow_direct_job *job);

/* For a job that was halted, and whose link has closed since. */
void tow_direct_drop_bounces(tow_direct_job *job);

#endif
