/* The fragments of an access that the region's owner serves. */
#ifndef TOW_REGION_FRAGMENTS_H
#define TOW_REGION_FRAGMENTS_H

#include "region/access.h"
#include "region/state.h"

void tow_fragments_send(tow_region_peer *region_peer);
void tow_fragments_give_up(tow_access *access);
void tow_fragments_on_frame(tow_region_peer *region_peer, const tow_frame *frame,
                            const void *payload, size_t size);
void tow_fragments_on_gone(tow_region_peer *region_peer);

#endif
