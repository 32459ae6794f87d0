/* What the files of this folder share.
 *
 * A transfer crosses in chunks, a few at a time in each direction, so that the copy from one GPU,
 * the link and the copy to the other all work at once:
 *
 *     BEGIN ->     <- REFUSE         if that path does not suit it; the sender tries another
 *     BEGIN ->     <- READY          once the receiver's stream has finished with its buffer
 *     staged:        CHUNK ->    (the chunk moves as a bulk of its own)     <- TAKEN
 *     direct:        CHUNK ->    (the receiver's card fetches it)           <- TAKEN
 *     the others:    CHUNK ->    (the receiver copies it by itself)         <- TAKEN    END ->
 *
 * A staged chunk moves over the link: from or to pinned memory at an end that has a GPU
 * buffer, and otherwise the buffer itself. The others stay on GPUs: a direct one in a copier's
 * buffer, one on TOW_IPC_STAGED in the sender's staging buffer, and one on TOW_IPC or
 * TOW_SAME_PROCESS where the program has it. TOW_IPC also reads host memory: see host_export.h. A
 * sender that has given up on us uses its memory for other things, so only END makes the last three
 * kinds good.
 *
 * A buffer's head, of host pieces that come before all others, is staged on every path.
 *
 * A transfer that stops lets go of its chunks, which then finish without it. Every CHUNK gets a
 * TAKEN, also one whose transfer has stopped.
 *
 * Nothing is given to the GPU before the buffer's events have happened, so no chunk waits for a
 * program's kernels. The GPU thread (gpu/thread.h) makes the driver calls, and nothing here waits
 * for it. A transfer that stops is released once that thread and the GPU have let go of its buffer.
 * A peer that ends holds its link until then. */
#ifndef TOW_BULK_GPU_STATE_H
#define TOW_BULK_GPU_STATE_H

#include "bulk/bulk.h"
#include "bulk/gpu/direct_window.h"
#include "bulk/gpu/gpu_node.h"
#include "bulk/gpu/imports.h"
#include "bulk/gpu/pipeline.h"
#include "bulk/gpu/window.h"
#include "gpu/gpu.h"

/* From the slowest. A transfer may have staged chunks, whatever its path. */
typedef enum tow_gpu_path {
    TOW_STAGED,
    TOW_DIRECT,
    TOW_IPC_STAGED,
    TOW_IPC,
    TOW_SAME_PROCESS,
    TOW_GPU_PATHS
} tow_gpu_path;

enum { TOW_CHUNKS = 4, TOW_IPC_STAGED_CHUNK = TOW_IPC_STAGING_SIZE / TOW_CHUNKS };

/* UCX would copy a shorter direct chunk with the processor, which cannot touch a GPU's memory. */
enum { TOW_DIRECT_MIN = 32 << 10 };

/* The most bytes in a chunk. Whatever must stop waits for four. */
static inline uint64_t tow_chunk_most(tow_gpu_path path)
{
    return path >= TOW_IPC          ? 256 << 20
           : path == TOW_IPC_STAGED ? TOW_IPC_STAGED_CHUNK
                                    : TOW_COPIER_SIZE;
}

typedef enum tow_chunk_state {
    TOW_CHUNK_FREE,
    TOW_CHUNK_COPYING, /* Between the program's buffer and `part`. */
    TOW_CHUNK_CROSSING,
    TOW_CHUNK_TAKEN, /* In the sender, whose bulk has yet to end. */
} tow_chunk_state;

typedef struct tow_chunk {
    tow_transfer part; /* The memory that it crosses from or into. A direct chunk is fetched so. */
    tow_bulk bulk;     /* A staged chunk's, with the span of `part`. */
    struct tow_gpu_pipeline *pipeline;
    tow_transfer *whole;   /* NULL while the chunk is free, and once that transfer has stopped. */
    tow_copier *copier;    /* Between the buffer and `part`, unless this is a view of the buffer. */
    struct iovec key;      /* To the copier's buffer, if the card reaches it. */
    tow_gpu_source source; /* On TOW_SAME_PROCESS: the sender's `part`, */
    tow_gpu_source *acquired; /* and that source in the receiver, unless it had gone. */
    uint64_t offset;
    tow_chunk_state state;
    uint32_t number;
    tow_gpu_path path;
    bool outbound, has_bulk;
} tow_chunk;

