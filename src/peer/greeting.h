/* The handshake's messages. This file knows nothing of sockets.
 *
 *     caller                            callee
 *     HELLO      nonce             ->
 *                                  <-   CHALLENGE  nonce, instance, listener, transports
 *     REQUEST    proofs, its card  ->
 *                                  <-   ANSWER     proofs, its card
 *
 * The callee may send a REFUSAL, with a status and a text, in place of either of its messages. It
 * shows no proof before it has seen one, so a stranger gets nothing to guess the token from. */
#ifndef TOW_PEER_GREETING_H
#define TOW_PEER_GREETING_H

#include "link/link.h"
#include "peer/hmac.h"
#include "peer/net.h"

/* Covers the handshake, every frame and the layout of shared memory. */
enum { TOW_PROTOCOL_VERSION = 1 };

typedef enum tow_greeting_step {
    TOW_HELLO = 1,
    TOW_CHALLENGE,
    TOW_REQUEST,
    TOW_ANSWER,
    TOW_REFUSAL
} tow_greeting_step;

enum { TOW_HAS_TOKEN = 1 << 0, TOW_HAS_SECRET = 1 << 1 };

typedef struct tow_nonce {
    uint8_t bytes[16];
} tow_nonce;

/* Every version starts with these three fields. A tail follows: a link's card, or a text. */
typedef struct tow_greeting {
    char magic[8];
    uint32_t version, tail_size;

    uint32_t step, status, transports, keys;
    uint64_t instance, listener, peer_timeout;
    tow_nonce nonce;
    tow_digest token_proof, secret_proof;
    /* The TCP connection, for display, when the handshake has moved to a Unix socket. */
    char caller_end[TOW_PLACE_TEXT], callee_end[TOW_PLACE_TEXT];
} tow_greeting;

typedef struct tow_letter {
    tow_greeting head;
    char tail[TOW_CARD_MAX + 1];
} tow_letter;

typedef enum tow_reading {
    TOW_READ_PART,
    TOW_READ_WHOLE,
    TOW_READ_FOREIGN,       /* Not towline, or malformed. */
    TOW_READ_OTHER_VERSION, /* See `head.version`. */
    TOW_READ_ENDED,         /* From sockets alone. */
} tow_reading;

tow_greeting tow_greeting_of(tow_greeting_step step, size_t tail_size);

/* Judges the first `size` bytes of a letter. For a part, `*missing` is how many may be read next.
 * In a whole letter, the tail and the texts end with a zero. */
tow_reading tow_letter_check(tow_letter *letter, size_t size, size_t *missing);

/* What a proof is about. Each handshake has its own, and so has each direction. */
typedef struct tow_transcript {
    tow_nonce caller, callee;
    uint64_t instance; /* The callee's. */
} tow_transcript;

/* Adds the proofs of the keys that are not NULL. */
void tow_greeting_sign(tow_greeting *greeting, const tow_transcript *transcript, const char *token,
                       const uint8_t *secret);

/* Which of those keys the greeting proves, as TOW_HAS_TOKEN and TOW_HAS_SECRET. */
unsigned tow_greeting_verify(const tow_greeting *greeting, const tow_transcript *transcript,
                             const char *token, const uint8_t *secret);

#endif
