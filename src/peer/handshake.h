/* One socket during a handshake: what the caller and the callee do alike. */
#ifndef TOW_PEER_HANDSHAKE_H
#define TOW_PEER_HANDSHAKE_H

#include "peer/auth.h"
#include "peer/handshake_msg.h"
#include "peer/peer.h"

typedef struct tow_handshake {
    tow_conn_manager *cm;
    tow_source source;
    bool local;        /* A Unix socket. */
    int segment;       /* The descriptor that came with a message, or -1. */
    bool segment_lost; /* One came, and this process had no room for it. */
    tow_link *link;    /* Prepared, and not yet attached. */
    unsigned our_policy, their_policy;
    tow_transcript transcript;
    size_t filled;
    tow_handshake_msg message;
} tow_handshake;

/* Takes the socket over, also if it fails; tow_handshake_end() follows either way. */
tow_status tow_handshake_begin(tow_handshake *handshake, tow_conn_manager *cm, int socket,
                               bool local, void (*ready)(tow_source *), uint32_t events);
void tow_handshake_end(tow_handshake *handshake);

/* Reads what has come of the next message, and no further. */
tow_reading tow_handshake_read(tow_handshake *handshake);

/* A new socket has room for a message, so a failure means that the other side has gone. With a
 * `segment` other than -1, passes that descriptor too. */
bool tow_handshake_msg_send(int socket, const tow_handshake_header *head, const void *tail,
                            int segment);

/* What this side offers. Beside TCP, it offers RDMA only if it has a port for that. */
unsigned tow_handshake_transports(const tow_conn_manager *cm, bool local);

/* Prepares the link that this kind of socket leads to. */
tow_status tow_handshake_prepare(tow_handshake *handshake, const tow_handshake_header *theirs);

/* Whether the link is to be encrypted, which it is if either side asks. */
static inline bool tow_handshake_encrypts(const tow_handshake *handshake)
{
    return !handshake->local && ((handshake->our_policy | handshake->their_policy) & TOW_ENCRYPTS);
}

/* If so, this keys the prepared link. `transcript` ends with the REQUEST, `proved` is what the
 * other side has proved, and `secret` is that of the callee's address. */
void tow_handshake_key_link(tow_handshake *handshake, const tow_transcript *transcript,
                            unsigned proved, const uint8_t *secret, bool caller);

/* Attaches it to the link address in the last message, and makes a peer, which owns the socket. */
tow_status tow_handshake_complete(tow_handshake *handshake, const tow_handshake_result *result,
                                  tow_peer **peer);

/* Once the ANSWER is in the transcript. `token` and `secret` are those that it proves, or NULL. */
tow_session tow_handshake_session(const tow_handshake *handshake, const char *token,
                                  const uint8_t *secret);

#endif
