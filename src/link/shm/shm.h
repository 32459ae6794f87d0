/* The link between two processes on one host. */
#ifndef TOW_LINK_SHM_SHM_H
#define TOW_LINK_SHM_SHM_H

#include "link/link.h"

/* Makes a link that is yet to be attached to a Unix socket.
 *
 * The side that accepts passes `*segment` as -1, and gets the descriptor of new shared memory to
 * send to the other. That side passes it in. Each closes the descriptor, also after a failure. */
tow_status tow_shm_prepare(tow_engine *engine, const tow_config *config, int *segment,
                           tow_link **link);

#endif
