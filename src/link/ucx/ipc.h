/* UCX's CUDA IPC: a process maps GPU allocations of another on its host. This header hides UCX's
 * own.
 *
 * These need no node's lock. A failure sets this thread's last error. */
#ifndef TOW_LINK_UCX_IPC_H
#define TOW_LINK_UCX_IPC_H

#include "gpu/gpu.h"
#include "link/link.h"

enum { TOW_IPC_EXPORT_MAX = 128 }; /* Allocations. */

/* Another process, whose memory stays mapped until its last reference is closed. */
typedef struct tow_ucx_ipc_exporter tow_ucx_ipc_exporter;

/* Describes the allocations for another process, in at most TOW_PAYLOAD_MAX bytes. */
tow_status tow_ucx_ipc_export(const tow_config *config, int device,
                              const tow_gpu_allocation *allocations, size_t count, char *ipc_export,
                              size_t *size);

/* Maps them for `device`, as pieces whose `start` is the exporter's address. `*exporter` is NULL at
 * first, and may be set even after a failure. Close it soon after one, since some failures last
 * until every reference is closed. */
tow_status tow_ucx_ipc_import(const tow_config *config, int device, const void *ipc_export,
                              size_t size, tow_ucx_ipc_exporter **exporter, tow_span *mapped);

/* Unmaps on a thread of its own, since that may wait for the whole GPU. */
void tow_ucx_ipc_close(tow_ucx_ipc_exporter *exporter);

#endif
