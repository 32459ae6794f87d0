/* What a store's server and its clients read from each other, and a directory from its store. */
#include "discovery/record.h"
#include "input.h"
#include "store/store.h"
#include "store/wire.h"

static tow_bytes encode(const tow_store_request *requests, size_t count)
{
    tow_bytes message;
    REQUIRE(tow_store_requests_encode(requests, count, &message) == TOW_OK);
    return message;
}

static void require_same_after_encoding(const tow_store_request *first, size_t count)
{
    tow_store_request *second;
    size_t decoded;
    tow_bytes again = encode(first, count);
    REQUIRE(tow_store_requests_decode(again, &second, &decoded) == TOW_OK && decoded == count);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(first[i].opcode == second[i].opcode && first[i].number == second[i].number);
        REQUIRE(!strcmp(first[i].key, second[i].key) &&
                tow_bytes_equal(first[i].value, second[i].value) &&
                tow_bytes_equal(first[i].expected, second[i].expected));
    }
    free(second);
    free(again.data);
}

/* The client reads the status and the replies that the server had. */
static void require_replies_arrive(tow_status status, const tow_store_request *requests,
                                   const tow_store_reply *sent, size_t count)
{
    tow_bytes message;
    tow_store_reply *received = calloc(count + 1, sizeof *received);
    REQUIRE(received && tow_store_replies_encode(status, sent, count, &message) == TOW_OK);
    REQUIRE(tow_store_replies_decode(message, requests, count, received) == status);
    for (size_t i = 0; i < count && status == TOW_OK; i++)
        REQUIRE(sent[i].number == received[i].number &&
                tow_bytes_equal(sent[i].bytes, received[i].bytes));
    tow_store_replies_clear(received, count);
    free(received);
    free(message.data);
}

static void require_obeyed(tow_store *store, const tow_store_request *request,
                           tow_store_reply *reply)
{
    tow_bytes value = {0};
    if (request->opcode == TOW_KEYS)
        REQUIRE(tow_listing_sort(&reply->bytes, request->key) == TOW_OK);
    if ((request->opcode == TOW_SET || request->opcode == TOW_SWAP) && reply->number &&
        (uint64_t)request->number > 3600 * TOW_SECOND) {
        tow_store_get(store, request->key, 0, &value);
        REQUIRE(tow_bytes_equal(value, request->value));
    }
    free(value.data);
}

/* Does with a call what the server does. */
static void try_call(tow_store *store, tow_bytes message)
{
    tow_store_request *requests;
    size_t count;
    if (tow_store_requests_decode(message, &requests, &count) != TOW_OK)
        return;
    require_same_after_encoding(requests, count);
    for (size_t i = 0; i < count; i++)
        if (requests[i].opcode == TOW_GET)
            requests[i].number = 0;
    tow_store_reply *replies = calloc(count + 1, sizeof *replies);
    REQUIRE(replies);
    tow_status status = tow_store_ask_many(store, requests, count, replies);
    require_replies_arrive(status, requests, replies, count);
    if (status == TOW_OK)
        require_obeyed(store, &requests[count - 1], &replies[count - 1]);
    tow_store_replies_clear(replies, count);
    free(replies);
    free(requests);
}

static tow_bytes take_value(input *in, char text[32])
{
    size_t size = choose(in, 32);
    take_bytes(in, text, size);
    return (tow_bytes){size == 31 ? NULL : text, size == 31 ? 0 : size};
}

/* Random bytes rarely get the sizes right, so this builds valid requests and spoils at most one
 * byte of each. */
static void try_conversation(tow_store *store, input in)
{
    static const char *const keys[] = {"", "a", "ab", "b"};
    while (in.left) {
        char texts[3][2][32];
        tow_store_request requests[3];
        size_t count = 1 + choose(&in, TOW_COUNT(requests));
        for (size_t i = 0; i < count; i++) {
            requests[i].opcode = TOW_GET + choose(&in, 5);
            requests[i].key = keys[choose(&in, TOW_COUNT(keys))];
            requests[i].number = (int64_t)(choose(&in, 2) ? take_number(&in) : TOW_NEVER);
            requests[i].expected = take_value(&in, texts[i][0]);
            requests[i].value = take_value(&in, texts[i][1]);
        }
        tow_bytes message = encode(requests, count);
        size_t wrong = choose(&in, 256);
        if (wrong && wrong < message.size)
            ((uint8_t *)message.data)[wrong] = (uint8_t)choose(&in, 256);
        try_call(store, message);
        free(message.data);
    }
}

