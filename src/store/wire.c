#include "store/wire.h"

#include "core/list.h"
#include "core/status.h"

#include <stdlib.h>
#include <string.h>

enum { HAS_EXPECTED = 1, HAS_VALUE = 2 };

typedef struct request_head {
    uint32_t key_size, expected_size, value_size;
    uint8_t opcode, present, unused[2];
    int64_t number;
} request_head;

typedef struct reply_head {
    uint32_t size;
    uint8_t status, present, unused[2];
    int64_t number;
} reply_head;

_Static_assert(sizeof(request_head) == 24 && sizeof(reply_head) == 16, "there is no padding");

static char *put(char *end, const void *data, size_t size)
{
    return data ? mempcpy(end, data, size) : end;
}

/* Takes `size` bytes off the front of `rest`, or returns NULL if it has fewer. */
static char *take(tow_bytes *rest, size_t size)
{
    char *start = rest->data;
    if (!start || size > rest->size)
        return NULL;
    *rest = (tow_bytes){start + size, rest->size - size};
    return start;
}

static bool take_head(tow_bytes *rest, void *head, size_t size)
{
    const char *bytes = take(rest, size);
    if (bytes)
        memcpy(head, bytes, size);
    return bytes;
}

static tow_status malformed(void)
{
    return tow_fail(TOW_MISMATCH, "a call is not in the store's protocol. Check that a store is "
                                  "served at that address");
}

tow_status tow_store_requests_encode(const tow_store_request *requests, size_t count,
                                     tow_bytes *message)
{
    size_t size = 0;
    for (const tow_store_request *each = requests; each < requests + count; each++)
        size +=
            sizeof(request_head) + strlen(each->key) + 1 + each->expected.size + each->value.size;
    char *end = malloc(size + 1);
    if (!end)
        return tow_fail_memory();
    *message = (tow_bytes){end, size};
    for (const tow_store_request *each = requests; each < requests + count; each++) {
        request_head head = {.key_size = (uint32_t)strlen(each->key),
                             .expected_size = (uint32_t)each->expected.size,
                             .value_size = (uint32_t)each->value.size,
                             .opcode = (uint8_t)each->opcode,
                             .present = (each->expected.data ? HAS_EXPECTED : 0) |
                                        (each->value.data ? HAS_VALUE : 0),
                             .number = each->number};
        end = put(put(end, &head, sizeof head), each->key, head.key_size + 1);
        end = put(end, each->expected.data, each->expected.size);
        end = put(end, each->value.data, each->value.size);
    }
    return TOW_OK;
}

static bool take_request(tow_bytes *rest, tow_store_request *request)
{
    request_head head;
    if (!take_head(rest, &head, sizeof head) || head.opcode < TOW_GET || head.opcode > TOW_KEYS)
        return false;
    size_t key_size = (size_t)head.key_size + 1;
    char *key = take(rest, key_size + head.expected_size + head.value_size);
    if (!key || strnlen(key, key_size) != head.key_size)
        return false;
    *request = (tow_store_request){head.opcode, key, .number = head.number};
    if (head.present & HAS_EXPECTED)
        request->expected = (tow_bytes){key + key_size, head.expected_size};
    if (head.present & HAS_VALUE)
        request->value = (tow_bytes){key + key_size + head.expected_size, head.value_size};
    return true;
}

tow_status tow_store_requests_decode(tow_bytes message, tow_store_request **requests, size_t *count)
{
    size_t found = 0;
    for (tow_bytes rest = message; rest.size || !found; found++)
        if (found == TOW_BATCH_KEYS_MAX ||
            !take_request(&rest, &(tow_store_request){.opcode = TOW_GET}))
            return malformed();
    *requests = calloc(found, sizeof **requests);
    if (!*requests)
        return tow_fail_memory();
    for (size_t i = 0; i < found; i++)
        take_request(&message, &(*requests)[i]);
    *count = found;
    return TOW_OK;
}

tow_status tow_store_replies_encode(tow_status status, const tow_store_reply *replies, size_t count,
                                    tow_bytes *message)
{
    tow_store_reply failure = {{(char *)tow_last_error(), strlen(tow_last_error())}, 0};
    if (status != TOW_OK) {
        replies = &failure;
        count = 1;
    }
    size_t size = count * sizeof(reply_head);
    for (size_t i = 0; i < count; i++)
        size += replies[i].bytes.size;
    char *end = malloc(size + 1);
    if (!end)
        return tow_fail_memory();
    *message = (tow_bytes){end, size};
    for (size_t i = 0; i < count; i++) {
        tow_bytes bytes = replies[i].bytes;
        reply_head head = {(uint32_t)bytes.size, (uint8_t)status, bytes.data != NULL,
                           .number = replies[i].number};
        end = put(put(end, &head, sizeof head), bytes.data, bytes.size);
    }
    return TOW_OK;
}

static tow_status take_reply(tow_bytes *rest, tow_store_opcode opcode, tow_store_reply *reply)
{
    reply_head head;
    char *bytes = take_head(rest, &head, sizeof head) ? take(rest, head.size) : NULL;
    if (!bytes || head.status == TOW_PENDING || head.status > TOW_UNSUPPORTED)
        return malformed();
    if (head.status != TOW_OK)
        return tow_fail(head.status, "%.*s", (int)TOW_MIN(head.size, TOW_TEXT_MAX), bytes);
    reply->number = head.number;
    if (!head.present)
        return TOW_OK;
    return tow_store_opcode_reads(opcode)
               ? tow_bytes_copy((tow_bytes){bytes, head.size}, &reply->bytes)
               : malformed();
}

tow_status tow_store_replies_decode(tow_bytes message, const tow_store_request *requests,
                                    size_t count, tow_store_reply *replies)
{
    tow_status status = TOW_OK;
    for (size_t i = 0; i < count && status == TOW_OK; i++)
        status = take_reply(&message, requests[i].opcode, &replies[i]);
    return status == TOW_OK && message.size ? malformed() : status;
}
