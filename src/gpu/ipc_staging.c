/* GPU memory of our own that a local peer maps, with CUDA IPC.
 *
 * It carries what UCX cannot export: much of a program's memory (pools, virtual mappings) has no
 * IPC handle, and many builds of UCX have no CUDA. A staging buffer is kept for reuse and never
 * freed, since a local peer may still have it mapped. */
#include "core/process.h"
#include "gpu/driver.h"

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_shares);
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
    if (!result) {
        result = tow_cuda.cuIpcGetMemHandle(&made->handle, made->data);
        if (result)
            tow_cuda.cuMemFree(made->data);
    }
    tow_gpu_leave(visit);
    if (result)
        free(made);
    else
        *staging = made;
    return tow_cuda_check(result, "share GPU memory");
}

void tow_ipc_staging_give(tow_ipc_staging *staging)
{
    tow_gpu_give_spare(&tow_gpus[staging->device].spare_shares, &staging->link);
}

bool tow_gpu_has(char *data, size_t size)
{
    char *start = NULL;
    size_t whole = 0;
    return !tow_cuda.cuMemGetAddressRange(&start, &whole, data) &&
           size <= whole - (size_t)(data - start);
}

tow_status tow_ipc_staging_import(tow_ipc_staging *staging)
{
    enum { ENABLE_PEER_ACCESS = 1, INVALID_VALUE = 1 };
    char *data = NULL;
    tow_gpu_visit visit = tow_gpu_enter(staging->device);
    int result = tow_cuda.cuIpcOpenMemHandle(&data, staging->handle, ENABLE_PEER_ACCESS);
    if (!result && !tow_gpu_has(data, TOW_IPC_STAGING_SIZE)) {
        tow_cuda.cuIpcCloseMemHandle(data);
        result = INVALID_VALUE;
    }
    tow_gpu_leave(visit);
    staging->data = result ? NULL : data;
    return tow_cuda_check(result, "map its GPU memory");
}

static void *unmap(void *mapped)
{
    tow_ipc_staging *staging = mapped;
    tow_gpu_visit visit = tow_gpu_enter(staging->device);
    tow_cuda.cuIpcCloseMemHandle(staging->data);
    tow_gpu_leave(visit);
    free(staging);
    return NULL;
}

void tow_ipc_staging_unmap(tow_ipc_staging *staging)
{
    tow_run_aside(unmap, staging);
}
