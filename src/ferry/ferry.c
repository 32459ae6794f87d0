/* Joins the ferry to peers, and holds what both directions need. */
#include "ferry/state.h"

enum { ALL_CHUNKS = 2 * TOW_CHUNKS };

static tow_chunk *chunk_at(tow_ferry *ferry, unsigned i)
{
    return i < TOW_CHUNKS ? &ferry->out[i] : &ferry->in[i - TOW_CHUNKS];
}

static void pump(tow_ferry *ferry)
{
    tow_inbound_pump(ferry);
    tow_outbound_pump(ferry);
}

static bool look(tow_vigil *vigil)
{
    tow_ferry *ferry = TOW_OWNER(vigil, tow_ferry, vigil);
    unsigned before = ferry->steps;
    if (ferry->wants_room && tow_ferry_usable(ferry)) {
        ferry->wants_room = false;
        tow_desks_room(ferry->peer);
    }
    pump(ferry);
    tow_peer_advance(ferry->peer);
    return ferry->steps != before;
}

/* NULL if the peer is past using one, or is about to be. */
static tow_ferry *ferry_of(tow_peer *peer)
{
    tow_ferry *ferry = peer->desk_states[TOW_FERRY_DESK];
    if (tow_peer_state_of(peer) >= TOW_PEER_ENDING)
        return NULL;
    if (ferry)
        return ferry;
    ferry = calloc(1, sizeof *ferry);
    if (!ferry) {
        tow_link_break(peer->link, "memory ran out on this side");
        return NULL;
    }
    ferry->peer = peer;
    tow_vigil_init(&ferry->vigil, look);
    tow_list *lists[] = {&ferry->asked,     &ferry->sending, &ferry->expected, &ferry->unready,
                         &ferry->receiving, &ferry->shares,  &ferry->mappings};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    for (unsigned i = 0; i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(ferry, i);
        chunk->number = i % TOW_CHUNKS;
        chunk->outbound = i < TOW_CHUNKS;
        chunk->part.id = TOW_TRANSFER_ID(TOW_FERRY_FRAMES, chunk->number);
        chunk->part.layer = TOW_FERRY_FRAMES;
    }
    peer->desk_states[TOW_FERRY_DESK] = ferry;
    return ferry;
}

/* Without a `list`, the transfer only waits for its peer to go. */
void tow_ferry_enlist(tow_list *list, tow_transfer *transfer)
{
    tow_list_init(&transfer->link);
    tow_link_enlist(list ? list : &transfer->link, transfer);
    transfer->ferried = true;
}

tow_transfer *tow_ferry_find(const tow_list *list, uint64_t id)
{
    TOW_LIST_EACH (entry, list)
        if (TOW_OWNER(entry, tow_transfer, link)->id == id)
            return TOW_OWNER(entry, tow_transfer, link);
    return NULL;
}

bool tow_ferry_passes(tow_ferry *ferry, tow_status status)
{
    if (status == TOW_PENDING)
        tow_vigil_keep(&ferry->vigil, &ferry->peer->roster->lookout);
    else if (status != TOW_OK)
        tow_link_break(ferry->peer->link, "this side %s", tow_last_error());
    return status == TOW_OK;
}

static bool take_copier(tow_ferry *ferry, tow_chunk *chunk, const tow_span *span, tow_way way)
{
    int device = span->marks->device;
    if (way == TOW_DIRECT && tow_way_best(ferry, span) == TOW_DIRECT &&
        tow_way_direct(ferry, chunk, device))
        return true;
    tow_copier_kind kind = way >= TOW_SHARED ? TOW_COPIER_BARE : TOW_COPIER_PINNED;
    return tow_ferry_passes(ferry, tow_copier_take(device, kind, &chunk->copier));
}

