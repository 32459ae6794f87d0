/* An access as segments that move side by side: one for each region of a concatenation that it
 * touches, or one for each thread that copies a large read on one host. */
#ifndef TOW_REGION_SEGMENTS_H
#define TOW_REGION_SEGMENTS_H

#include "region/access.h"

/* Moves the blocks of the access's batch into segments, if it is to have any. Takes no lock.
 * TOW_LIMIT_EXCEEDED is the op's to end with. */
tow_status tow_segments_plan(tow_access *access);
void tow_segments_free(tow_access *access);

/* A region of the access that is closed, or else one that it may not write; otherwise NULL. */
const tow_remote *tow_segments_obstacle(const tow_access *access);

/* Gives the blocks that suit no window back to the access's batch, and starts on the others. */
void tow_segments_launch(tow_access *access);
void tow_segments_halt(tow_access *access);

#endif
