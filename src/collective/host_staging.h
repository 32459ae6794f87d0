/* Host copies of a collective's GPU buffers. */
#ifndef TOW_COLLECTIVE_HOST_STAGING_H
#define TOW_COLLECTIVE_HOST_STAGING_H

#include "collective/coll_op.h"

typedef struct tow_host_staging tow_host_staging;

/* Adds one of at most two buffers, and gives the host memory to work on in `*bytes`. The first call
 * allocates `*host_staging`. */
tow_status tow_host_staging_add(tow_host_staging **host_staging, const tow_buffer *buffer,
                                bool written, char **bytes);

/* Fetches or stores some more. Returns true once all is copied; until then, call it on each poll.
 */
bool tow_host_staging_copy(tow_coll_op *coll, bool storing, unsigned *found);

/* For a collective that is to fail. False while the GPU thread has a buffer: call it on each poll.
 */
bool tow_host_staging_let_go(tow_host_staging *host_staging);
void tow_host_staging_free(tow_host_staging *host_staging);

#endif
