/* Reads a fuzzer's input as a row of choices. Once it is used up, every choice is 0. */
#ifndef TESTS_FUZZ_INPUT_H
#define TESTS_FUZZ_INPUT_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

#define REQUIRE(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), abort()))

typedef struct input {
    const uint8_t *bytes;
    size_t left;
} input;

static inline void take_bytes(input *in, void *to, size_t size)
{
    size_t taken = size < in->left ? size : in->left;
    memset(to, 0, size);
    memcpy(to, in->bytes, taken);
    in->bytes += taken;
    in->left -= taken;
}

static inline unsigned choose(input *in, unsigned count)
{
    if (!in->left)
        return 0;
    in->left--;
    return *in->bytes++ % count;
}

/* Any number, but mostly one that an id, a tag or a size elsewhere in the input will equal. */
static inline uint64_t take_number(input *in)
{
    static const uint64_t edges[] = {100, 2048, 2049, 8192, 32768, 32769, 65536, UINT64_MAX};
    unsigned choice = choose(in, 256);
    uint64_t number = choice < 128 ? choice % 4 : edges[choice % 8];
    if (choice >= 248)
        take_bytes(in, &number, sizeof number);
    return number;
}

#endif
