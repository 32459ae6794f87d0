#include "peer/greeting.h"

#include "peer/address.h"

#define MAGIC "towline"

enum { STABLE_SIZE = offsetof(tow_greeting, step) };

tow_greeting tow_greeting_of(tow_greeting_step step, size_t tail_size)
{
    return (tow_greeting){MAGIC, TOW_PROTOCOL_VERSION, (uint32_t)tail_size, .step = step};
}

static void end_text(char *text, size_t length)
{
    text[length] = '\0';
    tow_scrub(text);
}

tow_reading tow_letter_check(tow_letter *letter, size_t size, size_t *missing)
{
    tow_greeting *head = &letter->head;
    size_t whole = sizeof *head;
    if (memcmp(head->magic, MAGIC, TOW_MIN(size, sizeof head->magic)) != 0)
        return TOW_READ_FOREIGN;
    if (size >= STABLE_SIZE) {
        if (head->version != TOW_PROTOCOL_VERSION)
            return TOW_READ_OTHER_VERSION;
        if (head->tail_size > TOW_CARD_MAX)
            return TOW_READ_FOREIGN;
        whole += head->tail_size;
    }
    if (size < whole) {
        *missing = whole - size;
        return TOW_READ_PART;
    }
    if (head->step < TOW_HELLO || head->step > TOW_REFUSAL)
        return TOW_READ_FOREIGN;
    letter->tail[head->tail_size] = '\0';
    end_text(head->caller_end, sizeof head->caller_end - 1);
    end_text(head->callee_end, sizeof head->callee_end - 1);
    return TOW_READ_WHOLE;
}

tow_transcript tow_transcript_begin(bool local)
{
    return (tow_transcript){{{local}}};
}

static void record(tow_transcript *transcript, const tow_greeting *greeting, const void *tail)
{
    tow_greeting bare = *greeting;
    bare.token_proof = bare.secret_proof = (tow_digest){0};
    tow_digest parts[] = {transcript->digest, tow_sha256(&bare, sizeof bare),
                          tow_sha256(tail ? tail : "", greeting->tail_size)};
    transcript->digest = tow_sha256(parts, sizeof parts);
}

static void prove(tow_greeting *greeting, const tow_transcript *transcript, const char *token,
                  const uint8_t *secret)
{
    if (token)
        greeting->token_proof = tow_hmac(token, strlen(token), transcript, sizeof *transcript);
    if (secret)
        greeting->secret_proof = tow_hmac(secret, TOW_SECRET_SIZE, transcript, sizeof *transcript);
}

void tow_greeting_sign(tow_greeting *greeting, const void *tail, tow_transcript *transcript,
                       const char *token, const uint8_t *secret)
{
    record(transcript, greeting, tail);
    prove(greeting, transcript, token, secret);
}

unsigned tow_letter_verify(const tow_letter *letter, tow_transcript *transcript, const char *token,
                           const uint8_t *secret)
{
    const tow_greeting *head = &letter->head;
    tow_greeting expected = {0};
    record(transcript, head, letter->tail);
    prove(&expected, transcript, token, secret);
    bool has_token = token && tow_digest_equal(&head->token_proof, &expected.token_proof);
    bool has_secret = secret && tow_digest_equal(&head->secret_proof, &expected.secret_proof);
    return (has_token ? TOW_HAS_TOKEN : 0) | (has_secret ? TOW_HAS_SECRET : 0);
}
