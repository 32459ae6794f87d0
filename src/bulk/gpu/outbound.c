/* The sending end of a transfer that has GPU memory at either end. */
#include "bulk/gpu/ipc.h"
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"
#include "bulk/gpu/same_process.h"
#include "bulk/gpu/state.h"

static void say_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *offer,
                      size_t size)
{
    const tow_span *span = &transfer->span;
    tow_frame begin = {.begin = {TOW_FRAME_BEGIN, .transfer = transfer->id, .path = transfer->path,
                                 .head = tow_span_head(span)}};
    const tow_mem_attrs *on_gpu = tow_span_on_gpu(span) ? span->mem_attrs : NULL;
    if (on_gpu && tow_gpu_path_after_head(pipeline, span) != TOW_STAGED)
        begin.begin.gpu = (uint32_t)on_gpu->device + 1;
    pipeline->steps++;
    tow_list_move(&pipeline->asked, &transfer->link);
    tow_peer_signal(pipeline->peer, &begin, offer, size);
}

/* Returns TOW_PENDING if the GPU thread is yet to make the offer, and otherwise TOW_OK. */
static tow_status begin_if_prepared(tow_gpu_pipeline *pipeline, tow_transfer *transfer)
{
    const tow_span *span = &transfer->span;
    if (transfer->path == TOW_SAME_PROCESS) {
        tow_same_process_offer offer = tow_same_process_describe(span);
        say_begin(pipeline, transfer, &offer, sizeof offer);
        return TOW_OK;
    }
    tow_gpu_export offer[TOW_IPC_EXPORT_MAX];
    size_t count = 0;
    if (transfer->path == TOW_IPC && !tow_ipc_export(pipeline, span, offer, &count))
        return TOW_PENDING;
    if (!count && !tow_span_on_gpu(span))
        transfer->path = TOW_STAGED;
    if (transfer->path >= TOW_IPC_STAGED && !count) {
        tow_ipc_staging *staging;
        tow_status status = tow_ipc_staging_offer(pipeline, span->mem_attrs->device, &staging);
        transfer->path = status == TOW_OK || status == TOW_PENDING ? TOW_IPC_STAGED : TOW_STAGED;
        if (status == TOW_PENDING)
            return status;
        if (status == TOW_OK) {
            transfer->remote.data = staging->data;
            offer[count++] = staging->exported;
        }
    }
    say_begin(pipeline, transfer, offer, count * sizeof *offer);
    return TOW_OK;
}

void tow_outbound_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, tow_gpu_path best)
{
    bool twice = best == TOW_IPC && !tow_ipc_may_pay(pipeline, &transfer->span);
    transfer->path = (uint8_t)(twice ? TOW_IPC_STAGED : best);
    tow_list_move(&pipeline->preparing, &transfer->link);
    tow_gpu_pipeline_passes(pipeline, begin_if_prepared(pipeline, transfer));
}

/* The receiver has said TAKEN, and the link has let go of the chunk. */
static void finish(tow_chunk *chunk)
{
    tow_gpu_pipeline *pipeline = chunk->pipeline;
    tow_chunk_count(chunk);
    tow_transfer *whole = tow_chunk_free(chunk);
    if (whole && !whole->requests && whole->path >= TOW_IPC_STAGED && whole->done == whole->size)
        tow_gpu_pipeline_say(pipeline, (tow_frame){.gpu = {TOW_FRAME_END, .transfer = whole->id}});
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    tow_chunk *chunk = TOW_CONTAINER_OF(bulk, tow_chunk, bulk);
    tow_transfer *whole = chunk->whole;
    chunk->has_bulk = false;
    if (result == TOW_BULK_LOST || tow_peer_state_of(chunk->pipeline->peer) >= TOW_PEER_ENDING)
        return;
    if (chunk->state == TOW_CHUNK_TAKEN) {
        finish(chunk);
        tow_gpu_pipeline_pump(chunk->pipeline);
    } else if (whole && whole->stopped) {
        tow_chunk_detach(chunk);
        if (!whole->requests)
            tow_gpu_pipeline_release(whole);
    }
}

static void abort_bulk(tow_chunk *chunk)
{
    if (chunk->has_bulk && tow_bulk_abort(&chunk->bulk))
        chunk->has_bulk = false;
}

/* Once it has been copied, only a view of a host buffer still needs that buffer. A peer that has
 * imported our memory only reads it, and trusts nothing without END. */
void tow_outbound_stop_chunk(tow_chunk *chunk)
{
    if (!tow_gpu_source_remove(&chunk->source) ||
        (chunk->copier && !tow_copier_cancel(chunk->copier)))
        return;
    if (!chunk->copier)
        abort_bulk(chunk);
    if (chunk->copier || !chunk->has_bulk)
        tow_chunk_detach(chunk);
    if (chunk->state == TOW_CHUNK_COPYING || (chunk->state == TOW_CHUNK_TAKEN && !chunk->has_bulk))
        tow_chunk_free(chunk);
}

