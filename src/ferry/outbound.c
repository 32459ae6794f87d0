/* The sending end of a transfer that the ferry takes across. */
#include "ferry/state.h"

void tow_outbound_begin(tow_ferry *ferry, tow_transfer *transfer, bool shared)
{
    const tow_span *span = &transfer->span;
    const tow_gpu_share *share = shared && tow_sharing_suits(ferry, span)
                                     ? tow_sharing_offer(ferry, span->marks->device)
                                     : NULL;
    if (share)
        transfer->remote.data = share->data;
    tow_peer_signal(ferry->peer, &(tow_frame){.kind = TOW_FRAME_BEGIN, .id = transfer->id},
                    share ? &share->handle : NULL, share ? sizeof share->handle : 0);
}

static void offer_if_copied(tow_ferry *ferry, tow_chunk *chunk)
{
    if (chunk->copier && !tow_ferry_passes(ferry, tow_copier_step(chunk->copier)))
        return;
    chunk->stage = TOW_CHUNK_OFFERED;
    tow_ferry_say(ferry,
                  (tow_frame){chunk->shared ? TOW_FRAME_SHARED_CHUNK : TOW_FRAME_STAGED_CHUNK,
                              chunk->number, chunk->whole->id, chunk->offset, chunk->part.size});
}

static tow_transfer *next_ready(tow_ferry *ferry)
{
    TOW_LIST_EACH (entry, &ferry->sending) {
        tow_transfer *transfer = TOW_OWNER(entry, tow_transfer, link);
        if (!tow_span_on_gpu(&transfer->span) ||
            tow_ferry_passes(ferry, tow_gpu_span_ready(&transfer->span)))
            return transfer;
    }
    return NULL;
}

static bool fill(tow_ferry *ferry, tow_chunk *chunk)
{
    tow_transfer *whole = next_ready(ferry);
    if (!whole)
        return false;
    bool shared = whole->remote.data && tow_span_on_gpu(&whole->span);
    uint64_t most = shared ? TOW_SHARED_CHUNK : TOW_PINNED_SIZE;
    uint64_t offset = whole->done, size = TOW_MIN(whole->size - offset, most);
    if (!tow_chunk_cut(ferry, chunk, whole, offset, size, shared))
        return false;
    if (whole->done == whole->size)
        tow_list_remove(&whole->link);
    chunk->stage = TOW_CHUNK_COPYING;
    if (chunk->copier)
        tow_copier_start(chunk->copier, &whole->span, offset, size,
                         shared ? whole->remote.data + chunk->number * most : NULL, false);
    return true;
}

void tow_outbound_pump(tow_ferry *ferry)
{
    bool more = true;
    for (int i = 0; i < TOW_CHUNKS && tow_ferry_usable(ferry); i++) {
        tow_chunk *chunk = &ferry->out[i];
        if (!chunk->whole && more)
            more = fill(ferry, chunk);
        if (chunk->whole && chunk->stage == TOW_CHUNK_COPYING)
            offer_if_copied(ferry, chunk);
    }
}

void tow_outbound_on_moved(tow_ferry *ferry, tow_chunk *chunk)
{
    tow_transfer *whole = tow_chunk_conclude(ferry, chunk);
    if (whole->requests)
        return;
    if (whole->dropped)
        tow_ferry_report_moved(ferry, whole);
    else if (whole->remote.data && whole->done == whole->size)
        tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_END, .id = whole->id});
}

static bool on_ready(tow_ferry *ferry, const tow_frame *frame)
{
    tow_transfer *transfer = tow_ferry_find(&ferry->asked, frame->id);
    if (!transfer)
        return false;
    if (!frame->tag)
        transfer->remote.data = NULL;
    tow_list_move(&ferry->sending, &transfer->link);
    return true;
}

bool tow_outbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                           size_t size)
{
    if (frame->kind == TOW_FRAME_READY)
        return on_ready(ferry, frame);
    tow_link *link = ferry->peer->link;
    tow_chunk *chunk = &ferry->out[frame->channel];
    if (!chunk->whole)
        return false;
    if (frame->kind == TOW_FRAME_TAKE) {
        if (chunk->shared || chunk->stage != TOW_CHUNK_OFFERED)
            return false;
        chunk->stage = TOW_CHUNK_MOVING;
        tow_link_deliver(link, &chunk->part, payload, size);
        chunk->part.divertible = chunk->whole->divertible && !chunk->copier;
        return true;
    }
    if (chunk->stage != (chunk->shared ? TOW_CHUNK_OFFERED : TOW_CHUNK_MOVING))
        return false;
    chunk->stage = TOW_CHUNK_TAKEN;
    if (chunk->shared || link->methods->drop(link, &chunk->part))
        tow_outbound_on_moved(ferry, chunk);
    return true;
}
