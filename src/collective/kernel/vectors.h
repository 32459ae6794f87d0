/* The vector kernels, written once for every width. The file that includes this defines:
 *
 * KERNELS, NAME   the set's symbol and name
 * WIDTH           the bytes in a vector
 * TARGET          the attribute that allows its instructions
 * FROM_F16(h), TO_F16(f), F16    conversions between half a vector of type F16 and a vector of
 *                                floats, if the processor has them */
#include "collective/kernel/kernel.h"

#define VECTOR(name, element) typedef element name __attribute__((vector_size(WIDTH)))
VECTOR(i8, int8_t);
VECTOR(u8, uint8_t);
VECTOR(i16, int16_t);
VECTOR(u16, uint16_t);
VECTOR(i32, int32_t);
VECTOR(u32, uint32_t);
VECTOR(i64, int64_t);
VECTOR(u64, uint64_t);
VECTOR(f32, float);
VECTOR(f64, double);
typedef uint16_t bf16 __attribute__((vector_size(WIDTH / 2)));

/* A comparison gives lanes of all ones or all zeros. */
#define PICK(type, mask, a, b) ((type)(((u8)(mask) & (u8)(a)) | (~(u8)(mask) & (u8)(b))))

#define SUM(type, a, b) ((a) + (b))
#define PRODUCT(type, a, b) ((a) * (b))
#define AND(type, a, b) ((a) & (b))
#define OR(type, a, b) ((a) | (b))
#define XOR(type, a, b) ((a) ^ (b))
#define MIN(type, a, b) PICK(type, (a) < (b), a, b)
#define MAX(type, a, b) PICK(type, (a) > (b), a, b)
#define MIN_OR_NAN(type, a, b) PICK(type, ((a) < (b)) | ((a) != (a)), a, b)
#define MAX_OR_NAN(type, a, b) PICK(type, ((a) > (b)) | ((a) != (a)), a, b)

TARGET static inline f32 tidy_f32(f32 x)
{
    return PICK(f32, x != x, (u32){0} + 0x7fc00000, x);
}

TARGET static inline f64 tidy_f64(f64 x)
{
    return PICK(f64, x != x, (u64){0} + 0x7ff8000000000000, x);
}

/* To the nearest, and then to even. The result is in the upper half of each lane. */
TARGET static inline u32 round_bf16(f32 x)
{
    u32 bits = (u32)tidy_f32(x);
    return bits + 0x7fff + (bits >> 16 & 1);
}

/* Each of these applies `how` to two vectors as they are stored. A lane holds two bfloat16. */
#define ON_INTEGERS(how, type, x, y) how(type, x, y)
#define ON_F32(how, type, x, y) tidy_f32(how(f32, x, y))
#define ON_F64(how, type, x, y) tidy_f64(how(f64, x, y))
#define ON_F16(how, type, x, y) TO_F16(tidy_f32(how(f32, FROM_F16(x), FROM_F16(y))))
#define LOWER(x) ((f32)((x) << 16))
#define UPPER(x) ((f32)((x) & 0xffff0000))
#define ON_BF16(how, type, x, y)                                                                   \
    (round_bf16(how(f32, LOWER(x), LOWER(y))) >> 16 |                                              \
     (u32)UPPER(round_bf16(how(f32, UPPER(x), UPPER(y)))))

#define COMBINER(name, type, on, how)                                                              \
    TARGET static size_t name(char *out, const char *a, const char *b, size_t size)                \
    {                                                                                              \
        size_t whole = size - size % sizeof(type);                                                 \
        for (size_t at = 0; at < whole; at += sizeof(type)) {                                      \
            type x, y;                                                                             \
            memcpy(&x, a + at, sizeof x);                                                          \
            memcpy(&y, b + at, sizeof y);                                                          \
            x = on(how, type, x, y);                                                               \
            memcpy(out + at, &x, sizeof x);                                                        \
        }                                                                                          \
        return whole;                                                                              \
    }

/* Between a vector x of a 16-bit type and one of float32, whose sums are divided by n. */
#define CONVERTERS(name, type, widen, narrow)                                                      \
    TARGET static size_t widen_##name(char *wide, const char *data, size_t size)                   \
    {                                                                                              \
        size_t whole = size - size % sizeof(type);                                                 \
        for (size_t at = 0; at < whole; at += sizeof(type)) {                                      \
            type x;                                                                                \
            memcpy(&x, data + at, sizeof x);                                                       \
            f32 result = widen;                                                                    \
            memcpy(wide + 2 * at, &result, sizeof result);                                         \
        }                                                                                          \
        return whole;                                                                              \
    }                                                                                              \
    TARGET static size_t narrow_##name(char *data, const char *wide, size_t size, int n)           \
    {                                                                                              \
        size_t whole = size - size % sizeof(type);                                                 \
        for (size_t at = 0; at < whole; at += sizeof(type)) {                                      \
            f32 x;                                                                                 \
            memcpy(&x, wide + 2 * at, sizeof x);                                                   \
            type result = narrow;                                                                  \
            memcpy(data + at, &result, sizeof result);                                             \
        }                                                                                          \
        return whole;                                                                              \
    }

