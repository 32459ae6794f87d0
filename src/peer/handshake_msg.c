#include "peer/handshake_msg.h"

#include "peer/address.h"

#define MAGIC "towline"

enum { STABLE_SIZE = offsetof(tow_handshake_header, step) };

tow_handshake_header tow_handshake_header_of(tow_handshake_step step, size_t tail_size)
{
    return (tow_handshake_header){MAGIC, TOW_PROTOCOL_VERSION, (uint32_t)tail_size, .step = step};
}

static void end_text(char *text, size_t length)
{
    text[length] = '\0';
    tow_scrub(text);
}

tow_reading tow_handshake_msg_check(tow_handshake_msg *message, size_t size, size_t *missing)
{
    tow_handshake_header *head = &message->head;
    size_t whole = sizeof *head;
    if (memcmp(head->magic, MAGIC, TOW_MIN(size, sizeof head->magic)) != 0)
        return TOW_READ_FOREIGN;
    if (size >= STABLE_SIZE) {
        if (head->version != TOW_PROTOCOL_VERSION)
            return TOW_READ_OTHER_VERSION;
        if (head->tail_size > TOW_LINK_ADDRESS_MAX)
            return TOW_READ_FOREIGN;
        whole += head->tail_size;
    }
    if (size < whole) {
        *missing = whole - size;
        return TOW_READ_PART;
    }
    if (head->step < TOW_HELLO || head->step > TOW_REFUSAL)
        return TOW_READ_FOREIGN;
    message->tail[head->tail_size] = '\0';
    end_text(head->caller_end, sizeof head->caller_end - 1);
    end_text(head->callee_end, sizeof head->callee_end - 1);
    return TOW_READ_WHOLE;
}

tow_transcript tow_transcript_begin(bool local)
{
    return (tow_transcript){{{local}}};
}

static void record(tow_transcript *transcript, const tow_handshake_header *header, const void *tail)
{
    tow_handshake_header bare = *header;
    bare.token_proof = bare.secret_proof = (tow_digest){0};
    tow_digest parts[] = {transcript->digest, tow_sha256(&bare, sizeof bare),
                          tow_sha256(tail ? tail : "", header->tail_size)};
    transcript->digest = tow_sha256(parts, sizeof parts);
}

static void prove(tow_handshake_header *header, const tow_transcript *transcript, const char *token,
                  const uint8_t *secret)
{
    if (token)
        header->token_proof = tow_hmac(token, strlen(token), transcript, sizeof *transcript);
    if (secret)
        header->secret_proof = tow_hmac(secret, TOW_SECRET_SIZE, transcript, sizeof *transcript);
}

void tow_handshake_header_sign(tow_handshake_header *header, const void *tail,
                               tow_transcript *transcript, const char *token, const uint8_t *secret)
{
    record(transcript, header, tail);
    prove(header, transcript, token, secret);
}

unsigned tow_handshake_msg_verify(const tow_handshake_msg *message, tow_transcript *transcript,
                                  const char *token, const uint8_t *secret)
{
    const tow_handshake_header *head = &message->head;
    tow_handshake_header expected = {0};
    record(transcript, head, message->tail);
    prove(&expected, transcript, token, secret);
    bool has_token = token && tow_digest_equal(&head->token_proof, &expected.token_proof);
    bool has_secret = secret && tow_digest_equal(&head->secret_proof, &expected.secret_proof);
    return (has_token ? TOW_HAS_TOKEN : 0) | (has_secret ? TOW_HAS_SECRET : 0);
}

/* The label keeps these digests apart from the proofs, which are public. */
tow_tls_key tow_transcript_key(const tow_transcript *transcript, const char *token,
                               const uint8_t *secret)
{
    struct {
        tow_transcript transcript;
        char label[16];
    } input = {*transcript, "towline tls key"};
    tow_digest parts[2] = {0};
    if (token)
        parts[0] = tow_hmac(token, strlen(token), &input, sizeof input);
    if (secret)
        parts[1] = tow_hmac(secret, TOW_SECRET_SIZE, &input, sizeof input);
    tow_tls_key key;
    memcpy(&key, tow_sha256(parts, sizeof parts).bytes, sizeof key);
    return key;
}
