/* The store in memory, which a server also uses. Its mutex is taken before any node's lock. */
#ifndef TOW_STORE_MEMORY_H
#define TOW_STORE_MEMORY_H

#include "core/index.h"
#include "store/store.h"

enum { TOW_KEY_COST = 128, TOW_WAITERS_MAX = 16384 };

/* `wake` is called under the store's mutex, at most once, when the key may have been set. */
typedef struct tow_waiter {
    tow_keyed keyed;
    bool waiting;
    void (*wake)(struct tow_waiter *waiter);
} tow_waiter;

/* Has `waiter` woken when `key` is set, or at once if it is there already. Fails with
 * TOW_LIMIT_EXCEEDED. */
tow_status tow_memory_watch(tow_store *store, const char *key, tow_waiter *waiter);
void tow_memory_unwatch(tow_store *store, tow_waiter *waiter);

#endif
