/* Choosing the path for a GPU buffer. */
#ifndef TOW_BULK_GPU_PATHS_H
#define TOW_BULK_GPU_PATHS_H

#include "bulk/gpu/state.h"

/* Whether the peer and this process may map each other's memory, on TOW_IPC. */
bool tow_gpu_path_maps(const tow_peer *peer);

/* For any memory on a GPU; for all of a span; and for what follows its tow_span_head(). */
tow_gpu_path tow_gpu_path_to_peer(const tow_gpu_pipeline *pipeline);
tow_gpu_path tow_gpu_path_best(const tow_gpu_pipeline *pipeline, const tow_span *span);
tow_gpu_path tow_gpu_path_after_head(const tow_gpu_pipeline *pipeline, const tow_span *span);
/* Warns that the last error leaves only staging. */
void tow_gpu_path_warn(const tow_gpu_pipeline *pipeline);
/* The same, and GPUDirect is not tried again. */
void tow_gpu_path_give_up_direct(tow_gpu_pipeline *pipeline);
/* Whether the transfer's chunks may be cut: TOW_PENDING while its buffer's stream is at work, or
 * the buffers for GPUDirect are being allocated. */
tow_status tow_gpu_path_ready(tow_gpu_pipeline *pipeline, const tow_transfer *transfer,
                              bool outbound);
/* Lends the chunk a copier whose buffer the card reaches, if it can. */
bool tow_gpu_path_direct(tow_gpu_pipeline *pipeline, tow_chunk *chunk, int device);

/* For a peer that is ending: the first until it is true, and the second once the peer has gone. */
bool tow_gpu_paths_let_go(tow_gpu_pipeline *pipeline);
void tow_gpu_paths_end(tow_gpu_pipeline *pipeline);

#endif
