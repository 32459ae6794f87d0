/* Groups, as the node sees them. */
#ifndef TOW_COLLECTIVE_GROUP_H
#define TOW_COLLECTIVE_GROUP_H

#include "message/mailbox.h"

#include <towline/group.h>

enum { TOW_GROUP_TIMEOUT = 300 }; /* Seconds, by default. */

const tow_protocol *tow_group_protocol(void);

/* tow_group_create(), on that mailbox's node. Takes the lock. */
tow_status tow_group_form(tow_mailbox *mailbox, tow_store *store, int rank, int size,
                          const tow_group_options *options, tow_group **group);

typedef struct tow_group_summary {
    const char *name;
    int rank, size;     /* Both are 0 until the ranks have met. */
    int awaited_joiner; /* Until then, the rank that this one waits for in the store; or else -1. */
    int ranks_gone;
    uint64_t collectives;
    bool broken;
} tow_group_summary;

/* Calls `visit` for each open group of the node. */
void tow_groups_visit(tow_conn_manager *cm, void (*visit)(const tow_group_summary *, void *),
                      void *context);

#endif
