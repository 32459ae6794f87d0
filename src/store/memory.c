#include "store/memory.h"

#include <pthread.h>
#include <search.h>

/* A key and its value. `key` comes first, so that compare() takes both an item and a pointer to a
 * key. */
typedef struct item {
    const char *key;
    tow_list link;
    tow_entry entry;
    char bytes[];
} item;

typedef struct memory_store {
    tow_store store;
    pthread_mutex_t mutex;
    void *tree;
    tow_list items;
    size_t count, cost, capacity;
    size_t writes;     /* Since the last sweep. */
    uint64_t earliest; /* No item expires before this time. */
    tow_index waiters; /* By the hash of their key. */
    size_t waiter_count;
} memory_store;

typedef struct sleeper {
    tow_waiter waiter;
    pthread_cond_t woken;
} sleeper;

static int compare(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* If two keys have the same hash, a waiter is woken early and waits again. */
static uint64_t hash_of(const char *key)
{
    return tow_hash(key, strlen(key));
}

static size_t cost_of(const char *key, tow_bytes value)
{
    return TOW_KEY_COST + strlen(key) + value.size;
}

static void free_item(memory_store *memory, item *old)
{
    tow_list_remove(&old->link);
    memory->count--;
    memory->cost -= cost_of(old->key, old->entry.value);
    free(old);
}

static void remove_item(memory_store *memory, item *old)
{
    tdelete(old, &memory->tree, compare);
    free_item(memory, old);
}

static item *find(memory_store *memory, const char *key, uint64_t now)
{
    item **found = (item **)tfind((const void *)&key, &memory->tree, compare);
    if (found && (*found)->entry.expiry > now)
        return *found;
    if (found)
        remove_item(memory, *found);
    return NULL;
}

static void sweep(memory_store *memory, uint64_t now)
{
    if (now < memory->earliest)
        return;
    memory->writes = 0;
    memory->earliest = TOW_NEVER;
    TOW_LIST_EACH (link, &memory->items) {
        item *each = TOW_CONTAINER_OF(link, item, link);
        if (each->entry.expiry <= now)
            remove_item(memory, each);
        else
            memory->earliest = TOW_MIN(memory->earliest, each->entry.expiry);
    }
}

static void unwatch(memory_store *memory, tow_waiter *waiter)
{
    if (!waiter->waiting)
        return;
    waiter->waiting = false;
    memory->waiter_count--;
    tow_index_remove(&memory->waiters, &waiter->keyed);
}

static void wake_waiters(memory_store *memory, const char *key)
{
    uint64_t hash = hash_of(key);
    for (tow_keyed *keyed; (keyed = tow_index_find(&memory->waiters, NULL, hash));) {
        tow_waiter *waiter = TOW_CONTAINER_OF(keyed, tow_waiter, keyed);
        unwatch(memory, waiter);
        waiter->wake(waiter);
    }
}

static tow_status put(memory_store *memory, const char *key, item *old, tow_entry entry)
{
    size_t length = strlen(key) + 1, cost = cost_of(key, entry.value);
    if (memory->cost - (old ? cost_of(key, old->entry.value) : 0) + cost > memory->capacity)
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "the store is full, at %zu MiB. Delete keys, or give them a ttl",
                        memory->capacity >> 20);
    item *made = malloc(sizeof *made + length + entry.value.size);
    if (!made)
        return tow_fail_memory();
    made->key = memcpy(made->bytes, key, length);
    made->entry = entry;
    made->entry.value.data = memcpy(made->bytes + length, entry.value.data, entry.value.size);
    item **slot = (item **)tsearch(made, &memory->tree, compare);
    if (!slot) {
        free(made);
        return tow_fail_memory();
    }
    *slot = made;
    if (old)
        free_item(memory, old);
    tow_list_append(&memory->items, &made->link);
    memory->count++;
    memory->cost += cost;
    memory->earliest = TOW_MIN(memory->earliest, entry.expiry);
    wake_waiters(memory, key);
    return TOW_OK;
}

static tow_status write_key(memory_store *memory, const tow_store_request *request,
                            tow_store_reply *reply)
{
    uint64_t now = tow_now();
    if (++memory->writes > memory->count ||
        memory->cost + cost_of(request->key, request->value) > memory->capacity)
        sweep(memory, now);
    item *old = find(memory, request->key, now);
    tow_update change;
    tow_status status =
        tow_store_request_apply(request, old ? old->entry : (tow_entry){0}, now, &change, reply);
    if (status != TOW_OK || !change.made)
        return status;
    if (change.entry.value.data)
        return put(memory, request->key, old, change.entry);
    if (old)
        remove_item(memory, old);
    return TOW_OK;
}

