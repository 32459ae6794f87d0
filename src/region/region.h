#ifndef TOW_REGION_REGION_H
#define TOW_REGION_REGION_H

#include "peer/peer.h"

static inline const tow_desk *tow_region_desk(void)
{
    return NULL;
}

#endif
