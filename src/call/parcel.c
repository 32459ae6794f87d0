/* Memory for requests and replies, and the transfers that fill it. */
#include "call/state.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, CACHE_LINE = 64 };

void *tow_block_take(uint64_t size)
{
    void *block;
    bool huge = size >= 2 * (uint64_t)HUGE_PAGE;
    if (size <= TOW_PAYLOAD_MAX)
        return malloc(TOW_MAX(size, 1));
    if (size > PTRDIFF_MAX || posix_memalign(&block, huge ? HUGE_PAGE : CACHE_LINE, size) != 0)
        return NULL;
    if (huge)
        madvise(block, size, MADV_HUGEPAGE);
    return block;
}

void tow_block_give(void *block, uint64_t size)
{
    (void)size;
    free(block);
}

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
    peer->link->methods->expect(peer->link, &parcel->transfer, &ticket);
    tow_peer_signal(peer, &(tow_frame){.kind = kind, .id = call}, ticket.pieces,
                    ticket.count * sizeof *ticket.pieces);
}
