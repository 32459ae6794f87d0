/* Walks through a strided array in C order.
 *
 * A cursor's elements have 1, 2, 4 or 8 bytes. An array's element of another size counts as that
 * many elements of one byte. */
#ifndef TOW_ARRAY_CURSOR_H
#define TOW_ARRAY_CURSOR_H

#include "array/cast.h"

typedef struct tow_cursor {
    char *row; /* The start of the current run along the last dimension. */
    tow_element_format format;
    size_t item_size;
    size_t left; /* Elements. */
    size_t dims; /* At least 1. Dimensions that continue each other in memory are merged. */
    struct {
        size_t length, index;
        int64_t stride;
    } dim[TOW_ARRAY_DIMS_MAX + 1];
} tow_cursor;

/* Room for TOW_ARRAY_BLOCK elements. */
typedef struct tow_array_block {
    _Alignas(64) char bytes[TOW_ARRAY_BLOCK * sizeof(double)];
} tow_array_block;

/* These fail with TOW_INVALID. The first also checks that the array can be cast to `format`. */
tow_status tow_array_check(const tow_array *array, tow_element_format format);
tow_status tow_array_check_pair(const tow_array *first, const tow_array *second);

void tow_cursor_init(tow_cursor *cursor, const tow_array *array);

/* The size of the cursor's elements after a cast to `format`. */
static inline size_t tow_cursor_size_as(const tow_cursor *cursor, tow_element_format format)
{
    return format == cursor->format ? cursor->item_size : tow_format_size(format);
}

/* How many of the next elements are contiguous. */
size_t tow_cursor_contiguous(const tow_cursor *cursor);

/* Passes up to that many elements, and gives the first. */
char *tow_cursor_take(tow_cursor *cursor, size_t count);

/* Gives up to a block of elements, contiguous and in `format`: where they are, or else in `room`.
 */
const char *tow_cursor_read(tow_cursor *cursor, size_t count, tow_element_format format,
                            void *room);

void tow_cursor_write(tow_cursor *cursor, size_t count, const char *from);

/* Where the element of that number is, for a cursor that has not moved. */
static inline char *tow_cursor_find(const tow_cursor *cursor, size_t number)
{
    char *at = cursor->row;
    for (size_t d = cursor->dims - 1; d > 0; number /= cursor->dim[d--].length)
        at += (int64_t)(number % cursor->dim[d].length) * cursor->dim[d].stride;
    return at + (int64_t)number * cursor->dim[0].stride;
}

#endif
