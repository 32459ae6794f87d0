/* TOW_IPC_STAGED: the receiver maps a staging buffer of the sender's. */
#ifndef TOW_BULK_GPU_IPC_STAGING_H
#define TOW_BULK_GPU_IPC_STAGING_H

#include "bulk/gpu/state.h"

/* Each may be TOW_PENDING. A failure has been logged. */
tow_status tow_ipc_staging_offer(tow_gpu_pipeline *pipeline, int device, tow_ipc_staging **staging);
tow_status tow_ipc_staging_map(tow_gpu_pipeline *pipeline, int device, const void *exported,
                               char **data);
void tow_ipc_staging_end(tow_gpu_pipeline *pipeline);

#endif
