#ifndef TOW_CALL_CALL_H
#define TOW_CALL_CALL_H

#include "peer/peer.h"

static inline const tow_desk *tow_call_desk(void)
{
    return NULL;
}

#endif
