/* Joins the ferry to peers, and holds what both directions need. */
#include "bulk/gpu/state.h"

enum { ALL_CHUNKS = 2 * TOW_CHUNKS };

static tow_chunk *chunk_at(tow_gpu_pipeline *pipeline, unsigned i)
{
    return i < TOW_CHUNKS ? &pipeline->out[i] : &pipeline->in[i - TOW_CHUNKS];
}

static void pump(tow_gpu_pipeline *pipeline)
{
    tow_inbound_pump(pipeline);
    tow_outbound_pump(pipeline);
}

static bool look(tow_poll_entry *poll_entry)
{
    tow_gpu_pipeline *pipeline = TOW_CONTAINER_OF(poll_entry, tow_gpu_pipeline, poll_entry);
    unsigned before = pipeline->steps;
    if (pipeline->wants_room && tow_gpu_pipeline_usable(pipeline)) {
        pipeline->wants_room = false;
        tow_protocols_room(pipeline->peer);
    }
    pump(pipeline);
    tow_peer_advance(pipeline->peer);
    return pipeline->steps != before;
}

/* NULL if the peer is past using one, or is about to be. */
static tow_gpu_pipeline *gpu_pipeline_of(tow_peer *peer)
{
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    if (tow_peer_state_of(peer) >= TOW_PEER_ENDING)
        return NULL;
    if (pipeline)
        return pipeline;
    pipeline = calloc(1, sizeof *pipeline);
    if (!pipeline) {
        tow_link_break(peer->link, "memory ran out on this side");
        return NULL;
    }
    pipeline->peer = peer;
    tow_poll_entry_init(&pipeline->poll_entry, look);
    tow_list *lists[] = {&pipeline->asked,   &pipeline->sending,   &pipeline->expected,
                         &pipeline->unready, &pipeline->receiving, &pipeline->ipc_stagings,
                         &pipeline->mappings};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    for (unsigned i = 0; i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(pipeline, i);
        chunk->number = i % TOW_CHUNKS;
        chunk->outbound = i < TOW_CHUNKS;
        chunk->part.id = TOW_TRANSFER_ID(TOW_GPU_FRAMES, chunk->number);
        chunk->part.layer = TOW_GPU_FRAMES;
    }
    peer->protocol_states[TOW_GPU_PROTOCOL] = pipeline;
    return pipeline;
}

/* Without a `list`, the transfer only waits for its peer to go. */
void tow_gpu_pipeline_enlist(tow_list *list, tow_transfer *transfer)
{
    tow_list_init(&transfer->link);
    tow_link_enlist(list ? list : &transfer->link, transfer);
    transfer->on_gpu_path = true;
}

tow_transfer *tow_gpu_pipeline_find(const tow_list *list, uint64_t id)
{
    TOW_LIST_EACH (entry, list)
        if (TOW_CONTAINER_OF(entry, tow_transfer, link)->id == id)
            return TOW_CONTAINER_OF(entry, tow_transfer, link);
    return NULL;
}

bool tow_gpu_pipeline_passes(tow_gpu_pipeline *pipeline, tow_status status)
{
    if (status == TOW_PENDING)
        tow_poll_entry_keep(&pipeline->poll_entry, &pipeline->peer->cm->backoff_poller);
    else if (status != TOW_OK)
        tow_link_break(pipeline->peer->link, "this side %s", tow_last_error());
    return status == TOW_OK;
}

static bool take_copier(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const tow_span *span,
                        tow_gpu_path path)
{
    int device = span->mem_attrs->device;
    if (path == TOW_DIRECT && tow_gpu_path_best(pipeline, span) == TOW_DIRECT &&
        tow_gpu_path_direct(pipeline, chunk, device))
        return true;
    tow_copier_kind kind = path >= TOW_IPC_STAGED ? TOW_COPIER_BARE : TOW_COPIER_PINNED;
    return tow_gpu_pipeline_passes(pipeline, tow_copier_take(device, kind, &chunk->copier));
}

