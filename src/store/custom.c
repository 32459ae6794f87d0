/* A store made of a user's methods. */
#include "store/store.h"

typedef struct custom_store {
    tow_store store;
    tow_store_methods methods;
    void *context;
} custom_store;

static tow_status lacks(const char *method)
{
    return tow_fail(TOW_UNSUPPORTED, "this store has no %s: give it one, or use another store",
                    method);
}

static double seconds_of(const tow_store_request *request)
{
    uint64_t time = (uint64_t)request->number;
    return time == TOW_NEVER ? TOW_FOREVER : tow_to_seconds(time);
}

static tow_status swap(const custom_store *custom, const tow_store_request *request,
                       tow_store_reply *reply)
{
    bool swapped = false;
    tow_status status = custom->methods.compare_set(
        custom->context, request->key, request->expected.data ? &request->expected : NULL,
        request->value.data ? &request->value : NULL, seconds_of(request), &swapped);
    reply->number = swapped;
    return status;
}

static tow_status get(const custom_store *custom, const tow_store_request *request,
                      tow_bytes *value)
{
    tow_status status =
        custom->methods.get(custom->context, request->key, seconds_of(request), value);
    return status == TOW_OK && !value->data ? tow_bytes_copy((tow_bytes){0}, value) : status;
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    const custom_store *custom = (custom_store *)store;
    const tow_store_methods *methods = &custom->methods;
    void *context = custom->context;
    const char *key = request->key;
    switch (request->opcode) {
    case TOW_GET:
        return methods->get ? get(custom, request, &reply->bytes) : lacks("get");
    case TOW_SET:
        if (!request->value.data)
            return methods->remove ? methods->remove(context, key) : lacks("remove");
        return methods->set ? methods->set(context, key, request->value, seconds_of(request))
                            : lacks("set");
    case TOW_SWAP:
        return methods->compare_set ? swap(custom, request, reply) : lacks("compare_set");
    case TOW_ADD:
        return methods->add ? methods->add(context, key, request->number, &reply->number)
                            : lacks("add");
    default:
        return methods->keys ? methods->keys(context, key, &reply->bytes) : lacks("keys");
    }
}

/* The public calls make batches of gets alone, or of sets with one ttl. */
static tow_status answer_many(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies)
{
    const custom_store *custom = (custom_store *)store;
    bool getting = requests->opcode == TOW_GET;
    if (getting ? !custom->methods.get_many : !custom->methods.set_many)
        return tow_store_answer_each(store, requests, count, replies);
    tow_bytes *values = calloc(count, sizeof *values + sizeof(char *));
    if (!values)
        return tow_fail_memory();
    const char **keys = (const char **)(values + count);
    for (size_t i = 0; i < count; i++) {
        keys[i] = requests[i].key;
        values[i] = requests[i].value;
    }
    tow_status status = getting ? custom->methods.get_many(custom->context, keys, count, values)
                                : custom->methods.set_many(custom->context, keys, values, count,
                                                           seconds_of(requests));
    for (size_t i = 0; getting && i < count; i++)
        replies[i].bytes = values[i];
    free(values);
    return status;
}

static void close_custom(tow_store *store)
{
    const custom_store *custom = (custom_store *)store;
    if (custom->methods.close)
        custom->methods.close(custom->context);
}

static void destroy(tow_store *store)
{
    custom_store *custom = (custom_store *)store;
    if (custom->methods.destroy)
        custom->methods.destroy(custom->context);
    free(custom);
}

tow_status tow_store_create(const tow_store_methods *methods, void *context, tow_store **store)
{
    static const tow_store_kind kind = {answer, close_custom, destroy, answer_many};
    if (!methods || methods->size < offsetof(tow_store_methods, get_many))
        return tow_fail(TOW_INVALID, "the methods have no size: set it to the struct's");
    custom_store *made = calloc(1, sizeof *made);
    if (!made)
        return tow_fail_memory();
    tow_store_init(&made->store, &kind, NULL);
    memcpy(&made->methods, methods, TOW_MIN(methods->size, sizeof *methods));
    made->context = context;
    *store = &made->store;
    return TOW_OK;
}

tow_status tow_store_fail(tow_status status, const char *text)
{
    return tow_fail(status, "%s", text);
}
