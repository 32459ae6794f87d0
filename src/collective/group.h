#ifndef TOW_COLLECTIVE_GROUP_H
#define TOW_COLLECTIVE_GROUP_H

#include "peer/peer.h"

static inline const tow_desk *tow_group_desk(void)
{
    return NULL;
}

#endif
