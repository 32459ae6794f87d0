/* A group's sends and receives. */
#ifndef TOW_COLLECTIVE_P2P_H
#define TOW_COLLECTIVE_P2P_H

#include "collective/state.h"

typedef struct tow_p2p {
    tow_list posted;   /* Their messages have started. */
    tow_list unposted; /* They wait for their connection. */
} tow_p2p;

void tow_p2p_init(tow_p2p *p2p);
void tow_p2p_progress(tow_group *group);
/* Returns whether another tick is needed. */
bool tow_p2p_tick(tow_group *group);

#endif
