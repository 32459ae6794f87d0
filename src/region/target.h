/* The owner's side of accesses. */
#ifndef TOW_REGION_TARGET_H
#define TOW_REGION_TARGET_H

#include "region/state.h"

void tow_target_requests_on_frame(tow_region_peer *region_peer, const tow_frame *frame,
                                  const void *payload, size_t size);
void tow_target_requests_on_room(tow_region_peer *region_peer);
void tow_target_requests_on_gone(tow_region_peer *region_peer);
void tow_target_requests_evict(tow_region *region); /* Those that can leave now do. */

#endif
