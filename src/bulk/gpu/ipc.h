/* TOW_IPC: the receiver maps the sender's buffer. */
#ifndef TOW_BULK_GPU_IPC_H
#define TOW_BULK_GPU_IPC_H

#include "bulk/gpu/state.h"

size_t tow_ipc_export(tow_gpu_pipeline *pipeline, const tow_span *span,
                      char *ipc_export); /* May be 0. */
bool tow_ipc_import(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *ipc_export,
                    size_t size);
/* Makes the chunk's part of the places that its sender names. False if they were not exported. */
bool tow_ipc_translate(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *places,
                       size_t size);
void tow_ipc_close(tow_gpu_pipeline *pipeline);

#endif
