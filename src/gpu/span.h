/* Making a span of a program's buffer, which may be on a GPU. */
#ifndef TOW_GPU_SPAN_H
#define TOW_GPU_SPAN_H

#include "core/span.h"

/* tow_span_from_parts(), which then opens the GPU that the span is on, if any. */
tow_status tow_span_open(tow_span *span, const tow_buffer *parts, size_t count);

/* Checks a user's buffer. The span is freed with tow_span_free(). */
static inline tow_status tow_span_init(tow_span *span, const tow_buffer *parts, size_t count)
{
    if (count != 1 || !parts || !parts->data || parts->memory != TOW_MEMORY_HOST ||
        parts->size > PTRDIFF_MAX)
        return tow_span_open(span, parts, count);
    *span = tow_span_of(parts->data, parts->size);
    return TOW_OK;
}

/* Stops the GPU thread's work on a span that is on a GPU, and returns whether that has ended. Until
 * then the span, its memory and its events must stay. */
bool tow_gpu_span_let_go(const tow_span *span);

/* Calls the driver. Does the work of tow_gpu_span_fetch() here and now, if the span is ready. */
void tow_gpu_span_prefetch(const tow_span *span);

#endif
