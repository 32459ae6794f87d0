/* GPU memory of our own that a local peer maps, with CUDA IPC.
 *
 * Some of a program's memory, such as a pool's, cannot be shared. A staging buffer is kept
 * for reuse and never freed, since a local peer may still have it mapped. */
#include "gpu/driver.h"

static tow_status allocate(tow_gpu_request *request)
{
    tow_ipc_staging *staging = TOW_CONTAINER_OF(request, tow_ipc_staging, request);
    tow_gpu_visit visit = tow_gpu_enter(staging->device);
    int result = tow_cuda.cuMemAlloc(&staging->data, TOW_IPC_STAGING_SIZE);
    tow_status status = result
                            ? tow_cuda_check(result, "share GPU memory")
                            : tow_gpu_export_at(staging->device, staging->data, &staging->exported);
    if (!result && status != TOW_OK)
        tow_cuda.cuMemFree(staging->data);
    tow_gpu_leave(visit);
    return status;
}

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_stagings);
    tow_ipc_staging *taken =
        spare ? TOW_CONTAINER_OF(spare, tow_ipc_staging, link) : malloc(sizeof *taken);
    if (!taken)
        return tow_fail_memory();
    if (!spare)
        *taken = (tow_ipc_staging){.device = device};
    tow_status status = tow_gpu_poll(&taken->request);
    if (!spare || (status != TOW_OK && status != TOW_PENDING))
        tow_gpu_submit(&taken->request, allocate);
    *staging = taken;
    return TOW_OK;
}

void tow_ipc_staging_give(tow_ipc_staging *staging)
{
    tow_gpu_give_spare(&tow_gpus[staging->device].spare_stagings, &staging->link);
}
