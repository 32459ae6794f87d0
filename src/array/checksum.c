/* A checksum in the manner of UMAC's NH hash, in lanes of 64-bit words.
 *
 * Within a stripe, each word is mixed with a key for its position, and the product of its halves is
 * added up. The words themselves are added up too, so a change of one word never goes unseen. The
 * sums are scrambled after each stripe, so the order of stripes counts. */
#include "array/cursor.h"
#include "core/copy.h"
#include "core/list.h"

#include <pthread.h>

/* A whole block of any element size is a number of stripes. */
enum { STRIPE = TOW_ARRAY_BLOCK, WORDS = STRIPE / sizeof(uint64_t), LANES = 4 };

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

typedef uint64_t lanes __attribute__((vector_size(LANES * sizeof(uint64_t))));

typedef struct sums {
    lanes products, words;
} sums;

static _Alignas(lanes) uint64_t keys[WORDS];

/* No two numbers give the same result. */
static uint64_t mix(uint64_t x)
{
    for (int round = 0; round < 3; round++)
        x = (x ^ x >> 29) * GOLDEN;
    return x ^ x >> 32;
}

static void make_keys(void)
{
    for (size_t i = 0; i < WORDS; i++)
        keys[i] = mix((i + 1) * GOLDEN);
}

TOW_WIDE static void add_stripes(sums *total, const char *data, size_t count)
{
    lanes products = total->products, words = total->words;
    for (const char *end = data + count * STRIPE; data < end; data += STRIPE) {
        for (size_t i = 0; i < WORDS; i += LANES) {
            lanes word, key;
            memcpy(&word, data + i * sizeof(uint64_t), sizeof word);
            memcpy(&key, keys + i, sizeof key);
            key ^= word;
            products += (key & UINT32_MAX) * (key >> 32);
            words += word;
        }
        products = (products ^ products >> 29) * GOLDEN;
        words = (words ^ words >> 29) * GOLDEN;
    }
    *total = (sums){products, words};
}

static void add_bytes(sums *total, const char *data, size_t size)
{
    add_stripes(total, data, size / STRIPE);
    if (size % STRIPE) {
        char padded[STRIPE] = {0};
        memcpy(padded, data + size - size % STRIPE, size % STRIPE);
        add_stripes(total, padded, 1);
    }
}

tow_status tow_array_checksum(const tow_array *array, tow_element_format format, uint64_t *checksum)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    tow_cursor cursor;
    tow_array_block room;
    sums total = {{0}, {0}};
    tow_status status = tow_array_check(array, format);
    if (status != TOW_OK)
        return status;
    pthread_once(&once, make_keys);
    tow_cursor_init(&cursor, array);
    size_t item_size = tow_cursor_size_as(&cursor, format);
    uint64_t result = cursor.left * item_size;
    while (cursor.left) {
        size_t count = TOW_MIN(cursor.left, TOW_ARRAY_BLOCK);
        add_bytes(&total, tow_cursor_read(&cursor, count, format, room.bytes), count * item_size);
    }
    for (size_t lane = 0; lane < LANES; lane++)
        result = mix(mix(result + total.products[lane]) + total.words[lane]);
    *checksum = result;
    return TOW_OK;
}