bool tow_chunk_cut(tow_ferry *ferry, tow_chunk *chunk, tow_transfer *whole, uint64_t offset,
                   uint64_t size, tow_way way)
{
    const tow_span *span = &whole->span;
    tow_span *view = &chunk->part.span;
    if (way == TOW_LENT && chunk->outbound) {
        *view = tow_span_of(NULL, size);
    } else if (tow_span_on_gpu(span)) {
        if (!take_copier(ferry, chunk, span, way))
            return false;
        size_t in_share = (size_t)chunk->number * TOW_SHARED_CHUNK;
        *view = tow_span_of(way == TOW_SHARED ? whole->remote.data + in_share
                                              : tow_copier_buffer(chunk->copier),
                            size);
    } else if (!tow_span_append(view, &(size_t){0}, span, offset, size)) {
        tow_span_free(view);
        tow_link_break(ferry->peer->link, "memory ran out on this side");
        return false;
    }
    chunk->whole = whole;
    chunk->offset = offset;
    chunk->part.size = size;
    chunk->way = way == TOW_DIRECT && !chunk->key.iov_len ? TOW_STAGED : way;
    whole->done += size;
    whole->requests++;
    ferry->steps++;
    return true;
}

static void strip(tow_chunk *chunk)
{
    if (chunk->copier)
        tow_copier_give(chunk->copier);
    tow_span_free(&chunk->part.span);
    chunk->copier = NULL;
    chunk->key.iov_len = 0;
}

static void vacate(tow_chunk *chunk)
{
    strip(chunk);
    chunk->whole = NULL;
}

tow_transfer *tow_chunk_conclude(tow_ferry *ferry, tow_chunk *chunk)
{
    tow_roster *roster = ferry->peer->roster;
    tow_transfer *whole = chunk->whole;
    if (chunk->way >= TOW_SHARED)
        roster->gpu_ipc_bytes += chunk->part.size;
    else if (chunk->way == TOW_DIRECT)
        roster->gpu_direct_bytes += chunk->part.size;
    else if (chunk->copier)
        roster->gpu_staged_bytes += chunk->part.size;
    vacate(chunk);
    whole->requests--;
    ferry->steps++;
    return whole;
}

void tow_ferry_report_moved(tow_ferry *ferry, tow_transfer *transfer)
{
    tow_link_unlist(transfer);
    tow_desks_moved(ferry->peer, transfer);
}

/* The ticket of a GPU buffer is one piece of no length, whose address is the best way to it. */
void tow_transfer_expect(tow_peer *peer, tow_transfer *transfer, tow_ticket *ticket)
{
    transfer->ferried = false;
    if (!tow_span_on_gpu(&transfer->span)) {
        peer->link->methods->expect(peer->link, transfer, ticket);
        return;
    }
    tow_ferry *ferry = ferry_of(peer);
    tow_ferry_enlist(ferry ? &ferry->expected : NULL, transfer);
    uintptr_t way = ferry ? tow_way_best(ferry, &transfer->span) : TOW_STAGED;
    ticket->count = 1;
    ticket->pieces[0] = (struct iovec){(void *)way, 0};
}

void tow_transfer_deliver(tow_peer *peer, tow_transfer *transfer, const void *ticket, size_t size)
{
    struct iovec only = {NULL, 1};
    if (size == sizeof only)
        memcpy(&only, ticket, size);
    transfer->ferried = false;
    if (only.iov_len && !tow_span_on_gpu(&transfer->span)) {
        tow_link_deliver(peer->link, transfer, ticket, size);
        return;
    }
    tow_ferry *ferry = ferry_of(peer);
    tow_ferry_enlist(ferry ? &ferry->asked : NULL, transfer);
    if (!ferry)
        return;
    tow_way way = tow_way_best(ferry, &transfer->span);
    tow_outbound_begin(ferry, transfer,
                       !only.iov_len && (uintptr_t)only.iov_base == way ? way : TOW_STAGED);
}

bool tow_transfer_drop(tow_peer *peer, tow_transfer *transfer)
{
    if (!transfer->ferried)
        return peer->link->methods->drop(peer->link, transfer);
    if (transfer->done && transfer->done < transfer->size)
        tow_link_break(peer->link, "it acknowledged data that it could not have");
    tow_link_unlist(transfer);
    transfer->dropped = true;
    return !transfer->requests;
}

