/* The receiving end of a transfer that has GPU memory at either end. */
#include "bulk/gpu/ipc.h"
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"
#include "bulk/gpu/same_process.h"
#include "bulk/gpu/state.h"
#include "bulk/gpu/tail.h"

/* A BEGIN that is not answered yet. Each transfer has one at most. */
typedef struct deferred_begin {
    tow_list link;
    uint64_t transfer;
    size_t size;
    char offer[];
} deferred_begin;

/* A host buffer was given to the link, before we knew where the sender's is. */
static tow_transfer *take_from_link(tow_gpu_pipeline *pipeline, uint64_t id)
{
    tow_link *link = pipeline->peer->link;
    tow_keyed *found = tow_index_find(&link->inbound, NULL, id);
    tow_transfer *transfer = found ? TOW_CONTAINER_OF(found, tow_transfer, by_id) : NULL;
    if (!transfer || transfer->started || transfer->host_only)
        return NULL;
    link->methods->stop(link, transfer); /* One that has not started is free at once. */
    transfer->stopped = false;
    transfer->on_gpu_path = true;
    tow_list_append(&pipeline->expected, &transfer->link);
    return transfer;
}

/* Whether a transfer that cannot be found may have stopped. */
static bool was_expected(const tow_gpu_pipeline *pipeline, uint64_t id)
{
    return id <= pipeline->peer->link->last_transfer_id;
}

/* Any status but TOW_OK and TOW_PENDING is a refusal. */
static tow_status accept_path(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *offer,
                              size_t size)
{
    tow_gpu_path path = transfer->path, best = tow_gpu_path_after_head(pipeline, &transfer->span);
    if (path == TOW_IPC && best == TOW_IPC)
        return tow_ipc_import(pipeline, transfer, offer, size);
    if (path == TOW_IPC_STAGED && best == TOW_IPC && size == sizeof(tow_gpu_export))
        return tow_ipc_staging_map(pipeline, transfer->span.mem_attrs->device, offer,
                                   &transfer->remote.data);
    bool suits = path == TOW_SAME_PROCESS
                     ? best == path && tow_same_process_suits(transfer, offer, size)
                     : path == TOW_STAGED || (path == TOW_DIRECT && best == path);
    return suits ? TOW_OK : TOW_UNSUPPORTED;
}

static void refuse(tow_gpu_pipeline *pipeline, const tow_transfer *transfer)
{
    tow_gpu_pipeline_say(pipeline,
                         (tow_frame){.refuse = {TOW_FRAME_REFUSE, .transfer = transfer->id}});
}

/* False if that has to wait for the GPU thread. */
static bool answer_begin(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *offer,
                         size_t size)
{
    tow_status status = accept_path(pipeline, transfer, offer, size);
    if (status == TOW_PENDING)
        return tow_gpu_pipeline_passes(pipeline, status);
    if (status == TOW_OK) {
        transfer->started = true;
        tow_list_move(&pipeline->unready, &transfer->link);
    } else {
        refuse(pipeline, transfer);
    }
    return true;
}

static deferred_begin *begin_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, deferred_begin, link);
}

static void defer_begin(tow_gpu_pipeline *pipeline, uint64_t id, const void *offer, size_t size)
{
    deferred_begin *made = malloc(sizeof *made + size);
    if (!made) {
        tow_link_break(pipeline->peer->link, TOW_OUT_OF_MEMORY_TEXT);
        return;
    }
    *made = (deferred_begin){.transfer = id, .size = size};
    memcpy(made->offer, offer, size);
    tow_list_append(&pipeline->deferred_begins, &made->link);
}

static void answer_deferred_begins(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->deferred_begins) {
        deferred_begin *begin = begin_at(entry);
        tow_transfer *transfer = tow_gpu_pipeline_find(&pipeline->expected, begin->transfer);
        if (transfer && !answer_begin(pipeline, transfer, begin->offer, begin->size))
            continue;
        tow_list_remove(entry);
        free(begin);
    }
}

