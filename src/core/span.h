/* A span is a buffer as the library sees it: one run of offsets over any number of pieces. */
#ifndef TOW_CORE_SPAN_H
#define TOW_CORE_SPAN_H

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <towline/base.h>

typedef struct tow_piece {
    char *data;
    size_t start, size; /* No piece is empty. */
} tow_piece;

typedef struct tow_mem_attr {
    void *ready; /* An event, or NULL. */
    bool on_gpu;
} tow_mem_attr;

typedef struct tow_span_request tow_span_request;

/* Where each piece of a span is, if any is on a GPU. Only gpu/ can read or write such a span.
 */
typedef struct tow_mem_attrs {
    int device;
    bool mixed;                /* Some piece is in host memory, */
    bool interleaved;          /* and follows one on the GPU. */
    size_t head;               /* The bytes up to the end of the last such piece. */
    size_t awaited;            /* The events of the pieces before this one have happened. */
    tow_span_request *request; /* NULL, or one that has ended by the time that the span is freed. */
    tow_mem_attr each[];
} tow_mem_attrs;

typedef struct tow_span {
    union {
        char *data;               /* Of a contiguous span of host memory, which has no `pieces`. */
        tow_mem_attrs *mem_attrs; /* Of one that has. */
    };
    size_t size;
    tow_piece *pieces;
    size_t count;
} tow_span;

static inline tow_span tow_span_of(const void *data, size_t size)
{
    return (tow_span){{(char *)data}, size, NULL, 1};
}

static inline bool tow_span_on_gpu(const tow_span *span)
{
    return span->pieces && span->mem_attrs;
}

/* How many bytes of host memory come before a span's GPU pieces, if no others follow; or else 0. */
static inline size_t tow_span_head(const tow_span *span)
{
    return tow_span_on_gpu(span) && !span->mem_attrs->interleaved ? span->mem_attrs->head : 0;
}

static inline tow_piece tow_span_piece(const tow_span *span, size_t index)
{
    return span->pieces ? span->pieces[index] : (tow_piece){span->data, 0, span->size};
}

/* Checks the pieces, and makes a span of them. The layers above use tow_span_init(). */
tow_status tow_span_from_parts(tow_span *span, const tow_buffer *parts, size_t count);

static inline void tow_span_free(tow_span *span)
{
    if (span->pieces) {
        free(span->pieces);
        if (span->mem_attrs)
            free(span->mem_attrs->request);
        free(span->mem_attrs);
    }
    *span = tow_span_of(NULL, 0);
}

/* Makes a span of another process's memory, from an unaligned array of iovecs. TOW_INVALID, unless
 * they add up to `total`. */
tow_status tow_span_from_wire(tow_span *span, const void *vectors, size_t bytes, size_t total);

/* Of a span that has `pieces`. */
const tow_piece *tow_span_piece_at(const tow_span *span, size_t offset);

/* Describes the bytes from `offset` on, in at most `capacity` iovecs, and returns their number.
 * `*size` says how many bytes are wanted, and is lowered to those that fit. */
size_t tow_span_slice(const tow_span *span, size_t offset, size_t *size, struct iovec *vectors,
                      size_t capacity);

/* Adds `size` bytes of `whole`, from `offset`, to the end of `view`. A view and its `*capacity`
 * begin as zeros. False if memory ran out. */
bool tow_span_append(tow_span *view, size_t *capacity, const tow_span *whole, size_t offset,
                     size_t size);

/* mem_attrs.c: tow_span_from_parts() and tow_span_append(), where a piece is on a GPU. */
tow_status tow_mem_attrs_from_parts(tow_span *span, const tow_buffer *parts, size_t count);
bool tow_mem_attrs_append(tow_span *view, size_t *capacity, const tow_span *whole, size_t offset,
                          size_t size);

static inline bool tow_span_on_gpu_at(const tow_span *span, size_t offset)
{
    return tow_span_on_gpu(span) &&
           span->mem_attrs->each[tow_span_piece_at(span, offset) - span->pieces].on_gpu;
}

void tow_span_copy_pieces(const tow_span *span, size_t offset, char *flat, size_t size,
                          bool into_span);

static inline void tow_span_read(const tow_span *span, size_t offset, void *to, size_t size)
{
    if (span->pieces)
        tow_span_copy_pieces(span, offset, to, size, false);
    else if (size)
        memcpy(to, span->data + offset, size);
}

static inline void tow_span_write(const tow_span *span, size_t offset, const void *from,
                                  size_t size)
{
    if (span->pieces)
        tow_span_copy_pieces(span, offset, (char *)from, size, true);
    else if (size)
        memcpy(span->data + offset, from, size);
}

#endif
