/* GPU memory of our own that a local peer maps, with CUDA IPC.
 *
 * Some of a program's memory, such as a pool's, cannot be shared. A staging buffer is kept
 * for reuse and never freed, since a local peer may still have it mapped. */
#include "gpu/driver.h"

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_stagings);
    if (spare) {
        *staging = TOW_CONTAINER_OF(spare, tow_ipc_staging, link);
        return TOW_OK;
    }
    tow_ipc_staging *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_ipc_staging){.device = device};
    tow_gpu_visit visit = tow_gpu_enter(device);
    int result = tow_cuda.cuMemAlloc(&made->data, TOW_IPC_STAGING_SIZE);
    tow_status status = result ? tow_cuda_check(result, "share GPU memory")
                               : tow_gpu_export_at(device, made->data, &made->exported);
    if (!result && status != TOW_OK)
        tow_cuda.cuMemFree(made->data);
    tow_gpu_leave(visit);
    if (status == TOW_OK)
        *staging = made;
    else
        free(made);
    return status;
}

void tow_ipc_staging_give(tow_ipc_staging *staging)
{
    tow_gpu_give_spare(&tow_gpus[staging->device].spare_stagings, &staging->link);
}
