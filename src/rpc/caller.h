/* This side's calls. */
#ifndef TOW_RPC_CALLER_H
#define TOW_RPC_CALLER_H

#include "rpc/state.h"

void tow_caller_pump(tow_rpc_peer *rpc_peer);
void tow_caller_on_frame(tow_rpc_peer *rpc_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_caller_on_change(tow_rpc_peer *rpc_peer);

/* Whether `op` is a pending call to that name's key at the node of that instance. Takes the lock.
 */
bool tow_caller_awaits(tow_op *op, uint64_t instance, uint64_t name);

#endif
