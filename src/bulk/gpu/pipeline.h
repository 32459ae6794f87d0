/* How the layers above move a program's bytes, wherever those are.
 *
 * A link's transfers are of host memory. One with GPU memory at either end is taken across by the
 * pipeline instead, which keeps the contract of link.h. These functions choose between the two. */
#ifndef TOW_BULK_GPU_PIPELINE_H
#define TOW_BULK_GPU_PIPELINE_H

#include "peer/peer.h"

const tow_protocol *tow_gpu_pipeline_protocol(void);

void tow_transfer_expect(tow_peer *peer, tow_transfer *transfer, tow_buffer_descriptor *descriptor);
void tow_transfer_deliver(tow_peer *peer, tow_transfer *transfer, const void *descriptor,
                          size_t size);
bool tow_transfer_drop(tow_peer *peer, tow_transfer *transfer);
bool tow_transfer_divert(tow_peer *peer, tow_transfer *transfer);

bool tow_gpu_pipeline_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload);

/* Like tow_peer_try(). A GPU buffer whose stream is still at work finds no room, until it is done.
 */
static inline bool tow_payload_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return tow_span_on_gpu(payload) ? tow_gpu_pipeline_try(peer, frame, payload)
                                    : tow_peer_try(peer, frame, payload);
}

#endif
