/* Shared mappings of towline's own in host memory, which are registered with CUDA at their first
 * use with GPU memory. The GPU then reaches them with no staging. */
#ifndef TOW_GPU_HOST_MEMORY_H
#define TOW_GPU_HOST_MEMORY_H

#include <towline/base.h>

/* A whole mapping, as mmap() gave it. */
typedef struct tow_host_mapping {
    char *data;
    size_t size;
    bool read_only;
} tow_host_mapping;

static inline bool tow_host_mapping_has(const tow_host_mapping *mapping, const char *address)
{
    return (uintptr_t)address - (uintptr_t)mapping->data < mapping->size;
}

/* Has the GPU thread register it, once, and gives the address at which the kernels of an open GPU
 * reach it. TOW_PENDING until then. A refusal is remembered. */
tow_status tow_host_mapping_register(tow_host_mapping mapping, int device, char **for_kernel);

/* munmap() for a mapping that may be registered, in any process and under any lock. One that is
 * stays until the driver has let go of it, which this does not wait for. */
void tow_host_mapping_unmap(char *data, size_t size);

#endif
