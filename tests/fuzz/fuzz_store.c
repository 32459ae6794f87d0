/* What a store's server and its clients read from each other, and a directory from its store. */
#include "discovery/record.h"
#include "input.h"
#include "store/store.h"

static tow_bytes join_parts(const tow_buffer *parts, size_t count)
{
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    char *data = malloc(size ? size : 1), *end = data;
    REQUIRE(data);
    for (size_t i = 0; i < count; i++)
        if (parts[i].size)
            end = mempcpy(end, parts[i].data, parts[i].size);
    return (tow_bytes){data, size};
}

static tow_bytes encode(const tow_store_request *request)
{
    uint8_t head[TOW_REQUEST_HEAD];
    tow_buffer parts[4];
    tow_store_request_encode(request, head, parts);
    return join_parts(parts, TOW_COUNT(parts));
}

/* A request that decodes reads back as the same, and a store that obeys it shows the result. */
static void try_request(tow_store *store, tow_bytes message)
{
    tow_store_request first, second;
    if (tow_store_request_decode(message, &first) != TOW_OK)
        return;
    tow_bytes again = encode(&first), value = {0};
    REQUIRE(tow_store_request_decode(again, &second) == TOW_OK);
    REQUIRE(first.opcode == second.opcode && first.number == second.number);
    REQUIRE(!strcmp(first.key, second.key) && tow_bytes_equal(first.value, second.value) &&
            tow_bytes_equal(first.expected, second.expected));
    free(again.data);
    if (first.opcode == TOW_GET)
        first.number = 0;
    tow_store_reply reply = {0};
    bool done = tow_store_ask(store, &first, &reply) == TOW_OK;
    if (done && first.opcode == TOW_KEYS)
        REQUIRE(tow_listing_sort(&reply.bytes, first.key) == TOW_OK);
    if (done && (first.opcode == TOW_SET || first.opcode == TOW_SWAP) && reply.number &&
        (uint64_t)first.number > 3600 * TOW_SECOND) {
        tow_store_get(store, first.key, 0, &value);
        REQUIRE(tow_bytes_equal(value, first.value));
    }
    free(value.data);
    free(reply.bytes.data);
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
        char texts[2][32];
        tow_store_request request = {.opcode = TOW_GET + choose(&in, 5)};
        request.key = keys[choose(&in, TOW_COUNT(keys))];
        request.number = (int64_t)(choose(&in, 2) ? take_number(&in) : TOW_NEVER);
        request.expected = take_value(&in, texts[0]);
        request.value = take_value(&in, texts[1]);
        tow_bytes message = encode(&request);
        size_t wrong = choose(&in, 256);
        if (wrong && wrong < message.size)
            ((uint8_t *)message.data)[wrong] = (uint8_t)choose(&in, 256);
        try_request(store, message);
        free(message.data);
    }
}

static void try_reply(tow_bytes message)
{
    tow_store_reply reply;
    tow_bytes listing;
    tow_status status = tow_reply_decode(message, &reply);
    REQUIRE(status != TOW_PENDING && (status == TOW_OK || !strchr(tow_last_error(), '\n')));
    if (status != TOW_OK || tow_bytes_copy(reply.bytes, &listing) != TOW_OK ||
        tow_listing_sort(&listing, "") != TOW_OK)
        return;
    for (const char *key = NULL, *last = NULL; (key = tow_listing_next(listing, key)); last = key)
        REQUIRE(!last || strcmp(last, key) < 0);
    free(listing.data);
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
    REQUIRE(tow_key_parse(tow_key_of(text, TOW_MEMBER_KEYS, name, key), &parts) && !parts.joined);
    REQUIRE(!strcmp(parts.scope, text) && !strcmp(parts.name, name));
    REQUIRE(tow_key_parse(tow_joined_key(text, name, ~size, key), &parts) && parts.joined);
    REQUIRE(!strcmp(parts.scope, text) && !strcmp(parts.name, name) && parts.incarnation == ~size);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    tow_bytes whole = {(void *)bytes, size}, text;
    tow_store *store;
    REQUIRE(tow_memory_store_open(TOW_STORE_CAPACITY, &store) == TOW_OK &&
            tow_bytes_copy(whole, &text) == TOW_OK);
    try_request(store, whole);
    try_conversation(store, (input){bytes, size});
    try_reply(whole);
    try_record(whole);
    try_altered_record((input){bytes, size});
    try_keys(text.data, size);
    free(text.data);
    tow_store_release(store);
    return 0;
}
