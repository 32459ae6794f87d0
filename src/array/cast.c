/* Every cast goes through float32. The loops have no branches, so that the compiler vectorises
 * them.
 */
#include "array/cast.h"

#include "core/copy.h"
#include "core/float_bits.h"
#include "core/float_mode.h"

#include <math.h>

#define INLINE static inline __attribute__((always_inline))

typedef uint16_t any_u16 __attribute__((aligned(1), may_alias));
typedef float any_float __attribute__((aligned(1), may_alias));
typedef double any_double __attribute__((aligned(1), may_alias));

enum { FLOAT_INFINITY = 0x7f800000, FLOAT_NAN = 0x7fc00000 };

/* A format with fewer exponent bits than float32. Codes are without the sign. */
typedef struct minifloat {
    int bits, mantissa, bias;
    int32_t largest;  /* The code of the largest finite value. */
    int32_t overflow; /* What a larger value becomes. */
    int32_t nan;
} minifloat;

static const minifloat e4m3 = {8, 3, 7, 0x7e, 0x7e, 0x7f}, e5m2 = {8, 2, 15, 0x7b, 0x7c, 0x7f},
                       half = {16, 10, 15, 0x7bff, 0x7c00, 0x7e00};

INLINE uint32_t pick(bool first, uint32_t a, uint32_t b)
{
    return (a & -(uint32_t)first) | (b & ~-(uint32_t)first);
}

INLINE float power_of_two(int exponent)
{
    return tow_float_of((uint32_t)(127 + exponent) << 23);
}

INLINE float from_minifloat(uint32_t code, minifloat f)
{
    int32_t size = (int32_t)(code & ((1U << (f.bits - 1)) - 1));
    uint32_t normal = ((uint32_t)size << (23 - f.mantissa)) + ((uint32_t)(127 - f.bias) << 23);
    uint32_t denormal = tow_bits_of((float)size * power_of_two(1 - f.bias - f.mantissa));
    uint32_t finite = pick(size < 1 << f.mantissa, denormal, normal);
    uint32_t special = pick(size == f.overflow, FLOAT_INFINITY, FLOAT_NAN);
    return tow_float_of(pick(size > f.largest, special, finite) | code >> (f.bits - 1) << 31);
}

INLINE uint32_t to_minifloat(float value, minifloat f)
{
    int32_t size = (int32_t)(tow_bits_of(value) & INT32_MAX);
    /* Beside this number, the last bit of a float is worth that of a denormal of the format. */
    float anchor = power_of_two(24 - f.bias - f.mantissa);
    uint32_t denormal = tow_bits_of(tow_float_of((uint32_t)size) + anchor) - tow_bits_of(anchor);
    uint32_t normal =
        tow_round_off((uint32_t)size - ((uint32_t)(127 - f.bias) << 23), 23 - f.mantissa);
    int32_t code = (int32_t)pick(size < (128 - f.bias) << 23, denormal, normal);
    code = code < f.overflow ? code : f.overflow;
    return pick(size > FLOAT_INFINITY, (uint32_t)f.nan, (uint32_t)code) |
           tow_bits_of(value) >> 31 << (f.bits - 1);
}

INLINE uint32_t round_to_bfloat16(float value)
{
    uint32_t bits = tow_bits_of(value);
    return tow_round_off(pick((int32_t)(bits & INT32_MAX) > FLOAT_INFINITY, FLOAT_NAN, bits), 16);
}

/* An inexact result is made odd, so that rounding it again gives what rounding once would. */
INLINE float round_to_odd(double value)
{
    float nearest = (float)value;
    uint32_t towards_zero = tow_bits_of(nearest) - (fabs((double)nearest) > fabs(value));
    return tow_float_of(towards_zero | ((double)nearest != value));
}

#define LOOP(name, to_type, from_type, expression)                                                 \
    TOW_WIDE static void name(void *restrict to, const void *restrict from, size_t count)          \
    {                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            from_type x = ((const from_type *)from)[i];                                            \
            ((to_type *)to)[i] = (to_type)(expression);                                            \
        }                                                                                          \
    }

LOOP(from_e4m3, any_float, uint8_t, from_minifloat(x, e4m3))
LOOP(from_e5m2, any_float, uint8_t, from_minifloat(x, e5m2))
LOOP(from_float16, any_float, any_u16, from_minifloat(x, half))
LOOP(from_bfloat16, any_float, any_u16, tow_float_of((uint32_t)x << 16))
LOOP(float64_to_odd, any_float, any_double, round_to_odd(x))
LOOP(float64_to_nearest, any_float, any_double, x)
LOOP(to_e4m3, uint8_t, any_float, to_minifloat(x, e4m3))
LOOP(to_e5m2, uint8_t, any_float, to_minifloat(x, e5m2))
LOOP(to_float16, any_u16, any_float, to_minifloat(x, half))
LOOP(to_bfloat16, any_u16, any_float, round_to_bfloat16(x))
LOOP(to_float64, any_double, any_float, x)

typedef void cast_loop(void *restrict to, const void *restrict from, size_t count);

static const struct {
    cast_loop *to_float32, *from_float32;
} loops[] = {
    [TOW_FORMAT_E4M3] = {from_e4m3, to_e4m3},
    [TOW_FORMAT_E5M2] = {from_e5m2, to_e5m2},
    [TOW_FORMAT_FLOAT16] = {from_float16, to_float16},
    [TOW_FORMAT_BFLOAT16] = {from_bfloat16, to_bfloat16},
    [TOW_FORMAT_FLOAT64] = {float64_to_odd, to_float64},
};

size_t tow_format_size(tow_element_format format)
{
#define SIZE(code, name, bytes) [code] = bytes,
    static const uint8_t sizes[] = {TOW_FLOAT_FORMAT_TABLE(SIZE)};
#undef SIZE
    return (size_t)format < sizeof sizes ? sizes[format] : 0;
}

void tow_cast(void *to, tow_element_format to_format, const void *from,
              tow_element_format from_format, size_t count)
{
    float wide[TOW_ARRAY_BLOCK];
    unsigned mode = tow_float_mode_reset();
    if (from_format == TOW_FORMAT_FLOAT32) {
        loops[to_format].from_float32(to, from, count);
    } else if (to_format != TOW_FORMAT_FLOAT32) {
        loops[from_format].to_float32(wide, from, count);
        loops[to_format].from_float32(to, wide, count);
    } else if (from_format == TOW_FORMAT_FLOAT64) {
        float64_to_nearest(to, from, count);
    } else {
        loops[from_format].to_float32(to, from, count);
    }
    tow_float_mode_restore(mode);
}
