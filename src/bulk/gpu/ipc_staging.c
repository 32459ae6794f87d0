/* The staging buffers that we have offered to a peer, and those of the peer that we have mapped. */
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"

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

char *tow_ipc_staging_map(tow_gpu_pipeline *pipeline, int device, const void *exported)
{
    tow_gpu_export theirs;
    tow_gpu_import *import;
    memcpy(&theirs, exported, sizeof theirs);
    if (pipeline->ipc_staging_failed || theirs.allocation.size < TOW_IPC_STAGING_SIZE)
        return NULL;
    tow_status status = tow_imports_get(pipeline, device, &theirs, &import);
    if (status != TOW_OK)
        return status == TOW_PENDING ? NULL : give_up(pipeline);
    char *data = import->data;
    tow_imports_put(pipeline, import);
    return data;
}

void tow_ipc_staging_end(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->ipc_stagings));)
        tow_ipc_staging_give(TOW_CONTAINER_OF(entry, tow_ipc_staging, link));
}
