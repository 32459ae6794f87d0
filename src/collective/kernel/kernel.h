/* Element-wise arithmetic. Every set of kernels gives the same bits as the scalar one, for any
 * alignment, so ranks on different processors agree. To that end every NaN that they produce is the
 * positive, quiet one without a payload. */
#ifndef TOW_COLLECTIVE_KERNEL_H
#define TOW_COLLECTIVE_KERNEL_H

#include <string.h>
#include <towline/group.h>

enum { TOW_TYPES = TOW_FLOAT64 + 1, TOW_OPERATORS = TOW_BIT_XOR + 1 };

/* `out` may be `a` or `b`, and overlaps them in no other way. Returns how many bytes it has done:
 * a vector kernel leaves what does not fill a vector. */
typedef size_t tow_combiner(char *out, const char *a, const char *b, size_t size);
typedef size_t tow_divider(char *data, size_t size, int divisor);
/* Of these, `size` and the result count the bytes of `data`. */
typedef size_t tow_widener(char *wide, const char *data, size_t size);
typedef size_t tow_narrower(char *data, const char *wide, size_t size, int divisor);
typedef size_t tow_checker(const char *data, size_t size, bool *large);

/* An entry that a set lacks is NULL. Bool and most signed operators use the entries of other
 * types. */
typedef struct tow_kernels {
    const char *name;
    tow_combiner *combine[TOW_TYPES][TOW_OPERATORS];
    tow_widener *widen[TOW_TYPES];
    tow_narrower *narrow[TOW_TYPES];
    tow_checker *check[TOW_TYPES];
    tow_divider *divide[TOW_TYPES];
} tow_kernels;

extern const tow_kernels tow_scalar_kernels, tow_baseline_kernels, tow_avx2_kernels,
    tow_avx512_kernels;

enum { TOW_KERNEL_SETS = 4 };

/* Lists the sets that this processor runs, from the scalar one to the fastest. */
size_t tow_kernels_list(const tow_kernels *sets[TOW_KERNEL_SETS]);
const tow_kernels *tow_kernels_best(void);

size_t tow_type_size(tow_type type);
const char *tow_type_name(tow_type type);
const char *tow_operator_name(tow_operator how);

/* Fails with TOW_INVALID if the type does not have the operator. */
tow_status tow_operator_check(tow_type type, tow_operator how);

typedef struct tow_arithmetic {
    const tow_kernels *kernels;
    tow_type type;
    tow_operator how;
} tow_arithmetic;

/* Sizes are in bytes. The operator is not TOW_AVERAGE. */
void tow_combine(const tow_arithmetic *arithmetic, char *out, const char *a, const char *b,
                 size_t size);

/* For averages, each type has a wide form that holds it exactly, and in which TOW_RANKS_MAX
 * elements add up without overflow. It is one or two elements of the wide type:
 *
 * 8- and 16-bit integers   32 bits
 * 32-bit integers          64 bits
 * 64-bit integers          the upper and the lower half, in 64 bits each
 * float16                  float32
 * bfloat16                 float32, times TOW_BFLOAT16_SCALE, for which it has just enough bits
 * float32                  float64
 * float64                  a large value times TOW_LARGE_SCALE and zero, or zero and another value
 */
#define TOW_BFLOAT16_SCALE 0x1p-16F
#define TOW_LARGE_SCALE 0x1p-17
#define TOW_LARGE_FLOAT32 0x1p111F
#define TOW_LARGE_FLOAT64 0x1p1007

_Static_assert(TOW_RANKS_MAX <= 1 << 16, "the wide forms have 16 bits to spare");

tow_type tow_wide_type(tow_type type);
size_t tow_wide_size(tow_type type);

/* `size` counts the bytes of `data`. Narrowing divides the sums, and rounds integers down. */
void tow_widen(const tow_arithmetic *arithmetic, char *wide, const char *data, size_t size);
void tow_narrow(const tow_arithmetic *arithmetic, char *data, const char *wide, size_t size,
                int divisor);

/* For float32 and float64, which need their wide form only if a value is large. */
bool tow_has_large(const tow_arithmetic *arithmetic, const char *data, size_t size);
void tow_divide(const tow_arithmetic *arithmetic, char *data, size_t size, int divisor);

/* The rest is for the sets. Each defines these functions by the same names. */
#define TOW_INTEGER_ROWS(bits)                                                                     \
    [TOW_INT##bits] = {[TOW_MINIMUM] = min_i##bits, [TOW_MAXIMUM] = max_i##bits},                  \
    [TOW_UINT##bits] = {sum_u##bits, product_u##bits, min_u##bits, max_u##bits,                    \
                        NULL,        and_bits,        or_bits,     xor_bits}
#define TOW_FLOAT_ROW(name) {sum_##name, product_##name, min_##name, max_##name}

#endif
