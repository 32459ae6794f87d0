/* Joins the pipeline to peers, and holds what both directions need. */
#include "bulk/gpu/ipc.h"
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"
#include "bulk/gpu/same_process.h"
#include "bulk/gpu/state.h"
#include "bulk/gpu/virtual.h"

enum { ALL_CHUNKS = 2 * TOW_CHUNKS };

static tow_chunk *chunk_at(tow_gpu_pipeline *pipeline, unsigned i)
{
    return i < TOW_CHUNKS ? &pipeline->out[i] : &pipeline->in[i - TOW_CHUNKS];
}

/* A release may change the list, so the search starts anew after each. */
static void release_stopped(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry = pipeline->stopping.next;
         entry != &pipeline->stopping && tow_gpu_pipeline_usable(pipeline);) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (!tow_gpu_span_let_go(&transfer->span)) {
            tow_gpu_pipeline_passes(pipeline, TOW_PENDING);
            entry = entry->next;
            continue;
        }
        pipeline->steps++;
        tow_list_remove(entry);
        if (!--transfer->requests)
            tow_gpu_pipeline_release(transfer);
        entry = pipeline->stopping.next;
    }
}

void tow_gpu_pipeline_pump(tow_gpu_pipeline *pipeline)
{
    release_stopped(pipeline);
    tow_virtual_pump(pipeline);
    tow_inbound_pump(pipeline);
    tow_outbound_pump(pipeline);
}

static bool let_go_of_chunk(tow_chunk *chunk)
{
    if ((chunk->copier && !tow_copier_cancel(chunk->copier)) ||
        !tow_gpu_source_remove(&chunk->source))
        return false;
    tow_same_process_release(chunk);
    chunk->whole = NULL;
    return true;
}

/* Of a peer that is ending. Returns whether the GPU thread has nothing of it any more. */
static bool let_go(tow_gpu_pipeline *pipeline)
{
    bool all = tow_gpu_windows_end(&pipeline->windows);
    all &= tow_virtual_end(pipeline);
    all &= tow_gpu_paths_let_go(pipeline);
    for (unsigned i = 0; i < ALL_CHUNKS; i++)
        all &= let_go_of_chunk(chunk_at(pipeline, i));
    tow_list *lists[] = {&pipeline->preparing, &pipeline->asked,     &pipeline->sending,
                         &pipeline->expected,  &pipeline->unready,   &pipeline->receiving,
                         &pipeline->stopping,  &pipeline->allocating};
    for (size_t i = 0; i < TOW_COUNT(lists); i++) {
        TOW_LIST_EACH (entry, lists[i]) {
            const tow_span *span = &TOW_CONTAINER_OF(entry, tow_transfer, link)->span;
            if (!tow_span_on_gpu(span) || tow_gpu_span_let_go(span))
                tow_list_remove(entry);
        }
        all &= tow_list_empty(lists[i]);
    }
    return all;
}

static bool wind_down(tow_gpu_pipeline *pipeline)
{
    bool ended = let_go(pipeline);
    if (!ended && !pipeline->holds_link)
        tow_link_hold(pipeline->peer->link);
    if (ended && pipeline->holds_link)
        tow_link_unhold(pipeline->peer->link);
    pipeline->holds_link = !ended;
    if (ended)
        tow_imports_end(pipeline);
    else
        tow_gpu_pipeline_passes(pipeline, TOW_PENDING);
    return ended;
}

static bool look(tow_poll_entry *poll_entry)
{
    tow_gpu_pipeline *pipeline = TOW_CONTAINER_OF(poll_entry, tow_gpu_pipeline, poll_entry);
    unsigned before = pipeline->steps;
    if (tow_peer_state_of(pipeline->peer) >= TOW_PEER_ENDING)
        return wind_down(pipeline);
    if (pipeline->wants_room && tow_gpu_pipeline_usable(pipeline)) {
        pipeline->wants_room = false;
        tow_protocols_room(pipeline->peer);
    }
    tow_gpu_pipeline_pump(pipeline);
    tow_peer_advance(pipeline->peer);
    return pipeline->steps != before;
}