void tow_inbound_end(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->deferred_begins));)
        free(begin_at(entry));
}

static bool on_begin(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *offer,
                     size_t size)
{
    tow_transfer *transfer = tow_gpu_pipeline_find(&pipeline->expected, frame->begin.transfer);
    if (!transfer)
        transfer = take_from_link(pipeline, frame->begin.transfer);
    if (!transfer)
        return was_expected(pipeline, frame->begin.transfer);
    if (frame->begin.path >= TOW_GPU_PATHS)
        return false;
    TOW_LIST_EACH (entry, &pipeline->deferred_begins)
        if (begin_at(entry)->transfer == transfer->id)
            return false;
    transfer->path = (uint8_t)frame->begin.path;
    if (tow_gpu_tail_begin(pipeline, transfer, frame))
        return true;
    if (transfer->path != TOW_STAGED && tow_span_head(&transfer->span) > frame->begin.head)
        refuse(pipeline, transfer);
    else if (!answer_begin(pipeline, transfer, offer, size))
        defer_begin(pipeline, transfer->id, offer, size);
    return true;
}

static bool has_all(const tow_transfer *transfer)
{
    return transfer->done == transfer->size && !transfer->requests;
}

static void say_taken(tow_gpu_pipeline *pipeline, uint32_t number)
{
    tow_gpu_pipeline_say(pipeline, (tow_frame){.gpu = {TOW_FRAME_TAKEN, .chunk = number}});
}

/* TOW_CANCELLED if either side has stopped. */
static tow_status status_of(const tow_chunk *chunk)
{
    if (chunk->path == TOW_SAME_PROCESS && !chunk->acquired)
        return TOW_CANCELLED;
    return chunk->copier ? tow_copier_poll(chunk->copier) : TOW_OK;
}

static void finish_if_copied(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    tow_status status = status_of(chunk);
    if (status == TOW_CANCELLED)
        chunk->whole->done -= chunk->part.size;
    else if (tow_gpu_pipeline_passes(pipeline, status))
        tow_chunk_count(chunk);
    else
        return;
    tow_same_process_release(chunk);
    say_taken(pipeline, chunk->number);
    tow_transfer *whole = tow_chunk_free(chunk);
    if (whole && has_all(whole) && whole->path < TOW_IPC_STAGED)
        tow_gpu_pipeline_release(whole);
}

/* A chunk with a copier has memory of its own, into which the link may go on writing. */
void tow_inbound_stop_chunk(tow_chunk *chunk)
{
    if (chunk->copier && !tow_copier_cancel(chunk->copier))
        return;
    tow_same_process_release(chunk);
    if (chunk->has_bulk && tow_bulk_abort(&chunk->bulk))
        chunk->has_bulk = false;
    if (chunk->copier || !chunk->has_bulk)
        tow_chunk_detach(chunk);
    if (chunk->has_bulk || (chunk->path == TOW_DIRECT && chunk->state == TOW_CHUNK_CROSSING))
        return;
    say_taken(chunk->pipeline, chunk->number);
    tow_chunk_free(chunk);
}

void tow_inbound_pump(tow_gpu_pipeline *pipeline)
{
    if (!tow_gpu_pipeline_usable(pipeline))
        return;
    tow_gpu_tails_pump(pipeline);
    answer_deferred_begins(pipeline);
    TOW_LIST_EACH (entry, &pipeline->unready) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (!tow_gpu_pipeline_passes(pipeline, tow_gpu_path_ready(pipeline, transfer, false)))
            continue;
        tow_list_move(&pipeline->receiving, entry);
        tow_gpu_pipeline_say(pipeline,
                             (tow_frame){.gpu = {TOW_FRAME_READY, .transfer = transfer->id}});
    }
    for (int i = 0; i < TOW_CHUNKS && tow_gpu_pipeline_usable(pipeline); i++)
        if (pipeline->in[i].state == TOW_CHUNK_COPYING)
            finish_if_copied(pipeline, &pipeline->in[i]);
}

