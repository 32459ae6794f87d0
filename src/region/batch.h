/* Turning a program's blocks into a batch. */
#ifndef TOW_REGION_BATCH_H
#define TOW_REGION_BATCH_H

#include "region/state.h"

/* TOW_OUT_OF_BOUNDS and TOW_LIMIT_EXCEEDED are the op's to end with. Takes no lock. */
tow_status tow_batch_plan(tow_batch *batch, tow_block *only_block, const tow_remote *remote,
                          const tow_access_options *options);

#endif
