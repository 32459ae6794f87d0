/* What the kinds of store have in common.
 *
 * Each kind is a struct that begins with a tow_store, and answers requests that tow_store_ask() has
 * checked. A kind need not wait for a key for more than a second, or sort its keys: store.c does
 * both. */
#ifndef TOW_STORE_STORE_H
#define TOW_STORE_STORE_H

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"
#include "store/request.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <towline/node.h>

/* The longest that anything waits without asking tow_store_stopped(). */
#define TOW_STORE_SLICE (100 * TOW_MS)

#define TOW_STORE_CAPACITY ((size_t)1 << 30)

typedef struct tow_store_kind {
    /* The caller frees `reply->bytes`. */
    tow_status (*answer)(tow_store *store, const tow_store_request *request,
                         tow_store_reply *reply);
    void (*close)(tow_store *store);   /* Optional. Requests may be under way. */
    void (*destroy)(tow_store *store); /* Frees the store. */
    /* Optional: answers a batch in one round trip, as tow_store_ask_many() describes. */
    tow_status (*answer_many)(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies);
} tow_store_kind;

struct tow_store {
    const tow_store_kind *kind;
    _Atomic size_t references;
    _Atomic bool closed;
    unsigned generation;
    const char *url; /* The kind owns this text. */
};

void tow_store_init(tow_store *store, const tow_store_kind *kind, const char *url);

/* Checks a request, and has the store answer it. */
tow_status tow_store_ask(tow_store *store, const tow_store_request *request,
                         tow_store_reply *reply);

/* The same for a batch, in order. A TOW_GET of an absent key leaves its reply without bytes.
 * `replies` begin as zeros, and the caller clears them, also after a failure. */
tow_status tow_store_ask_many(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies);

/* Answers a batch with the kind's `answer`, one request at a time. */
tow_status tow_store_answer_each(tow_store *store, const tow_store_request *requests, size_t count,
                                 tow_store_reply *replies);

/* Fails if this thread must stop waiting, because it was interrupted or its store has closed. It
 * may run a user's code, so call it with no lock held. */
tow_status tow_store_stopped(void);

/* Sleeps between two tries, longer each time, but not past `deadline`. `*pause` begins as 0. */
tow_status tow_store_pause(uint64_t *pause, uint64_t deadline);

/* Waits for `op`, and returns its status with its text as the last error. If tow_store_stopped()
 * fails first, it returns that failure, and the op runs on. */
tow_status tow_store_await(tow_op *op);

/* Whether a failure says that the server is away or silent. */
static inline bool tow_store_away(tow_status status)
{
    return status == TOW_CONNECT_ERROR || status == TOW_PEER_LOST || status == TOW_TIMEOUT;
}

/* A tow_store_options that has been checked, with its defaults filled in. */
typedef struct tow_store_settings {
    uint64_t timeout;
    tow_node_options node;
} tow_store_settings;

tow_status tow_memory_store_open(size_t capacity, tow_store **store);
tow_status tow_file_store_open(const char *url, const char *path, uint64_t timeout,
                               tow_store **store);
tow_status tow_client_open(const char *target, const tow_store_settings *settings,
                           tow_store **store);
tow_status tow_server_open(const char *address, const tow_store_settings *settings,
                           tow_store **store);

#endif
