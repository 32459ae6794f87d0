/* The state of a shared-memory link, for the files of this folder.
 *
 * The two processes share a segment with one half for each. Their Unix socket carries nothing but
 * doorbells, the descriptors of fd_passing.c, and its end-of-file.
 *
 * Sleeping: a side that arms its poller sets its `doorbell` and then looks for work. A side that
 * makes work publishes it and then looks at the other's `doorbell`. Both have a full fence between
 * the two steps, so at least one of them sees the other. */
#ifndef TOW_LINK_SHM_STATE_H
#define TOW_LINK_SHM_STATE_H

#include "link/shm/reader.h"
#include "link/shm/ring.h"
#include "link/shm/ring_copy.h"
#include "link/shm/sender.h"
#include "link/window.h"

/* What a side wants to be woken for. */
enum { TOW_DOORBELL_WORK = 1 << 0, TOW_DOORBELL_ROOM = 1 << 1, TOW_DOORBELL_SHARE = 1 << 2 };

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

struct tow_shm_link {
    tow_link link;
    tow_poller poller;
    tow_ring_end ring_in, ring_out;
    tow_store_choice store_choice;
    tow_half *ours, *theirs;
    size_t refused; /* The length of the record that last found no room; else 0. */
    bool peer_woken, hung_up;

    tow_shm_sender sender;
    tow_shm_reader reader;
    struct {
        unsigned copies;            /* Those that are running outside the lock. */
        _Atomic uint64_t proved_at; /* When one last read the local peer's key. */
    } windows;                      /* window.c's. */
    bool denied; /* Reading worked once, and no longer does: one side has changed its user, say. */
    tow_local_peer local_peer;

    tow_source socket;
    bool expects_fd;
    int received_fd; /* Or -1. */
    tow_timer recheck;
    tow_identity identity;
    tow_segment *segment;
    ino_t inode; /* The segment's. */
};

extern const tow_window_methods tow_shm_windows;
extern const tow_epoch_methods tow_shm_epochs;
extern const tow_fd_passing_methods tow_shm_fd_passing;

/* Reads the socket, and keeps the descriptor that the link expects if that comes. */
ssize_t tow_shm_recv_with_fd(tow_shm_link *shm, void *data, size_t size);

/* Whether a window's copy is running outside the lock. */
bool tow_shm_windows_busy(const tow_shm_link *shm);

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

#endif
