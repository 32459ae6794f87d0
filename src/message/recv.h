/* Receives, from their posting to their end. */
#ifndef TOW_MESSAGE_RECV_H
#define TOW_MESSAGE_RECV_H

#include "message/match.h"
#include "message/state.h"

void tow_recv_on_message(tow_msg_peer *msg_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_recv_on_change(tow_msg_peer *msg_peer);
void tow_recv_close(tow_mailbox *mailbox);

/* Matches a receive that is in no queue, or has it wait. */
void tow_recv_post(tow_receive *receive);
tow_unexpected_msg *tow_recv_next_match(const tow_receive *receive);

/* Gives a message to a receive, or has it wait. False if there is no memory for that. */
bool tow_recv_deliver(const tow_envelope *envelope, const tow_span *bytes);

/* Ends a receive whose buffer has the message. */
void tow_recv_succeed(tow_receive *receive, tow_msg_peer *msg_peer);

#endif