static void try_replies(tow_bytes message, size_t count)
{
    static const tow_store_request requests[] = {
        {.opcode = TOW_KEYS}, {.opcode = TOW_GET}, {.opcode = TOW_ADD}};
    tow_store_reply replies[TOW_COUNT(requests)] = {0};
    tow_status status = tow_store_replies_decode(message, requests, count, replies);
    REQUIRE(status != TOW_PENDING && (status == TOW_OK || !strchr(tow_last_error(), '\n')));
    REQUIRE(!replies[2].bytes.data);
    if (status == TOW_OK && tow_listing_sort(&replies->bytes, "") == TOW_OK)
        for (const char *key = NULL, *last = NULL; (key = tow_listing_next(replies->bytes, key));
             last = key)
            REQUIRE(!last || strcmp(last, key) < 0);
    tow_store_replies_clear(replies, count);
}

static void try_record(tow_bytes bytes)
{
    tow_record first, second;
    tow_bytes again;
    if (tow_record_decode("name", bytes, &first) != TOW_OK)
        return;
    REQUIRE(tow_record_encode(&first, &again) == TOW_OK && again.size == bytes.size);
    REQUIRE(tow_record_decode("name", again, &second) == TOW_OK);
    REQUIRE(tow_record_incarnation(&first) == tow_record_incarnation(&second));
    REQUIRE(tow_bytes_equal(first.metadata, second.metadata) &&
            tow_bytes_equal(first.topology, second.topology));
    free(again.data);
}

/* No input would hit the address's checksum by chance. */
static void try_altered_record(input in)
{
    tow_record record = {1, TOW_SECOND, .topology = {"{}", 2}, .metadata = {"[1]", 3}};
    tow_bytes bytes;
    REQUIRE(tow_record_encode(&record, &bytes) == TOW_OK);
    for (unsigned count = choose(&in, 4); count; count--) {
        unsigned at = choose(&in, (unsigned)bytes.size);
        ((uint8_t *)bytes.data)[at] = (uint8_t)choose(&in, 256);
    }
    try_record(bytes);
    free(bytes.data);
}

/* Whatever a scope and a name hold, their keys give them back. */
static void try_keys(const char *text, size_t size)
{
    tow_key key;
    tow_key_parts parts;
    snprintf(key, sizeof key, TOW_DIRECTORY_ROOT "%s", text);
    if (tow_key_parse(key, &parts))
        REQUIRE(tow_member_name_check("name", parts.name) == TOW_OK);
    const char *name = text + TOW_MIN(strlen(text) + 1, size);
    if (tow_member_name_check("scope", text) != TOW_OK ||
        tow_member_name_check("name", name) != TOW_OK)
        return;
    REQUIRE(tow_key_parse(tow_key_of(text, TOW_MEMBER_KEYS, name, key), &parts) &&
            parts.kind == TOW_RECORD_KEY);
    REQUIRE(!strcmp(parts.scope, text) && !strcmp(parts.name, name));
    tow_key_kind kind = size % 2 ? TOW_JOINED_MARKER : TOW_UPDATED_MARKER;
    REQUIRE(tow_key_parse(tow_marker_key(text, kind, name, ~size, key), &parts) &&
            parts.kind == kind);
    REQUIRE(!strcmp(parts.scope, text) && !strcmp(parts.name, name) && parts.incarnation == ~size);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    tow_bytes whole = {(void *)bytes, size}, text;
    tow_store *store;
    REQUIRE(tow_memory_store_open(TOW_STORE_CAPACITY, &store) == TOW_OK &&
            tow_bytes_copy(whole, &text) == TOW_OK);
    try_call(store, whole);
    try_conversation(store, (input){bytes, size});
    try_replies(whole, 1);
    try_replies(whole, 3);
    try_record(whole);
    try_altered_record((input){bytes, size});
    try_keys(text.data, size);
    free(text.data);
    tow_store_release(store);
    return 0;
}
