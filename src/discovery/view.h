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
    bool updates; /* Changes of metadata are events too. */
    void *tree;   /* Of the members, by name. */
    tow_list members;
    tow_bytes keys; /* The listing of the last poll that succeeded. */
    uint64_t polled_at;
    bool behind; /* The last poll has left records for the next. */
} tow_view;

/* The store that views are polled from. */
typedef struct tow_view_source {
    tow_store *store;
    /* When the store last failed, or was found to have lost this member's record. Members that are
     * missing get one lease from that time to list themselves again. */
    uint64_t outage_at;
    /* If this is set, a poll calls it before each read of a record, and leaves records for the next
     * poll rather than read for long. */
    void (*between_reads)(struct tow_view_source *source);
} tow_view_source;

void tow_view_init(tow_view *view, const char *scope, const char *own_name, bool updates);
void tow_view_free(tow_view *view);

/* Appends what has changed to `events`, even if it then fails. */
tow_status tow_view_poll(tow_view *view, tow_view_source *source, tow_list *events);

#endif