bool tow_chunk_cut(tow_gpu_pipeline *pipeline, tow_chunk *chunk, tow_transfer *whole,
                   uint64_t offset, uint64_t size, tow_gpu_path path)
{
    const tow_span *span = &whole->span;
    tow_span *view = &chunk->part.span;
    if (path == TOW_IPC && chunk->outbound) {
        *view = tow_span_of(NULL, size);
    } else if (tow_span_on_gpu(span)) {
        if (!take_copier(pipeline, chunk, span, path))
            return false;
        size_t in_share = (size_t)chunk->number * TOW_SHARED_CHUNK;
        *view = tow_span_of(path == TOW_IPC_STAGED ? whole->remote.data + in_share
                                                   : tow_copier_buffer(chunk->copier),
                            size);
    } else if (!tow_span_append(view, &(size_t){0}, span, offset, size)) {
        tow_span_free(view);
        tow_link_break(pipeline->peer->link, "memory ran out on this side");
        return false;
    }
    chunk->whole = whole;
    chunk->offset = offset;
    chunk->part.size = size;
    chunk->path = path == TOW_DIRECT && !chunk->key.iov_len ? TOW_STAGED : path;
    whole->done += size;
    whole->requests++;
    pipeline->steps++;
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

tow_transfer *tow_chunk_complete(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_conn_manager *cm = pipeline->peer->cm;
    tow_transfer *whole = chunk->whole;
    if (chunk->path >= TOW_IPC_STAGED)
        cm->gpu_ipc_bytes += chunk->part.size;
    else if (chunk->path == TOW_DIRECT)
        cm->gpu_direct_bytes += chunk->part.size;
    else if (chunk->copier)
        cm->gpu_staged_bytes += chunk->part.size;
    vacate(chunk);
    whole->requests--;
    pipeline->steps++;
    return whole;
}

void tow_gpu_pipeline_report_moved(tow_gpu_pipeline *pipeline, tow_transfer *transfer)
{
    tow_link_unlist(transfer);
    tow_protocols_moved(pipeline->peer, transfer);
}

/* The ticket of a GPU buffer is one piece of no length, whose address is the best way to it. */
void tow_transfer_expect(tow_peer *peer, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    transfer->on_gpu_path = false;
    if (!tow_span_on_gpu(&transfer->span)) {
        peer->link->methods->expect(peer->link, transfer, descriptor);
        return;
    }
    tow_gpu_pipeline *pipeline = gpu_pipeline_of(peer);
    tow_gpu_pipeline_enlist(pipeline ? &pipeline->expected : NULL, transfer);
    uintptr_t path = pipeline ? tow_gpu_path_best(pipeline, &transfer->span) : TOW_STAGED;
    descriptor->count = 1;
    descriptor->pieces[0] = (struct iovec){(void *)path, 0};
}

void tow_transfer_deliver(tow_peer *peer, tow_transfer *transfer, const void *descriptor,
                          size_t size)
{
    struct iovec only = {NULL, 1};
    if (size == sizeof only)
        memcpy(&only, descriptor, size);
    transfer->on_gpu_path = false;
    if (only.iov_len && !tow_span_on_gpu(&transfer->span)) {
        tow_link_deliver(peer->link, transfer, descriptor, size);
        return;
    }
    tow_gpu_pipeline *pipeline = gpu_pipeline_of(peer);
    tow_gpu_pipeline_enlist(pipeline ? &pipeline->asked : NULL, transfer);
    if (!pipeline)
        return;
    tow_gpu_path path = tow_gpu_path_best(pipeline, &transfer->span);
    tow_outbound_begin(pipeline, transfer,
                       !only.iov_len && (uintptr_t)only.iov_base == path ? path : TOW_STAGED);
}

bool tow_transfer_drop(tow_peer *peer, tow_transfer *transfer)
{
    if (!transfer->on_gpu_path)
        return peer->link->methods->drop(peer->link, transfer);
    if (transfer->done && transfer->done < transfer->size)
        tow_link_break(peer->link, "it acknowledged data that it could not have");
    tow_link_unlist(transfer);
    transfer->dropped = true;
    return !transfer->requests;
}

static bool divert_chunk(tow_link *link, tow_chunk *chunk)
{
    if (chunk->outbound && chunk->path == TOW_IPC)
        return true; /* The neighbour only reads, and learns that the bytes are void. */
    /* Its buffer has what is left over from another transfer, which is not for this peer. */
    bool unfilled =
        chunk->outbound && chunk->path < TOW_IPC_STAGED && chunk->state == TOW_CHUNK_COPYING;
    if (chunk->copier && !unfilled) {
        tow_copier_halt(chunk->copier);
        return true;
    }
    strip(chunk);
    if (unfilled)
        chunk->path = TOW_STAGED;
    chunk->part.span = tow_span_of(chunk->whole->span.data + chunk->offset, chunk->part.size);
    return chunk->state < TOW_CHUNK_MOVING || link->methods->divert(link, &chunk->part);
}

bool tow_transfer_divert(tow_peer *peer, tow_transfer *transfer)
{
    if (!transfer->on_gpu_path)
        return peer->link->methods->divert(peer->link, transfer);
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    bool untouched = true;
    for (unsigned i = 0; pipeline && i < ALL_CHUNKS; i++)
        if (chunk_at(pipeline, i)->whole == transfer)
            untouched &= divert_chunk(peer->link, chunk_at(pipeline, i));
    return untouched;
}

TOW_NOINLINE bool tow_gpu_pipeline_try(tow_peer *peer, const tow_frame *frame,
                                       const tow_span *payload)
{
    char bytes[TOW_PAYLOAD_MAX];
    tow_gpu_pipeline *pipeline = gpu_pipeline_of(peer);
    if (!pipeline || !tow_gpu_pipeline_usable(pipeline) || peer->backlog_count ||
        peer->link->wants_room)
        return false;
    if (!tow_gpu_pipeline_passes(pipeline, tow_gpu_span_ready(payload))) {
        pipeline->wants_room = true;
        return false;
    }
    tow_span flat = tow_span_of(bytes, payload->size);
    if (!tow_gpu_pipeline_passes(pipeline, tow_gpu_copy(payload, 0, bytes, flat.size, false)) ||
        !tow_peer_try(peer, frame, &flat))
        return false;
    peer->cm->gpu_staged_bytes += flat.size;
    pipeline->steps++;
    return true;
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_gpu_pipeline *pipeline = gpu_pipeline_of(peer);
    if (!pipeline)
        return;
    bool answers = frame->kind < TOW_FRAME_BEGIN;
    if (frame->arg < TOW_CHUNKS &&
        (answers ? tow_outbound_on_frame : tow_inbound_on_frame)(pipeline, frame, payload, size))
        pump(pipeline);
    else
        tow_peer_lose(peer, "it moved GPU memory out of turn");
}

static void on_moved(tow_peer *peer, tow_transfer *part)
{
    tow_gpu_pipeline *pipeline = gpu_pipeline_of(peer);
    tow_chunk *chunk = TOW_CONTAINER_OF(part, tow_chunk, part);
    if (!pipeline)
        return;
    if (chunk->outbound)
        tow_outbound_on_moved(pipeline, chunk);
    else
        tow_inbound_on_moved(chunk);
    pump(pipeline);
}

/* The GPU lets go as the link begins to close. By the time that the peer has gone, so has the link,
 * and the transfers may have been freed. */
static void on_change(tow_peer *peer)
{
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    if (peer->state < TOW_PEER_ENDING)
        return;
    tow_list_remove(&pipeline->poll_entry.link);
    tow_list *lists[] = {&pipeline->asked, &pipeline->sending, &pipeline->expected,
                         &pipeline->unready, &pipeline->receiving};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        TOW_LIST_EACH (entry, lists[i])
            tow_link_unlist(TOW_CONTAINER_OF(entry, tow_transfer, link));
    for (unsigned i = 0; i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(pipeline, i);
        if (chunk->copier)
            tow_copier_halt(chunk->copier);
        if (peer->state == TOW_PEER_GONE)
            vacate(chunk);
    }
    tow_ipc_close(pipeline);
    if (peer->state == TOW_PEER_GONE)
        tow_ipc_staging_end(pipeline);
}

const tow_protocol *tow_gpu_pipeline_protocol(void)
{
    static const tow_protocol protocol = {
        .frame = on_frame, .moved = on_moved, .changed = on_change};
    return &protocol;
}
