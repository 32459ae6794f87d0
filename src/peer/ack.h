/* Acknowledgements. ack.c has the rules. */
#ifndef TOW_PEER_ACK_H
#define TOW_PEER_ACK_H

#include "link/link.h"

/* Counts of the frames whose ops end without an answer. */
typedef struct tow_acks {
    uint64_t sent, acknowledged;
    uint64_t required; /* `sent` at the last message or tell. A caller notices a missing reply. */
    uint64_t received, announced, received_at_tick;
    unsigned quick_left;
    tow_timer timer;
} tow_acks;

void tow_ack_schedule(tow_peer *peer);
void tow_ack_now(tow_peer *peer);             /* Sends the count, unless the peer has it. */
uint64_t tow_ack_count(const tow_peer *peer); /* Of our frames, those known to have arrived. */

#endif
