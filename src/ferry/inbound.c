/* The receiving end of a transfer that the ferry takes across. */
#include "ferry/state.h"

/* A host buffer was given to the link, before we knew where the sender's is. */
static tow_transfer *take_from_link(tow_ferry *ferry, uint64_t id)
{
    tow_link *link = ferry->peer->link;
    tow_transfer *transfer = tow_ferry_find(&link->inbound, id);
    if (!transfer || transfer->started || transfer->layer == TOW_FERRY_FRAMES ||
        !link->methods->drop(link, transfer))
        return NULL;
    tow_ferry_enlist(&ferry->expected, transfer);
    return transfer;
}

static bool on_begin(tow_ferry *ferry, uint64_t id, const void *handle, size_t size)
{
    tow_transfer *transfer = tow_ferry_find(&ferry->expected, id);
    if (!transfer)
        transfer = take_from_link(ferry, id);
    if (!transfer)
        return false;
    if (size == sizeof(tow_gpu_handle) && tow_sharing_suits(ferry, &transfer->span))
        transfer->remote.data = tow_sharing_map(ferry, transfer->span.marks->device, handle);
    transfer->started = true;
    tow_list_move(&ferry->unready, &transfer->link);
    return true;
}

static bool has_all(const tow_transfer *transfer)
{
    return transfer->done == transfer->size && !transfer->requests;
}

static void finish_if_copied(tow_ferry *ferry, tow_chunk *chunk)
{
    if (chunk->copier && !tow_ferry_passes(ferry, tow_copier_step(chunk->copier)))
        return;
    tow_transfer *whole = tow_chunk_conclude(ferry, chunk);
    tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_TAKEN, .channel = chunk->number});
    if (has_all(whole) && !whole->remote.data)
        tow_ferry_report_moved(ferry, whole);
}

void tow_inbound_pump(tow_ferry *ferry)
{
    TOW_LIST_EACH (entry, &ferry->unready) {
        tow_transfer *transfer = TOW_OWNER(entry, tow_transfer, link);
        if (tow_span_on_gpu(&transfer->span) &&
            !tow_ferry_passes(ferry, tow_gpu_span_ready(&transfer->span)))
            continue;
        tow_list_move(&ferry->receiving, entry);
        tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_READY,
                                         .id = transfer->id,
                                         .tag = transfer->remote.data != NULL});
    }
    for (int i = 0; i < TOW_CHUNKS && tow_ferry_usable(ferry); i++)
        if (ferry->in[i].whole && ferry->in[i].stage == TOW_CHUNK_COPYING)
            finish_if_copied(ferry, &ferry->in[i]);
}

/* The bytes of a transfer that was diverted meanwhile go nowhere. */
void tow_inbound_on_moved(tow_ferry *ferry, tow_chunk *chunk)
{
    (void)ferry;
    const tow_transfer *whole = chunk->whole;
    size_t in_share = (size_t)chunk->number * TOW_SHARED_CHUNK;
    chunk->stage = TOW_CHUNK_COPYING;
    if (chunk->copier && tow_span_on_gpu(&whole->span))
        tow_copier_start(chunk->copier, &whole->span, chunk->offset, chunk->part.size,
                         chunk->shared ? whole->remote.data + in_share : NULL, true);
}

static bool on_chunk(tow_ferry *ferry, tow_transfer *whole, const tow_frame *frame)
{
    tow_link *link = ferry->peer->link;
    tow_chunk *chunk = &ferry->in[frame->channel];
    bool shared = frame->kind == TOW_FRAME_SHARED_CHUNK;
    uint64_t offset = frame->tag, size = frame->size;
    if (chunk->whole || !size || size > (shared ? TOW_SHARED_CHUNK : TOW_PINNED_SIZE) ||
        size > whole->size - whole->done || offset > whole->size - size ||
        (shared && !whole->remote.data))
        return false;
    if (!tow_chunk_cut(ferry, chunk, whole, offset, size, shared))
        return true;
    if (shared) {
        tow_inbound_on_moved(ferry, chunk);
        return true;
    }
    tow_ticket ticket;
    chunk->stage = TOW_CHUNK_MOVING;
    link->methods->expect(link, &chunk->part, &ticket);
    tow_peer_signal(ferry->peer, &(tow_frame){.kind = TOW_FRAME_TAKE, .channel = chunk->number},
                    ticket.pieces, ticket.count * sizeof *ticket.pieces);
    return true;
}

bool tow_inbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                          size_t size)
{
    if (frame->kind == TOW_FRAME_BEGIN)
        return on_begin(ferry, frame->id, payload, size);
    tow_transfer *whole = tow_ferry_find(&ferry->receiving, frame->id);
    if (whole && (frame->kind == TOW_FRAME_STAGED_CHUNK || frame->kind == TOW_FRAME_SHARED_CHUNK))
        return on_chunk(ferry, whole, frame);
    if (!whole || frame->kind != TOW_FRAME_END || !has_all(whole))
        return false;
    tow_ferry_report_moved(ferry, whole);
    return true;
}
