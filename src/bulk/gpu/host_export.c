#include "bulk/gpu/host_export.h"

#include "link/shm/mapping.h"

_Static_assert(sizeof(tow_backing) <= sizeof(tow_gpu_handle), "a backing fits a handle");

bool tow_host_export_at(const void *address, tow_gpu_export *made)
{
    tow_host_mapping whole = tow_allocation_at(address, 1);
    if (!whole.size)
        return false;
    tow_backing backing = tow_backing_of(whole.data, 1);
    *made = (tow_gpu_export){.allocation = {(uintptr_t)whole.data, whole.size, backing.inode, 0},
                             .on_host = true};
    memcpy(made->handle.bytes, &backing, sizeof backing);
    return true;
}

bool tow_host_import_open(tow_link *link, tow_gpu_import *import)
{
    tow_backing backing;
    tow_mapping mapping;
    memcpy(&backing, import->theirs.handle.bytes, sizeof backing);
    if (import->theirs.allocation.block_id || !link->methods->map ||
        !link->methods->map(link, &backing, &mapping))
        return false;
    if (mapping.size != import->theirs.allocation.size) {
        tow_mapping_close(&mapping);
        return false;
    }
    import->mapping = mapping.data;
    return true;
}

/* Copies take the address that kernels have for it, as they take any GPU address. */
tow_status tow_host_import_poll(tow_gpu_import *import)
{
    tow_host_mapping mapping = {import->mapping, import->theirs.allocation.size, true};
    return import->data ? TOW_OK
                        : tow_host_mapping_register(mapping, import->device, &import->data);
}

void tow_host_import_free(tow_gpu_import *import)
{
    tow_mapping_close(
        &(tow_mapping){.data = import->mapping, .size = import->theirs.allocation.size});
    free(import);
}
