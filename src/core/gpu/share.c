/* GPU memory of our own that a neighbour maps, with CUDA IPC.
 *
 * A program's memory is never shared itself: CUDA forbids freeing it while a neighbour has it
 * mapped, and much of it (pools, virtual mappings) has no such handle. For the first reason too, a
 * share is kept for reuse and never freed. */
#include "core/gpu/driver.h"
#include "core/process.h"

tow_status tow_gpu_share_take(int device, tow_gpu_share **share)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_shares);
    if (spare) {
        *share = TOW_OWNER(spare, tow_gpu_share, link);
        return TOW_OK;
    }
    tow_gpu_share *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_gpu_share){.device = device};
    tow_gpu_visit visit = tow_gpu_enter(device);
    int result = tow_cuda.cuMemAlloc(&made->data, TOW_SHARE_SIZE);
    if (!result) {
        result = tow_cuda.cuIpcGetMemHandle(&made->handle, made->data);
        if (result)
            tow_cuda.cuMemFree(made->data);
    }
    tow_gpu_leave(visit);
    if (result)
        free(made);
    else
        *share = made;
    return tow_cuda_check(result, "share GPU memory");
}

void tow_gpu_share_give(tow_gpu_share *share)
{
    tow_gpu_give_spare(&tow_gpus[share->device].spare_shares, &share->link);
}

tow_status tow_gpu_share_map(tow_gpu_share *share)
{
    enum { ENABLE_PEER_ACCESS = 1, INVALID_VALUE = 1 };
    char *data = NULL, *start = NULL;
    size_t size = 0;
    tow_gpu_visit visit = tow_gpu_enter(share->device);
    int result = tow_cuda.cuIpcOpenMemHandle(&data, share->handle, ENABLE_PEER_ACCESS);
    if (!result && (tow_cuda.cuMemGetAddressRange(&start, &size, data) ||
                    size - (size_t)(data - start) < TOW_SHARE_SIZE)) {
        tow_cuda.cuIpcCloseMemHandle(data);
        result = INVALID_VALUE;
    }
    tow_gpu_leave(visit);
    share->data = result ? NULL : data;
    return tow_cuda_check(result, "map its GPU memory");
}

static void *unmap(void *mapped)
{
    tow_gpu_share *share = mapped;
    tow_gpu_visit visit = tow_gpu_enter(share->device);
    tow_cuda.cuIpcCloseMemHandle(share->data);
    tow_gpu_leave(visit);
    free(share);
    return NULL;
}

void tow_gpu_share_unmap(tow_gpu_share *share)
{
    pthread_t thread;
    if (tow_thread_start(unmap, share, &thread) == TOW_OK)
        pthread_detach(thread);
    else
        unmap(share);
}