tow_gpu_pipeline *tow_gpu_pipeline_of(tow_peer *peer)
{
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    if (tow_peer_state_of(peer) >= TOW_PEER_ENDING)
        return NULL;
    if (pipeline)
        return pipeline;
    pipeline = calloc(1, sizeof *pipeline);
    if (!pipeline) {
        tow_link_break(peer->link, TOW_OUT_OF_MEMORY_TEXT);
        return NULL;
    }
    pipeline->peer = peer;
    tow_imports_init(pipeline);
    tow_gpu_windows_init(&pipeline->windows);
    tow_list_init(&pipeline->direct_windows.waiting);
    tow_poll_entry_init(&pipeline->poll_entry, look);
    tow_list *lists[] = {
        &pipeline->preparing,      &pipeline->asked,           &pipeline->sending,
        &pipeline->expected,       &pipeline->unready,         &pipeline->receiving,
        &pipeline->stopping,       &pipeline->deferred_begins, &pipeline->ipc_stagings,
        &pipeline->direct_copiers, &pipeline->allocating};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    for (unsigned i = 0; i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(pipeline, i);
        chunk->number = i % TOW_CHUNKS;
        chunk->outbound = i < TOW_CHUNKS;
        chunk->pipeline = pipeline;
    }
    peer->protocol_states[TOW_GPU_PROTOCOL] = pipeline;
    return pipeline;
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
        tow_gpu_poll_later(pipeline->peer->cm, &pipeline->poll_entry);
    else if (status != TOW_OK)
        tow_link_break(pipeline->peer->link, "this side %s", tow_last_error());
    return status == TOW_OK;
}

static bool take_copier(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const tow_span *span,
                        tow_gpu_path path)
{
    int device = span->mem_attrs->device;
    if (path == TOW_DIRECT && tow_gpu_path_after_head(pipeline, span) == TOW_DIRECT &&
        tow_gpu_path_direct(pipeline, chunk, device))
        return true;
    tow_copier_kind kind = path >= TOW_IPC_STAGED ? TOW_COPIER_BARE : TOW_COPIER_PINNED;
    return tow_gpu_pipeline_passes(pipeline, tow_copier_take(device, kind, &chunk->copier));
}

bool tow_chunk_cut(tow_gpu_pipeline *pipeline, tow_chunk *chunk, tow_transfer *whole,
                   uint64_t offset, uint64_t size, tow_gpu_path path)
{
    TOW_ASSERT(chunk->state == TOW_CHUNK_FREE);
    tow_span as_host = whole->span;
    as_host.mem_attrs = NULL;
    const tow_span *span = offset + size <= tow_span_head(&whole->span) ? &as_host : &whole->span;
    tow_span *view = &chunk->part.span;
    if (path == TOW_IPC && chunk->outbound) {
        *view = tow_span_of(NULL, size);
    } else if (tow_span_on_gpu(span) && !(path == TOW_SAME_PROCESS && chunk->outbound)) {
        if (!take_copier(pipeline, chunk, span, path))
            return false;
        size_t in_staging = (size_t)chunk->number * TOW_IPC_STAGED_CHUNK;
        *view = tow_span_of(path == TOW_IPC_STAGED ? whole->remote.data + in_staging
                                                   : tow_copier_buffer(chunk->copier),
                            size);
    } else if (!tow_span_append(view, &(size_t){0}, span, offset, size)) {
        tow_span_free(view);
        tow_link_break(pipeline->peer->link, TOW_OUT_OF_MEMORY_TEXT);
        return false;
    }
    chunk->whole = whole;
    chunk->offset = offset;
    chunk->part.size = chunk->bulk.size = size;
    chunk->bulk.span = *view;
    chunk->state = TOW_CHUNK_COPYING;
    chunk->path = path == TOW_DIRECT && !chunk->key.iov_len ? TOW_STAGED : path;
    whole->done += size;
    whole->requests++;
    pipeline->steps++;
    return true;
}

static void vacate(tow_chunk *chunk)
{
    tow_gpu_source_remove(&chunk->source);
    if (chunk->copier && !chunk->key.iov_len) /* One that the card reaches stays with the peer. */
        tow_copier_give(chunk->copier);
    tow_span_free(&chunk->part.span);
    chunk->copier = NULL;
    chunk->key.iov_len = 0;
    chunk->state = TOW_CHUNK_FREE;
}

void tow_chunk_count(const tow_chunk *chunk)
{
    tow_conn_manager *cm = chunk->pipeline->peer->cm;
    if (chunk->path >= TOW_IPC_STAGED)
        tow_gpu_node_of(cm)->ipc_bytes += chunk->part.size;
    else if (chunk->path == TOW_DIRECT && chunk->key.iov_len) /* Or it was fetched to the host. */
        tow_gpu_node_of(cm)->direct_bytes += chunk->part.size;
    else if (chunk->copier)
        tow_gpu_node_of(cm)->staged_bytes += chunk->part.size;
}

void tow_chunk_detach(tow_chunk *chunk)
{
    if (chunk->whole)
        chunk->whole->requests--;
    chunk->whole = NULL;
}

void tow_gpu_pipeline_release(tow_transfer *transfer)
{
    tow_list_remove(&transfer->link);
    transfer->released(transfer);
}

tow_transfer *tow_chunk_free(tow_chunk *chunk)
{
    tow_transfer *whole = chunk->whole;
    tow_chunk_detach(chunk);
    vacate(chunk);
    chunk->pipeline->steps++;
    if (!whole || !whole->stopped)
        return whole;
    if (!whole->requests)
        tow_gpu_pipeline_release(whole);
    return NULL;
}

