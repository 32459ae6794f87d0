#include "peer/hmac.h"

#include <string.h>

enum { BLOCK = 64 };

typedef struct hasher {
    uint32_t state[8];
    uint8_t block[BLOCK];
    uint64_t count;
} hasher;

static const hasher fresh = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                       0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};

static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void compress(hasher *hash)
{
    uint32_t words[64], v[8];
    memcpy(words, hash->block, BLOCK);
    for (int i = 0; i < 16; i++)
        words[i] = __builtin_bswap32(words[i]);
    for (int i = 16; i < 64; i++) {
        uint32_t far = words[i - 15], near = words[i - 2];
        words[i] = words[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + words[i - 7] +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    memcpy(v, hash->state, sizeof v);
    for (int i = 0; i < 64; i++) {
        uint32_t choice = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                          ((v[4] & v[5]) ^ (~v[4] & v[6])) + round_constants[i] + words[i];
        uint32_t majority = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) +
                            ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += choice;
        v[0] = choice + majority;
    }
    for (int i = 0; i < 8; i++)
        hash->state[i] += v[i];
}

static void feed(hasher *hash, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        hash->block[hash->count++ % BLOCK] = ((const uint8_t *)data)[i];
        if (hash->count % BLOCK == 0)
            compress(hash);
    }
}

static tow_digest finish(hasher *hash)
{
    uint64_t bits = __builtin_bswap64(hash->count * 8);
    feed(hash, "\x80", 1);
    while (hash->count % BLOCK != BLOCK - sizeof bits)
        feed(hash, "", 1);
    feed(hash, &bits, sizeof bits);
    tow_digest digest;
    for (size_t i = 0; i < sizeof digest.bytes; i++)
        digest.bytes[i] = (uint8_t)(hash->state[i / 4] >> (24 - 8 * (i % 4)));
    return digest;
}

tow_digest tow_sha256(const void *data, size_t size)
{
    hasher hash = fresh;
    feed(&hash, data, size);
    return finish(&hash);
}

static tow_digest keyed(const uint8_t *key, size_t key_size, uint8_t pad, const void *data,
                        size_t size)
{
    hasher hash = fresh;
    for (size_t i = 0; i < BLOCK; i++)
        feed(&hash, &(uint8_t){pad ^ (i < key_size ? key[i] : 0)}, 1);
    feed(&hash, data, size);
    return finish(&hash);
}

tow_digest tow_hmac(const void *key, size_t key_size, const void *data, size_t size)
{
    tow_digest shortened;
    if (key_size > BLOCK) {
        shortened = tow_sha256(key, key_size);
        key = &shortened;
        key_size = sizeof shortened;
    }
    tow_digest inner = keyed(key, key_size, 0x36, data, size);
    return keyed(key, key_size, 0x5c, &inner, sizeof inner);
}

bool tow_digest_equal(const tow_digest *a, const tow_digest *b)
{
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < sizeof a->bytes; i++)
        difference |= a->bytes[i] ^ b->bytes[i];
    return !difference;
}
