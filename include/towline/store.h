/* Stores: small values under text keys, through which processes find each other.
 *
 * These calls block, and give no op. A key is 1 to TOW_KEY_MAX bytes of text, in which no character
 * has a meaning. Besides the failures that it names, a call may fail with TOW_INVALID,
 * TOW_NO_MEMORY, TOW_LIMIT_EXCEEDED, TOW_SYSTEM, TOW_CLOSED or TOW_CANCELLED; on a server that is
 * away or silent, with TOW_CONNECT_ERROR, TOW_PEER_LOST or TOW_TIMEOUT. After the last three and
 * TOW_CANCELLED, a change may or may not have been made. */
#ifndef TOWLINE_STORE_H
#define TOWLINE_STORE_H

#include <towline/op.h>

#define TOW_KEY_MAX 1024
#define TOW_VALUE_MAX ((size_t)16 << 20)

/* For one call of tow_store_get_many() or tow_store_set_many(): its keys, and their values
 * together. */
#define TOW_BATCH_KEYS_MAX 65536
#define TOW_BATCH_BYTES_MAX ((size_t)64 << 20)

typedef struct tow_store tow_store;

/* Bytes. As an output, `data` is the caller's to free(), and is not NULL. */
typedef struct tow_bytes {
    void *data;
    size_t size;
} tow_bytes;

typedef struct tow_store_options {
    size_t size;
    const char *token; /* Of a TCP store, as for a node. */
    double timeout; /* Seconds for which a server may be away or silent, or a lock held; 0 is 10. */
    const char *ucx_fallback; /* As for a node. */
    int allow_anyone;         /* As for a node. */
    int encrypt;              /* Likewise. */
} tow_store_options;

#define TOW_STORE_OPTIONS_INIT {sizeof(tow_store_options), NULL, 0, NULL, 0, 0}

/* Opens "memory://" (a new, empty store), "file:///directory" or "[tcp://]host:port". It waits for
 * a server that is not there yet. Also fails with TOW_AUTH_ERROR or TOW_UNSUPPORTED (a later
 * format).
 */
TOW_API tow_status tow_store_open(const char *url, const tow_store_options *options,
                                  tow_store **store);

/* Makes a store in memory, and serves it at `address`, which is as for tow_node_listen(). */
TOW_API tow_status tow_store_serve(const char *address, const tow_store_options *options,
                                   tow_store **store);

/* What others open in order to reach it. NULL for a prefixed store, and for one of your own. */
TOW_API const char *tow_store_url(const tow_store *store);

/* Stores `value`. The key is removed after `ttl` seconds, which may be TOW_FOREVER. */
TOW_API tow_status tow_store_set(tow_store *store, const char *key, tow_bytes value, double ttl);

/* Waits up to `timeout` seconds for the key, also through a restart of the server, and then fails
 * with TOW_NOT_FOUND. */
TOW_API tow_status tow_store_get(tow_store *store, const char *key, double timeout,
                                 tow_bytes *value);

/* Gets `count` keys in one round trip, and waits for none. The value of an absent key has NULL for
 * its `data`. On failure, `values` is untouched. */
TOW_API tow_status tow_store_get_many(tow_store *store, const char *const *keys, size_t count,
                                      tow_bytes *values);

/* Sets `count` keys in one round trip, in order. That is not atomic: others may see some of the
 * keys set, and a failure may leave it so. A bad key or value is refused before any is set. */
TOW_API tow_status tow_store_set_many(tow_store *store, const char *const *keys,
                                      const tow_bytes *values, size_t count, double ttl);

/* Adds to the key's value, which is a number in decimal, or absent for 0. Keeps its ttl. */
TOW_API tow_status tow_store_add(tow_store *store, const char *key, int64_t amount, int64_t *sum);

/* Stores `value` only if the key holds `expected`, in one step, and says whether it did.
 * For either, NULL stands for an absent key. */
TOW_API tow_status tow_store_compare_set(tow_store *store, const char *key,
                                         const tow_bytes *expected, const tow_bytes *value,
                                         double ttl, bool *swapped);

/* Succeeds also if the key is absent. */
TOW_API tow_status tow_store_delete(tow_store *store, const char *key);

/* Gives the keys that begin with `prefix`: sorted, end to end, and each with its null byte. */
TOW_API tow_status tow_store_keys(tow_store *store, const char *prefix, tow_bytes *keys);

/* Gives the part of `store` whose keys begin with `prefix`, as a store without that prefix. */
TOW_API tow_status tow_store_prefixed(tow_store *store, const char *prefix, tow_store **part);

/* Ends calls that wait, and later ones, with TOW_CLOSED, and stops serving. Closing a prefixed
 * store leaves the whole open. May be called again. */
TOW_API void tow_store_close(tow_store *store);

/* The last release closes it. */
TOW_API tow_store *tow_store_retain(tow_store *store);
TOW_API void tow_store_release(tow_store *store);

/* From now on, this thread's waits in store calls and in tow_node_join() ask `interrupted` about
 * ten times a second, and end with TOW_CANCELLED once it says so. NULL turns that off. */
TOW_API void tow_store_set_interrupt(bool (*interrupted)(void *context), void *context);

/* A store of your own. Each method does what the call of its name does, on any thread, and gets
 * checked arguments. One that is NULL makes its call fail with TOW_UNSUPPORTED: groups need `set`,
 * `get` and `add`, and directories all but `add`. */
typedef struct tow_store_methods {
    size_t size;
    tow_status (*set)(void *context, const char *key, tow_bytes value, double ttl);
    /* `wait` is at most a second. It need not wait at all: after TOW_NOT_FOUND it is called again,
     * until the caller's time is up. */
    tow_status (*get)(void *context, const char *key, double wait, tow_bytes *value);
    tow_status (*add)(void *context, const char *key, int64_t amount, int64_t *sum);
    tow_status (*compare_set)(void *context, const char *key, const tow_bytes *expected,
                              const tow_bytes *value, double ttl, bool *swapped);
    tow_status (*remove)(void *context, const char *key);
    tow_status (*keys)(void *context, const char *prefix, tow_bytes *keys); /* In any order. */
    void (*close)(void *context);   /* Once. Other methods may still be running. */
    void (*destroy)(void *context); /* Once, after everything else. */
    /* If these are NULL, `get` or `set` is called for each key. The `values` of `get_many` begin as
     * zeros, and those that it has filled are freed if it fails. */
    tow_status (*get_many)(void *context, const char *const *keys, size_t count, tow_bytes *values);
    tow_status (*set_many)(void *context, const char *const *keys, const tow_bytes *values,
                           size_t count, double ttl);
} tow_store_methods;

/* Copies `methods`. On failure, neither `close` nor `destroy` is called. */
TOW_API tow_status tow_store_create(const tow_store_methods *methods, void *context,
                                    tow_store **store);

/* For a method that fails: makes `text` this thread's last error, and returns `status`. */
TOW_API tow_status tow_store_fail(tow_status status, const char *text);

#endif
