/* Credit, which bounds the unexpected messages that a node holds. */
#ifndef TOW_MESSAGE_CREDIT_H
#define TOW_MESSAGE_CREDIT_H

#include "message/state.h"

void tow_credit_init(tow_mailbox *mailbox, uint64_t limit);
void tow_credit_start(tow_msg_peer *msg_peer);
void tow_credit_refill(tow_msg_peer *msg_peer);
void tow_credit_widen(tow_msg_peer *msg_peer, uint64_t size); /* A receive takes such an RTS. */
void tow_credit_hold(tow_msg_peer *msg_peer, uint64_t cost);
void tow_credit_release(tow_msg_peer *msg_peer, uint64_t cost);
void tow_credit_revoke(tow_msg_peer *msg_peer);

#endif
