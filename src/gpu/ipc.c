/* Exporting and importing allocations, with the driver's own calls.
 *
 * UCX could do it, but it changes the flags of the program's context as it does, which can deadlock
 * against a kernel launch on another thread. The driver counts how often a handle was opened, so
 * imports of one allocation do not disturb each other. */
#include "core/process.h"
#include "gpu/driver.h"

tow_status tow_gpu_export_at(int device, const void *address, tow_gpu_export *made)
{
    *made = (tow_gpu_export){.allocation = tow_gpu_exportable_at(address)};
    if (!made->allocation.size)
        return tow_fail(TOW_UNSUPPORTED, "CUDA cannot share its memory, which is a pool's, or a "
                                         "virtual mapping that allows no file descriptor");
    if (made->allocation.block_id)
        return TOW_OK;
    tow_gpu_visit visit = tow_gpu_enter(device);
    int result =
        tow_cuda.cuIpcGetMemHandle(&made->handle, (char *)(uintptr_t)made->allocation.start);
    tow_gpu_leave(visit);
    return tow_cuda_check(result, "share GPU memory");
}

static bool is_mapped(char *data, size_t size)
{
    char *start = NULL;
    size_t whole = 0;
    return !tow_cuda.cuMemGetAddressRange(&start, &whole, data) &&
           size <= whole - (size_t)(data - start);
}

static tow_status open_handle(tow_gpu_request *request)
{
    enum { ENABLE_PEER_ACCESS = 1, INVALID_VALUE = 1, ALREADY_MAPPED = 208 };
    tow_gpu_import *import = TOW_CONTAINER_OF(request, tow_gpu_import, opening);
    char *data = NULL;
    tow_gpu_visit visit = tow_gpu_enter(import->device);
    int result = tow_cuda.cuIpcOpenMemHandle(&data, import->theirs.handle, ENABLE_PEER_ACCESS);
    if (!result && !is_mapped(data, import->theirs.allocation.size)) {
        tow_cuda.cuIpcCloseMemHandle(data);
        result = INVALID_VALUE;
    }
    tow_gpu_leave(visit);
    import->mapping = result ? NULL : data;
    return result == ALREADY_MAPPED ? TOW_IMPORT_LATER
                                    : tow_cuda_check(result, "map its GPU memory");
}

void tow_gpu_import_open(tow_gpu_import *import)
{
    tow_gpu_submit(&import->opening, open_handle);
}

tow_status tow_gpu_import_poll(tow_gpu_import *import)
{
    tow_status status = tow_gpu_poll(&import->opening);
    if (status == TOW_OK)
        import->data = import->mapping;
    return status;
}

/* The imports form a ring with no head. */
static void *close_ring(void *member)
{
    for (tow_list *entry = member, *next; entry; entry = next) {
        tow_gpu_import *import = TOW_CONTAINER_OF(entry, tow_gpu_import, link);
        next = tow_list_empty(entry) ? NULL : entry->next;
        tow_list_remove(entry);
        tow_gpu_visit visit = tow_gpu_enter(import->device);
        if (import->mapping && import->theirs.allocation.block_id)
            tow_gpu_unmap_virtual(import);
        else if (import->mapping)
            tow_cuda.cuIpcCloseMemHandle(import->mapping);
        tow_gpu_leave(visit);
        free(import);
    }
    return NULL;
}

/* By the time that this runs, the imports that were being opened are open. */
static tow_status start_closing(tow_gpu_request *request)
{
    tow_run_aside(close_ring, &TOW_CONTAINER_OF(request, tow_gpu_import, closing)->link);
    return TOW_OK;
}

void tow_gpu_imports_close(tow_list *imports)
{
    if (tow_list_empty(imports))
        return;
    tow_list *member = imports->next;
    tow_list_remove(imports);
    tow_gpu_submit_detached(&TOW_CONTAINER_OF(member, tow_gpu_import, link)->closing,
                            start_closing);
}