static void copy_to_buffer(tow_chunk *chunk)
{
    chunk->state = TOW_CHUNK_COPYING;
    if (chunk->copier)
        tow_copier_start(chunk->copier, &chunk->whole->span, chunk->offset, &chunk->part.span,
                         true);
}

/* A chunk that its sender has abandoned does not count, so its transfer never completes. */
static void on_crossed(tow_chunk *chunk, bool arrived)
{
    tow_gpu_pipeline *pipeline = chunk->pipeline;
    if (tow_peer_state_of(pipeline->peer) >= TOW_PEER_ENDING)
        return;
    if (chunk->whole && !arrived)
        chunk->whole->done -= chunk->part.size;
    if (arrived && chunk->whole && !chunk->whole->stopped) {
        copy_to_buffer(chunk);
    } else {
        say_taken(pipeline, chunk->number);
        tow_chunk_free(chunk);
    }
    tow_gpu_pipeline_pump(pipeline);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    tow_chunk *chunk = TOW_CONTAINER_OF(bulk, tow_chunk, bulk);
    chunk->has_bulk = false;
    on_crossed(chunk, result == TOW_BULK_DONE);
}

static void on_fetched(tow_transfer *part)
{
    on_crossed(TOW_CONTAINER_OF(part, tow_chunk, part), true);
}

static bool on_chunk(tow_gpu_pipeline *pipeline, tow_transfer *whole, const tow_frame *frame,
                     const void *payload, size_t payload_size)
{
    static const tow_bulk_kind kind = {.ended = on_bulk_ended, .host_only = true};
    tow_link *link = pipeline->peer->link;
    tow_chunk *chunk = &pipeline->in[frame->chunk.number];
    tow_gpu_path path = frame->kind - TOW_FRAME_CHUNK;
    uint64_t offset = frame->chunk.offset, size = frame->chunk.size;
    if (size < (path == TOW_DIRECT ? TOW_DIRECT_MIN : 1) || size > tow_chunk_most(path) ||
        size > whole->size - whole->done || offset > whole->size - size ||
        (path != TOW_STAGED && (path != whole->path || offset < tow_span_head(&whole->span))))
        return false;
    if (!tow_chunk_cut(pipeline, chunk, whole, offset, size, path))
        return true;
    if (path == TOW_SAME_PROCESS)
        return tow_same_process_start(chunk, payload, payload_size);
    if (path == TOW_IPC && chunk->copier &&
        !tow_ipc_translate(pipeline, chunk, payload, payload_size))
        return false;
    if (path >= TOW_IPC_STAGED) {
        copy_to_buffer(chunk);
        return true;
    }
    chunk->state = TOW_CHUNK_CROSSING;
    if (path == TOW_DIRECT) {
        chunk->path = TOW_DIRECT;
        chunk->part.released = on_fetched;
        link->direct->fetch(link, &chunk->part, payload, payload_size);
        return true;
    }
    chunk->has_bulk = true;
    tow_bulk_pull(pipeline->peer, &chunk->bulk, tow_chunk_bulk_id(chunk), &kind);
    return true;
}

bool tow_inbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *payload,
                          size_t size)
{
    if (frame->kind == TOW_FRAME_BEGIN)
        return on_begin(pipeline, frame, payload, size);
    tow_transfer *whole = tow_gpu_pipeline_find(&pipeline->receiving, frame->gpu.transfer);
    bool is_chunk = frame->kind >= TOW_FRAME_CHUNK;
    if (is_chunk && pipeline->in[frame->gpu.chunk].state != TOW_CHUNK_FREE)
        return false;
    if (!whole && is_chunk)
        say_taken(pipeline, frame->gpu.chunk);
    if (!whole)
        return was_expected(pipeline, frame->gpu.transfer);
    if (is_chunk)
        return on_chunk(pipeline, whole, frame, payload, size);
    if (!has_all(whole))
        return false;
    tow_gpu_pipeline_release(whole);
    return true;
}
