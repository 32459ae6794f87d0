/* A view is the set of members at the last poll of the store. Each poll turns the differences into
 * events. One thread uses a view at a time, and holds no lock meanwhile. */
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
    tow_bytes keys; /* The listing of the last poll that succeeded. */
    uint64_t polled_at;
    /* Set once the lease thread does the polling. A poll then lets that thread do its urgent work
     * between reads, and may leave records for the next poll, in which case it sets `behind`. */
    tow_directory *kept_by;
    bool behind;
} tow_view;

void tow_view_init(tow_view *view, const char *scope, const char *own_name);
void tow_view_free(tow_view *view);

/* Appends what has changed to `events`, even if it then fails. It sets `*outage_at` to the present
 * when the store fails or has lost this member's record. Members that are missing get one lease
 * from that time to list themselves again. */
tow_status tow_view_poll(tow_view *view, tow_store *store, uint64_t *outage_at, tow_list *events);

#endif
