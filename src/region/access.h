/* Reads, writes and atomics, from their start to their end. */
#ifndef TOW_REGION_ACCESS_H
#define TOW_REGION_ACCESS_H

#include "region/state.h"

typedef struct tow_access {
    tow_op op;
    tow_batch batch;
    tow_block only_block;
    tow_remote *remote;
    struct tow_notification *notification;
    tow_list link;       /* In its peer's `accesses`. */
    tow_list queue_link; /* In its peer's `queue`, or in its node's `runnable`. */
    uint64_t serial;
    unsigned fragments;
    tow_status failure; /* The first that the owner or the window reported. */
    bool cut_short;     /* A fragment was given up. */
} tow_access;

_Static_assert(sizeof(tow_access) <= TOW_OP_SIZE, "an access fits an op");

void tow_access_init_poller(tow_regions *regions);
void tow_access_progress(tow_access *access); /* Ends it, if it can. It may be gone on return. */
void tow_access_progress_all(tow_region_peer *region_peer);
void tow_access_pump(tow_region_peer *region_peer); /* Follows every tow_access_progress(). */

#endif
