/* What the files of this folder share.
 *
 * A transfer crosses in chunks, a few at a time in each direction, so that the copy from one GPU,
 * the link and the copy to the other all work at once:
 *
 *     BEGIN ->     <- REFUSE         if that way does not suit it; the sender begins another way
 *     BEGIN ->     <- READY          once the receiver's stream has finished with its buffer
 *     staged:        CHUNK ->    <- TAKE    (the link moves the chunk)      <- TAKEN
 *     direct:        CHUNK ->    (the receiver's card fetches it)           <- TAKEN
 *     shared, lent:  CHUNK ->    (the receiver copies it from its mapping)  <- TAKEN    END ->
 *
 * A staged chunk is a transfer of the link's: from or to pinned memory at an end that has a GPU
 * buffer, and otherwise the buffer itself. The others stay on GPUs: a direct one in a copier's
 * buffer, a shared one in the sender's share, and a lent one where the program has it. A sender
 * that has given up on us uses its memory for other things, so only END makes mapped chunks good.
 *
 * Nothing is given to the GPU before the buffer's events have happened. So no chunk waits for a
 * program's kernels, and whatever must stop can wait for the copies that are under way. */
#ifndef TOW_FERRY_STATE_H
#define TOW_FERRY_STATE_H

#include "core/gpu/gpu.h"
#include "ferry/ferry.h"
#include "link/ucx/loan.h"

/* From the slowest. A transfer may have staged chunks, whatever its way. */
typedef enum tow_way { TOW_STAGED, TOW_DIRECT, TOW_SHARED, TOW_LENT, TOW_WAYS } tow_way;

/* `id` is that of the whole transfer, and `channel` the number of a chunk. */
enum {
    TOW_FRAME_REFUSE = TOW_FERRY_FRAMES, /* This and the next three are the receiver's. */
    TOW_FRAME_READY,
    TOW_FRAME_TAKE, /* A ticket. */
    TOW_FRAME_TAKEN,
    TOW_FRAME_BEGIN, /* tag: the way. The handle of a share, or a loan. */
    TOW_FRAME_END,
    /* Plus the chunk's way. tag: the offset; size. If direct, a key; if lent, iovecs. */
    TOW_FRAME_CHUNK,
};

enum { TOW_CHUNKS = 4, TOW_SHARED_CHUNK = TOW_SHARE_SIZE / TOW_CHUNKS };

/* UCX would copy a shorter direct chunk with the processor, which cannot touch a GPU's memory. */
enum { TOW_DIRECT_MIN = 32 << 10 };

/* The most bytes in a chunk. Whatever must stop waits for four. */
static inline uint64_t tow_chunk_most(tow_way way)
{
    return way == TOW_LENT ? 256 << 20 : way == TOW_SHARED ? TOW_SHARED_CHUNK : TOW_COPIER_SIZE;
}

typedef struct tow_chunk {
    tow_transfer part;
    tow_transfer *whole; /* NULL while the chunk is free. */
    tow_copier *copier;  /* Between the buffer and `part`, unless this is a view of that. */
    struct iovec key;    /* To the copier's buffer, if the card reaches it. */
    uint64_t offset;
    enum { TOW_CHUNK_COPYING, TOW_CHUNK_OFFERED, TOW_CHUNK_MOVING, TOW_CHUNK_TAKEN } stage;
    uint32_t number;
    tow_way way;
    bool outbound;
} tow_chunk;

/* One peer's part in all this. Of a transfer that is here, `done` counts the bytes that have been
 * cut into chunks, `requests` the chunks in use, and `remote` is the share or the borrowed memory.
 */
typedef struct tow_ferry {
    tow_peer *peer;
    tow_vigil vigil;
    unsigned steps;      /* Grows whenever something has happened. */
    bool wants_room;     /* A small payload was not ready. */
    bool unshared;       /* Sharing has failed once. */
    bool indirect;       /* So has GPUDirect. */
    bool unlent;         /* So has a loan, but the next may work. */
    uint64_t refused_at; /* When the peer last refused one. */
    tow_ucx_lender *lender;
    tow_timer repayment;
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
                   uint64_t size, tow_way way);
/* Frees a chunk whose bytes have crossed, and returns its transfer. */
tow_transfer *tow_chunk_conclude(tow_ferry *ferry, tow_chunk *chunk);
void tow_ferry_report_moved(tow_ferry *ferry, tow_transfer *transfer);

/* ways.c */
tow_way tow_way_best(const tow_ferry *ferry, const tow_span *span);
/* Warns that the last error leaves only staging. */
void tow_way_warn(const tow_ferry *ferry);
/* Gives the chunk a copier whose buffer the card reaches, if it can. */
bool tow_way_direct(tow_ferry *ferry, tow_chunk *chunk, int device);

/* lending.c */
size_t tow_lending_offer(tow_ferry *ferry, const tow_span *span, char *loan); /* May be 0. */
bool tow_lending_accept(tow_ferry *ferry, tow_transfer *transfer, const void *loan, size_t size);
/* Makes the chunk's part of the places that its sender names. False if they were not lent. */
bool tow_lending_find(tow_ferry *ferry, tow_chunk *chunk, const void *places, size_t size);
void tow_lending_end(tow_ferry *ferry);

/* sharing.c */
const tow_gpu_share *tow_sharing_offer(tow_ferry *ferry, int device);    /* May be NULL. */
char *tow_sharing_map(tow_ferry *ferry, int device, const void *handle); /* May be NULL. */
void tow_sharing_end(tow_ferry *ferry);

/* outbound.c and inbound.c. An `on_frame` returns false for a frame that is out of turn. */
void tow_outbound_begin(tow_ferry *ferry, tow_transfer *transfer, tow_way best);
bool tow_outbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                           size_t size);
void tow_outbound_on_moved(tow_ferry *ferry, tow_chunk *chunk);
void tow_outbound_pump(tow_ferry *ferry);

bool tow_inbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                          size_t size);
void tow_inbound_on_moved(tow_chunk *chunk);
void tow_inbound_pump(tow_ferry *ferry);

#endif
