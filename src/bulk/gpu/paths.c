/* Which path the bytes of a GPU buffer can take to a peer. */
#include "bulk/gpu/paths.h"

tow_gpu_path tow_gpu_path_best(const tow_gpu_pipeline *pipeline, const tow_span *span)
{
    const tow_peer *peer = pipeline->peer;
    if (!tow_span_on_gpu(span) || span->mem_attrs->mixed ||
        !(peer->cm->config->transports & TOW_USE_CUDA))
        return TOW_STAGED;
    if (peer->link->direct)
        return pipeline->indirect ? TOW_STAGED : TOW_DIRECT;
    if (peer->peer_info.same_process)
        return TOW_SAME_PROCESS;
    /* A local peer maps more than the bytes that are meant for it, so it must be trusted. */
    return tow_link_has(peer->link, TOW_LINK_SAME_HOST) && peer->trusted ? TOW_IPC : TOW_STAGED;
}

void tow_gpu_path_warn(const tow_gpu_pipeline *pipeline)
{
    tow_log(pipeline->peer->engine, TOW_LOG_WARNING,
            "GPU buffers go to and from %s through host memory, which is slower: %s",
            pipeline->peer->peer_info.name, tow_last_error());
}

/* A card never gets a program's own GPU memory: nothing would tell UCX when that is freed, and
 * small pieces would each take a request. The copy on the GPU is far quicker than the network. */
bool tow_gpu_path_direct(tow_gpu_pipeline *pipeline, tow_chunk *chunk, int device)
{
    tow_peer *peer = pipeline->peer;
    if (tow_copier_take(device, TOW_COPIER_ON_GPU, &chunk->copier) == TOW_OK) {
        struct iovec place = {tow_copier_buffer(chunk->copier), TOW_COPIER_SIZE};
        if (peer->link->direct->reach(peer->link, place, &chunk->key))
            return true;
        tow_copier_give(chunk->copier);
        chunk->copier = NULL;
    }
    pipeline->indirect = true;
    tow_gpu_path_warn(pipeline);
    return false;
}
