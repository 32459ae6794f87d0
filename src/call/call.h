/* Calls, as the node sees them. */
#ifndef TOW_CALL_CALL_H
#define TOW_CALL_CALL_H

#include "peer/peer.h"

const tow_desk *tow_call_desk(void);

/* These take the lock. */
tow_status tow_names_add(tow_roster *roster, const char *name);
void tow_names_remove(tow_roster *roster, const char *name);
tow_status tow_names_take(tow_roster *roster, const char *name, const tow_op_options *options,
                          tow_op **op);

#endif
