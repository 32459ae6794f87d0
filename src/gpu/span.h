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

#endif
