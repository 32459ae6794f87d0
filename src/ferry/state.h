/* What the files of this folder share.
 *
 * A transfer crosses in chunks, a few at a time in each direction, so that the copy from one GPU,
 * the link and the copy to the other all work at once:
 *
 *     BEGIN ->     <- READY          once the receiver's stream has finished with its buffer
 *     staged:      CHUNK ->     <- TAKE     (the link moves the chunk)     <- TAKEN
 *     shared:      CHUNK ->     (the receiver copies it out of the share)  <- TAKEN     END ->
 *
 * A staged chunk is a transfer of the link's: from or to pinned memory at an end that has a GPU
 * buffer, and otherwise the buffer itself. A shared chunk stays on the GPU, in the sender's share.
 * A sender that has given up on us uses its share for others, so only END makes those chunks good.
 *
 * Nothing is given to the GPU before the buffer's events have happened. So no chunk waits for a
 * program's kernels, and whatever must stop can wait for the copies that are under way. */
#ifndef TOW_FERRY_STATE_H
#define TOW_FERRY_STATE_H

#include "core/gpu/gpu.h"
#include "ferry/ferry.h"

/* `id` is that of the whole transfer, and `channel` the number of a chunk. */
enum {
    TOW_FRAME_BEGIN = TOW_FERRY_FRAMES, /* The handle of a share, or nothing. */
    TOW_FRAME_READY,                    /* tag: whether the share has been mapped */
    TOW_FRAME_STAGED_CHUNK,             /* tag: the offset; size */
    TOW_FRAME_SHARED_CHUNK,
    TOW_FRAME_TAKE, /* A ticket. */
    TOW_FRAME_TAKEN,
    TOW_FRAME_END,
};

enum { TOW_CHUNKS = 4, TOW_SHARED_CHUNK = TOW_SHARE_SIZE / TOW_CHUNKS };

/* The ticket of a GPU buffer is one piece of no length, at one of these addresses. */
enum { TOW_TICKET_STAGED = 1, TOW_TICKET_SHARED };

typedef struct tow_chunk {
    tow_transfer part;
    tow_transfer *whole; /* NULL while the chunk is free. */
    tow_copier *copier;  /* NULL if `part` is a view of the buffer. */
    uint64_t offset;
    enum { TOW_CHUNK_COPYING, TOW_CHUNK_OFFERED, TOW_CHUNK_MOVING, TOW_CHUNK_TAKEN } stage;
    uint32_t number;
    bool outbound, shared;
} tow_chunk;

/* One peer's part in all this. Of a transfer that is here, `done` counts the bytes that have been
 * cut into chunks, `requests` the chunks in use, and `remote.data` is the share, if one is agreed.
 */
typedef struct tow_ferry {
    tow_peer *peer;
    tow_vigil vigil;
    unsigned steps;  /* Grows whenever something has happened. */
    bool wants_room; /* A small payload was not ready. */
    bool unshared;   /* Sharing has failed once. */
    tow_list asked, sending;
    tow_list expected, unready, receiving;
    tow_list shares, mappings;
    tow_chunk out[TOW_CHUNKS], in[TOW_CHUNKS];
} tow_ferry;

static inline bool tow_ferry_usable(const tow_ferry *ferry)
{
    return tow_peer_state_of(ferry->peer) < TOW_PEER_ENDING && !ferry->peer->link->broken;
}

static inline void tow_ferry_say(tow_ferry *ferry, tow_frame frame)
{
    ferry->steps++;
    tow_peer_signal(ferry->peer, &frame, NULL, 0);
}

/* ferry.c */
void tow_ferry_enlist(tow_list *list, tow_transfer *transfer);
tow_transfer *tow_ferry_find(const tow_list *list, uint64_t id);
/* Whether `status` is TOW_OK. If it is pending, the ferry looks again; otherwise the link breaks.
 */
bool tow_ferry_passes(tow_ferry *ferry, tow_status status);
/* Gives a free chunk its bytes, and the memory that they pass through. */
bool tow_chunk_cut(tow_ferry *ferry, tow_chunk *chunk, tow_transfer *whole, uint64_t offset,
                   uint64_t size, bool shared);
/* Frees a chunk whose bytes have crossed, and returns its transfer. */
tow_transfer *tow_chunk_conclude(tow_ferry *ferry, tow_chunk *chunk);
void tow_ferry_report_moved(tow_ferry *ferry, tow_transfer *transfer);

/* sharing.c */
bool tow_sharing_suits(const tow_ferry *ferry, const tow_span *span);
const tow_gpu_share *tow_sharing_offer(tow_ferry *ferry, int device);    /* May be NULL. */
char *tow_sharing_map(tow_ferry *ferry, int device, const void *handle); /* May be NULL. */
void tow_sharing_end(tow_ferry *ferry);

/* outbound.c and inbound.c. An `on_frame` returns false for a frame that is out of turn. */
void tow_outbound_begin(tow_ferry *ferry, tow_transfer *transfer, bool shared);
bool tow_outbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                           size_t size);
void tow_outbound_on_moved(tow_ferry *ferry, tow_chunk *chunk);
void tow_outbound_pump(tow_ferry *ferry);

bool tow_inbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                          size_t size);
void tow_inbound_on_moved(tow_ferry *ferry, tow_chunk *chunk);
void tow_inbound_pump(tow_ferry *ferry);

#endif
