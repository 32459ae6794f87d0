/* What a network card may do with a program's GPU memory. */
#include "gpu/driver.h"

/* Managed memory is left out: the kernel might pin its pages on the host, and the GPU then moves
 * on without them. */
static bool can_be_pinned(const void *address)
{
    enum { MEMORY_TYPE = 2, IS_MANAGED = 8, IS_GPU_DIRECT_RDMA_CAPABLE = 15, DEVICE_MEMORY = 2 };
    unsigned type = 0, managed = 0, capable = 0;
    int attributes[] = {MEMORY_TYPE, IS_MANAGED, IS_GPU_DIRECT_RDMA_CAPABLE};
    void *answers[] = {&type, &managed, &capable};
    return !tow_cuda.cuPointerGetAttributes(TOW_COUNT(attributes), attributes, answers, address) &&
           type == DEVICE_MEMORY && !managed && capable;
}

/* Another GPU would need cuFlushGPUDirectRDMAWrites(), which nobody calls after a one-sided
 * write. */
static bool orders_writes(int device)
{
    enum { GPU_DIRECT_RDMA_WRITES_ORDERING = 118, GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100 };
    int handle, ordering = 0;
    return !tow_cuda.cuDeviceGet(&handle, device) &&
           !tow_cuda.cuDeviceGetAttribute(&ordering, GPU_DIRECT_RDMA_WRITES_ORDERING, handle) &&
           ordering >= GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

tow_card_access tow_gpu_card_access(const tow_span *span)
{
    for (size_t i = 0; i < span->count; i++)
        if (!can_be_pinned(span->pieces[i].data))
            return TOW_CARD_NO_ACCESS;
    return orders_writes(span->mem_attrs->device) ? TOW_CARD_READS_AND_WRITES : TOW_CARD_READS;
}
