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

static bool accept_way(tow_ferry *ferry, tow_transfer *transfer, const void *offer, size_t size)
{
    tow_way best = tow_way_best(ferry, &transfer->span);
    if (transfer->way < TOW_SHARED)
        return transfer->way == TOW_STAGED || best == TOW_DIRECT;
    if (best != TOW_LENT)
        return false;
    if (transfer->way == TOW_LENT)
        return tow_lending_accept(ferry, transfer, offer, size);
    if (size == sizeof(tow_gpu_handle))
        transfer->remote.data = tow_sharing_map(ferry, transfer->span.marks->device, offer);
    return transfer->remote.data;
}

static bool on_begin(tow_ferry *ferry, const tow_frame *frame, const void *offer, size_t size)
{
    tow_transfer *transfer = tow_ferry_find(&ferry->expected, frame->id);
    if (!transfer)
        transfer = take_from_link(ferry, frame->id);
    if (!transfer || frame->tag >= TOW_WAYS)
        return false;
    transfer->way = (uint8_t)frame->tag;
    if (!accept_way(ferry, transfer, offer, size)) {
        tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_REFUSE, .id = transfer->id});
        return true;
    }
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
    if (has_all(whole) && whole->way < TOW_SHARED)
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
        tow_ferry_say(ferry, (tow_frame){.kind = TOW_FRAME_READY, .id = transfer->id});
    }
    for (int i = 0; i < TOW_CHUNKS && tow_ferry_usable(ferry); i++)
        if (ferry->in[i].whole && ferry->in[i].stage == TOW_CHUNK_COPYING)
            finish_if_copied(ferry, &ferry->in[i]);
}

/* The bytes of a transfer that was diverted meanwhile go nowhere. */
void tow_inbound_on_moved(tow_chunk *chunk)
{
    const tow_transfer *whole = chunk->whole;
    chunk->stage = TOW_CHUNK_COPYING;
    if (chunk->copier && tow_span_on_gpu(&whole->span))
        tow_copier_start(chunk->copier, &whole->span, chunk->offset, &chunk->part.span, true);
}

static bool on_chunk(tow_ferry *ferry, tow_transfer *whole, const tow_frame *frame,
                     const void *payload, size_t payload_size)
{
    tow_link *link = ferry->peer->link;
    tow_chunk *chunk = &ferry->in[frame->channel];
    tow_way way = frame->kind - TOW_FRAME_CHUNK;
    uint64_t offset = frame->tag, size = frame->size;
    if (chunk->whole || size < (way == TOW_DIRECT ? TOW_DIRECT_MIN : 1) ||
        size > tow_chunk_most(way) || size > whole->size - whole->done ||
        offset > whole->size - size || (way != TOW_STAGED && way != whole->way))
        return false;
    if (!tow_chunk_cut(ferry, chunk, whole, offset, size, way))
        return true;
    if (way == TOW_LENT && chunk->copier && !tow_lending_find(ferry, chunk, payload, payload_size))
        return false;
    if (way >= TOW_SHARED || (way == TOW_DIRECT && !chunk->copier)) {
        tow_inbound_on_moved(chunk);
        return true;
    }
    chunk->stage = TOW_CHUNK_MOVING;
    if (way == TOW_DIRECT) {
        link->direct->fetch(link, &chunk->part, payload, payload_size);
        return true;
    }
    tow_ticket ticket;
    link->methods->expect(link, &chunk->part, &ticket);
    tow_peer_signal(ferry->peer, &(tow_frame){.kind = TOW_FRAME_TAKE, .channel = chunk->number},
                    ticket.pieces, ticket.count * sizeof *ticket.pieces);
    return true;
}

bool tow_inbound_on_frame(tow_ferry *ferry, const tow_frame *frame, const void *payload,
                          size_t size)
{
    if (frame->kind == TOW_FRAME_BEGIN)
        return on_begin(ferry, frame, payload, size);
    tow_transfer *whole = tow_ferry_find(&ferry->receiving, frame->id);
    if (whole && frame->kind >= TOW_FRAME_CHUNK)
        return on_chunk(ferry, whole, frame, payload, size);
    if (!whole || frame->kind != TOW_FRAME_END || !has_all(whole))
        return false;
    tow_ferry_report_moved(ferry, whole);
    return true;
}