/* The descriptor of a GPU buffer is one piece of no length, whose address is the best path to it.
 * Without a pipeline, the link has broken, and the transfer only waits for its peer to go. */
void tow_gpu_expect(tow_peer *peer, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(peer);
    transfer->on_gpu_path = true;
    if (pipeline)
        tow_list_append(&pipeline->expected, &transfer->link);
    uintptr_t path = pipeline ? tow_gpu_path_after_head(pipeline, &transfer->span) : TOW_STAGED;
    descriptor->count = 1;
    descriptor->pieces[0] = (struct iovec){(void *)path, 0};
}

bool tow_gpu_deliver(tow_peer *peer, tow_transfer *transfer, const void *descriptor, size_t size)
{
    struct iovec only = {NULL, 1};
    if (size == sizeof only)
        memcpy(&only, descriptor, size);
    if (transfer->host_only || (only.iov_len && !tow_span_on_gpu(&transfer->span)))
        return false;
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(peer);
    transfer->on_gpu_path = true;
    if (!pipeline)
        return true;
    /* Host memory is exported too, if it turns out to be from tow_allocate(). */
    tow_gpu_path path = !tow_span_on_gpu(&transfer->span) && tow_gpu_path_maps(peer)
                            ? TOW_IPC
                            : tow_gpu_path_after_head(pipeline, &transfer->span);
    tow_outbound_begin(pipeline, transfer,
                       !only.iov_len && (uintptr_t)only.iov_base == path ? path : TOW_STAGED);
    return true;
}

bool tow_gpu_stop(tow_peer *peer, tow_transfer *transfer)
{
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    transfer->stopped = true;
    tow_list_remove(&transfer->link);
    for (unsigned i = 0; transfer->requests && i < ALL_CHUNKS; i++) {
        tow_chunk *chunk = chunk_at(pipeline, i);
        if (chunk->whole != transfer)
            continue;
        (chunk->outbound ? tow_outbound_stop_chunk : tow_inbound_stop_chunk)(chunk);
        tow_gpu_poll_later(peer->cm, &pipeline->poll_entry);
    }
    if (tow_span_on_gpu(&transfer->span) && !tow_gpu_span_let_go(&transfer->span)) {
        transfer->requests++;
        tow_list_append(&pipeline->stopping, &transfer->link);
        tow_gpu_poll_later(peer->cm, &pipeline->poll_entry);
    }
    return !transfer->requests;
}

TOW_NOINLINE bool tow_gpu_pipeline_try(tow_peer *peer, const tow_frame *frame,
                                       const tow_span *payload)
{
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(peer);
    if (!pipeline || !tow_gpu_pipeline_usable(pipeline) || tow_backlog_pending(&peer->backlog) ||
        peer->link->wants_room)
        return false;
    if (!tow_gpu_pipeline_passes(pipeline, tow_gpu_span_fetch(payload))) {
        pipeline->wants_room = true;
        return false;
    }
    tow_span flat = tow_span_of(tow_gpu_span_result(payload), payload->size);
    if (!tow_peer_try(peer, frame, &flat))
        return false;
    tow_gpu_node_of(peer->cm)->staged_bytes += flat.size;
    pipeline->steps++;
    return true;
}

/* False if it is out of turn. */
static bool handle(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *payload,
                   size_t size)
{
    if (frame->kind == TOW_FRAME_WANT_FD)
        return tow_virtual_on_want(pipeline, payload, size);
    if (frame->kind == TOW_FRAME_FD_SENT)
        return tow_virtual_on_sent(pipeline);
    return frame->kind < TOW_FRAME_BEGIN ? tow_outbound_on_frame(pipeline, frame)
                                         : tow_inbound_on_frame(pipeline, frame, payload, size);
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(peer);
    if (!pipeline)
        return;
    if (frame->gpu.chunk < TOW_CHUNKS && handle(pipeline, frame, payload, size))
        tow_gpu_pipeline_pump(pipeline);
    else
        tow_peer_lose(peer, "it moved GPU memory out of turn");
}

/* The link does not close before the GPU has let go. By the time that the peer has gone, the
 * transfers may have been freed. */
static void on_change(tow_peer *peer)
{
    tow_gpu_pipeline *pipeline = peer->protocol_states[TOW_GPU_PROTOCOL];
    if (peer->state == TOW_PEER_ENDING)
        wind_down(pipeline);
    if (peer->state != TOW_PEER_GONE)
        return;
    tow_list_remove(&pipeline->poll_entry.link);
    for (unsigned i = 0; i < ALL_CHUNKS; i++)
        vacate(chunk_at(pipeline, i));
    tow_inbound_end(pipeline);
    tow_ipc_staging_end(pipeline);
    tow_gpu_paths_end(pipeline);
}

const tow_protocol *tow_gpu_pipeline_protocol(void)
{
    static const tow_protocol protocol = {
        .frame = on_frame, .changed = on_change, .free_peer = free};
    return &protocol;
}
