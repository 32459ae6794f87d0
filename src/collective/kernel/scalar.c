/* One element at a time: the definition of each operator, and the tail of every vector kernel. */
#include "collective/kernel/kernel.h"

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Drops the low `count` bits, rounding to the nearest and then to even. */
static uint32_t round_off(uint32_t bits, unsigned count)
{
    return (bits + (UINT32_C(1) << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static float from_f16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00)
        return float_of(sign | rest | 0x7f800000);
    return float_of(sign | bits_of(float_of(rest) * 0x1p112F));
}

static uint16_t to_f16(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    float size = fabsf(value);
    if (isnan(value))
        return 0x7e00;
    if (size >= 0x1p16F)
        return (uint16_t)(sign | 0x7c00);
    /* Beside 0.5, the last bit of a float is worth that of a denormal half. */
    if (size < 0x1p-14F)
        return (uint16_t)(sign | (bits_of(size + 0.5F) - bits_of(0.5F)));
    return (uint16_t)(sign | round_off(bits_of(size * 0x1p-112F), 13));
}

static float from_bf16(uint16_t half)
{
    return float_of((uint32_t)half << 16);
}

static uint16_t to_bf16(float value)
{
    return isnan(value) ? 0x7fc0 : (uint16_t)round_off(bits_of(value), 16);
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

#define DIVIDER(name, stored, wide, widen, narrow, expression)                                     \
    static size_t name(char *data, size_t size, int divisor)                                       \
    {                                                                                              \
        for (size_t at = 0; at < size; at += sizeof(stored)) {                                     \
            stored x;                                                                              \
            memcpy(&x, data + at, sizeof x);                                                       \
            wide a = (wide)widen(x), b = (wide)divisor, result = expression;                       \
            x = (stored)narrow(result);                                                            \
            memcpy(data + at, &x, sizeof x);                                                       \
        }                                                                                          \
        return size;                                                                               \
    }

#define INTEGERS(bits)                                                                             \
    COMBINER(sum_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a + b)                             \
    COMBINER(product_u##bits, uint##bits##_t, uint64_t, SAME, SAME, (a * b))                       \
    COMBINER(min_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a < b ? a : b)                     \
    COMBINER(max_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a > b ? a : b)                     \
    COMBINER(min_i##bits, int##bits##_t, int64_t, SAME, SAME, a < b ? a : b)                       \
    COMBINER(max_i##bits, int##bits##_t, int64_t, SAME, SAME, a > b ? a : b)                       \
    DIVIDER(divide_u##bits, uint##bits##_t, uint64_t, SAME, SAME, a / b)                           \
    DIVIDER(divide_i##bits, int##bits##_t, int64_t, SAME, SAME, a / b - (a % b < 0))

#define FLOATS(name, stored, wide, widen, narrow)                                                  \
    COMBINER(sum_##name, stored, wide, widen, narrow, a + b)                                       \
    COMBINER(product_##name, stored, wide, widen, narrow, (a * b))                                 \
    COMBINER(min_##name, stored, wide, widen, narrow, a < b || isnan(a) ? a : b)                   \
    COMBINER(max_##name, stored, wide, widen, narrow, a > b || isnan(a) ? a : b)                   \
    DIVIDER(divide_##name, stored, wide, widen, narrow, a / b)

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

const tow_kernels tow_scalar_kernels = {
    "scalar",
    .combine = {TOW_INTEGER_ROWS(8), TOW_INTEGER_ROWS(16), TOW_INTEGER_ROWS(32),
                TOW_INTEGER_ROWS(64), [TOW_FLOAT16] = TOW_FLOAT_ROW(f16),
                [TOW_BFLOAT16] = TOW_FLOAT_ROW(bf16), [TOW_FLOAT32] = TOW_FLOAT_ROW(f32),
                [TOW_FLOAT64] = TOW_FLOAT_ROW(f64)},
    .divide = {NULL, divide_i8, divide_u8, divide_i16, divide_u16, divide_i32, divide_u32,
               divide_i64, divide_u64, divide_f16, divide_bf16, divide_f32, divide_f64}};
