#include "store/request.h"

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

tow_status tow_store_request_check(const tow_store_request *request)
{
    if (!request->key || (!*request->key && request->opcode != TOW_KEYS))
        return tow_fail(TOW_INVALID, "the key is empty: give it at least one character");
    size_t length = strlen(request->key);
    if (length > TOW_KEY_MAX)
        return tow_fail(TOW_INVALID, "the key has %zu bytes, with its prefix: use at most %d",
                        length, TOW_KEY_MAX);
    size_t size = TOW_MAX(request->value.size, request->expected.size);
    if (size > TOW_VALUE_MAX)
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "the value has %zu bytes, and a store takes at most %zu MiB. Send it to a "
                        "peer instead",
                        size, TOW_VALUE_MAX >> 20);
    if (request->opcode != TOW_ADD && (uint64_t)request->number > TOW_NEVER)
        return tow_fail(TOW_INVALID, "the time is out of range");
    return TOW_OK;
}

/* Accepts a number only in the form that add() writes, as Redis does. */
static bool read_number(tow_bytes value, int64_t *number)
{
    char text[TOW_NUMBER_TEXT] = "", again[TOW_NUMBER_TEXT];
    if (value.size >= sizeof text)
        return false;
    memcpy(text, value.data, value.size);
    *number = strtoll(text, NULL, 10);
    int length = snprintf(again, sizeof again, "%" PRId64, *number);
    return tow_bytes_equal(value, (tow_bytes){again, (size_t)length});
}

static tow_status add(const tow_store_request *request, tow_entry current, tow_update *change,
                      int64_t *sum)
{
    int64_t before = 0;
    if (current.value.data && !read_number(current.value, &before))
        return tow_fail(TOW_INVALID,
                        "cannot add to \"%.200s\", whose value is not a 64-bit number in decimal. "
                        "Use another key",
                        request->key);
    if (__builtin_add_overflow(before, request->number, sum))
        return tow_fail(TOW_INVALID, "adding to \"%.200s\" would overflow 64 bits", request->key);
    int length = snprintf(change->digits, sizeof change->digits, "%" PRId64, *sum);
    change->entry.value = (tow_bytes){change->digits, (size_t)length};
    change->entry.expiry = current.value.data ? current.expiry : TOW_NEVER;
    return TOW_OK;
}

tow_status tow_store_request_apply(const tow_store_request *request, tow_entry current,
                                   uint64_t now, tow_update *change, tow_store_reply *reply)
{
    change->made = request->opcode != TOW_SWAP || tow_bytes_equal(current.value, request->expected);
    if (request->opcode == TOW_ADD)
        return add(request, current, change, &reply->number);
    change->entry =
        (tow_entry){request->value, TOW_MIN(now + (uint64_t)request->number, TOW_NEVER)};
    reply->number = change->made;
    return TOW_OK;
}

void tow_store_replies_clear(tow_store_reply *replies, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        free(replies[i].bytes.data);
        replies[i] = (tow_store_reply){0};
    }
}

tow_status tow_bytes_copy(tow_bytes bytes, tow_bytes *copy)
{
    char *data = malloc(bytes.size + 1);
    if (!data)
        return tow_fail_memory();
    if (bytes.size)
        memcpy(data, bytes.data, bytes.size);
    data[bytes.size] = 0;
    *copy = (tow_bytes){data, bytes.size};
    return TOW_OK;
}

bool tow_bytes_equal(tow_bytes a, tow_bytes b)
{
    if (!a.data || !b.data)
        return a.data == b.data;
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}
