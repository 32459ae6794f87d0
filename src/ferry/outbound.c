/* The sending end of a transfer that the ferry takes across. */
#include "ferry/state.h"

enum { PLACES_MAX = TOW_PAYLOAD_MAX / sizeof(struct iovec) };

void tow_outbound_begin(tow_ferry *ferry, tow_transfer *transfer, tow_way best)
{
    const tow_span *span = &transfer->span;
    char offer[TOW_PAYLOAD_MAX];
    size_t size = best == TOW_LENT ? tow_lending_offer(ferry, span, offer) : 0;
    transfer->way = (uint8_t)best;
    if (best >= TOW_SHARED && !size) {
        const tow_gpu_share *share = tow_sharing_offer(ferry, span->marks->device);
        transfer->way = share ? TOW_SHARED : TOW_STAGED;
        if (share) {
            transfer->remote.data = share->data;
            size = sizeof share->handle;
            memcpy(offer, &share->handle, size);
        }
    }
    tow_frame begin = {.kind = TOW_FRAME_BEGIN, .id = transfer->id, .tag = transfer->way};
    tow_peer_signal(ferry->peer, &begin, offer, size);
}

static void offer(tow_ferry *ferry, tow_chunk *chunk, const void *payload, size_t size)
{
    tow_frame frame = {TOW_FRAME_CHUNK + chunk->way, chunk->number, chunk->whole->id, chunk->offset,
                       chunk->part.size};
    chunk->stage = TOW_CHUNK_OFFERED;
    ferry->steps++;
    tow_peer_signal(ferry->peer, &frame, payload, size);
}

static void offer_if_copied(tow_ferry *ferry, tow_chunk *chunk)
{
    if (!chunk->copier || tow_ferry_passes(ferry, tow_copier_step(chunk->copier)))
        offer(ferry, chunk, chunk->key.iov_base, chunk->key.iov_len);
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
    tow_way way = tow_span_on_gpu(&whole->span) ? whole->way : TOW_STAGED;
    size_t offset = whole->done, size = TOW_MIN(whole->size - offset, tow_chunk_most(way));
    struct iovec places[PLACES_MAX];
    size_t count =
        way == TOW_LENT ? tow_span_slice(&whole->span, offset, &size, places, PLACES_MAX) : 0;
    if (way == TOW_DIRECT && size < TOW_DIRECT_MIN)
        way = TOW_STAGED;
    if (!tow_chunk_cut(ferry, chunk, whole, offset, size, way))
        return false;
    if (whole->done == whole->size)
        tow_list_remove(&whole->link);
    chunk->stage = TOW_CHUNK_COPYING;
    if (way == TOW_LENT)
        offer(ferry, chunk, places, count * sizeof *places);
    else if (chunk->copier)
        tow_copier_start(chunk->copier, &whole->span, offset, &chunk->part.span, false);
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
    else if (whole->way >= TOW_SHARED && whole->done == whole->size)
        tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_END, .id = whole->id});
}

static bool on_answer(tow_ferry *ferry, const tow_frame *frame)
{
    tow_transfer *transfer = tow_ferry_find(&ferry->asked, frame->id);
    if (!transfer || (frame->kind == TOW_FRAME_REFUSE && transfer->way == TOW_STAGED))
        return false;
    if (frame->kind == TOW_FRAME_READY) {
        tow_list_move(&ferry->sending, &transfer->link);
        return true;
    }
    if (transfer->way == TOW_LENT)
        ferry->refused_at = tow_now();
    bool may_share = transfer->way == TOW_LENT && tow_way_best(ferry, &transfer->span) == TOW_LENT;
    tow_outbound_begin(ferry, transfer, may_share ? TOW_SHARED : TOW_STAGED);
    return true;
}

bool tow_outbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                           size_t size)
{
    if (frame->kind < TOW_FRAME_TAKE)
        return on_answer(ferry, frame);
    tow_link *link = ferry->peer->link;
    tow_chunk *chunk = &ferry->out[frame->channel];
    if (!chunk->whole)
        return false;
    bool staged = chunk->way == TOW_STAGED;
    if (frame->kind == TOW_FRAME_TAKE) {
        if (!staged || chunk->stage != TOW_CHUNK_OFFERED)
            return false;
        chunk->stage = TOW_CHUNK_MOVING;
        tow_link_deliver(link, &chunk->part, payload, size);
        chunk->part.divertible = chunk->whole->divertible && !chunk->copier;
        return true;
    }
    if (chunk->stage != (staged ? TOW_CHUNK_MOVING : TOW_CHUNK_OFFERED))
        return false;
    chunk->stage = TOW_CHUNK_TAKEN;
    if (!staged || link->methods->drop(link, &chunk->part))
        tow_outbound_on_moved(ferry, chunk);
    return true;
}
