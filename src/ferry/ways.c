/* Which way the bytes of a GPU buffer can take to a peer. */
#include "ferry/state.h"

tow_way tow_way_best(const tow_ferry *ferry, const tow_span *span)
{
    const tow_peer *peer = ferry->peer;
    if (!tow_span_on_gpu(span) || span->marks->mixed ||
        !(peer->roster->config->transports & TOW_USE_CUDA))
        return TOW_STAGED;
    if (peer->link->direct)
        return ferry->indirect ? TOW_STAGED : TOW_DIRECT;
    /* A neighbour maps more than the bytes that are meant for it, so it must be trusted. */
    bool neighbour = strcmp(peer->transports[0].name, "shm") == 0 && !peer->party.same_process;
    return neighbour && peer->trusted ? TOW_LENT : TOW_STAGED;
}

void tow_way_warn(const tow_ferry *ferry)
{
    tow_log(ferry->peer->engine, TOW_LOG_WARNING,
            "GPU buffers go to and from %s through host memory, which is slower: %s",
            ferry->peer->party.name, tow_last_error());
}

/* A card never gets a program's own GPU memory: nothing would tell UCX when that is freed, and
 * small pieces would each take a request. The copy on the GPU is far quicker than the network. */
bool tow_way_direct(tow_ferry *ferry, tow_chunk *chunk, int device)
{
    tow_peer *peer = ferry->peer;
    if (tow_copier_take(device, TOW_COPIER_ON_GPU, &chunk->copier) == TOW_OK) {
        struct iovec place = {tow_copier_buffer(chunk->copier), TOW_COPIER_SIZE};
        if (peer->link->direct->reach(peer->link, place, &chunk->key))
            return true;
        tow_copier_give(chunk->copier);
        chunk->copier = NULL;
    }
    ferry->indirect = true;
    tow_way_warn(ferry);
    return false;
}
