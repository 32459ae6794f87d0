/* Regions, as the node sees them. */
#ifndef TOW_REGION_REGION_H
#define TOW_REGION_REGION_H

#include "core/index.h"
#include "peer/peer.h"

#include <towline/region.h>

typedef struct tow_regions {
    tow_conn_manager *cm;
    tow_list open; /* Ours. */
    size_t count;
    uint64_t last_id;
    tow_index by_name, by_id;
    tow_index waiters; /* Peers' lookups, by name. */
    tow_index holders; /* By peer and region id. */
    tow_index remotes; /* Likewise. */
    tow_poller poller;
    tow_list steps; /* See steps.h. */
    uint64_t bytes_read, bytes_written, bytes_served, one_sided_bytes;
} tow_regions;

void tow_regions_init(tow_regions *regions, tow_conn_manager *cm);

/* After the last peer has gone. Until then regions stand, so that a peer learns that the node has
 * closed, rather than a region. */
void tow_regions_shut_down(tow_regions *regions);

/* Takes the lock. */
tow_status tow_regions_expose(tow_regions *regions, const char *name, const tow_buffer *parts,
                              size_t count, bool writable, tow_region **region);

#endif
