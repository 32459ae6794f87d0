/* The state of a local link, for the files of this folder.
 *
 * The two processes share a segment with one half for each. Their Unix socket carries nothing but
 * doorbells, and its end-of-file.
 *
 * Sleeping: a side that cools sets its `bell` and then looks for work. A side that makes work
 * publishes it and then looks at the other's `bell`. Both have a full fence between the two steps,
 * so at least one of them sees the other. */
#ifndef TOW_LINK_LOCAL_STATE_H
#define TOW_LINK_LOCAL_STATE_H

#include "link/local/copy.h"
#include "link/local/ring.h"
#include "link/window.h"

/* What a side wants to be woken for. */
enum { TOW_BELL_WORK = 1 << 0, TOW_BELL_ROOM = 1 << 1, TOW_BELL_SHARE = 1 << 2 };

enum { TOW_SEALS = 4096 };

typedef struct tow_half {
    alignas(128) _Atomic uint32_t bell;
    _Atomic uint32_t closed;             /* Its buffers no longer stand. */
    alignas(128) _Atomic uint64_t count; /* The link's `our_count`. */
    alignas(128) tow_slot slot;          /* For transfers to this side. */
    tow_ring ring;                       /* For frames to this side. */
    _Atomic uint64_t seals[TOW_SEALS];   /* The regions of this side that the other may read. */
} tow_half;

typedef struct tow_segment {
    tow_half halves[2];
} tow_segment;

typedef struct tow_local {
    tow_link link;
    tow_poller poller;
    tow_ring_end reader, writer;
    tow_half *ours, *theirs;
    size_t refused; /* The length of the record that last found no room; else 0. */
    bool rousing, hung_up;
    bool movers_turn; /* Frames from above have had room since bulk data last did. */

    /* A transfer leaves the link's lists for these once its START or last DATA has passed. */
    tow_list reading, lent;
    uint32_t read_serial, lent_serial;
    bool slot_open, shares_writes, source_gone;
    bool denied; /* Reading worked once, and no longer does: one side has changed its user, say. */
    tow_neighbour neighbour;
    uint64_t proved_at; /* When a window last read the neighbour's key. */

    tow_source socket;
    tow_timer recheck;
    tow_identity identity;
    tow_segment *segment;
    ino_t inode; /* The segment's. */
} tow_local;

extern const tow_window_methods tow_local_windows;

void tow_local_ring_bell(tow_local *local);

/* Follows whatever the other side may be waiting for. */
static inline void tow_local_notify(tow_local *local, uint32_t news)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&local->theirs->bell, memory_order_relaxed) & news)
        tow_local_ring_bell(local);
}

/* Sends `size` bytes of `span`, from `offset`, behind `frame`. */
bool tow_local_put(tow_local *local, const tow_frame *frame, const tow_span *span, size_t offset,
                   size_t size);

void tow_mover_expect(tow_link *link, tow_transfer *transfer, tow_ticket *ticket);
void tow_mover_deliver(tow_link *link);
bool tow_mover_drop(tow_link *link, tow_transfer *transfer);
bool tow_mover_divert(tow_link *link, tow_transfer *transfer);
void tow_mover_start(tow_local *local, const tow_frame *frame, const void *pieces, size_t size);
void tow_mover_restart(tow_local *local, uint64_t id);
unsigned tow_mover_poll(tow_local *local);
bool tow_mover_has_work(const tow_local *local);
bool tow_mover_would_share(const tow_local *local);
void tow_mover_clear(tow_local *local);

static inline bool tow_mover_active(const tow_local *local)
{
    return !tow_list_empty(&local->link.inbound) || !tow_list_empty(&local->link.outbound) ||
           !tow_list_empty(&local->reading) || !tow_list_empty(&local->lent);
}

#endif
