/* A directory's watches, which the public API calls tow_changes. A watch may outlast its directory,
 * and does not refer to it once it is closed. */
#ifndef TOW_DISCOVERY_CHANGES_H
#define TOW_DISCOVERY_CHANGES_H

#include "discovery/identity.h"
#include "discovery/view.h"

#include <semaphore.h>

/* Only changes.c uses the fields. */
typedef struct tow_watches {
    const tow_identity *self;
    sem_t *wakeup; /* Posted when tow_watches_step() has new work. */
    tow_list open;
    bool closed;
} tow_watches;

void tow_watches_init(tow_watches *watches, const tow_identity *self, sem_t *wakeup);

/* Polls `store` to learn who is a member now, and adds a watch. Called without the lock. */
tow_status tow_watches_add(tow_watches *watches, tow_store *store, bool updates,
                           tow_changes **changes);

/* Polls for one watch that is due, with the lock released meanwhile, and returns 0. If none is due,
 * it returns when the next will be. */
uint64_t tow_watches_step(tow_watches *watches, tow_view_source *source);

/* Closes every watch, and those that are added later. The lock is held. */
void tow_watches_close(tow_watches *watches);

#endif
