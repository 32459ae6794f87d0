/* Spans that have GPU memory: opening their device, and asking whether they may be touched yet. */
#include "gpu/span.h"

#include "gpu/driver.h"

tow_status tow_span_open(tow_span *span, const tow_buffer *parts, size_t count)
{
    tow_status status = tow_span_from_parts(span, parts, count);
    if (status != TOW_OK || !tow_span_on_gpu(span))
        return status;
    status = tow_gpu_open(span->mem_attrs->device);
    if (status != TOW_OK)
        tow_span_free(span);
    return status;
}

/* An event that has happened is not asked about again, so its owner may then free it. */
tow_status tow_gpu_span_ready(const tow_span *span)
{
    tow_mem_attrs *mem_attrs = span->mem_attrs;
    for (void *happened = NULL; mem_attrs->awaited < span->count; mem_attrs->awaited++) {
        void *event = mem_attrs->each[mem_attrs->awaited].ready;
        if (!event || event == happened)
            continue;
        tow_gpu_visit visit = tow_gpu_enter(mem_attrs->device);
        int result = tow_cuda.cuEventQuery(event);
        tow_gpu_leave(visit);
        if (result)
            return result == TOW_CUDA_NOT_READY
                       ? TOW_PENDING
                       : tow_cuda_check(result, "wait for a GPU buffer's stream");
        happened = event;
    }
    return TOW_OK;
}
