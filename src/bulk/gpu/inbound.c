/* The receiving end of a transfer that the ferry takes across. */
#include "bulk/gpu/state.h"

/* A host buffer was given to the link, before we knew where the sender's is. */
static tow_transfer *take_from_link(tow_gpu_pipeline *pipeline, uint64_t id)
{
    tow_link *link = pipeline->peer->link;
    tow_transfer *transfer = tow_gpu_pipeline_find(&link->inbound, id);
    if (!transfer || transfer->started || transfer->layer == TOW_GPU_FRAMES ||
        !link->methods->drop(link, transfer))
        return NULL;
    tow_gpu_pipeline_enlist(&pipeline->expected, transfer);
    return transfer;
}

static bool accept_path(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *offer,
                        size_t size)
{
    tow_gpu_path best = tow_gpu_path_best(pipeline, &transfer->span);
    if (transfer->path < TOW_IPC_STAGED)
        return transfer->path == TOW_STAGED || best == TOW_DIRECT;
    if (best != TOW_IPC)
        return false;
    if (transfer->path == TOW_IPC)
        return tow_ipc_import(pipeline, transfer, offer, size);
    if (size == sizeof(tow_gpu_handle))
        transfer->remote.data =
            tow_ipc_staging_map(pipeline, transfer->span.mem_attrs->device, offer);
    return transfer->remote.data;
}

static bool on_begin(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *offer,
                     size_t size)
{
    tow_transfer *transfer = tow_gpu_pipeline_find(&pipeline->expected, frame->id);
    if (!transfer)
        transfer = take_from_link(pipeline, frame->id);
    if (!transfer || frame->tag >= TOW_GPU_PATHS)
        return false;
    transfer->path = (uint8_t)frame->tag;
    if (!accept_path(pipeline, transfer, offer, size)) {
        tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_REFUSE, .id = transfer->id});
        return true;
    }
    transfer->started = true;
    tow_list_move(&pipeline->unready, &transfer->link);
    return true;
}

static bool has_all(const tow_transfer *transfer)
{
    return transfer->done == transfer->size && !transfer->requests;
}

static void finish_if_copied(tow_gpu_pipeline *pipeline, tow_chunk *chunk)
{
    if (chunk->copier && !tow_gpu_pipeline_passes(pipeline, tow_copier_step(chunk->copier)))
        return;
    tow_transfer *whole = tow_chunk_complete(pipeline, chunk);
    tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_TAKEN, .arg = chunk->number});
    if (has_all(whole) && whole->path < TOW_IPC_STAGED)
        tow_gpu_pipeline_report_moved(pipeline, whole);
}

void tow_inbound_pump(tow_gpu_pipeline *pipeline)
{
    TOW_LIST_EACH (entry, &pipeline->unready) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (tow_span_on_gpu(&transfer->span) &&
            !tow_gpu_pipeline_passes(pipeline, tow_gpu_span_ready(&transfer->span)))
            continue;
        tow_list_move(&pipeline->receiving, entry);
        tow_gpu_pipeline_say(pipeline, (tow_frame){.kind = TOW_FRAME_READY, .id = transfer->id});
    }
    for (int i = 0; i < TOW_CHUNKS && tow_gpu_pipeline_usable(pipeline); i++)
        if (pipeline->in[i].whole && pipeline->in[i].state == TOW_CHUNK_COPYING)
            finish_if_copied(pipeline, &pipeline->in[i]);
}

/* The bytes of a transfer that was diverted meanwhile go nowhere. */
void tow_inbound_on_moved(tow_chunk *chunk)
{
    const tow_transfer *whole = chunk->whole;
    chunk->state = TOW_CHUNK_COPYING;
    if (chunk->copier && tow_span_on_gpu(&whole->span))
        tow_copier_start(chunk->copier, &whole->span, chunk->offset, &chunk->part.span, true);
}

static bool on_chunk(tow_gpu_pipeline *pipeline, tow_transfer *whole, const tow_frame *frame,
                     const void *payload, size_t payload_size)
{
    tow_link *link = pipeline->peer->link;
    tow_chunk *chunk = &pipeline->in[frame->arg];
    tow_gpu_path path = frame->kind - TOW_FRAME_CHUNK;
    uint64_t offset = frame->tag, size = frame->size;
    if (chunk->whole || size < (path == TOW_DIRECT ? TOW_DIRECT_MIN : 1) ||
        size > tow_chunk_most(path) || size > whole->size - whole->done ||
        offset > whole->size - size || (path != TOW_STAGED && path != whole->path))
        return false;
    if (!tow_chunk_cut(pipeline, chunk, whole, offset, size, path))
        return true;
    if (path == TOW_IPC && chunk->copier &&
        !tow_ipc_translate(pipeline, chunk, payload, payload_size))
        return false;
    if (path >= TOW_IPC_STAGED || (path == TOW_DIRECT && !chunk->copier)) {
        tow_inbound_on_moved(chunk);
        return true;
    }
    chunk->state = TOW_CHUNK_MOVING;
    if (path == TOW_DIRECT) {
        link->direct->fetch(link, &chunk->part, payload, payload_size);
        return true;
    }
    tow_buffer_descriptor descriptor;
    link->methods->expect(link, &chunk->part, &descriptor);
    tow_peer_signal(pipeline->peer, &(tow_frame){.kind = TOW_FRAME_TAKE, .arg = chunk->number},
                    descriptor.pieces, descriptor.count * sizeof *descriptor.pieces);
    return true;
}

bool tow_inbound_on_frame(tow_gpu_pipeline *pipeline, const tow_frame *frame, const void *payload,
                          size_t size)
{
    if (frame->kind == TOW_FRAME_BEGIN)
        return on_begin(pipeline, frame, payload, size);
    tow_transfer *whole = tow_gpu_pipeline_find(&pipeline->receiving, frame->id);
    if (whole && frame->kind >= TOW_FRAME_CHUNK)
        return on_chunk(pipeline, whole, frame, payload, size);
    if (!whole || frame->kind != TOW_FRAME_END || !has_all(whole))
        return false;
    tow_gpu_pipeline_report_moved(pipeline, whole);
    return true;
}
