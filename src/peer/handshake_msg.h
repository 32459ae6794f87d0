/* The handshake's messages. This file knows nothing of sockets.
 *
 *     caller                              callee
 *     HELLO    nonce                 ->
 *                                    <-   CHALLENGE  nonce, instance, listener, proof of the secret
 *     REQUEST  proofs, link address  ->
 *                                    <-   ANSWER     proofs, link address
 *
 * A data socket has a JOIN in place of the REQUEST: see data_sockets.h.
 *
 * The callee may send a REFUSAL, with a status and a text, in place of either of its messages.
 * The status TOW_PENDING says that it has dropped a slow caller, which then calls again.
 *
 * Guesses at a token can be tested against a proof of it. So the callee proves the token only to a
 * caller that has, and a caller that has an address proves it only to a callee that has proved the
 * address's secret, which is too long to guess. */
#ifndef TOW_PEER_HANDSHAKE_MSG_H
#define TOW_PEER_HANDSHAKE_MSG_H

#include "link/link.h"
#include "link/tls/tls.h"
#include "peer/hmac.h"
#include "peer/net.h"

/* Covers the handshake, every frame and the layout of shared memory. */
enum { TOW_PROTOCOL_VERSION = 3 };

typedef enum tow_handshake_step {
    TOW_HELLO = 1,
    TOW_CHALLENGE,
    TOW_REQUEST,
    TOW_ANSWER,
    TOW_JOIN,
    TOW_REFUSAL
} tow_handshake_step;

enum { TOW_HAS_TOKEN = 1 << 0, TOW_HAS_SECRET = 1 << 1 };

typedef struct tow_nonce {
    uint8_t bytes[16];
} tow_nonce;

/* Every version starts with these three fields. A tail follows: a link address, or a text. */
typedef struct tow_handshake_header {
    char magic[8];
    uint32_t version, tail_size;

    uint32_t step, status, transports;
    uint32_t policy; /* TOW_TOKEN_GIVEN and its like, from auth.h. */
    uint64_t instance, listener, peer_timeout;
    tow_nonce nonce;
    tow_digest token_proof, secret_proof;
    /* The TCP connection, for display, when the handshake has moved to a Unix socket. */
    char caller_end[TOW_SOCKADDR_TEXT], callee_end[TOW_SOCKADDR_TEXT];
} tow_handshake_header;

typedef struct tow_handshake_msg {
    tow_handshake_header head;
    char tail[TOW_LINK_ADDRESS_MAX + 1];
} tow_handshake_msg;

typedef enum tow_reading {
    TOW_READ_PART,
    TOW_READ_WHOLE,
    TOW_READ_FOREIGN,       /* Not towline, or malformed. */
    TOW_READ_OTHER_VERSION, /* See `head.version`. */
    TOW_READ_ENDED,         /* From sockets alone. */
} tow_reading;

tow_handshake_header tow_handshake_header_of(tow_handshake_step step, size_t tail_size);

/* Checks the first `size` bytes of a message. For a part, `*missing` is how many may be read next.
 * In a whole message, the tail and the texts end with a zero. */
tow_reading tow_handshake_msg_check(tow_handshake_msg *message, size_t size, size_t *missing);

/* What a proof is about: the kind of socket, and every byte of the messages so far but for their
 * proofs. So a proof holds for one step of one handshake, in which nothing was altered. */
typedef struct tow_transcript {
    tow_digest digest;
} tow_transcript;

tow_transcript tow_transcript_begin(bool local);

/* Adds a message that is about to be sent to the transcript, and gives it the proofs of the keys
 * that are not NULL. */
void tow_handshake_header_sign(tow_handshake_header *head, const void *tail,
                               tow_transcript *transcript, const char *token,
                               const uint8_t *secret);

/* Adds a message that has come to the transcript. Returns which of those keys it proves, as
 * TOW_HAS_TOKEN and TOW_HAS_SECRET. */
unsigned tow_handshake_msg_verify(const tow_handshake_msg *message, tow_transcript *transcript,
                                  const char *token, const uint8_t *secret);

/* The pre-shared key for TLS, from those of the two keys that are not NULL. Nobody who lacks either
 * can make it, and it differs for each transcript. */
tow_tls_key tow_transcript_key(const tow_transcript *transcript, const char *token,
                               const uint8_t *secret);

#endif
