/* UCX's CUDA IPC: a neighbour maps allocations of GPU memory. This header hides UCX's own.
 *
 * These need no node's lock. A failure sets this thread's last error. */
#ifndef TOW_LINK_UCX_LOAN_H
#define TOW_LINK_UCX_LOAN_H

#include "core/gpu/gpu.h"
#include "link/link.h"

enum { TOW_LOAN_MAX = 128 }; /* Allocations. */

/* Another process, whose memory stays mapped until the last of these has been repaid. */
typedef struct tow_ucx_lender tow_ucx_lender;

/* Describes them for a neighbour, in at most TOW_PAYLOAD_MAX bytes. */
tow_status tow_ucx_lend(const tow_config *config, int device, const tow_gpu_allocation *allocations,
                        size_t count, char *loan, size_t *size);

/* Maps them for `device`, as pieces whose `start` is the lender's address. `*lender` is NULL at
 * first, and may be set even after a failure. It should be repaid soon after one: some failures
 * last until everyone has. */
tow_status tow_ucx_borrow(const tow_config *config, int device, const void *loan, size_t size,
                          tow_ucx_lender **lender, tow_span *mapped);

/* Unmaps on a thread of its own, since that may wait for the whole GPU. */
void tow_ucx_repay(tow_ucx_lender *lender);

#endif
