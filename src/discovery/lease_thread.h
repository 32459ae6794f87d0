/* The thread that makes a directory's store calls in the background. It renews the lease, looks
 * names up for connects and polls for watches. When it is stopped, it releases the lease. */
#ifndef TOW_DISCOVERY_LEASE_THREAD_H
#define TOW_DISCOVERY_LEASE_THREAD_H

#include "discovery/changes.h"
#include "discovery/connect.h"
#include "discovery/lease.h"

/* How long the thread tries to release the lease. */
#define TOW_LEAVING_TIMEOUT (2 * TOW_SECOND)

typedef struct tow_lease_thread {
    /* The owner sets these, and keeps what they point to until `ended` has been called. */
    tow_engine *engine;
    sem_t *wakeup;
    tow_lease *lease;
    tow_connects *connects;
    tow_watches *watches;
    void (*ended)(struct tow_lease_thread *thread); /* Called under the lock. */

    /* Only lease_thread.c uses these. They begin as zeros. */
    tow_view_source source;
    _Atomic bool stopping;
} tow_lease_thread;

/* The lock is held. The thread keeps a reference to `store` for as long as it runs. */
tow_status tow_lease_thread_start(tow_lease_thread *thread, tow_store *store);
void tow_lease_thread_stop(tow_lease_thread *thread);

/* Gives a reference to the store of a thread that has started and has not been stopped. */
tow_store *tow_lease_thread_store(const tow_lease_thread *thread);

#endif
