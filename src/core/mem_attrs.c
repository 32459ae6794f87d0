/* Spans whose pieces say which kind of memory they are in. Nothing here touches that memory. */
#include "core/list.h"
#include "core/span.h"
#include "core/status.h"

static bool reserve(tow_span *span, size_t capacity, int device)
{
    tow_piece *pieces = reallocarray(span->pieces, capacity, sizeof *pieces);
    if (!pieces)
        return false;
    span->pieces = pieces;
    tow_mem_attrs *mem_attrs =
        reallocarray(span->mem_attrs, 1, sizeof *mem_attrs + capacity * sizeof *mem_attrs->each);
    if (!mem_attrs)
        return false;
    if (!span->mem_attrs)
        *mem_attrs = (tow_mem_attrs){.device = device};
    span->mem_attrs = mem_attrs;
    return true;
}

/* Pieces that adjoin stay apart: they may be two allocations, which no one copy may span. */
static void add(tow_span *span, char *data, size_t size, tow_mem_attr attr)
{
    tow_mem_attrs *mem_attrs = span->mem_attrs;
    mem_attrs->each[span->count] = attr;
    span->pieces[span->count++] = (tow_piece){data, span->size, size};
    mem_attrs->mixed |= !attr.on_gpu;
    mem_attrs->interleaved |= !attr.on_gpu && mem_attrs->head < span->size;
    span->size += size;
    if (!attr.on_gpu)
        mem_attrs->head = span->size;
}

tow_status tow_mem_attrs_from_parts(tow_span *span, const tow_buffer *parts, size_t count)
{
    const tow_buffer *first = NULL;
    for (size_t i = 0; i < count; i++) {
        if (parts[i].memory == TOW_MEMORY_HOST || !parts[i].size)
            continue;
        if (first && parts[i].device != first->device)
            return tow_fail(TOW_UNSUPPORTED,
                            "the buffer has pieces on GPUs %d and %d: make one buffer for each GPU",
                            first->device, parts[i].device);
        first = &parts[i];
    }
    if (!first)
        return TOW_INVALID;
    *span = (tow_span){0};
    if (!reserve(span, count, first->device)) {
        tow_span_free(span);
        return tow_fail_memory();
    }
    for (size_t i = 0; i < count; i++) {
        bool on_gpu = parts[i].memory != TOW_MEMORY_HOST;
        if (parts[i].size)
            add(span, parts[i].data, parts[i].size,
                (tow_mem_attr){on_gpu ? parts[i].ready : NULL, on_gpu});
    }
    return TOW_OK;
}

bool tow_mem_attrs_append(tow_span *view, size_t *capacity, const tow_span *whole, size_t offset,
                          size_t size)
{
    const tow_mem_attrs *mem_attrs = whole->mem_attrs;
    for (size_t i = (size_t)(tow_span_piece_at(whole, offset) - whole->pieces); size; i++) {
        const tow_piece *piece = &whole->pieces[i];
        size_t skip = offset - piece->start, length = TOW_MIN(piece->size - skip, size);
        if (!*capacity)
            *view = (tow_span){0};
        if (view->count == *capacity) {
            *capacity = TOW_MAX(2 * *capacity, 16);
            if (!reserve(view, *capacity, mem_attrs->device))
                return false;
        }
        tow_mem_attr attr = mem_attrs->each[i];
        if (i < mem_attrs->awaited)
            attr.ready = NULL;
        add(view, piece->data + skip, length, attr);
        offset += length;
        size -= length;
    }
    return true;
}
