/* The batches that can take a step through a window. They take turns, a step each. */
#ifndef TOW_REGION_STEPS_H
#define TOW_REGION_STEPS_H

#include "region/region.h"

void tow_steps_init(tow_regions *regions);

/* `step` runs on a later poll, and must take itself off its list. */
void tow_steps_schedule(tow_regions *regions, tow_task *step);

#endif