#define LONG_FLOATS(type, element, limit)                                                          \
    TARGET static size_t check_##type(const char *data, size_t size, bool *large)                  \
    {                                                                                              \
        size_t whole = size - size % sizeof(type);                                                 \
        u64 found = {0};                                                                           \
        for (size_t at = 0; at < whole; at += sizeof(type)) {                                      \
            type x;                                                                                \
            memcpy(&x, data + at, sizeof x);                                                       \
            found |= (u64)(x >= (limit)) | (u64)(x <= -(limit));                                   \
        }                                                                                          \
        for (size_t lane = 0; lane < WIDTH / sizeof(uint64_t); lane++)                             \
            *large |= found[lane] != 0;                                                            \
        return whole;                                                                              \
    }                                                                                              \
    TARGET static size_t divide_##type(char *data, size_t size, int divisor)                       \
    {                                                                                              \
        size_t whole = size - size % sizeof(type);                                                 \
        for (size_t at = 0; at < whole; at += sizeof(type)) {                                      \
            type x;                                                                                \
            memcpy(&x, data + at, sizeof x);                                                       \
            x = tidy_##type(x / (element)divisor);                                                 \
            memcpy(data + at, &x, sizeof x);                                                       \
        }                                                                                          \
        return whole;                                                                              \
    }

#define INTEGERS(bits)                                                                             \
    COMBINER(sum_u##bits, u##bits, ON_INTEGERS, SUM)                                               \
    COMBINER(product_u##bits, u##bits, ON_INTEGERS, PRODUCT)                                       \
    COMBINER(min_u##bits, u##bits, ON_INTEGERS, MIN)                                               \
    COMBINER(max_u##bits, u##bits, ON_INTEGERS, MAX)                                               \
    COMBINER(min_i##bits, i##bits, ON_INTEGERS, MIN)                                               \
    COMBINER(max_i##bits, i##bits, ON_INTEGERS, MAX)

#define FLOATS(name, type, on)                                                                     \
    COMBINER(sum_##name, type, on, SUM)                                                            \
    COMBINER(product_##name, type, on, PRODUCT)                                                    \
    COMBINER(min_##name, type, on, MIN_OR_NAN)                                                     \
    COMBINER(max_##name, type, on, MAX_OR_NAN)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
COMBINER(and_bits, u8, ON_INTEGERS, AND)
COMBINER(or_bits, u8, ON_INTEGERS, OR)
COMBINER(xor_bits, u8, ON_INTEGERS, XOR)
FLOATS(bf16, u32, ON_BF16)
FLOATS(f32, f32, ON_F32)
FLOATS(f64, f64, ON_F64)
LONG_FLOATS(f32, float, TOW_LARGE_FLOAT32)
LONG_FLOATS(f64, double, TOW_LARGE_FLOAT64)
CONVERTERS(bf16, bf16, LOWER(__builtin_convertvector(x, u32)) * TOW_BFLOAT16_SCALE,
           __builtin_convertvector(round_bf16(x / ((float)n * TOW_BFLOAT16_SCALE)) >> 16, bf16))
#ifdef F16
FLOATS(f16, F16, ON_F16)
CONVERTERS(f16, F16, FROM_F16(x), TO_F16(tidy_f32(x / (float)n)))
#endif

const tow_kernels KERNELS = {
    NAME,
    .combine = {TOW_INTEGER_ROWS(8), TOW_INTEGER_ROWS(16), TOW_INTEGER_ROWS(32),
                TOW_INTEGER_ROWS(64), [TOW_BFLOAT16] = TOW_FLOAT_ROW(bf16),
                [TOW_FLOAT32] = TOW_FLOAT_ROW(f32), [TOW_FLOAT64] = TOW_FLOAT_ROW(f64)},
    .widen[TOW_BFLOAT16] = widen_bf16,
    .narrow[TOW_BFLOAT16] = narrow_bf16,
    .check = {[TOW_FLOAT32] = check_f32, [TOW_FLOAT64] = check_f64},
    .divide = {[TOW_FLOAT32] = divide_f32, [TOW_FLOAT64] = divide_f64},
#ifdef F16
    .combine[TOW_FLOAT16] = TOW_FLOAT_ROW(f16),
    .widen[TOW_FLOAT16] = widen_f16,
    .narrow[TOW_FLOAT16] = narrow_f16,
#endif
};
