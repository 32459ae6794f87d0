/* Finding a peer's region, and the handle that stands for it. */
#ifndef TOW_REGION_LOOKUP_H
#define TOW_REGION_LOOKUP_H

#include "region/state.h"

struct tow_remote {
    tow_peer *peer;
    size_t
        references; /* One is held by its tow_region_peer, until the region or the peer has gone. */
    tow_list link;
    tow_keyed by_id;
    uint64_t id, size;
    bool writable, on_gpu, revoked;
    tow_window *window;
    size_t users; /* Of the window. */
    char name[];
};

void tow_lookup_on_frame(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_lookup_on_change(tow_region_peer *region_peer);
void tow_remote_unref(tow_remote *remote);
void tow_remote_leave_window(tow_remote *remote);

#endif
