/* Unexpected messages of peers that have gone. */
#ifndef TOW_MESSAGE_LEFTOVERS_H
#define TOW_MESSAGE_LEFTOVERS_H

#include "message/state.h"

void tow_leftovers_keep(tow_msg_peer *msg_peer);         /* Its peer has gone. */
void tow_leftovers_gone(tow_msg_peer *msg_peer);         /* None of its messages waits any more. */
uint64_t tow_leftovers_held(const tow_mailbox *mailbox); /* Towards unexpected_limit. */
tow_status tow_leftovers_admit(tow_conn_manager *cm);

#endif