static tow_status list_keys(memory_store *memory, const char *prefix, tow_bytes *listing)
{
    size_t length = strlen(prefix), capacity = 0;
    sweep(memory, tow_now());
    TOW_LIST_EACH (link, &memory->items) {
        const char *key = TOW_CONTAINER_OF(link, item, link)->key;
        tow_status status =
            strncmp(key, prefix, length) ? TOW_OK : tow_listing_add(listing, &capacity, key);
        if (status != TOW_OK)
            return status;
    }
    return TOW_OK;
}

static tow_status watch(memory_store *memory, const char *key, tow_waiter *waiter)
{
    if (memory->waiter_count == TOW_WAITERS_MAX)
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "%d calls wait for keys in this store already. Wait in fewer places at "
                        "once, or use Redis",
                        TOW_WAITERS_MAX);
    waiter->waiting = true;
    memory->waiter_count++;
    tow_index_add(&memory->waiters, &waiter->keyed, NULL, hash_of(key), 0);
    return TOW_OK;
}

static void wake_sleeper(tow_waiter *waiter)
{
    pthread_cond_signal(&((sleeper *)waiter)->woken);
}

static tow_status get(memory_store *memory, const tow_store_request *request, tow_bytes *value)
{
    uint64_t now = tow_now();
    const item *found = find(memory, request->key, now);
    if (!found && request->number) {
        sleeper self = {.waiter.wake = wake_sleeper, .woken = PTHREAD_COND_INITIALIZER};
        struct timespec until =
            tow_timespec(now + TOW_MIN((uint64_t)request->number, TOW_STORE_SLICE));
        tow_status status = watch(memory, request->key, &self.waiter);
        if (status != TOW_OK)
            return status;
        pthread_cond_clockwait(&self.woken, &memory->mutex, CLOCK_MONOTONIC, &until);
        unwatch(memory, &self.waiter);
        pthread_cond_destroy(&self.woken);
        found = find(memory, request->key, tow_now());
    }
    return found ? tow_bytes_copy(found->entry.value, value)
                 : tow_fail(TOW_NOT_FOUND, "no such key");
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    memory_store *memory = (memory_store *)store;
    pthread_mutex_lock(&memory->mutex);
    tow_status status = request->opcode == TOW_GET ? get(memory, request, &reply->bytes)
                        : request->opcode == TOW_KEYS
                            ? list_keys(memory, request->key, &reply->bytes)
                            : write_key(memory, request, reply);
    pthread_mutex_unlock(&memory->mutex);
    return status;
}

tow_status tow_memory_watch(tow_store *store, const char *key, tow_waiter *waiter)
{
    memory_store *memory = (memory_store *)store;
    tow_status status = TOW_OK;
    pthread_mutex_lock(&memory->mutex);
    if (find(memory, key, tow_now()))
        waiter->wake(waiter);
    else
        status = watch(memory, key, waiter);
    pthread_mutex_unlock(&memory->mutex);
    return status;
}

void tow_memory_unwatch(tow_store *store, tow_waiter *waiter)
{
    memory_store *memory = (memory_store *)store;
    pthread_mutex_lock(&memory->mutex);
    unwatch(memory, waiter);
    pthread_mutex_unlock(&memory->mutex);
}

static void destroy(tow_store *store)
{
    memory_store *memory = (memory_store *)store;
    tdestroy(memory->tree, free);
    tow_index_free(&memory->waiters);
    pthread_mutex_destroy(&memory->mutex);
    free(memory);
}

tow_status tow_memory_store_open(size_t capacity, tow_store **store)
{
    static const tow_store_kind kind = {.answer = answer, .destroy = destroy};
    memory_store *memory = malloc(sizeof *memory);
    if (!memory)
        return tow_fail_memory();
    *memory = (memory_store){
        .mutex = PTHREAD_MUTEX_INITIALIZER, .capacity = capacity, .earliest = TOW_NEVER};
    tow_store_init(&memory->store, &kind, NULL);
    tow_list_init(&memory->items);
    tow_index_init(&memory->waiters);
    *store = &memory->store;
    return TOW_OK;
}
