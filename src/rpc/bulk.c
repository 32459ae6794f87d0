/* The transfers of large requests and replies. */
#include "rpc/state.h"

void tow_rpc_bulk_init(tow_rpc_bulk *bulk, uint64_t call, bool is_reply, tow_span span,
                       void (*moved)(tow_rpc_bulk *))
{
    bulk->transfer.id = TOW_TRANSFER_ID(TOW_RPC_FRAMES, call << 1 | is_reply);
    bulk->transfer.layer = TOW_RPC_FRAMES;
    bulk->transfer.size = span.size;
    bulk->transfer.span = span;
    bulk->moved = moved;
}

TOW_NOINLINE void tow_rpc_bulk_claim(tow_rpc_bulk *bulk, tow_peer *peer, uint32_t kind,
                                     uint64_t call)
{
    tow_buffer_descriptor descriptor;
    tow_transfer_expect(peer, &bulk->transfer, &descriptor);
    tow_peer_signal(peer, &(tow_frame){.kind = kind, .id = call}, descriptor.pieces,
                    descriptor.count * sizeof *descriptor.pieces);
}
