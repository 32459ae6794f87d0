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

#endif
