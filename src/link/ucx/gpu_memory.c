/* The GPU memory that the cards reach: registering a region's, and finding it by address.
 *
 * UCX cannot learn that GPU memory was freed, so only memory that is known to stay is registered:
 * an open region's, and the buffers of direct.c. */
#include "link/rdma/ports.h"
#include "link/ucx/keys.h"

#include <search.h>

/* Slices that overlap are equal. */
static int compare(const void *first, const void *second)
{
    struct iovec a = ((const tow_ucx_slice *)first)->place,
                 b = ((const tow_ucx_slice *)second)->place;
    if ((uintptr_t)a.iov_base + a.iov_len <= (uintptr_t)b.iov_base)
        return -1;
    return (uintptr_t)b.iov_base + b.iov_len <= (uintptr_t)a.iov_base;
}

void tow_ucx_gpu_memory_add(tow_ucx_context *context, tow_ucx_slice *slice)
{
    tsearch(slice, &context->gpu_memory, compare);
}

const tow_ucx_slice *tow_ucx_gpu_memory_at(const tow_ucx_context *context, void *address)
{
    void *found = tfind(&(tow_ucx_slice){.place = {address, 1}}, &context->gpu_memory, compare);
    return found ? *(const tow_ucx_slice **)found : NULL;
}

void tow_ucx_gpu_memory_remove(tow_ucx_context *context, const tow_ucx_slice *slice)
{
    if (tow_ucx_gpu_memory_at(context, slice->place.iov_base) == slice)
        tdelete(slice, &context->gpu_memory, compare);
}

bool tow_ucx_may_register_gpu(const tow_ucx *ucx)
{
    return !tow_engine_inherited(ucx->engine) && tow_rdma_is_usable(ucx->config) &&
           tow_ucx_load(ucx->config) == TOW_OK && tow_ucx_knows_gpus();
}

/* If UCX cannot start, the first connection says why. */
static tow_ucx_registration *begin(tow_ucx *ucx, const tow_span *span, tow_ucx_memory memory)
{
    tow_ucx_context *context;
    tow_ucx_registration *made = NULL;
    tow_engine_lock(ucx->engine);
    if (!ucx->shut_down && tow_ucx_check_descriptors() == TOW_OK &&
        tow_ucx_context_get(ucx, &context) == TOW_OK)
        made = tow_ucx_registration_begin(context, span, memory);
    tow_engine_unlock(ucx->engine);
    return made;
}

/* Without the kernel's module no region can be registered, and the first transfer warns of that. */
static void report(tow_engine *engine, size_t size, ucs_status_t status)
{
    tow_log(engine, status == UCS_ERR_UNSUPPORTED ? TOW_LOG_DEBUG : TOW_LOG_WARNING,
            "a GPU region of %zu bytes cannot be registered for RDMA (%s), so this process serves "
            "its accesses. %s",
            size, tow_ucx_explain(status),
            status == UCS_ERR_EXCEEDS_LIMIT
                ? "Expose it in fewer pieces"
                : "Check that nvidia-peermem is loaded, and that the GPU's BAR1 has room for it "
                  "(`nvidia-smi -q`)");
}

tow_registration *tow_ucx_register_gpu(tow_ucx *ucx, const tow_span *span, bool takes_writes)
{
    /* Two threads that registered the same memory at once could get one key from UCX's cache. */
    static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;
    tow_ucx_registration *made =
        begin(ucx, span, takes_writes ? TOW_UCX_GPU : TOW_UCX_GPU_READ_ONLY);
    if (!made)
        return NULL;
    ucs_status_t status = UCS_OK;
    tow_ucx_clear_warning();
    pthread_mutex_lock(&registering);
    while (status == UCS_OK && made->done < span->size)
        status = tow_ucx_registration_extend(made, span);
    pthread_mutex_unlock(&registering);
    tow_engine_lock(ucx->engine);
    for (size_t i = 0; i < made->count; i++)
        tow_ucx_gpu_memory_add(made->context, &made->slices[i]);
    if (status != UCS_OK) {
        report(ucx->engine, span->size, status);
        tow_ucx_registration_unref(made);
    }
    tow_engine_unlock(ucx->engine);
    return status == UCS_OK ? &made->base : NULL;
}
