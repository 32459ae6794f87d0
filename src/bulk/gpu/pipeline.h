/* Moves a transfer that has GPU memory at either end, in the link's place. It keeps the contract of
 * link.h: these functions stand for the link's `expect`, `deliver` and `stop`. */
#ifndef TOW_BULK_GPU_PIPELINE_H
#define TOW_BULK_GPU_PIPELINE_H

#include "gpu/span.h"
#include "peer/peer.h"

#include <sched.h>

const tow_protocol *tow_gpu_pipeline_protocol(void);

void tow_gpu_expect(tow_peer *peer, tow_transfer *transfer, tow_buffer_descriptor *descriptor);

/* False if both ends are in host memory, which leaves the transfer to the link. */
bool tow_gpu_deliver(tow_peer *peer, tow_transfer *transfer, const void *descriptor, size_t size);
bool tow_gpu_stop(tow_peer *peer, tow_transfer *transfer);

bool tow_gpu_pipeline_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload);

/* tow_span_init() for what may go in a frame. A GPU buffer that is ready is copied out here, on the
 * program's thread, which spares it the way through the GPU thread. */
static inline tow_status tow_payload_init(tow_span *span, const tow_buffer *parts, size_t count)
{
    tow_status status = tow_span_init(span, parts, count);
    if (status == TOW_OK && tow_span_on_gpu(span) && span->size <= TOW_PAYLOAD_MAX)
        tow_gpu_span_prefetch(span);
    return status;
}

/* tow_span_free() for a payload that has been tried and that no op has taken over. If there was no
 * memory for that op, the GPU thread may still have it. This then waits, so no lock may be held. */
static inline void tow_payload_free(tow_span *payload)
{
    while (tow_span_on_gpu(payload) && !tow_gpu_span_let_go(payload))
        sched_yield();
    tow_span_free(payload);
}

void tow_gpu_payload_give_up(tow_peer *peer, tow_op *op, tow_span *payload);

/* Comes before the failure of an op whose payload may have been tried. If the GPU thread still has
 * the span, this takes it over, and the op ends later. */
static inline void tow_payload_give_up(tow_peer *peer, tow_op *op, tow_span *payload)
{
    if (tow_span_on_gpu(payload))
        tow_gpu_payload_give_up(peer, op, payload);
}

/* Like tow_peer_try(). A GPU buffer finds no room until it has been copied out. */
static inline bool tow_payload_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return tow_span_on_gpu(payload) ? tow_gpu_pipeline_try(peer, frame, payload)
                                    : tow_peer_try(peer, frame, payload);
}

#endif
