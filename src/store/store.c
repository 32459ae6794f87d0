/* The public calls of every store, and the helpers with which they wait. */
#include "store/store.h"

#include "core/process.h"

#define LONGEST_PAUSE (50 * TOW_MS)

/* A store call that this thread is making. Calls nest, as when a prefixed store asks the store
 * behind it. */
typedef struct active_call {
    const tow_store *store;
    const struct active_call *outer;
} active_call;

static _Thread_local struct {
    const active_call *innermost;
    bool (*interrupted)(void *context);
    void *context;
} this_thread;

void tow_store_init(tow_store *store, const tow_store_kind *kind, const char *url)
{
    *store = (tow_store){kind, 1, false, tow_watch_forks(), url};
}

void tow_store_set_interrupt(bool (*interrupted)(void *context), void *context)
{
    this_thread.interrupted = interrupted;
    this_thread.context = context;
}

static tow_status check_open(const tow_store *store)
{
    if (store->generation != tow_generation)
        return tow_fail(TOW_CLOSED, "this store belongs to the process that forked this one: open "
                                    "it again here");
    return store->closed ? tow_fail(TOW_CLOSED, "this store was closed: open it again") : TOW_OK;
}

tow_status tow_store_stopped(void)
{
    if (this_thread.interrupted && this_thread.interrupted(this_thread.context))
        return tow_fail(TOW_CANCELLED, "the wait for the store was interrupted");
    for (const active_call *call = this_thread.innermost; call; call = call->outer)
        if (call->store->closed)
            return check_open(call->store);
    return TOW_OK;
}

tow_status tow_store_pause(uint64_t *pause, uint64_t deadline)
{
    uint64_t now = tow_now();
    *pause = tow_backoff(*pause, TOW_MS / 4, LONGEST_PAUSE);
    struct timespec time = tow_timespec(deadline > now ? TOW_MIN(*pause, deadline - now) : 0);
    nanosleep(&time, NULL);
    return tow_store_stopped();
}

tow_status tow_store_await(tow_op *op)
{
    tow_status status;
    while ((status = tow_op_wait_for(op, tow_to_seconds(TOW_STORE_SLICE))) == TOW_PENDING) {
        status = tow_store_stopped();
        if (status != TOW_OK)
            return status;
    }
    return status == TOW_OK ? status : tow_fail(status, "%s", tow_op_error(op));
}

tow_status tow_store_ask(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    tow_status status = tow_store_request_check(request);
    if (status == TOW_OK)
        status = check_open(store);
    if (status != TOW_OK)
        return status;
    active_call call = {store, this_thread.innermost};
    this_thread.innermost = &call;
    *reply = (tow_store_reply){0};
    status = store->kind->answer(store, request, reply);
    this_thread.innermost = call.outer;
    return status != TOW_OK && store->closed ? check_open(store) : status;
}

static tow_status check_batch_size(size_t size)
{
    if (size <= TOW_BATCH_BYTES_MAX)
        return TOW_OK;
    return tow_fail(TOW_LIMIT_EXCEEDED,
                    "the values add up to more than %zu MiB: use fewer keys at a time",
                    TOW_BATCH_BYTES_MAX >> 20);
}

tow_status tow_store_answer_each(tow_store *store, const tow_store_request *requests, size_t count,
                                 tow_store_reply *replies)
{
    tow_status status = TOW_OK;
    for (size_t i = 0, size = 0; i < count && status == TOW_OK; i++) {
        tow_store_reply reply = {0};
        status = store->kind->answer(store, &requests[i], &reply);
        if (status == TOW_OK)
            replies[i] = reply;
        if (status == TOW_OK || (status == TOW_NOT_FOUND && requests[i].opcode == TOW_GET))
            status = check_batch_size(size += replies[i].bytes.size);
    }
    return status;
}

tow_status tow_store_ask_many(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies)
{
    size_t asked = 0, answered = 0;
    tow_status status = check_open(store);
    for (size_t i = 0; i < count && status == TOW_OK; i++) {
        status = tow_store_request_check(&requests[i]);
        if (status == TOW_OK)
            status = check_batch_size(asked += requests[i].value.size);
    }
    if (status != TOW_OK || !count)
        return status;
    active_call call = {store, this_thread.innermost};
    this_thread.innermost = &call;
    status = (store->kind->answer_many ? store->kind->answer_many
                                       : tow_store_answer_each)(store, requests, count, replies);
    this_thread.innermost = call.outer;
    for (size_t i = 0; i < count && status == TOW_OK; i++)
        status = check_batch_size(answered += replies[i].bytes.size);
    return status != TOW_OK && store->closed ? check_open(store) : status;
}

static tow_status take_value(const tow_bytes *given, tow_bytes *value)
{
    if (given && given->size && !given->data)
        return tow_fail(TOW_INVALID, "the value has a size, but its data is NULL");
    if (given)
        *value = (tow_bytes){given->size ? given->data : "", given->size};
    return TOW_OK;
}

static tow_status make_write(tow_store_request *request, const tow_bytes *value, double ttl)
{
    if (!(ttl > 0))
        return tow_fail(TOW_INVALID, "the ttl is %g: give more than 0 seconds, or none", ttl);
    request->number = (int64_t)tow_from_seconds(ttl);
    return take_value(value, &request->value);
}

static tow_status write_key(tow_store *store, tow_store_request request, const tow_bytes *value,
                            double ttl, tow_store_reply *reply)
{
    tow_status status = make_write(&request, value, ttl);
    return status == TOW_OK ? tow_store_ask(store, &request, reply) : status;
}

