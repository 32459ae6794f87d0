/* Sparse patches. For each element that has changed, a patch holds how many unchanged ones precede
 * it, in LEB128, and then its new bytes. */
#include "array/cursor.h"
#include "core/copy.h"
#include "core/list.h"
#include "core/status.h"

enum { GAP_BYTES_MAX = 10, MORE = 0x80 };

/* Sets a byte of `changed` to 1 for each element that differs, and to 0 for the others. */
#define COMPARER(bits)                                                                             \
    TOW_WIDE static void compare_##bits(char *restrict changed, const char *a, const char *b,      \
                                        size_t count)                                              \
    {                                                                                              \
        typedef uint##bits##_t element __attribute__((aligned(1), may_alias));                     \
        for (size_t i = 0; i < count; i++)                                                         \
            changed[i] = (char)(((const element *)a)[i] != ((const element *)b)[i]);               \
    }

COMPARER(8)
COMPARER(16)
COMPARER(32)
COMPARER(64)

static void (*const comparers[])(char *restrict, const char *, const char *, size_t) = {
    [1] = compare_8, [2] = compare_16, [4] = compare_32, [8] = compare_64};

typedef struct writer {
    uint8_t *data;
    size_t size, capacity, item_size;
    size_t next; /* The number of the element after the last one that was written. */
} writer;

static bool append(writer *patch, size_t number, const char *element)
{
    size_t gap = number - patch->next;
    for (; gap >= MORE && patch->size < patch->capacity; gap >>= 7)
        patch->data[patch->size++] = (uint8_t)(gap | MORE);
    if (patch->capacity - patch->size <= patch->item_size)
        return false;
    patch->data[patch->size++] = (uint8_t)gap;
    memcpy(patch->data + patch->size, element, patch->item_size);
    patch->size += patch->item_size;
    patch->next = number + 1;
    return true;
}

static bool append_changes(writer *patch, size_t first, const char *before, const char *after,
                           size_t count)
{
    char changed[TOW_ARRAY_BLOCK];
    comparers[patch->item_size](changed, before, after, count);
    for (char *at = changed; (at = memchr(at, 1, count - (size_t)(at - changed))); at++) {
        size_t i = (size_t)(at - changed);
        if (!append(patch, first + i, after + i * patch->item_size))
            return false;
    }
    return true;
}

tow_status tow_array_diff(const tow_array *before, const tow_array *after,
                          tow_element_format format, void *patch, size_t capacity, size_t *size)
{
    tow_cursor old, new;
    tow_array_block old_room, new_room;
    tow_status status = tow_array_check(before, format);
    if (status == TOW_OK)
        status = tow_array_check(after, format);
    if (status == TOW_OK)
        status = tow_array_check_pair(before, after);
    if (status != TOW_OK)
        return status;
    tow_cursor_init(&old, before);
    tow_cursor_init(&new, after);
    writer out = {patch, .capacity = capacity, .item_size = tow_cursor_size_as(&new, format)};
    for (size_t first = 0; new.left; first += TOW_ARRAY_BLOCK) {
        size_t count = TOW_MIN(new.left, TOW_ARRAY_BLOCK);
        if (!append_changes(&out, first, tow_cursor_read(&old, count, format, old_room.bytes),
                            tow_cursor_read(&new, count, format, new_room.bytes), count))
            return tow_fail(TOW_TRUNCATED,
                            "the patch needs more than %zu bytes: copy the whole array", capacity);
    }
    *size = out.size;
    return TOW_OK;
}

/* Returns where the gap ends, or NULL if it does not. */
static const uint8_t *read_gap(const uint8_t *at, const uint8_t *end, size_t *gap)
{
    *gap = 0;
    for (unsigned shift = 0; at < end && shift < 7 * GAP_BYTES_MAX; shift += 7) {
        *gap |= (size_t)(*at & (MORE - 1)) << shift;
        if (*at++ < MORE)
            return at;
    }
    return NULL;
}

tow_status tow_array_patch(const tow_array *array, const void *patch, size_t size)
{
    tow_cursor cursor;
    tow_status status = tow_array_check(array, array->format);
    if (status != TOW_OK || !size)
        return status;
    tow_cursor_init(&cursor, array);
    const uint8_t *at = patch, *end = at + size;
    for (size_t next = 0, gap; at < end; next += gap + 1, at += cursor.item_size) {
        at = read_gap(at, end, &gap);
        if (!at || gap >= cursor.left - next || (size_t)(end - at) < cursor.item_size)
            return tow_fail(TOW_INVALID, "the patch is damaged, or was made for another array");
        memcpy(tow_cursor_find(&cursor, next + gap), at, cursor.item_size);
    }
    return TOW_OK;
}
