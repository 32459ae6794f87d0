/* The part of a store whose keys have one prefix. */
#include "store/store.h"

typedef struct part_store {
    tow_store store;
    tow_store *whole;
    size_t length;
    char prefix[];
} part_store;

static void strip(tow_bytes *listing, size_t length)
{
    char *start = listing->data, *to = start;
    for (const char *key = start; key < start + listing->size;) {
        size_t size = strlen(key) + 1;
        /* A key that equals the prefix is left out, since it would become empty. */
        if (size > length + 1)
            to = (char *)memmove(to, key + length, size - length) + size - length;
        key += size;
    }
    listing->size = (size_t)(to - start);
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    part_store *part = (part_store *)store;
    char key[2 * TOW_KEY_MAX + 1];
    stpcpy(stpcpy(key, part->prefix), request->key);
    tow_store_request longer = *request;
    longer.key = key;
    if (request->opcode != TOW_KEYS)
        return tow_store_ask(part->whole, &longer, reply);
    tow_status status = tow_store_keys(part->whole, key, &reply->bytes);
    if (status == TOW_OK)
        strip(&reply->bytes, part->length);
    return status;
}

static tow_status answer_many(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies)
{
    const part_store *part = (part_store *)store;
    size_t size = count * sizeof *requests;
    for (size_t i = 0; i < count; i++)
        size += part->length + strlen(requests[i].key) + 1;
    tow_store_request *longer = malloc(size + 1);
    if (!longer)
        return tow_fail_memory();
    char *end = (char *)(longer + count);
    for (size_t i = 0; i < count; i++) {
        longer[i] = requests[i];
        longer[i].key = end;
        end = stpcpy(stpcpy(end, part->prefix), requests[i].key) + 1;
    }
    tow_status status = tow_store_ask_many(part->whole, longer, count, replies);
    free(longer);
    return status;
}

static void destroy(tow_store *store)
{
    tow_store_release(((part_store *)store)->whole);
    free(store);
}

tow_status tow_store_prefixed(tow_store *store, const char *prefix, tow_store **part)
{
    static const tow_store_kind kind = {answer, NULL, destroy, answer_many};
    if (!prefix || strlen(prefix) >= TOW_KEY_MAX)
        return tow_fail(TOW_INVALID, "a prefix is a text of less than %d bytes", TOW_KEY_MAX);
    size_t length = strlen(prefix);
    part_store *made = malloc(sizeof *made + length + 1);
    if (!made)
        return tow_fail_memory();
    tow_store_init(&made->store, &kind, NULL);
    made->whole = tow_store_retain(store);
    made->length = length;
    memcpy(made->prefix, prefix, length + 1);
    *part = &made->store;
    return TOW_OK;
}
