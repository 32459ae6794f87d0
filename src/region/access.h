/* Reads, writes and atomics, from their start to their end. */
#ifndef TOW_REGION_ACCESS_H
#define TOW_REGION_ACCESS_H

#include "region/state.h"

/* An access of up to this many bytes that goes through a window takes its first step within the
 * call that starts it. */
enum { TOW_ACCESS_AT_ONCE = 64 << 10 };

typedef struct tow_access {
    tow_op op;
    tow_batch batch;
    tow_block only_block;
    tow_remote *remote;
    struct tow_notification *notification;
    tow_list link;       /* In its peer's `accesses`. */
    tow_list queue_link; /* In its peer's `queue`. */
    tow_task step;       /* Of its own batch, through the window. */
    uint64_t serial;
    struct tow_segments *segments; /* Or NULL: see segments.c. */
    unsigned fragments, window_segments;
    tow_status failure; /* The first that the owner or the window reported. */
    bool cut_short;     /* A fragment was given up. */
} tow_access;

_Static_assert(sizeof(tow_access) <= TOW_OP_SIZE, "an access fits an op");

void tow_access_progress(tow_access *access); /* Ends it, if it can. It may be gone on return. */
void tow_access_progress_all(tow_region_peer *region_peer);
void tow_access_pump(tow_region_peer *region_peer); /* Follows every tow_access_progress(). */

/* Both of those, for a caller that is not handling a frame or a change of the peer. */
void tow_access_move_on(tow_access *access);

bool tow_access_must_halt(const tow_access *access);

/* Notes the last step of a batch of the access through the window of `remote`. After
 * TOW_BATCH_REFUSED, the rest of its blocks must be in the access's own batch. */
void tow_access_leave_window(tow_access *access, tow_remote *remote, tow_batch *batch,
                             tow_batch_result step);

#endif
