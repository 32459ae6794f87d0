/* One element at a time: the definition of each operator, and the tail of every vector kernel. */
#include "collective/kernel/kernel.h"

#include "core/float_bits.h"

#include <float.h>

static float from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return tow_float_of(sign | rest | 0x7f800000);
    return tow_float_of(sign | tow_bits_of(tow_float_of(rest) * 0x1p112F));
}

static uint16_t to_f16(float value)
{
    uint32_t sign = tow_bits_of(value) >> 16 & 0x8000;
    float size = fabsf(value);
    if (isnan(value))
        return 0x7e00;
    if (size >= 0x1p16F)
        return (uint16_t)(sign | 0x7c00);
    /* Beside 0.5, the last bit of a float is worth that of a denormal half. */
    if (size < 0x1p-14F)
        return (uint16_t)(sign | (tow_bits_of(size + 0.5F) - tow_bits_of(0.5F)));
    return (uint16_t)(sign | tow_round_off(tow_bits_of(size * 0x1p-112F), 13));
}

static float from_bf16(uint16_t half)
{
    return tow_float_of((uint32_t)half << 16);
}

static uint16_t to_bf16(float value)
{
    return isnan(value) ? 0x7fc0 : (uint16_t)tow_round_off(tow_bits_of(value), 16);
}

#define SAME(value) (value)
#define TIDY(value) (isnan(value) ? NAN : (value))

#define COMBINER(name, stored, wide, widen, narrow, expression)                                    \
    static size_t name(char *out, const char *left, const char *right, size_t size)                \
    {                                                                                              \
        for (size_t at = 0; at < size; at += sizeof(stored)) {                                     \
            stored x, y;                                                                           \
            memcpy(&x, left + at, sizeof x);                                                       \
            memcpy(&y, right + at, sizeof y);                                                      \
            wide a = (wide)widen(x), b = (wide)widen(y), result = (wide)(expression);              \
            x = (stored)narrow(result);                                                            \
            memcpy(out + at, &x, sizeof x);                                                        \
        }                                                                                          \
        return size;                                                                               \
    }

/* `widen` makes a `sum` of an element x, and `narrow` an element of a sum x and the divisor n. */
#define CONVERTERS(name, stored, sum, widen, narrow)                                               \
    static size_t widen_##name(char *wide, const char *data, size_t size)                          \
    {                                                                                              \
        for (size_t i = 0; i < size / sizeof(stored); i++) {                                       \
            stored x;                                                                              \
            memcpy(&x, data + i * sizeof x, sizeof x);                                             \
            sum result = widen;                                                                    \
            memcpy(wide + i * sizeof result, &result, sizeof result);                              \
        }                                                                                          \
        return size;                                                                               \
    }                                                                                              \
    static size_t narrow_##name(char *data, const char *wide, size_t size, int n)                  \
    {                                                                                              \
        for (size_t i = 0; i < size / sizeof(stored); i++) {                                       \
            sum x;                                                                                 \
            memcpy(&x, wide + i * sizeof x, sizeof x);                                             \
            stored result = (stored)(narrow);                                                      \
            memcpy(data + i * sizeof result, &result, sizeof result);                              \
        }                                                                                          \
        return size;                                                                               \
    }

#define LONG_FLOATS(name, type, limit)                                                             \
    static size_t check_##name(const char *data, size_t size, bool *large)                         \
    {                                                                                              \
        for (size_t at = 0; at < size; at += sizeof(type)) {                                       \
            type x;                                                                                \
            memcpy(&x, data + at, sizeof x);                                                       \
            *large |= x >= (limit) || x <= -(limit);                                               \
        }                                                                                          \
        return size;                                                                               \
    }                                                                                              \
    static size_t divide_##name(char *data, size_t size, int divisor)                              \
    {                                                                                              \
        for (size_t at = 0; at < size; at += sizeof(type)) {                                       \
            type x;                                                                                \
            memcpy(&x, data + at, sizeof x);                                                       \
            x = TIDY(x / (type)divisor);                                                           \
            memcpy(data + at, &x, sizeof x);                                                       \
        }                                                                                          \
        return size;                                                                               \
    }

static int64_t divide_down(int64_t sum, int divisor)
{
    return sum / divisor - (sum % divisor < 0);
}

typedef struct halves {
    int64_t upper, lower;
} halves;

static halves split_integer(int64_t upper, uint32_t lower)
{
    return (halves){upper, lower};
}

static uint64_t divide_halves(halves sum, int divisor)
{
    int64_t upper = divide_down(sum.upper, divisor), rest = sum.upper - upper * divisor;
    return ((uint64_t)upper << 32) + (uint64_t)(((rest << 32) + sum.lower) / divisor);
}

typedef struct float_pair {
    double large, other;
} float_pair;

