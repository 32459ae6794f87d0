/* TOW_IPC_STAGED: the receiver maps a staging buffer of the sender's. */
#ifndef TOW_BULK_GPU_IPC_STAGING_H
#define TOW_BULK_GPU_IPC_STAGING_H

#include "bulk/gpu/state.h"

const tow_ipc_staging *tow_ipc_staging_offer(tow_gpu_pipeline *pipeline,
                                             int device); /* May be NULL. */
char *tow_ipc_staging_map(tow_gpu_pipeline *pipeline, int device,
                          const void *exported); /* May be NULL. */
void tow_ipc_staging_end(tow_gpu_pipeline *pipeline);

#endif
