/* What the files of this folder share.
 *
 * A lookup is LOOKUP, then FOUND or MISSING. The first FOUND of a region carries the key to a
 * window, if the link has one; the owner then counts that peer as a holder, and tells it with
 * REVOKE when the region closes. A key that is not ready follows in a FOUND of its own, for lookup
 * 0.
 *
 * An access is one read, write or atomic. The side that starts it is the initiator, and the
 * region's owner is the target.
 *
 * An access that suits no window is cut into fragments, which the owner serves as target requests:
 *
 *     READ, WRITE or ATOMIC ->     <- ANSWER
 *
 * The bytes of a small fragment are in those frames. Those of a large one are a bulk (bulk/bulk.h),
 * which moves after the first frame and before the ANSWER. A reader sends its CTS right behind its
 * READ, to save a round trip.
 *
 * A fragment with GPU memory at either end goes as a large one, whatever its size. An atomic on GPU
 * memory is a copy out and one back, both made by the owner's GPU thread.
 *
 * Only an ANSWER says that a fragment has succeeded. A region that closes abandons its bulks and
 * answers with a failure, so it waits for no peer's frame on their account. Over RDMA it does wait
 * for each holder of a window to send RELEASED. The owner checks the id, the rights and the bounds
 * of every fragment, whatever the other side has checked. */
#ifndef TOW_REGION_STATE_H
#define TOW_REGION_STATE_H

#include "bulk/bulk.h"
#include "bulk/gpu/direct_window.h"
#include "bulk/gpu/window.h"
#include "link/window.h"
#include "region/region.h"

/* The traits in a FOUND. The number of a region's GPU is in the upper bits. */
enum { TOW_REGION_WRITABLE = 1 << 0, TOW_REGION_ON_GPU = 1 << 1, TOW_REGION_DEVICE_SHIFT = 8 };

/* Added to the number of rows. */
enum { TOW_FRAGMENT_ON_GPU = 1 << 30 };

/* A row is a range of the region that a READ or a WRITE names. It is the owner's side of one block,
 * or of several blocks that adjoin there.
 *
 * A row of length 0 has the id of another region as its offset, and the rows after it are in that
 * region. The regions of one fragment are all in host memory, or all on one GPU. */
typedef struct tow_row {
    uint64_t offset, length;
} tow_row;

enum { TOW_FRAGMENT_ROWS = 1024, TOW_FRAGMENT_BYTES = 8 << 20, TOW_FRAGMENTS_MAX = 64 };

_Static_assert(TOW_FRAGMENT_ROWS * sizeof(tow_row) <= TOW_PAYLOAD_MAX, "the rows fit a frame");

static inline bool tow_fragment_is_small(tow_access_opcode opcode, size_t rows, uint64_t size)
{
    return !(rows & TOW_FRAGMENT_ON_GPU) &&
           size + (opcode == TOW_WRITE ? rows * sizeof(tow_row) : 0) <= TOW_PAYLOAD_MAX;
}

/* Our writes and the peer's reads move in the same direction, and are numbered by different sides.
 */
static inline uint64_t tow_fragment_bulk_id(uint64_t fragment, tow_access_opcode opcode)
{
    return TOW_BULK_ID(TOW_REGION_FRAMES, 2 * fragment + (opcode == TOW_WRITE));
}

/* An entry of an index by name. */
typedef struct tow_named {
    tow_keyed keyed;
    const char *name;
} tow_named;

/* A peer's state. */
typedef struct tow_region_peer {
    tow_peer *peer;
    tow_regions *regions;

    /* This side's regions, as the peer uses them: see holders.c and target.c. */
    struct {
        tow_list waiters, holders;
        tow_list target_requests, answers; /* Those that move, and those that wait for room. */
        size_t waiter_count, target_request_count;
    } target;

    /* The peer's regions, as this side uses them: see lookup.c, access.c and fragments.c. */
    struct {
        tow_list lookups, remotes;
        tow_list accesses;      /* In the order of their start. */
        tow_list notifications; /* The notifications of those accesses, in the same order. */
        tow_list queue;         /* Accesses with fragments yet to send. */
        tow_list fragments;
        size_t lookup_count, fragment_count;
        uint64_t fragment_bytes, last_id;
    } initiator;
} tow_region_peer;

/* NULL if a region in such memory has no window on that link. */
static inline const tow_window_methods *tow_windows_for(const tow_link *link, bool on_gpu)
{
    if (!on_gpu)
        return link->windows;
    return link->epochs   ? &tow_gpu_window_methods
           : link->direct ? &tow_direct_window_methods
                          : NULL;
}

static inline tow_region_peer *tow_region_peer_of(const tow_peer *peer)
{
    return peer->protocol_states[TOW_REGION_PROTOCOL];
}

static inline void tow_region_peer_say(tow_region_peer *region_peer, tow_frame frame)
{
    tow_peer_signal(region_peer->peer, &frame, NULL, 0);
}

static inline void tow_region_peer_out_of_memory(tow_region_peer *region_peer)
{
    tow_link_break(region_peer->peer->link, TOW_OUT_OF_MEMORY_TEXT);
}

/* protocol.c */
tow_region_peer *tow_region_peer_get(tow_peer *peer); /* NULL if memory ran out. */
tow_status tow_name_check(const char *name);
/* Copies the name at the start of a payload, and returns its length: 0 if there is none. */
size_t tow_name_read(const char *payload, size_t size, char name[TOW_REGION_NAME_MAX + 1]);
void tow_named_add(tow_index *index, tow_named *entry, const char *name);
tow_named *tow_named_find(const tow_index *index, const char *name);

#endif
