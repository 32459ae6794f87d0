/* Moves a transfer that has GPU memory at either end, in the link's place. It keeps the contract of
 * link.h: these functions stand for the link's `expect`, `deliver` and `stop`. */
#ifndef TOW_BULK_GPU_PIPELINE_H
#define TOW_BULK_GPU_PIPELINE_H

#include "peer/peer.h"

const tow_protocol *tow_gpu_pipeline_protocol(void);

void tow_gpu_expect(tow_peer *peer, tow_transfer *transfer, tow_buffer_descriptor *descriptor);

/* False if both ends are in host memory, which leaves the transfer to the link. */
bool tow_gpu_deliver(tow_peer *peer, tow_transfer *transfer, const void *descriptor, size_t size);
bool tow_gpu_stop(tow_peer *peer, tow_transfer *transfer);

bool tow_gpu_pipeline_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload);

/* Like tow_peer_try(). A GPU buffer whose stream is still at work finds no room, until it is done.
 */
static inline bool tow_payload_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return tow_span_on_gpu(payload) ? tow_gpu_pipeline_try(peer, frame, payload)
                                    : tow_peer_try(peer, frame, payload);
}

#endif
