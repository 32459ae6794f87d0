/* How the layers above move a program's bytes, wherever those are.
 *
 * A link's transfers are of host memory. One with GPU memory at either end is taken across by the
 * ferry instead, which keeps the contract of link.h. These functions choose between the two. */
#ifndef TOW_FERRY_FERRY_H
#define TOW_FERRY_FERRY_H

#include "peer/peer.h"

const tow_desk *tow_ferry_desk(void);

void tow_transfer_expect(tow_peer *peer, tow_transfer *transfer, tow_ticket *ticket);
void tow_transfer_deliver(tow_peer *peer, tow_transfer *transfer, const void *ticket, size_t size);
bool tow_transfer_drop(tow_peer *peer, tow_transfer *transfer);
bool tow_transfer_divert(tow_peer *peer, tow_transfer *transfer);

bool tow_ferry_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload);

/* Like tow_peer_try(). A GPU buffer whose stream is still at work finds no room, until it is done.
 */
static inline bool tow_payload_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    return tow_span_on_gpu(payload) ? tow_ferry_try(peer, frame, payload)
                                    : tow_peer_try(peer, frame, payload);
}

#endif
