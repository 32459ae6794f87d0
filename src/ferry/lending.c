/* Lending a program's own GPU memory to a neighbour, which then needs only one copy.
 *
 * Whole allocations are lent. The borrower keeps them in the transfer's `remote`: a piece's `start`
 * is the lender's address, and its `data` the borrower's. */
#include "ferry/state.h"

/* Mapping an allocation takes as long as a second copy of far more than this. But the mapping is
 * kept, and programs use their buffers again. */
enum { BYTES_PER_ALLOCATION = 1 << 20 };

/* After the last loan. What the lender frees stays taken while it is mapped. */
#define KEPT_FOR (2 * TOW_SECOND)

/* After a refusal, the lender does not ask again so soon. */
#define REST (100 * TOW_MS)

static bool is_within(struct iovec part, uint64_t start, uint64_t size)
{
    size_t skip = (uintptr_t)part.iov_base - start;
    return skip < size && part.iov_len <= size - skip;
}

/* Returns their number, or 0 if there are more than `most`. */
static size_t list_allocations(const tow_span *span, tow_gpu_allocation *found, size_t most)
{
    size_t count = 0, at = 0;
    for (size_t i = 0; i < span->count; i++) {
        struct iovec part = {span->pieces[i].data, span->pieces[i].size};
        size_t tried = 0;
        for (; tried < count && !is_within(part, found[at].start, found[at].size); tried++)
            at = (at + 1) % count;
        if (tried < count)
            continue;
        if (count == most)
            return 0;
        at = count++;
        found[at] = tow_gpu_allocation_at(part.iov_base);
        if (!is_within(part, found[at].start, found[at].size))
            return 0;
    }
    return count;
}

static void note_failure(tow_ferry *ferry)
{
    tow_log(ferry->peer->engine, ferry->unlent ? TOW_LOG_DEBUG : TOW_LOG_INFO,
            "a GPU buffer to or from %s is copied twice: %s", ferry->peer->party.name,
            tow_last_error());
    ferry->unlent = true;
}

size_t tow_lending_offer(tow_ferry *ferry, const tow_span *span, char *loan)
{
    tow_gpu_allocation allocations[TOW_LOAN_MAX];
    size_t most = TOW_MIN(span->size / BYTES_PER_ALLOCATION, TOW_LOAN_MAX), size = 0;
    size_t count =
        tow_now() - ferry->refused_at < REST ? 0 : list_allocations(span, allocations, most);
    if (count && tow_ucx_lend(ferry->peer->roster->config, span->marks->device, allocations, count,
                              loan, &size) != TOW_OK)
        note_failure(ferry);
    return size;
}

static bool has_borrowed(const tow_list *transfers)
{
    TOW_LIST_EACH (entry, transfers)
        if (TOW_OWNER(entry, tow_transfer, link)->way == TOW_LENT)
            return true;
    return false;
}

static void repay_when_free(tow_timer *timer)
{
    tow_ferry *ferry = TOW_OWNER(timer, tow_ferry, repayment);
    bool busy = has_borrowed(&ferry->unready) || has_borrowed(&ferry->receiving);
    for (int i = 0; i < TOW_CHUNKS; i++) /* Those of a dropped transfer are in no list. */
        busy |= ferry->in[i].whole && ferry->in[i].way == TOW_LENT;
    if (busy)
        tow_timer_start(ferry->peer->engine, timer, REST / 4, repay_when_free);
    else
        tow_lending_end(ferry);
}

bool tow_lending_accept(tow_ferry *ferry, tow_transfer *transfer, const void *loan, size_t size)
{
    tow_status status = tow_ucx_borrow(ferry->peer->roster->config, transfer->span.marks->device,
                                       loan, size, &ferry->lender, &transfer->remote);
    if (status != TOW_OK)
        note_failure(ferry);
    tow_timer_start(ferry->peer->engine, &ferry->repayment, status == TOW_OK ? KEPT_FOR : 0,
                    repay_when_free);
    return status == TOW_OK;
}

/* NULL if it was not lent. The search starts at `*at`, where the last one ended. */
static char *translate(const tow_span *lent, struct iovec place, size_t *at)
{
    for (size_t tried = 0; tried < lent->count; tried++, *at = (*at + 1) % lent->count) {
        const tow_piece *whole = &lent->pieces[*at];
        if (is_within(place, whole->start, whole->size))
            return whole->data + ((uintptr_t)place.iov_base - whole->start);
    }
    return NULL;
}

bool tow_lending_find(tow_ferry *ferry, tow_chunk *chunk, const void *places, size_t size)
{
    size_t count = size / sizeof(struct iovec), at = 0;
    tow_span *part = &chunk->part.span;
    *part = (tow_span){.pieces = malloc((count + 1) * sizeof(tow_piece))};
    if (!part->pieces) {
        tow_peer_lose(ferry->peer, "memory ran out on this side");
        return false;
    }
    for (; part->count < count; part->count++) {
        struct iovec place;
        memcpy(&place, (const char *)places + part->count * sizeof place, sizeof place);
        char *here = translate(&chunk->whole->remote, place, &at);
        if (!here || !place.iov_len)
            return false;
        part->pieces[part->count] = (tow_piece){here, part->size, place.iov_len};
        part->size += place.iov_len;
    }
    return part->size == chunk->part.size;
}

void tow_lending_end(tow_ferry *ferry)
{
    tow_timer_stop(ferry->peer->engine, &ferry->repayment);
    if (ferry->lender)
        tow_ucx_repay(ferry->lender);
    ferry->lender = NULL;
}