/* Only the negative zero leaves every sum as it is. */
static float_pair split_float(double value)
{
    return fabs(value) >= TOW_LARGE_FLOAT64 ? (float_pair){value * TOW_LARGE_SCALE, -0.0}
                                            : (float_pair){-0.0, value};
}

static double divide_pair(float_pair sum, int divisor)
{
    double whole = sum.large / TOW_LARGE_SCALE + sum.other;
    if (isfinite(whole) || !isfinite(sum.large) || isnan(sum.other))
        return TIDY(whole / divisor);
    /* The average of finite values is finite, whichever way their sum was rounded. */
    double average = (sum.large + sum.other * TOW_LARGE_SCALE) / divisor / TOW_LARGE_SCALE;
    return isfinite(average) ? average : average > 0 ? DBL_MAX : -DBL_MAX;
}

#define INTEGERS(bits)                                                                             \
    COMBINER(sum_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a + b)                             \
    COMBINER(product_u##bits, uint##bits##_t, uint64_t, SAME, SAME, (a * b))                       \
    COMBINER(min_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a < b ? a : b)                     \
    COMBINER(max_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a > b ? a : b)                     \
    COMBINER(min_i##bits, int##bits##_t, int64_t, SAME, SAME, a < b ? a : b)                       \
    COMBINER(max_i##bits, int##bits##_t, int64_t, SAME, SAME, a > b ? a : b)

#define FLOATS(name, stored, wide, widen, narrow)                                                  \
    COMBINER(sum_##name, stored, wide, widen, narrow, a + b)                                       \
    COMBINER(product_##name, stored, wide, widen, narrow, (a * b))                                 \
    COMBINER(min_##name, stored, wide, widen, narrow, a < b || isnan(a) ? a : b)                   \
    COMBINER(max_##name, stored, wide, widen, narrow, a > b || isnan(a) ? a : b)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
COMBINER(and_bits, uint8_t, uint8_t, SAME, SAME, (a & b))
COMBINER(or_bits, uint8_t, uint8_t, SAME, SAME, a | b)
COMBINER(xor_bits, uint8_t, uint8_t, SAME, SAME, a ^ b)
FLOATS(f16, uint16_t, float, from_f16, to_f16)
FLOATS(bf16, uint16_t, float, from_bf16, to_bf16)
FLOATS(f32, float, float, SAME, TIDY)
FLOATS(f64, double, double, SAME, TIDY)
CONVERTERS(i8, int8_t, int32_t, (int32_t)x, divide_down(x, n))
CONVERTERS(u8, uint8_t, uint32_t, x, divide_down(x, n))
CONVERTERS(i16, int16_t, int32_t, x, divide_down(x, n))
CONVERTERS(u16, uint16_t, uint32_t, x, divide_down(x, n))
CONVERTERS(i32, int32_t, int64_t, x, divide_down(x, n))
CONVERTERS(u32, uint32_t, int64_t, x, divide_down(x, n))
CONVERTERS(i64, int64_t, halves, split_integer(x >> 32, (uint32_t)x), divide_halves(x, n))
CONVERTERS(u64, uint64_t, halves, split_integer((int64_t)(x >> 32), (uint32_t)x),
           divide_halves(x, n))
CONVERTERS(f16, uint16_t, float, from_f16(x), to_f16(x / (float)n))
CONVERTERS(bf16, uint16_t, float, from_bf16(x) * TOW_BFLOAT16_SCALE,
           to_bf16(x / ((float)n * TOW_BFLOAT16_SCALE)))
CONVERTERS(f32, float, double, (double)x, TIDY(x / n))
CONVERTERS(f64, double, float_pair, split_float(x), divide_pair(x, n))
LONG_FLOATS(f32, float, TOW_LARGE_FLOAT32)
LONG_FLOATS(f64, double, TOW_LARGE_FLOAT64)

#define EVERY_TYPE(f)                                                                              \
    {NULL,    f##_i8,  f##_u8,  f##_i16,  f##_u16, f##_i32, f##_u32,                               \
     f##_i64, f##_u64, f##_f16, f##_bf16, f##_f32, f##_f64}

const tow_kernels tow_scalar_kernels = {
    "scalar",
    .combine = {TOW_INTEGER_ROWS(8), TOW_INTEGER_ROWS(16), TOW_INTEGER_ROWS(32),
                TOW_INTEGER_ROWS(64), [TOW_FLOAT16] = TOW_FLOAT_ROW(f16),
                [TOW_BFLOAT16] = TOW_FLOAT_ROW(bf16), [TOW_FLOAT32] = TOW_FLOAT_ROW(f32),
                [TOW_FLOAT64] = TOW_FLOAT_ROW(f64)},
    .widen = EVERY_TYPE(widen),
    .narrow = EVERY_TYPE(narrow),
    .check = {[TOW_FLOAT32] = check_f32, [TOW_FLOAT64] = check_f64},
    .divide = {[TOW_FLOAT32] = divide_f32, [TOW_FLOAT64] = divide_f64}};