/* Sets `keys` to `given`, or if that is NULL, gets them into `found`. */
static tow_status run_batch(tow_store *store, const char *const *keys, size_t count,
                            const tow_bytes *given, double ttl, tow_bytes *found)
{
    if (count > TOW_BATCH_KEYS_MAX)
        return tow_fail(TOW_LIMIT_EXCEEDED, "there are %zu keys: use at most %d at a time", count,
                        TOW_BATCH_KEYS_MAX);
    if (count && (!keys || (!given && !found)))
        return tow_fail(TOW_INVALID, "the keys or the values are NULL: give an array of each");
    tow_store_request *requests = calloc(count + 1, sizeof *requests);
    tow_store_reply *replies = requests ? calloc(count + 1, sizeof *replies) : NULL;
    if (!replies) {
        free(requests);
        return tow_fail_memory();
    }
    tow_status status = TOW_OK;
    for (size_t i = 0; i < count && status == TOW_OK; i++) {
        requests[i] = (tow_store_request){given ? TOW_SET : TOW_GET, .key = keys[i]};
        if (given)
            status = make_write(&requests[i], &given[i], ttl);
    }
    if (status == TOW_OK)
        status = tow_store_ask_many(store, requests, count, replies);
    if (status != TOW_OK || !found)
        tow_store_replies_clear(replies, count);
    else
        for (size_t i = 0; i < count; i++)
            found[i] = replies[i].bytes;
    free(replies);
    free(requests);
    return status;
}

tow_status tow_store_get_many(tow_store *store, const char *const *keys, size_t count,
                              tow_bytes *values)
{
    return run_batch(store, keys, count, NULL, 0, values);
}

tow_status tow_store_set_many(tow_store *store, const char *const *keys, const tow_bytes *values,
                              size_t count, double ttl)
{
    return run_batch(store, keys, count, values, ttl, NULL);
}

tow_status tow_store_set(tow_store *store, const char *key, tow_bytes value, double ttl)
{
    return write_key(store, (tow_store_request){TOW_SET, .key = key}, &value, ttl,
                     &(tow_store_reply){0});
}

tow_status tow_store_delete(tow_store *store, const char *key)
{
    return write_key(store, (tow_store_request){TOW_SET, .key = key}, NULL, TOW_FOREVER,
                     &(tow_store_reply){0});
}

tow_status tow_store_compare_set(tow_store *store, const char *key, const tow_bytes *expected,
                                 const tow_bytes *value, double ttl, bool *swapped)
{
    tow_store_request request = {TOW_SWAP, .key = key};
    tow_store_reply reply;
    tow_status status = take_value(expected, &request.expected);
    if (status == TOW_OK)
        status = write_key(store, request, value, ttl, &reply);
    if (status == TOW_OK)
        *swapped = reply.number != 0;
    return status;
}

tow_status tow_store_add(tow_store *store, const char *key, int64_t amount, int64_t *sum)
{
    tow_store_reply reply;
    tow_status status =
        tow_store_ask(store, &(tow_store_request){TOW_ADD, key, .number = amount}, &reply);
    if (status == TOW_OK)
        *sum = reply.number;
    return status;
}

static tow_status not_found(const char *key, double timeout)
{
    if (timeout > 0)
        return tow_fail(
            TOW_NOT_FOUND,
            "nobody set the key \"%.200s\" within %g s. Check that its writer uses this "
            "store, or allow more time",
            key, timeout);
    return tow_fail(TOW_NOT_FOUND, "the store has no key \"%.200s\". Give a timeout to wait for it",
                    key);
}

tow_status tow_store_get(tow_store *store, const char *key, double timeout, tow_bytes *value)
{
    if (!(timeout >= 0))
        return tow_fail(TOW_INVALID, "the timeout is %g: give seconds, 0 or more", timeout);
    uint64_t now = tow_now(), deadline = now + tow_from_seconds(timeout), pause = 0;
    for (;;) {
        uint64_t began = now, wait = TOW_MIN(deadline - now, TOW_SECOND);
        tow_store_reply reply;
        tow_status status = tow_store_ask(
            store, &(tow_store_request){TOW_GET, key, .number = (int64_t)wait}, &reply);
        if (status == TOW_OK)
            *value = reply.bytes;
        if (status != TOW_NOT_FOUND && !tow_store_away(status))
            return status;
        now = tow_now();
        if (now >= deadline)
            return status == TOW_NOT_FOUND ? not_found(key, timeout) : status;
        /* A store that does its own waiting is asked again at once. */
        if (now - began > LONGEST_PAUSE)
            pause = 0;
        status = tow_store_pause(&pause, deadline);
        if (status != TOW_OK)
            return status;
        now = tow_now();
        now = TOW_MIN(now, deadline);
    }
}

tow_status tow_store_keys(tow_store *store, const char *prefix, tow_bytes *keys)
{
    tow_store_request request = {TOW_KEYS, .key = prefix ? prefix : ""};
    tow_store_reply reply;
    tow_status status = tow_store_ask(store, &request, &reply);
    if (status == TOW_OK)
        status = tow_listing_sort(&reply.bytes, request.key);
    if (status == TOW_OK)
        *keys = reply.bytes;
    return status;
}

const char *tow_store_url(const tow_store *store)
{
    return store->url;
}

void tow_store_close(tow_store *store)
{
    if (store->generation == tow_generation && !atomic_exchange(&store->closed, true) &&
        store->kind->close)
        store->kind->close(store);
}

tow_store *tow_store_retain(tow_store *store)
{
    store->references++;
    return store;
}

void tow_store_release(tow_store *store)
{
    if (!store || store->generation != tow_generation || --store->references)
        return;
    char why[TOW_TEXT_MAX];
    tow_format(why, sizeof why, "%s", tow_last_error());
    tow_store_close(store);
    store->kind->destroy(store);
    tow_set_error("%s", why);
}
