/* Who was a member at the last look into the store, and what has changed since. One thread uses a
 * view at a time, and holds no lock. */
#ifndef TOW_DISCOVERY_VIEW_H
#define TOW_DISCOVERY_VIEW_H

#include "core/list.h"
#include "discovery/record.h"

typedef struct tow_event {
    tow_list link;
    tow_change change;
} tow_event;

typedef struct tow_view {
    const char *scope, *own_name;
    void *tree; /* Of the members, by name. */
    tow_list members;
    tow_bytes keys; /* At the last look that succeeded. */
    uint64_t looked_at;
    /* Set once the keeper does the looking. A look then lets it attend to its other jobs, and may
     * leave records for the next, in which case the view is `behind`. */
    tow_directory *kept_by;
    bool behind;
} tow_view;

void tow_view_init(tow_view *view, const char *scope, const char *own_name);
void tow_view_free(tow_view *view);

/* Appends what has changed to `events`, also if it then fails. It moves `*doubted_at` on when the
 * store fails or has forgotten us, and gives other members a lease from then to come back. */
tow_status tow_view_look(tow_view *view, tow_store *store, uint64_t *doubted_at, tow_list *events);

#endif
