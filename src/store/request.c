#include "store/request.h"

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HAS_EXPECTED = 1, HAS_VALUE = 2 };

typedef struct request_head {
    uint8_t version, opcode, present, unused;
    uint32_t key_size, expected_size, value_size;
    int64_t number;
} request_head;

typedef struct reply_head {
    uint8_t version, status, unused[6];
    int64_t number;
} reply_head;

_Static_assert(sizeof(request_head) == TOW_REQUEST_HEAD && sizeof(reply_head) == TOW_REPLY_HEAD,
               "the layouts have no padding");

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

void tow_store_request_encode(const tow_store_request *request, uint8_t head[TOW_REQUEST_HEAD],
                              tow_buffer parts[4])
{
    request_head wire = {.version = TOW_STORE_VERSION,
                         .opcode = (uint8_t)request->opcode,
                         .present = (request->expected.data ? HAS_EXPECTED : 0) |
                                    (request->value.data ? HAS_VALUE : 0),
                         .key_size = (uint32_t)strlen(request->key),
                         .expected_size = (uint32_t)request->expected.size,
                         .value_size = (uint32_t)request->value.size,
                         .number = request->number};
    memcpy(head, &wire, sizeof wire);
    parts[0] = tow_host_buffer(head, sizeof wire);
    parts[1] = tow_host_buffer(request->key, wire.key_size + 1);
    parts[2] = tow_host_buffer(request->expected.data, request->expected.size);
    parts[3] = tow_host_buffer(request->value.data, request->value.size);
}

void tow_reply_encode(tow_status status, int64_t number, uint8_t head[TOW_REPLY_HEAD])
{
    reply_head wire = {TOW_STORE_VERSION, (uint8_t)status, .number = number};
    memcpy(head, &wire, sizeof wire);
}

static tow_status malformed(void)
{
    return tow_fail(TOW_MISMATCH, "a message is not in the store's protocol. Check that a store is "
                                  "served at that address");
}

static tow_status read_head(tow_bytes message, void *head, size_t size)
{
    const uint8_t *bytes = message.data;
    if (message.size && bytes[0] != TOW_STORE_VERSION)
        return tow_fail(TOW_UNSUPPORTED,
                        "the other side speaks version %u of the store's protocol, and this side "
                        "%d. Install the same towline on both",
                        bytes[0], TOW_STORE_VERSION);
    if (message.size < size)
        return malformed();
    memcpy(head, bytes, size);
    return TOW_OK;
}

tow_status tow_store_request_decode(tow_bytes message, tow_store_request *request)
{
    request_head wire;
    tow_status status = read_head(message, &wire, sizeof wire);
    if (status != TOW_OK)
        return status;
    char *key = (char *)message.data + sizeof wire;
    if (wire.opcode < TOW_GET || wire.opcode > TOW_KEYS ||
        message.size != sizeof wire + wire.key_size + 1 + wire.expected_size + wire.value_size ||
        strnlen(key, (size_t)wire.key_size + 1) != wire.key_size)
        return malformed();
    *request = (tow_store_request){wire.opcode, key, .number = wire.number};
    char *expected = key + wire.key_size + 1;
    if (wire.present & HAS_EXPECTED)
        request->expected = (tow_bytes){expected, wire.expected_size};
    if (wire.present & HAS_VALUE)
        request->value = (tow_bytes){expected + wire.expected_size, wire.value_size};
    return tow_store_request_check(request);
}

tow_status tow_reply_decode(tow_bytes message, tow_store_reply *reply)
{
    reply_head wire;
    tow_status status = read_head(message, &wire, sizeof wire);
    if (status != TOW_OK)
        return status;
    tow_bytes rest = {(char *)message.data + sizeof wire, message.size - sizeof wire};
    if (wire.status == TOW_PENDING || wire.status > TOW_UNSUPPORTED)
        return malformed();
    if (wire.status != TOW_OK)
        return tow_fail(wire.status, "%.*s", (int)TOW_MIN(rest.size, TOW_TEXT_MAX),
                        (const char *)rest.data);
    *reply = (tow_store_reply){rest, wire.number};
    return TOW_OK;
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