static void offer(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *payload, size_t size)
{
    static const tow_bulk_kind kinds[] = {
        {.ended = on_bulk_ended, .host_only = true},
        {.ended = on_bulk_ended, .host_only = true, .revocable = true}};
    tow_frame frame = {.chunk = {TOW_FRAME_CHUNK + chunk->path, .number = chunk->number,
                                 .transfer = chunk->whole->id, .offset = chunk->offset,
                                 .size = chunk->part.size}};
    chunk->state = TOW_CHUNK_CROSSING;
    chunk->has_bulk = chunk->path == TOW_STAGED;
    /* A chunk is aborted only after its transfer, so its bytes no longer matter. A link with commit
     * words can abort it anyway, and would copy a revocable buffer twice. */
    bool revocable = chunk->whole->revocable || !pipeline->peer->link->outbound_commits;
    if (chunk->has_bulk)
        tow_bulk_offer(pipeline->peer, &chunk->bulk, tow_chunk_bulk_id(chunk),
                       &kinds[revocable && !chunk->copier]);
    pipeline->steps++;
    tow_peer_signal(pipeline->peer, &frame, payload, size);
}

static void offer_if_copied(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_status status = chunk->copier ? tow_copier_poll(chunk->copier) : TOW_OK;
    if (chunk->whole->stopped && status != TOW_PENDING) {
        tow_gpu_pipeline_passes(pipeline, TOW_PENDING); /* Another transfer may want the chunk. */
        tow_chunk_free(chunk);
    } else if (tow_gpu_pipeline_passes(pipeline, status)) {
        offer(pipeline, chunk, chunk->key.iov_base, chunk->key.iov_len);
    }
}

static tow_transfer *next_ready(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->sending) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (tow_gpu_pipeline_passes(pipeline, tow_gpu_path_ready(pipeline, transfer, true)))
            return transfer;
    }
    return NULL;
}

static bool fill(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_transfer *whole = next_ready(pipeline);
    if (!whole)
        return false;
    size_t offset = whole->done, head = TOW_MIN(tow_span_head(&whole->span), whole->size);
    tow_gpu_path path = offset >= head ? whole->path : TOW_STAGED;
    size_t size = TOW_MIN((offset < head ? head : whole->size) - offset, tow_chunk_most(path));
    struct iovec places[TOW_IPC_PLACES_MAX];
    size_t count = path == TOW_IPC
                       ? tow_span_slice(&whole->span, offset, &size, places, TOW_IPC_PLACES_MAX)
                       : 0;
    if (path == TOW_DIRECT && size < TOW_DIRECT_MIN)
        path = TOW_STAGED;
    if (!tow_chunk_cut(pipeline, chunk, whole, offset, size, path))
        return false;
    if (whole->done == whole->size)
        tow_list_remove(&whole->link);
    else
        tow_list_move(&pipeline->sending, &whole->link);
    if (path == TOW_SAME_PROCESS) {
        tow_gpu_source_add(&chunk->source, &chunk->part.span);
        offer(pipeline, chunk, &chunk->source.id, sizeof chunk->source.id);
    } else if (path == TOW_IPC) {
        offer(pipeline, chunk, places, count * sizeof *places);
    } else if (chunk->copier) {
        tow_copier_start(chunk->copier, &whole->span, offset, &chunk->part.span, false);
    }
    return true;
}

void tow_outbound_pump(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->preparing)
        if (tow_gpu_pipeline_usable(pipeline))
            tow_gpu_pipeline_passes(
                pipeline, begin_if_prepared(pipeline, TOW_CONTAINER_OF(entry, tow_transfer, link)));
    bool more = true;
    for (int i = 0; i < TOW_CHUNKS && tow_gpu_pipeline_usable(pipeline); i++) {
        tow_chunk *chunk = &pipeline->out[i];
        if (chunk->state == TOW_CHUNK_FREE && more)
            more = fill(pipeline, chunk);
        if (chunk->state == TOW_CHUNK_COPYING)
            offer_if_copied(pipeline, chunk);
    }
}

static bool on_answer(tow_gpu_pipeline *pipeline, const tow_frame *frame)
{
    tow_transfer *transfer = tow_gpu_pipeline_find(&pipeline->asked, frame->gpu.transfer);
    if (!transfer)
        return true; /* It has stopped. */
    if (frame->kind == TOW_FRAME_REFUSE && transfer->path == TOW_STAGED) {
        tow_gpu_path best = tow_gpu_path_after_head(pipeline, &transfer->span);
        if (frame->refuse.has_tail)
            tow_outbound_begin(pipeline, transfer,
                               frame->refuse.better_path == best ? best : TOW_STAGED);
        return frame->refuse.has_tail;
    }
    if (frame->kind == TOW_FRAME_READY) {
        tow_list_move(&pipeline->sending, &transfer->link);
        return true;
    }
    if (transfer->path == TOW_IPC)
        pipeline->refused_at = tow_now();
    bool may_stage =
        transfer->path == TOW_IPC && tow_gpu_path_after_head(pipeline, &transfer->span) == TOW_IPC;
    tow_outbound_begin(pipeline, transfer, may_stage ? TOW_IPC_STAGED : TOW_STAGED);
    return true;
}

bool tow_outbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame)
{
    if (frame->kind != TOW_FRAME_TAKEN)
        return on_answer(pipeline, frame);
    tow_chunk *chunk = &pipeline->out[frame->gpu.chunk];
    if (chunk->state != TOW_CHUNK_CROSSING)
        return false;
    chunk->state = TOW_CHUNK_TAKEN;
    abort_bulk(chunk); /* A receiver that has stopped does not pull. */
    if (!chunk->has_bulk)
        finish(chunk);
    return true;
}
