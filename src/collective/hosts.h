/* Which ranks share a host. Without shared memory, each rank counts as a host of its own. */
#ifndef TOW_COLLECTIVE_HOSTS_H
#define TOW_COLLECTIVE_HOSTS_H

#include "collective/plan.h"
#include "collective/state.h"

typedef struct tow_hosts {
    tow_team leaders;  /* The first rank of each host. */
    tow_team column;   /* The ranks with our local rank; empty if hosts differ in size. */
    uint8_t shm_works; /* While forming: whether every rank's set-up has worked so far. */
} tow_hosts;

/* Plans the collective that forms a group. */
void tow_hosts_plan(tow_plan *plan);
void tow_hosts_free(tow_hosts *hosts);

#endif
