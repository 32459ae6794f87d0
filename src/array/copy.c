/* Copies between any two layouts. */
#include "core/copy.h"
#include "array/cursor.h"
#include "core/list.h"

#include <stdlib.h>

/* A destination of this size is unlikely to be read again while it would still be in the cache. */
enum { PAST_CACHE_BYTES = 256 << 10 };

/* A transpose goes in tiles that fit the nearest cache. Larger elements fill cache lines anyway. */
enum { TILE_BYTES = 16 << 10, TILED_ITEM_MAX = 64 };

static void copy_in_order(const tow_array *to_array, const tow_array *from_array)
{
    tow_cursor to, from;
    tow_array_block room;
    tow_cursor_init(&to, to_array);
    tow_cursor_init(&from, from_array);
    bool cast = to.format != from.format, large = to.left * to.item_size >= PAST_CACHE_BYTES;
    while (to.left) {
        size_t run = TOW_MIN(tow_cursor_contiguous(&to), tow_cursor_contiguous(&from));
        size_t count = TOW_MIN(to.left, TOW_ARRAY_BLOCK);
        if (!cast && run >= count) {
            (large ? tow_copy_large : tow_copy_bytes)(
                tow_cursor_take(&to, run), tow_cursor_take(&from, run), run * to.item_size);
        } else if (count <= tow_cursor_contiguous(&to)) {
            /* The elements are cast or gathered, so they are written to the room that is given. */
            tow_cursor_read(&from, count, to.format, tow_cursor_take(&to, count));
        } else {
            tow_cursor_write(&to, count, tow_cursor_read(&from, count, to.format, room.bytes));
        }
    }
    if (large)
        tow_copy_fence();
}

/* Two arrays with one shape, in the order in which the destination lies in memory. */
typedef struct array_pair {
    tow_array to, from;
    int64_t shape[TOW_ARRAY_DIMS_MAX];
    int64_t to_strides[TOW_ARRAY_DIMS_MAX], from_strides[TOW_ARRAY_DIMS_MAX];
} array_pair;

static void sort_dimensions(array_pair *pair, const tow_array *to, const tow_array *from)
{
    size_t dims = 0;
    for (size_t d = 0; d < to->dims; d++) {
        if (to->shape[d] == 1)
            continue;
        size_t at = dims++;
        for (; at && llabs(pair->to_strides[at - 1]) < llabs(to->strides[d]); at--) {
            pair->shape[at] = pair->shape[at - 1];
            pair->to_strides[at] = pair->to_strides[at - 1];
            pair->from_strides[at] = pair->from_strides[at - 1];
        }
        pair->shape[at] = to->shape[d];
        pair->to_strides[at] = to->strides[d];
        pair->from_strides[at] = from->strides[d];
    }
    pair->to = *to;
    pair->from = *from;
    pair->to.dims = pair->from.dims = dims;
    pair->to.shape = pair->from.shape = pair->shape;
    pair->to.strides = pair->to_strides;
    pair->from.strides = pair->from_strides;
}

static bool is_transpose(const array_pair *pair)
{
    for (size_t d = 0; d + 1 < pair->to.dims; d++)
        if (llabs(pair->from_strides[d]) < llabs(pair->from_strides[pair->to.dims - 1]))
            return true;
    return false;
}

/* The rows of a large matrix often compete for the same few places in the cache. So a tile is first
 * packed in the order in which its source lies, and is transposed from there. */
TOW_NOINLINE static void copy_tile(const array_pair *pair)
{
    _Alignas(64) char room[TILE_BYTES];
    int64_t strides[TOW_ARRAY_DIMS_MAX];
    array_pair packing;
    tow_array packed = pair->from;
    packed.data = room;
    packed.strides = strides;
    for (size_t d = 0; d < packed.dims; d++) {
        strides[d] = (int64_t)packed.item_size;
        for (size_t other = 0; other < packed.dims; other++) {
            int64_t wider = llabs(pair->from_strides[d]) - llabs(pair->from_strides[other]);
            strides[d] *= wider > 0 || (!wider && d < other) ? pair->shape[other] : 1;
        }
    }
    sort_dimensions(&packing, &packed, &pair->from);
    copy_in_order(&packing.to, &packing.from);
    copy_in_order(&pair->to, &packed);
}

/* Halves the longest dimension until a tile is left. */
static void copy_in_tiles(array_pair *pair)
{
    size_t longest = 0;
    int64_t count = 1;
    for (size_t d = 0; d < pair->to.dims; d++) {
        count *= pair->shape[d];
        longest = pair->shape[d] > pair->shape[longest] ? d : longest;
    }
    if ((size_t)count * pair->from.item_size <= TILE_BYTES) {
        copy_tile(pair);
        return;
    }
    char *to = pair->to.data, *from = pair->from.data;
    int64_t length = pair->shape[longest], half = length / 2;
    pair->shape[longest] = half;
    copy_in_tiles(pair);
    pair->shape[longest] = length - half;
    pair->to.data = to + half * pair->to_strides[longest];
    pair->from.data = from + half * pair->from_strides[longest];
    copy_in_tiles(pair);
    pair->shape[longest] = length;
    pair->to.data = to;
    pair->from.data = from;
}

tow_status tow_array_copy(const tow_array *to, const tow_array *from)
{
    array_pair pair;
    tow_status status = tow_array_check(to, to->format);
    if (status == TOW_OK)
        status = tow_array_check(from, to->format);
    if (status == TOW_OK)
        status = tow_array_check_pair(to, from);
    if (status != TOW_OK)
        return status;
    sort_dimensions(&pair, to, from);
    if (from->item_size <= TILED_ITEM_MAX && is_transpose(&pair))
        copy_in_tiles(&pair);
    else
        copy_in_order(&pair.to, &pair.from);
    return TOW_OK;
}
