#include "core/span.h"

#include "core/list.h"
#include "core/status.h"

static void add_piece(tow_span *span, void *data, size_t size)
{
    if (!size)
        return;
    tow_piece *last = span->count ? &span->pieces[span->count - 1] : NULL;
    if (last && (uintptr_t)last->data + last->size == (uintptr_t)data)
        last->size += size;
    else
        span->pieces[span->count++] = (tow_piece){data, span->size, size};
    span->size += size;
}

static bool begin_pieces(tow_span *span, size_t count)
{
    *span = (tow_span){.pieces = malloc(TOW_MAX(count, 1) * sizeof(tow_piece))};
    return span->pieces;
}

static void end_pieces(tow_span *span)
{
    if (span->count > 1)
        return;
    tow_span flat = tow_span_of(span->count ? span->pieces->data : NULL, span->size);
    free(span->pieces);
    *span = flat;
}

static tow_status check_parts(const tow_buffer *parts, size_t count, bool *on_gpu)
{
    if (count > TOW_MAX_PARTS)
        return tow_fail(TOW_INVALID, "the buffer has %zu pieces, and the most is %zu: join some",
                        count, TOW_MAX_PARTS);
    if (count && !parts)
        return tow_fail(TOW_INVALID, "`parts` is NULL but `count` is %zu: pass the pieces", count);
    size_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if ((unsigned)parts[i].memory > TOW_MEMORY_CUDA)
            return tow_fail(TOW_INVALID, "piece %zu of the buffer is in no tow_memory", i);
        if (parts[i].size && !parts[i].data)
            return tow_fail(TOW_INVALID, "piece %zu of the buffer has a size but no address", i);
        if (parts[i].size > PTRDIFF_MAX - total)
            return tow_fail(TOW_INVALID, "the buffer is larger than any memory: check its sizes");
        total += parts[i].size;
        *on_gpu |= parts[i].memory == TOW_MEMORY_CUDA && parts[i].size;
    }
    return TOW_OK;
}

tow_status tow_span_from_parts(tow_span *span, const tow_buffer *parts, size_t count)
{
    bool on_gpu = false;
    tow_status status = check_parts(parts, count, &on_gpu);
    if (status != TOW_OK)
        return status;
    if (on_gpu)
        return tow_mem_attrs_from_parts(span, parts, count);
    if (!begin_pieces(span, count))
        return tow_fail_memory();
    for (size_t i = 0; i < count; i++)
        add_piece(span, parts[i].data, parts[i].size);
    end_pieces(span);
    return TOW_OK;
}

tow_status tow_span_from_wire(tow_span *span, const void *vectors, size_t bytes, size_t total)
{
    struct iovec vector;
    if (bytes % sizeof vector)
        return TOW_INVALID;
    if (!begin_pieces(span, bytes / sizeof vector))
        return TOW_NO_MEMORY;
    size_t at = 0;
    for (; at < bytes; at += sizeof vector) {
        memcpy(&vector, (const char *)vectors + at, sizeof vector);
        if (vector.iov_len > total - span->size)
            break;
        add_piece(span, vector.iov_base, vector.iov_len);
    }
    if (at < bytes || span->size != total) {
        tow_span_free(span);
        return TOW_INVALID;
    }
    end_pieces(span);
    return TOW_OK;
}

const tow_piece *tow_span_piece_at(const tow_span *span, size_t offset)
{
    size_t low = 0, high = span->count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (span->pieces[middle].start <= offset)
            low = middle;
        else
            high = middle;
    }
    return &span->pieces[low];
}

/* The address may be another process's, so this is no pointer arithmetic. */
static struct iovec vector_at(const char *data, size_t offset, size_t size)
{
    return (struct iovec){(void *)((uintptr_t)data + offset), size};
}

size_t tow_span_slice(const tow_span *span, size_t offset, size_t *size, struct iovec *vectors,
                      size_t capacity)
{
    if (!span->pieces) {
        *vectors = vector_at(span->data, offset, *size);
        return 1;
    }
    size_t count = 0, covered = 0;
    for (const tow_piece *piece = tow_span_piece_at(span, offset);
         covered < *size && count < capacity; piece++) {
        size_t skip = offset + covered - piece->start;
        vectors[count] = vector_at(piece->data, skip, TOW_MIN(piece->size - skip, *size - covered));
        covered += vectors[count++].iov_len;
    }
    *size = covered;
    return count;
}

static bool make_room(tow_span *view, size_t *capacity)
{
    if (view->pieces && view->count < *capacity)
        return true;
    size_t more = TOW_MAX(2 * *capacity, 64);
    tow_piece *pieces = reallocarray(view->pieces, more, sizeof *pieces);
    if (!pieces)
        return false;
    if (!view->pieces)
        *pieces = (tow_piece){view->data, 0, view->size};
    *view = (tow_span){{NULL}, view->size, pieces, view->count};
    *capacity = more;
    return true;
}

bool tow_span_append(tow_span *view, size_t *capacity, const tow_span *whole, size_t offset,
                     size_t size)
{
    if (tow_span_on_gpu(whole))
        return tow_mem_attrs_append(view, capacity, whole, offset, size);
    for (struct iovec piece; size; offset += piece.iov_len, size -= piece.iov_len) {
        tow_span_slice(whole, offset, &(size_t){size}, &piece, 1);
        if (!view->size)
            *view = tow_span_of(piece.iov_base, piece.iov_len);
        else if (make_room(view, capacity))
            add_piece(view, piece.iov_base, piece.iov_len);
        else
            return false;
    }
    return true;
}

void tow_span_copy_pieces(const tow_span *span, size_t offset, char *flat, size_t size,
                          bool into_span)
{
    for (const tow_piece *piece = tow_span_piece_at(span, offset); size; piece++) {
        size_t skip = offset - piece->start, length = TOW_MIN(piece->size - skip, size);
        if (into_span)
            memcpy(piece->data + skip, flat, length);
        else
            memcpy(flat, piece->data + skip, length);
        flat += length;
        offset += length;
        size -= length;
    }
}