static inline uint64_t tow_chunk_bulk_id(const tow_chunk *chunk)
{
    return TOW_BULK_ID(TOW_GPU_FRAMES, chunk->number);
}

/* A peer's state. Of a transfer that is here, `done` counts the bytes that have been
 * cut into chunks, `requests` the chunks in use, and `remote` is the staging buffer or the imported
 * memory.
 */
typedef struct tow_gpu_pipeline {
    tow_peer *peer;
    tow_poll_entry poll_entry;
    unsigned steps;          /* Grows whenever something has happened. */
    bool wants_room;         /* A small payload was not ready. */
    bool ipc_staging_failed; /* TOW_IPC_STAGED has failed once. */
    bool indirect;           /* So has GPUDirect. */
    bool export_failed;      /* So has an export, but the next may work. */
    bool offered_virtual;    /* The peer may ask for descriptors. */
    uint64_t refused_at;     /* When the peer last refused one. */
    bool exporting_fd;       /* The peer waits for `fd_export`. */
    bool holds_link;
    tow_gpu_fd_export fd_export;
    tow_imports imports;
    tow_gpu_windows windows;
    tow_direct_windows direct_windows;
    tow_list preparing, asked, sending;
    tow_list expected, allocating, unready, receiving;
    tow_list stopping;        /* Transfers whose spans the GPU thread has yet to let go of. */
    tow_list deferred_begins; /* Those that are answered once the sender's memory is mapped. */
    tow_list ipc_stagings, direct_copiers;
    tow_chunk out[TOW_CHUNKS], in[TOW_CHUNKS];
} tow_gpu_pipeline;

static inline bool tow_gpu_pipeline_usable(const tow_gpu_pipeline *pipeline)
{
    return tow_peer_state_of(pipeline->peer) < TOW_PEER_ENDING && !pipeline->peer->link->broken;
}

static inline void tow_gpu_pipeline_say(tow_gpu_pipeline *pipeline, tow_frame frame)
{
    pipeline->steps++;
    tow_peer_signal(pipeline->peer, &frame, NULL, 0);
}

/* pipeline.c */
tow_gpu_pipeline *
tow_gpu_pipeline_of(tow_peer *peer); /* NULL if the peer is ending, or about to. */
void tow_gpu_pipeline_pump(tow_gpu_pipeline *pipeline);
tow_transfer *tow_gpu_pipeline_find(const tow_list *list, uint64_t id);
/* Whether `status` is TOW_OK. If it is pending, the pipeline looks again; otherwise the link
 * breaks.
 */
bool tow_gpu_pipeline_passes(tow_gpu_pipeline *pipeline, tow_status status);
/* Gives a free chunk its bytes, and the memory that they pass through. */
bool tow_chunk_cut(tow_gpu_pipeline *pipeline, tow_chunk *chunk, tow_transfer *whole,
                   uint64_t offset, uint64_t size, tow_gpu_path path);
void tow_chunk_count(const tow_chunk *chunk); /* Its bytes have crossed. */
void tow_chunk_detach(tow_chunk *chunk);      /* From its transfer, if it has one. */

/* Frees a chunk. Returns its transfer, unless that has stopped: such a one is released instead. */
tow_transfer *tow_chunk_free(tow_chunk *chunk);
void tow_gpu_pipeline_release(tow_transfer *transfer);

/* outbound.c and inbound.c. An `on_frame` returns false for a frame that is out of turn. */
void tow_outbound_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, tow_gpu_path best);
bool tow_outbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame);
void tow_outbound_stop_chunk(tow_chunk *chunk);
void tow_outbound_pump(tow_gpu_pipeline *pipeline);

bool tow_inbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *payload,
                          size_t size);
void tow_inbound_stop_chunk(tow_chunk *chunk);
void tow_inbound_pump(tow_gpu_pipeline *pipeline);
void tow_inbound_end(tow_gpu_pipeline *pipeline);

#endif
