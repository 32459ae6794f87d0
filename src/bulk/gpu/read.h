/* A read through a window that this process's GPU makes, with no staging and no frame:
 *
 *     from a GPU region (window.h)       into GPU memory, or into memory from tow_allocate()
 *     from a region of such memory       into GPU memory
 *
 * Each batch is one kernel, or a few plain copies. The host memory is registered with CUDA at its
 * first such read. If that is refused, the read goes to the owner. A read into host memory never
 * opens a GPU: it takes the one that the process has open. */
#ifndef TOW_BULK_GPU_READ_H
#define TOW_BULK_GPU_READ_H

#include "link/window.h"

/* The `suits` and the `step` of a window that has a `view`, on a link whose user is a peer. */
bool tow_gpu_read_suits(const tow_window *window, const tow_batch *batch);
tow_batch_result tow_gpu_read_step(tow_window *window, tow_batch *batch, bool halt);

#endif
