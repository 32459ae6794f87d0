/* UCX's CUDA IPC: a neighbour maps allocations of GPU memory. This header hides UCX's own.
 *
 * These need no node's lock. A failure sets this thread's last error. */
#ifndef TOW_LINK_UCX_IPC_H
#define TOW_LINK_UCX_IPC_H

#include "gpu/gpu.h"
#include "link/link.h"

enum { TOW_IPC_EXPORT_MAX = 128 }; /* Allocations. */

/* Another process, whose memory stays mapped until the last of these has been repaid. */
typedef struct tow_ucx_ipc_exporter tow_ucx_ipc_exporter;

/* Describes them for a neighbour, in at most TOW_PAYLOAD_MAX bytes. */
tow_status tow_ucx_ipc_export(const tow_config *config, int device,
                              const tow_gpu_allocation *allocations, size_t count, char *ipc_export,
                              size_t *size);

/* Maps them for `device`, as pieces whose `start` is the lender's address. `*lender` is NULL at
 * first, and may be set even after a failure. It should be repaid soon after one: some failures
 * last until everyone has. */
tow_status tow_ucx_ipc_import(const tow_config *config, int device, const void *ipc_export,
                              size_t size, tow_ucx_ipc_exporter **ipc_exporter, tow_span *mapped);

/* Unmaps on a thread of its own, since that may wait for the whole GPU. */
void tow_ucx_ipc_close(tow_ucx_ipc_exporter *ipc_exporter);

#endif