static bool divert_chunk(tow_link *link, tow_chunk *chunk)
{
    if (chunk->outbound && chunk->way == TOW_LENT)
        return true; /* The neighbour only reads, and learns that the bytes are void. */
    /* Its buffer has what is left over from another transfer, which is not for this peer. */
    bool unfilled = chunk->outbound && chunk->way < TOW_SHARED && chunk->stage == TOW_CHUNK_COPYING;
    if (chunk->copier && !unfilled) {
        tow_copier_halt(chunk->copier);
        return true;
    }
    strip(chunk);
    if (unfilled)
        chunk->way = TOW_STAGED;
    chunk->part.span = tow_span_of(chunk->whole->span.data + chunk->offset, chunk->part.size);
    return chunk->stage < TOW_CHUNK_MOVING || link->methods->divert(link, &chunk->part);
}

bool tow_transfer_divert(tow_peer *peer, tow_transfer *transfer)
{
    if (!transfer->ferried)
        return peer->link->methods->divert(peer->link, transfer);
    tow_ferry *ferry = peer->desk_states[TOW_FERRY_DESK];
    bool untouched = true;
    for (unsigned i = 0; ferry && i < ALL_CHUNKS; i++)
        if (chunk_at(ferry, i)->whole == transfer)
            untouched &= divert_chunk(peer->link, chunk_at(ferry, i));
    return untouched;
}

TOW_APART bool tow_ferry_try(tow_peer *peer, const tow_frame *frame, const tow_span *payload)
{
    char bytes[TOW_PAYLOAD_MAX];
    tow_ferry *ferry = ferry_of(peer);
    if (!ferry || !tow_ferry_usable(ferry) || peer->backlog_count || peer->link->wants_room)
        return false;
    if (!tow_ferry_passes(ferry, tow_gpu_span_ready(payload))) {
        ferry->wants_room = true;
        return false;
    }
    tow_span flat = tow_span_of(bytes, payload->size);
    if (!tow_ferry_passes(ferry, tow_gpu_copy(payload, 0, bytes, flat.size, false)) ||
        !tow_peer_try(peer, frame, &flat))
        return false;
    peer->roster->gpu_staged_bytes += flat.size;
    ferry->steps++;
    return true;
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_ferry *ferry = ferry_of(peer);
    if (!ferry)
        return;
    bool answers = frame->kind < TOW_FRAME_BEGIN;
    if (frame->channel < TOW_CHUNKS &&
        (answers ? tow_outbound_on_frame : tow_inbound_on_frame)(ferry, frame, payload, size))
        pump(ferry);
    else
        tow_peer_lose(peer, "it moved GPU memory out of turn");
}

static void on_moved(tow_peer *peer, tow_transfer *part)
{
    tow_ferry *ferry = ferry_of(peer);
    tow_chunk *chunk = TOW_OWNER(part, tow_chunk, part);
    if (!ferry)
        return;
    if (chunk->outbound)
        tow_outbound_on_moved(ferry, chunk);
    else
        tow_inbound_on_moved(chunk);
    pump(ferry);
}

/* The GPU lets go as the link begins to close. By the time that the peer has gone, so has the link,
 * and the transfers may have been freed. */
static void on_change(tow_peer *peer)
{
    tow_ferry *ferry = peer->desk_states[TOW_FERRY_DESK];
    if (peer->state < TOW_PEER_ENDING)
        return;
    tow_list_remove(&ferry->vigil.link);
    tow_list *lists[] = {&ferry->asked, &ferry->sending, &ferry->expected, &ferry->unready,
                         &ferry->receiving};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        TOW_LIST_EACH (entry, lists[i])
            tow_link_unlist(TOW_OWNER(entry, tow_transfer, link));
    for (unsigned i = 0; i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(ferry, i);
        if (chunk->copier)
            tow_copier_halt(chunk->copier);
        if (peer->state == TOW_PEER_GONE)
            vacate(chunk);
    }
    tow_lending_end(ferry);
    if (peer->state == TOW_PEER_GONE)
        tow_sharing_end(ferry);
}

const tow_desk *tow_ferry_desk(void)
{
    static const tow_desk desk = {.frame = on_frame, .moved = on_moved, .changed = on_change};
    return &desk;
}
