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

/* What a set lacks is NULL. Bool, the average and most signed operators borrow others' entries. */
typedef struct tow_kernels {
    const char *name;
    tow_combiner *combine[TOW_TYPES][TOW_OPERATORS];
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

/* Sizes are in bytes. An average combines as a sum, and is divided at the end. */
void tow_combine(const tow_arithmetic *arithmetic, char *out, const char *a, const char *b,
                 size_t size);
void tow_divide(const tow_arithmetic *arithmetic, char *data, size_t size, int divisor);

/* The rest is for the sets. Each defines these functions by the same names. */
#define TOW_INTEGER_ROWS(bits)                                                                     \
    [TOW_INT##bits] = {[TOW_MINIMUM] = min_i##bits, [TOW_MAXIMUM] = max_i##bits},                  \
    [TOW_UINT##bits] = {sum_u##bits, product_u##bits, min_u##bits, max_u##bits,                    \
                        NULL,        and_bits,        or_bits,     xor_bits}
#define TOW_FLOAT_ROW(name) {sum_##name, product_##name, min_##name, max_##name}

#endif
