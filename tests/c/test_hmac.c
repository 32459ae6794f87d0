#include "check.h"
#include "peer/hmac.h"

#include <stdio.h>

static const char *hex(tow_digest digest)
{
    static char text[2 * sizeof digest + 1];
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(text + 2 * i, 3, "%02x", digest.bytes[i]);
    return text;
}

static const char *of_text(const void *key, size_t key_size, const char *text)
{
    return hex(tow_hmac(key, key_size, text, strlen(text)));
}

TEST(hmac_gives_the_results_of_rfc_4231)
{
    uint8_t key[131], data[50];
    CHECK_TEXT(of_text(memset(key, 0x0b, 20), 20, "Hi There"),
               "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
    CHECK_TEXT(of_text("Jefe", 4, "what do ya want for nothing?"),
               "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
    CHECK_TEXT(hex(tow_hmac(memset(key, 0xaa, 20), 20, memset(data, 0xdd, 50), 50)),
               "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe");
    for (uint8_t i = 0; i < 25; i++)
        key[i] = i + 1;
    CHECK_TEXT(hex(tow_hmac(key, 25, memset(data, 0xcd, 50), 50)),
               "82558a389a443c0ea4cc819899f2083a85f0faa3e578f8077a2e3ff46729665b");
    CHECK(!strncmp(of_text(memset(key, 0x0c, 20), 20, "Test With Truncation"),
                   "a3b6167473100ee06e0c796c2955552b", 32));
    memset(key, 0xaa, sizeof key);
    CHECK_TEXT(of_text(key, sizeof key, "Test Using Larger Than Block-Size Key - Hash Key First"),
               "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
    CHECK_TEXT(
        of_text(key, sizeof key,
                "This is a test using a larger than block-size key and a larger than block-size "
                "data. The key needs to be hashed before being used by the HMAC algorithm."),
        "9b09ffa71b942fcb27635fbcd5b0e944bfdc63644f0713938a7f51535c3a35e2");
}

/* The expected digests are those of Python's hashlib and hmac. */
TEST(every_length_around_a_block_is_padded_rightly)
{
    char letters[130];
    tow_digest hashes[sizeof letters], proofs[sizeof letters];
    memset(letters, 'a', sizeof letters);
    for (size_t length = 0; length < sizeof letters; length++) {
        hashes[length] = tow_sha256(letters, length);
        proofs[length] = tow_hmac(letters, length, "x", 1);
    }
    CHECK_TEXT(hex(tow_sha256(hashes, sizeof hashes)),
               "39a48225ae6069c68f7c9f867bf47f4a2e188c3903dd919926b8259a73ecada5");
    CHECK_TEXT(hex(tow_sha256(proofs, sizeof proofs)),
               "f5e076ec6d320a8a49b76f24617d0c7a09182ba237420fab08b0bcc73299fc10");
}

TEST(digests_that_differ_in_any_bit_are_unequal)
{
    tow_digest digest = tow_sha256("abc", 3);
    for (size_t bit = 0; bit < 8 * sizeof digest; bit++) {
        tow_digest other = digest;
        CHECK(tow_digest_equal(&digest, &other));
        other.bytes[bit / 8] ^= 1 << bit % 8;
        CHECK(!tow_digest_equal(&digest, &other));
    }
}
