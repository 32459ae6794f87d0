/* Getting the file descriptors of a local peer's virtual mappings.
 *
 *     importer   WANT_FD ->                        names one block
 *                        <- FD_SENT   exporter     after the descriptor itself, if it could send
 * one
 *
 * An importer asks for one at a time, so neither side piles descriptors up. Nothing waits for the
 * answer: until every block of a buffer is mapped, its bytes take a slower path. */
#ifndef TOW_BULK_GPU_VIRTUAL_H
#define TOW_BULK_GPU_VIRTUAL_H

#include "bulk/gpu/state.h"

/* Asks for the first import that is neither mapped nor has failed, unless an answer is due. */
void tow_virtual_ask(tow_gpu_pipeline *pipeline);

/* False for a frame that is out of turn. */
bool tow_virtual_on_want(tow_gpu_pipeline *pipeline, const void *payload, size_t size);
bool tow_virtual_on_sent(tow_gpu_pipeline *pipeline);

/* Goes on with what the GPU thread has exported or mapped. */
void tow_virtual_pump(tow_gpu_pipeline *pipeline);

/* The peer is ending. False while the GPU thread is exporting. */
bool tow_virtual_end(tow_gpu_pipeline *pipeline);

#endif
