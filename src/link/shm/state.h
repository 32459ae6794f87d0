/* The state of a shared-memory link, for the files of this folder.
 *
 * The two processes share a segment with one half for each. Their Unix socket carries nothing but
 * doorbells, and its end-of-file.
 *
 * Sleeping: a side that arms its poller sets its `doorbell` and then looks for work. A side that
 * makes work publishes it and then looks at the other's `doorbell`. Both have a full fence between
 * the two steps, so at least one of them sees the other. */
#ifndef TOW_LINK_SHM_STATE_H
#define TOW_LINK_SHM_STATE_H

#include "core/io.h"
#include "link/shm/copy.h"
#include "link/shm/ring.h"
#include "link/shm/ring_copy.h"
#include "link/window.h"

/* What a side wants to be woken for. */
enum { TOW_DOORBELL_WORK = 1 << 0, TOW_DOORBELL_ROOM = 1 << 1, TOW_DOORBELL_SHARE = 1 << 2 };

enum { TOW_REGION_EPOCHS = 4096 };

typedef struct tow_half {
    alignas(128) _Atomic uint32_t doorbell;
    _Atomic uint32_t closed; /* This side has left, so its buffers may have been freed. */
    alignas(128) _Atomic uint64_t count;   /* The link's `our_count`. */
    alignas(128) _Atomic uint64_t commits; /* The link's `inbound_commits`. */
    alignas(128) tow_slot slot;            /* For transfers to this side. */
    tow_ring ring;                         /* For frames to this side. */
    /* Each entry is 0, or the id of a region of this side that the other may read: see window.c. */
    _Atomic uint64_t region_epochs[TOW_REGION_EPOCHS];
} tow_half;

typedef struct tow_segment {
    tow_half halves[2];
} tow_segment;

/* One system call's worth of a copy between the two processes. */
typedef struct tow_shm_copy {
    tow_io io;
    struct tow_shm_link *shm;
    tow_transfer *transfer;
    tow_copy copy;
    bool in_slot; /* It takes its share from the slot, and not from `offset`. */
    size_t offset;
    uint64_t copied;
    tow_copy_result result;
    int error;
} tow_shm_copy;

typedef struct tow_shm_link {
    tow_link link;
    tow_poller poller;
    tow_ring_end reader, writer;
    tow_store_choice store_choice;
    tow_half *ours, *theirs;
    size_t refused; /* The length of the record that last found no room; else 0. */
    bool peer_woken, hung_up;
    bool bulk_turn; /* Frames from above have had room since bulk data last did. */

    tow_list reading;   /* Inbound transfers whose START has come. It is the first one's turn. */
    tow_list published; /* Outbound transfers whose START has gone. */
    uint32_t published_serial;
    tow_transfer *slot_owner; /* The inbound transfer that the sender may help with. */
    bool slot_revoked;        /* The owner holds a request until no writer can touch it. */
    tow_shm_copy read, write;
    unsigned window_copies; /* Those that are running outside the lock. */
    bool shares_writes, source_gone;
    bool denied; /* Reading worked once, and no longer does: one side has changed its user, say. */
    tow_local_peer local_peer;
    _Atomic uint64_t proved_at; /* When a window last read the local peer's key. */

    tow_source socket;
    tow_timer recheck;
    tow_identity identity;
    tow_segment *segment;
    ino_t inode; /* The segment's. */
} tow_shm_link;

extern const tow_window_methods tow_shm_windows;

void tow_shm_ring_doorbell(tow_shm_link *shm);

/* Follows whatever the other side may be waiting for. */
static inline void tow_shm_notify(tow_shm_link *shm, uint32_t news)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&shm->theirs->doorbell, memory_order_relaxed) & news)
        tow_shm_ring_doorbell(shm);
}

/* Sends `size` bytes of `span`, from `offset`, behind `frame`. */
bool tow_shm_put(tow_shm_link *shm, const tow_frame *frame, const tow_span *span, size_t offset,
                 size_t size);

/* Has the poller run again in a millisecond. */
void tow_shm_recheck_later(tow_shm_link *shm);

/* bulk.c */
void tow_shm_bulk_expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor);
void tow_shm_bulk_deliver(tow_link *link, tow_transfer *transfer);
bool tow_shm_bulk_stop(tow_link *link, tow_transfer *transfer);
void tow_shm_bulk_restart(tow_shm_link *shm, uint64_t id);
unsigned tow_shm_bulk_poll(tow_shm_link *shm);
bool tow_shm_bulk_has_work(const tow_shm_link *shm);
bool tow_shm_bulk_would_share(const tow_shm_link *shm);

static inline bool tow_shm_bulk_active(const tow_shm_link *shm)
{
    return shm->link.inbound.keys || !tow_list_empty(&shm->link.outbound) ||
           !tow_list_empty(&shm->published) || shm->slot_owner;
}

/* reader.c */
void tow_shm_reader_on_start(tow_shm_link *shm, const tow_frame *frame, const void *pieces,
                             size_t size);
void tow_shm_reader_revoke_slot(tow_shm_link *shm);
unsigned tow_shm_reader_poll(tow_shm_link *shm);
bool tow_shm_reader_has_work(const tow_shm_link *shm);

#endif
