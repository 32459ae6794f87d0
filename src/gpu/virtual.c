/* Sharing virtual mappings, such as torch's expandable_segments, which have no IPC handle.
 *
 * Each physical block behind one is exported as a file descriptor, and mapped by itself. */
#include "gpu/driver.h"

#include <unistd.h>

static tow_status fail_freed(void)
{
    return tow_fail(TOW_NOT_FOUND, "its memory has been freed");
}

static bool is_still_there(const tow_gpu_allocation *block)
{
    tow_gpu_allocation now = tow_gpu_exportable_at((void *)(uintptr_t)block->start);
    return block->block_id && !memcmp(&now, block, sizeof now);
}

/* The program may replace the block at any time. Ids are never used again, so if it is there after
 * the retain, it is the one that was retained. */
static tow_status export_fd(tow_gpu_request *request)
{
    tow_gpu_fd_export *fd_export = TOW_CONTAINER_OF(request, tow_gpu_fd_export, request);
    const tow_gpu_allocation *block = &fd_export->block;
    int *fd = &fd_export->fd;
    uint64_t handle;
    int device = tow_gpu_device_at((void *)(uintptr_t)block->start);
    if (device < 0 || device >= TOW_GPUS_MAX || !tow_gpus[device].open)
        return fail_freed();
    tow_gpu_visit visit = tow_gpu_enter(device);
    bool retained = !tow_cuda.cuMemRetainAllocationHandle(&handle, (void *)(uintptr_t)block->start);
    tow_status status =
        retained && is_still_there(block)
            ? tow_cuda_check(tow_cuda.cuMemExportToShareableHandle(fd, handle, TOW_CUDA_BY_FD, 0),
                             "share GPU memory")
            : fail_freed();
    if (retained)
        tow_cuda.cuMemRelease(handle);
    tow_gpu_leave(visit);
    return status;
}

void tow_gpu_export_fd(tow_gpu_fd_export *fd_export)
{
    tow_gpu_submit(&fd_export->request, export_fd);
}

/* Returns a CUresult. The mapping keeps the block alive, without its handle. */
static int map(uint64_t handle, size_t size, int device, char **data)
{
    enum { ON_DEVICE = 1, READ_AND_WRITE = 3 };
    tow_cuda_access access = {ON_DEVICE, device, READ_AND_WRITE};
    int result = tow_cuda.cuMemAddressReserve(data, size, 0, NULL, 0);
    if (result)
        return result;
    result = tow_cuda.cuMemMap(*data, size, 0, handle, 0);
    if (result)
        goto free_addresses;
    result = tow_cuda.cuMemSetAccess(*data, size, &access, 1);
    if (!result)
        return 0;
    tow_cuda.cuMemUnmap(*data, size);
free_addresses:
    tow_cuda.cuMemAddressFree(*data, size);
    return result;
}

static tow_status import_fd(tow_gpu_request *request)
{
    tow_gpu_import *import = TOW_CONTAINER_OF(request, tow_gpu_import, opening);
    uint64_t handle;
    char *data = NULL;
    tow_gpu_visit visit = tow_gpu_enter(import->device);
    int result = tow_cuda.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)import->fd,
                                                         TOW_CUDA_BY_FD);
    if (!result) {
        result = map(handle, import->theirs.allocation.size, import->device, &data);
        tow_cuda.cuMemRelease(handle);
    }
    tow_gpu_leave(visit);
    close(import->fd);
    import->mapping = result ? NULL : data;
    return tow_cuda_check(result, "map its GPU memory");
}

void tow_gpu_import_fd(tow_gpu_import *import, int fd)
{
    import->fd = fd;
    tow_gpu_submit(&import->opening, import_fd);
}

void tow_gpu_unmap_virtual(const tow_gpu_import *import)
{
    tow_cuda.cuMemUnmap(import->mapping, import->theirs.allocation.size);
    tow_cuda.cuMemAddressFree(import->mapping, import->theirs.allocation.size);
}
