/* Which path the bytes of a GPU buffer can take to a peer. */
#include "bulk/gpu/paths.h"

/* A local peer maps more than the bytes that are meant for it, so it must be trusted. */
bool tow_gpu_path_maps(const tow_peer *peer)
{
    return peer->cm->config->transports & TOW_USE_CUDA && peer->trusted &&
           tow_link_has(peer->link, TOW_LINK_SAME_HOST) && !peer->peer_info.same_process;
}

tow_gpu_path tow_gpu_path_to_peer(const tow_gpu_pipeline *pipeline)
{
    const tow_peer *peer = pipeline->peer;
    if (!(peer->cm->config->transports & TOW_USE_CUDA))
        return TOW_STAGED;
    if (peer->link->direct)
        return pipeline->indirect ? TOW_STAGED : TOW_DIRECT;
    if (peer->peer_info.same_process)
        return TOW_SAME_PROCESS;
    return tow_gpu_path_maps(peer) ? TOW_IPC : TOW_STAGED;
}

tow_gpu_path tow_gpu_path_best(const tow_gpu_pipeline *pipeline, const tow_span *span)
{
    return tow_span_head(span) ? TOW_STAGED : tow_gpu_path_after_head(pipeline, span);
}

tow_gpu_path tow_gpu_path_after_head(const tow_gpu_pipeline *pipeline, const tow_span *span)
{
    return tow_span_on_gpu(span) && !span->mem_attrs->interleaved ? tow_gpu_path_to_peer(pipeline)
                                                                  : TOW_STAGED;
}

void tow_gpu_path_warn(const tow_gpu_pipeline *pipeline)
{
    tow_log(pipeline->peer->engine, TOW_LOG_WARNING,
            "GPU buffers go to and from %s through host memory, which is slower: %s",
            pipeline->peer->peer_info.name, tow_last_error());
}

/* A peer's copiers for GPUDirect on one GPU and in one direction: one for each chunk. */
typedef struct direct_copiers {
    tow_list link;
    int device;
    bool outbound, prepared;
    tow_copier *each[TOW_CHUNKS];
} direct_copiers;

static direct_copiers *copiers_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, direct_copiers, link);
}

static direct_copiers *find_copiers(const tow_gpu_pipeline *pipeline, int device, bool outbound)
{
    TOW_LIST_EACH (entry, &pipeline->direct_copiers)
        if (copiers_at(entry)->device == device && copiers_at(entry)->outbound == outbound)
            return copiers_at(entry);
    return NULL;
}

static tow_status prepare_copiers(tow_gpu_pipeline *pipeline, int device, bool outbound)
{
    direct_copiers *copiers = find_copiers(pipeline, device, outbound);
    if (!copiers) {
        copiers = malloc(sizeof *copiers);
        if (!copiers)
            return tow_fail_memory();
        *copiers = (direct_copiers){.device = device, .outbound = outbound};
        tow_list_append(&pipeline->direct_copiers, &copiers->link);
    }
    tow_status status = TOW_OK;
    for (int i = 0; i < TOW_CHUNKS && status == TOW_OK; i++) {
        if (copiers->each[i])
            continue;
        status = tow_copier_take(device, TOW_COPIER_ON_GPU, &copiers->each[i]);
        if (status == TOW_OK)
            tow_copier_start_empty(copiers->each[i]);
    }
    for (int i = 0; i < TOW_CHUNKS && status == TOW_OK && !copiers->prepared; i++)
        status = tow_copier_poll(copiers->each[i]);
    copiers->prepared = status == TOW_OK;
    return status;
}

void tow_gpu_path_give_up_direct(tow_gpu_pipeline *pipeline)
{
    pipeline->indirect = true;
    tow_gpu_path_warn(pipeline);
}

tow_status tow_gpu_path_ready(tow_gpu_pipeline *pipeline, const tow_transfer *transfer,
                              bool outbound)
{
    const tow_span *span = &transfer->span;
    if (!tow_span_on_gpu(span))
        return TOW_OK;
    if (transfer->path == TOW_DIRECT && !pipeline->indirect) {
        tow_status status = prepare_copiers(pipeline, span->mem_attrs->device, outbound);
        if (status == TOW_PENDING)
            return status;
        if (status != TOW_OK)
            tow_gpu_path_give_up_direct(pipeline);
    }
    return tow_gpu_span_ready(span);
}

/* Of a program's GPU memory, a card gets only regions: nothing would tell UCX when other memory is
 * freed. The copy on the GPU is far quicker than the network. */
bool tow_gpu_path_direct(tow_gpu_pipeline *pipeline, tow_chunk *chunk, int device)
{
    tow_link *link = pipeline->peer->link;
    tow_copier *copier = find_copiers(pipeline, device, chunk->outbound)->each[chunk->number];
    struct iovec place = {tow_copier_buffer(copier), TOW_COPIER_SIZE};
    if (link->direct->reach(link, place, &chunk->key))
        chunk->copier = copier;
    else
        tow_gpu_path_give_up_direct(pipeline);
    return chunk->copier;
}

bool tow_gpu_paths_let_go(tow_gpu_pipeline *pipeline)
{
    bool all = true;
    TOW_LIST_EACH (entry, &pipeline->direct_copiers)
        for (int i = 0; i < TOW_CHUNKS && copiers_at(entry)->each[i]; i++)
            all &= tow_copier_cancel(copiers_at(entry)->each[i]);
    return all;
}

void tow_gpu_paths_end(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->direct_copiers));) {
        for (int i = 0; i < TOW_CHUNKS && copiers_at(entry)->each[i]; i++)
            tow_copier_give(copiers_at(entry)->each[i]);
        free(copiers_at(entry));
    }
}
