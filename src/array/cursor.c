#include "array/cursor.h"

#include "core/list.h"
#include "core/status.h"

#include <string.h>

tow_status tow_array_check(const tow_array *array, tow_element_format format)
{
    if (array->dims > TOW_ARRAY_DIMS_MAX || (array->dims && !(array->shape && array->strides)))
        return tow_fail(TOW_INVALID, "an array needs a shape and strides of at most %d dimensions",
                        TOW_ARRAY_DIMS_MAX);
    if (array->format != TOW_FORMAT_OPAQUE && tow_format_size(array->format) != array->item_size)
        return tow_fail(TOW_INVALID, "format %d does not have elements of %zu bytes",
                        (int)array->format, array->item_size);
    if (format != array->format && !(tow_format_size(format) && tow_format_size(array->format)))
        return tow_fail(TOW_INVALID,
                        "format %d cannot be cast to format %d: both must be floating-point",
                        (int)array->format, (int)format);
    int64_t size = (int64_t)array->item_size;
    for (size_t d = 0; d < array->dims; d++)
        if (array->shape[d] < 0 || __builtin_mul_overflow(size, array->shape[d], &size))
            return tow_fail(TOW_INVALID, "dimension %zu of the array cannot have a length of %lld",
                            d, (long long)array->shape[d]);
    return TOW_OK;
}

tow_status tow_array_check_pair(const tow_array *first, const tow_array *second)
{
    bool same = first->dims == second->dims;
    for (size_t d = 0; same && d < first->dims; d++)
        same = first->shape[d] == second->shape[d];
    if (!same)
        return tow_fail(TOW_INVALID, "the two arrays have different shapes");
    if (first->format == second->format && first->item_size != second->item_size)
        return tow_fail(TOW_INVALID, "one array has elements of %zu bytes, and the other of %zu",
                        first->item_size, second->item_size);
    return TOW_OK;
}

static void add_dimension(tow_cursor *cursor, size_t length, int64_t stride)
{
    __auto_type last = &cursor->dim[cursor->dims - 1];
    cursor->left *= length;
    if (length == 1)
        return;
    if (last->length != 1 && last->stride != (int64_t)length * stride) {
        last = &cursor->dim[cursor->dims++];
        last->length = 1;
        last->index = 0;
    }
    last->length *= length;
    last->stride = stride;
}

void tow_cursor_init(tow_cursor *cursor, const tow_array *array)
{
    size_t size = array->item_size;
    bool usual = size == 1 || size == 2 || size == 4 || size == 8;
    cursor->row = array->data;
    cursor->format = array->format;
    cursor->item_size = usual ? size : 1;
    cursor->left = cursor->dims = cursor->dim[0].length = 1;
    cursor->dim[0].index = 0;
    cursor->dim[0].stride = (int64_t)cursor->item_size;
    for (size_t d = 0; d < array->dims; d++)
        add_dimension(cursor, (size_t)array->shape[d], array->strides[d]);
    add_dimension(cursor, size / cursor->item_size, 1);
}

static int64_t step_of(const tow_cursor *cursor)
{
    return cursor->dim[cursor->dims - 1].stride;
}

static size_t left_in_row(const tow_cursor *cursor)
{
    return cursor->dim[cursor->dims - 1].length - cursor->dim[cursor->dims - 1].index;
}

size_t tow_cursor_contiguous(const tow_cursor *cursor)
{
    return step_of(cursor) == (int64_t)cursor->item_size ? left_in_row(cursor) : 1;
}

/* Within this file, it also passes elements of one row that are not contiguous. */
char *tow_cursor_take(tow_cursor *cursor, size_t count)
{
    __auto_type dim = &cursor->dim[cursor->dims - 1];
    char *first = cursor->row + (int64_t)dim->index * dim->stride;
    cursor->left -= count;
    dim->index += count;
    if (dim->index < dim->length || !cursor->left)
        return first;
    dim->index = 0;
    for (dim--; ++dim->index == dim->length; dim--) {
        cursor->row -= (int64_t)(dim->length - 1) * dim->stride;
        dim->index = 0;
    }
    cursor->row += dim->stride;
    return first;
}

static inline void move_each(char *to, int64_t to_step, const char *from, int64_t from_step,
                             size_t count, size_t size)
{
    for (int64_t i = 0; i < (int64_t)count; i++)
        memcpy(to + i * to_step, from + i * from_step, size);
}

/* Each size gets a loop of its own, in which the memcpy is one instruction. */
static inline void move(char *to, int64_t to_step, const char *from, int64_t from_step,
                        size_t count, size_t size)
{
    if (to_step == from_step && to_step == (int64_t)size)
        memcpy(to, from, count * size);
    else if (size == 1)
        move_each(to, to_step, from, from_step, count, 1);
    else if (size == 2)
        move_each(to, to_step, from, from_step, count, 2);
    else if (size == 4)
        move_each(to, to_step, from, from_step, count, 4);
    else
        move_each(to, to_step, from, from_step, count, 8);
}

static const char *gather(tow_cursor *cursor, size_t count, char *room)
{
    size_t size = cursor->item_size;
    if (count <= tow_cursor_contiguous(cursor))
        return tow_cursor_take(cursor, count);
    for (size_t done = 0, run; done < count; done += run) {
        run = TOW_MIN(count - done, left_in_row(cursor));
        move(room + done * size, (int64_t)size, tow_cursor_take(cursor, run), step_of(cursor), run,
             size);
    }
    return room;
}

const char *tow_cursor_read(tow_cursor *cursor, size_t count, tow_element_format format, void *room)
{
    tow_array_block gathered;
    if (format == cursor->format)
        return gather(cursor, count, room);
    tow_cast(room, format, gather(cursor, count, gathered.bytes), cursor->format, count);
    return room;
}

void tow_cursor_write(tow_cursor *cursor, size_t count, const char *from)
{
    size_t size = cursor->item_size;
    for (size_t done = 0, run; done < count; done += run) {
        run = TOW_MIN(count - done, left_in_row(cursor));
        move(tow_cursor_take(cursor, run), step_of(cursor), from + done * size, (int64_t)size, run,
             size);
    }
}
