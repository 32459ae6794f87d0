/* Reading members' records from a store. No lock may be held. */
#ifndef TOW_DISCOVERY_MEMBERS_H
#define TOW_DISCOVERY_MEMBERS_H

#include "discovery/record.h"

/* `*record` borrows from `*bytes`, which the caller frees, also after a failure. */
tow_status tow_record_read(tow_store *store, const char *scope, const char *name, tow_bytes *bytes,
                           tow_record *record);

#endif
