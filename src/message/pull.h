/* A receive that has matched an RTS. */
#ifndef TOW_MESSAGE_PULL_H
#define TOW_MESSAGE_PULL_H

#include "message/match.h"
#include "message/state.h"

void tow_pull_begin(tow_receive *receive, const tow_envelope *rts);
void tow_pull_note_overtaking(const tow_envelope *taken);
void tow_pull_on_withdrawn(tow_peer *peer, uint64_t id);

#endif
