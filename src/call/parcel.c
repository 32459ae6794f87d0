/* The transfers of large requests and replies. */
#include "call/state.h"

void tow_parcel_init(tow_parcel *parcel, uint64_t call, bool is_reply, tow_span span,
                     void (*moved)(tow_parcel *))
{
    parcel->transfer.id = TOW_TRANSFER_ID(TOW_CALL_FRAMES, call << 1 | is_reply);
    parcel->transfer.layer = TOW_CALL_FRAMES;
    parcel->transfer.size = span.size;
    parcel->transfer.span = span;
    parcel->moved = moved;
}

TOW_APART void tow_parcel_claim(tow_parcel *parcel, tow_peer *peer, uint32_t kind, uint64_t call)
{
    tow_ticket ticket;
    tow_transfer_expect(peer, &parcel->transfer, &ticket);
    tow_peer_signal(peer, &(tow_frame){.kind = kind, .id = call}, ticket.pieces,
                    ticket.count * sizeof *ticket.pieces);
}
