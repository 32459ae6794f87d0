/* The staging buffers that we have offered to a peer, and those of the peer that we have mapped. */
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"

enum { MAPPINGS_MAX = 2 * TOW_GPUS_MAX };

static void *give_up(tow_gpu_pipeline *pipeline)
{
    pipeline->ipc_staging_failed = true;
    tow_gpu_path_warn(pipeline);
    return NULL;
}

const tow_ipc_staging *tow_ipc_staging_offer(tow_gpu_pipeline *pipeline, int device)
{
    TOW_LIST_EACH (entry, &pipeline->ipc_stagings)
        if (TOW_CONTAINER_OF(entry, tow_ipc_staging, link)->device == device)
            return TOW_CONTAINER_OF(entry, tow_ipc_staging, link);
    tow_ipc_staging *staging;
    if (pipeline->ipc_staging_failed)
        return NULL;
    if (tow_ipc_staging_take(device, &staging) != TOW_OK)
        return give_up(pipeline);
    tow_list_append(&pipeline->ipc_stagings, &staging->link);
    return staging;
}

char *tow_ipc_staging_map(tow_gpu_pipeline *pipeline, int device, const void *handle)
{
    tow_ipc_staging wanted = {.device = device};
    size_t count = 0;
    memcpy(&wanted.handle, handle, sizeof wanted.handle);
    TOW_LIST_EACH (entry, &pipeline->mappings) {
        const tow_ipc_staging *one = TOW_CONTAINER_OF(entry, tow_ipc_staging, link);
        if (one->device == device && !memcmp(&one->handle, &wanted.handle, sizeof wanted.handle))
            return one->data;
        count++;
    }
    tow_ipc_staging *made =
        count < MAPPINGS_MAX && !pipeline->ipc_staging_failed ? malloc(sizeof *made) : NULL;
    if (!made)
        return NULL;
    *made = wanted;
    if (tow_ipc_staging_import(made) != TOW_OK) {
        free(made);
        return give_up(pipeline);
    }
    tow_list_append(&pipeline->mappings, &made->link);
    return made->data;
}

void tow_ipc_staging_end(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->ipc_stagings));)
        tow_ipc_staging_give(TOW_CONTAINER_OF(entry, tow_ipc_staging, link));
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->mappings));)
        tow_ipc_staging_unmap(TOW_CONTAINER_OF(entry, tow_ipc_staging, link));
}
