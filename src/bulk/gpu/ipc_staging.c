/* The staging buffers that we have offered to a peer, and those of the peer that we have mapped. */
#include "bulk/gpu/ipc_staging.h"
#include "bulk/gpu/paths.h"

static tow_status give_up_if_failed(tow_gpu_pipeline *pipeline, tow_status status)
{
    if (status == TOW_OK || status == TOW_PENDING || status == TOW_IMPORT_LATER)
        return status;
    if (!pipeline->ipc_staging_failed)
        tow_gpu_path_warn(pipeline);
    pipeline->ipc_staging_failed = true;
    return status;
}

tow_status tow_ipc_staging_offer(tow_gpu_pipeline *pipeline, int device, tow_ipc_staging **staging)
{
    TOW_LIST_EACH (entry, &pipeline->ipc_stagings) {
        *staging = TOW_CONTAINER_OF(entry, tow_ipc_staging, link);
        if ((*staging)->device == device)
            return give_up_if_failed(pipeline, tow_gpu_poll(&(*staging)->request));
    }
    if (pipeline->ipc_staging_failed)
        return TOW_UNSUPPORTED;
    tow_status status = tow_ipc_staging_take(device, staging);
    if (status == TOW_OK) {
        tow_list_append(&pipeline->ipc_stagings, &(*staging)->link);
        status = tow_gpu_poll(&(*staging)->request);
    }
    return give_up_if_failed(pipeline, status);
}

tow_status tow_ipc_staging_map(tow_gpu_pipeline *pipeline, int device, const void *exported,
                               char **data)
{
    tow_gpu_export theirs;
    tow_gpu_import *import;
    memcpy(&theirs, exported, sizeof theirs);
    if (pipeline->ipc_staging_failed || theirs.allocation.size < TOW_IPC_STAGING_SIZE)
        return TOW_UNSUPPORTED;
    tow_status status = tow_imports_get(pipeline, device, &theirs, &import);
    if (status != TOW_OK)
        return give_up_if_failed(pipeline, status);
    *data = import->data;
    tow_imports_put(pipeline, import);
    return *data ? TOW_OK : TOW_IMPORT_LATER;
}

void tow_ipc_staging_end(tow_gpu_pipeline *pipeline)
{
    for (tow_list *entry; (entry = tow_list_pop(&pipeline->ipc_stagings));)
        tow_ipc_staging_give(TOW_CONTAINER_OF(entry, tow_ipc_staging, link));
}
