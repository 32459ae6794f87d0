/* Choosing the path for a GPU buffer. */
#ifndef TOW_BULK_GPU_PATHS_H
#define TOW_BULK_GPU_PATHS_H

#include "bulk/gpu/state.h"

tow_gpu_path tow_gpu_path_best(const tow_gpu_pipeline *pipeline, const tow_span *span);
/* Warns that the last error leaves only staging. */
void tow_gpu_path_warn(const tow_gpu_pipeline *pipeline);
/* Gives the chunk a copier whose buffer the card reaches, if it can. */
bool tow_gpu_path_direct(tow_gpu_pipeline *pipeline, tow_chunk *chunk, int device);

#endif
