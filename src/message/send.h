/* Sends and flushes. */
#ifndef TOW_MESSAGE_SEND_H
#define TOW_MESSAGE_SEND_H

#include "message/state.h"

void tow_send_pump(tow_msg_peer *msg_peer);
void tow_send_on_flushed(tow_msg_peer *msg_peer, uint64_t id);
void tow_send_on_change(tow_msg_peer *msg_peer);
bool tow_send_drained(const tow_msg_peer *msg_peer);
tow_op *tow_send_flush(tow_msg_peer *msg_peer, const tow_op_settings *settings);

#endif
