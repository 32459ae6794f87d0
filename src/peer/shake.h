/* One socket during a handshake: what the caller and the callee do alike. */
#ifndef TOW_PEER_SHAKE_H
#define TOW_PEER_SHAKE_H

#include "peer/greeting.h"
#include "peer/peer.h"

typedef struct tow_shake {
    tow_roster *roster;
    tow_source source;
    bool local;        /* A Unix socket. */
    int segment;       /* The descriptor that came with a letter, or -1. */
    bool segment_lost; /* One came, and this process had no room for it. */
    tow_link *link;    /* Prepared, and not yet attached. */
    unsigned our_policy, their_policy;
    tow_transcript transcript;
    size_t filled;
    tow_letter letter;
} tow_shake;

/* Takes the socket over, also if it fails; tow_shake_end() follows either way. */
tow_status tow_shake_begin(tow_shake *shake, tow_roster *roster, int socket, bool local,
                           void (*ready)(tow_source *), uint32_t events);
void tow_shake_end(tow_shake *shake);

/* Reads what has come of the next letter, and no further. */
tow_reading tow_shake_read(tow_shake *shake);

/* A new socket has room for a letter, so a failure means that the other side has gone. With a
 * `segment` other than -1, passes that descriptor too. */
bool tow_letter_send(int socket, const tow_greeting *greeting, const void *tail, int segment);

/* Prepares the link that this kind of socket leads to. */
tow_status tow_shake_prepare(tow_shake *shake, const tow_greeting *theirs);

/* Attaches it to the card in the last letter, and makes a peer, which then has the socket. */
tow_status tow_shake_conclude(tow_shake *shake, const tow_meeting *meeting, tow_peer **peer);

#endif
