/* A region on its owner's side. */
#ifndef TOW_REGION_EXPOSE_H
#define TOW_REGION_EXPOSE_H

#include "region/state.h"

struct tow_region {
    tow_mr mr;
    tow_regions *regions;
    size_t references; /* One is the node's, until the memory is free. */
    enum { TOW_REGION_OPEN, TOW_REGION_CLOSING, TOW_REGION_CLOSED } state;
    uint64_t size;
    tow_list link;
    tow_named named;
    tow_keyed by_id;
    tow_list holders, target_requests, closers;
    tow_timer recheck;
    tow_timer gpu_recheck; /* While its close waits for the GPU thread. */
    char name[];
};

tow_region *tow_region_find(const tow_regions *regions, uint64_t id);
void tow_region_progress(tow_region *region); /* A request or a holder has left it. */

/* The node is closing. Its last step closes the regions at once, so it must not come while the GPU
 * thread has their events. */
void tow_regions_let_go(tow_conn_manager *cm);

#endif
