/* HMAC-SHA256 (RFC 2104, FIPS 180-4), so that a token can be proved without being sent. It is here
 * so that the library builds with nothing but a C compiler. */
#ifndef TOW_PEER_HMAC_H
#define TOW_PEER_HMAC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct tow_digest {
    uint8_t bytes[32];
} tow_digest;

tow_digest tow_sha256(const void *data, size_t size);
tow_digest tow_hmac(const void *key, size_t key_size, const void *data, size_t size);

/* Takes the same time wherever the two differ. */
bool tow_digest_equal(const tow_digest *a, const tow_digest *b);

#endif
