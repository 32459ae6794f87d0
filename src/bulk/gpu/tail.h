/* Keeping the GPU bytes of a message on a GPU, for a receiver that has given no buffer.
 *
 * A buffer may have a head in host memory, and then a tail on a GPU. Its BEGIN says where the tail
 * starts. A receiver that has only host memory for it allocates GPU memory for the tail, and
 * answers with a REFUSE that names a faster path. If there is no such memory, the tail is staged
 * into the host buffer like any other bytes. */
#ifndef TOW_BULK_GPU_TAIL_H
#define TOW_BULK_GPU_TAIL_H

#include "peer/peer.h"

typedef struct tow_gpu_tail tow_gpu_tail;
struct tow_gpu_pipeline;

/* Starts allocating for the tail that this BEGIN announces. False if the transfer goes on without.
 */
bool tow_gpu_tail_begin(struct tow_gpu_pipeline *pipeline, tow_transfer *transfer,
                        const tow_frame *begin);

/* Goes on with the transfers whose allocations have ended. */
void tow_gpu_tails_pump(struct tow_gpu_pipeline *pipeline);

/* The whole message, once it has arrived. */
const tow_span *tow_gpu_tail_span(const tow_gpu_tail *tail);

void tow_gpu_tail_free(tow_gpu_tail *tail);

/* For the owner of `*tail`, once the bulk has ended. */
static inline void tow_gpu_tail_drop(tow_gpu_tail **tail)
{
    if (*tail)
        tow_gpu_tail_free(*tail);
    *tail = NULL;
}

#endif
