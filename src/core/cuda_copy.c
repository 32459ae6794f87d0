/* The one copy that a program makes by itself, with no node. */
#include "core/gpu/gpu.h"

tow_status tow_cuda_copy(tow_buffer buffer, void *host, bool to_gpu)
{
    if (!buffer.size)
        return TOW_OK;
    if (buffer.memory != TOW_MEMORY_CUDA || !host)
        return tow_fail(TOW_INVALID, "the copy needs a buffer of CUDA memory, and a host address");
    tow_span span;
    tow_status status = tow_span_init(&span, &buffer, 1);
    if (status != TOW_OK)
        return status;
    status = tow_gpu_span_ready(&span);
    if (status == TOW_OK)
        status = tow_gpu_copy(&span, 0, host, span.size, to_gpu);
    tow_span_free(&span);
    return status;
}
