/* The sending end of a transfer that the ferry takes across. */
#include "bulk/gpu/state.h"

enum { PLACES_MAX = TOW_PAYLOAD_MAX / sizeof(struct iovec) };

void tow_outbound_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, tow_gpu_path best)
{
    const tow_span *span = &transfer->span;
    char offer[TOW_PAYLOAD_MAX];
    size_t size = best == TOW_IPC ? tow_ipc_export(pipeline, span, offer) : 0;
    transfer->path = (uint8_t)best;
    if (best >= TOW_IPC_STAGED && !size) {
        const tow_ipc_staging *share = tow_ipc_staging_offer(pipeline, span->mem_attrs->device);
        transfer->path = share ? TOW_IPC_STAGED : TOW_STAGED;
        if (share) {
            transfer->remote.data = share->data;
            size = sizeof share->handle;
            memcpy(offer, &share->handle, size);
        }
    }
    tow_frame begin = {.kind = TOW_FRAME_BEGIN, .id = transfer->id, .tag = transfer->path};
    tow_peer_signal(pipeline->peer, &begin, offer, size);
}

static void offer(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *payload, size_t size)
{
    tow_frame frame = {TOW_FRAME_CHUNK + chunk->path, chunk->number, chunk->whole->id,
                       chunk->offset, chunk->part.size};
    chunk->state = TOW_CHUNK_OFFERED;
    pipeline->steps++;
    tow_peer_signal(pipeline->peer, &frame, payload, size);
}

static void offer_if_copied(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    if (!chunk->copier || tow_gpu_pipeline_passes(pipeline, tow_copier_step(chunk->copier)))
        offer(pipeline, chunk, chunk->key.iov_base, chunk->key.iov_len);
}

static tow_transfer *next_ready(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->sending) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (!tow_span_on_gpu(&transfer->span) ||
            tow_gpu_pipeline_passes(pipeline, tow_gpu_span_ready(&transfer->span)))
            return transfer;
    }
    return NULL;
}

static bool fill(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_transfer *whole = next_ready(pipeline);
    if (!whole)
        return false;
    tow_gpu_path path = tow_span_on_gpu(&whole->span) ? whole->path : TOW_STAGED;
    size_t offset = whole->done, size = TOW_MIN(whole->size - offset, tow_chunk_most(path));
    struct iovec places[PLACES_MAX];
    size_t count =
        path == TOW_IPC ? tow_span_slice(&whole->span, offset, &size, places, PLACES_MAX) : 0;
    if (path == TOW_DIRECT && size < TOW_DIRECT_MIN)
        path = TOW_STAGED;
    if (!tow_chunk_cut(pipeline, chunk, whole, offset, size, path))
        return false;
    if (whole->done == whole->size)
        tow_list_remove(&whole->link);
    chunk->state = TOW_CHUNK_COPYING;
    if (path == TOW_IPC)
        offer(pipeline, chunk, places, count * sizeof *places);
    else if (chunk->copier)
        tow_copier_start(chunk->copier, &whole->span, offset, &chunk->part.span, false);
    return true;
}

void tow_outbound_pump(tow_gpu_pipeline *pipeline)
{
    bool more = true;
    for (int i = 0; i < TOW_CHUNKS && tow_gpu_pipeline_usable(pipeline); i++) {
        tow_chunk *chunk = &pipeline->out[i];
        if (!chunk->whole && more)
            more = fill(pipeline, chunk);
        if (chunk->whole && chunk->state == TOW_CHUNK_COPYING)
            offer_if_copied(pipeline, chunk);
    }
}

void tow_outbound_on_moved(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_transfer *whole = tow_chunk_complete(pipeline, chunk);
    if (whole->requests)
        return;
    if (whole->dropped)
        tow_gpu_pipeline_report_moved(pipeline, whole);
    else if (whole->path >= TOW_IPC_STAGED && whole->done == whole->size)
        tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_END, .id = whole->id});
}

static bool on_answer(tow_gpu_pipeline *pipeline, const tow_frame *frame)
{
    tow_transfer *transfer = tow_gpu_pipeline_find(&pipeline->asked, frame->id);
    if (!transfer || (frame->kind == TOW_FRAME_REFUSE && transfer->path == TOW_STAGED))
        return false;
    if (frame->kind == TOW_FRAME_READY) {
        tow_list_move(&pipeline->sending, &transfer->link);
        return true;
    }
    if (transfer->path == TOW_IPC)
        pipeline->refused_at = tow_now();
    bool may_share =
        transfer->path == TOW_IPC && tow_gpu_path_best(pipeline, &transfer->span) == TOW_IPC;
    tow_outbound_begin(pipeline, transfer, may_share ? TOW_IPC_STAGED : TOW_STAGED);
    return true;
}

bool tow_outbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *payload,
                           size_t size)
{
    if (frame->kind < TOW_FRAME_TAKE)
        return on_answer(pipeline, frame);
    tow_link *link = pipeline->peer->link;
    tow_chunk *chunk = &pipeline->out[frame->arg];
    if (!chunk->whole)
        return false;
    bool staged = chunk->path == TOW_STAGED;
    if (frame->kind == TOW_FRAME_TAKE) {
        if (!staged || chunk->state != TOW_CHUNK_OFFERED)
            return false;
        chunk->state = TOW_CHUNK_MOVING;
        tow_link_deliver(link, &chunk->part, payload, size);
        chunk->part.divertible = chunk->whole->divertible && !chunk->copier;
        return true;
    }
    if (chunk->state != (staged ? TOW_CHUNK_MOVING : TOW_CHUNK_OFFERED))
        return false;
    chunk->state = TOW_CHUNK_TAKEN;
    if (!staged || link->methods->drop(link, &chunk->part))
        tow_outbound_on_moved(pipeline, chunk);
    return true;
}
