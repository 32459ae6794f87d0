/* The bits of a float32, for conversions to and from narrower formats. */
#ifndef TOW_CORE_FLOAT_BITS_H
#define TOW_CORE_FLOAT_BITS_H

#include <stdint.h>
#include <string.h>

static inline __attribute__((always_inline)) uint32_t tow_bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline __attribute__((always_inline)) float tow_float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Drops the low `count` bits, rounding to the nearest and then to even. */
static inline __attribute__((always_inline)) uint32_t tow_round_off(uint32_t bits, int count)
{
    return (bits + (UINT32_C(1) << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

#endif
