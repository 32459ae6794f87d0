/* The owner's side of lookups. */
#ifndef TOW_REGION_HOLDERS_H
#define TOW_REGION_HOLDERS_H

#include "region/state.h"

void tow_holders_on_frame(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                          size_t size);
void tow_holders_on_change(tow_region_peer *region_peer);
void tow_holders_answer_waiters(tow_region *region);
void tow_holders_revoke(tow_region *region);

#endif
