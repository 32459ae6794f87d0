/* Picks a kernel by processor, type and operator. */
#include "collective/kernel/kernel.h"

#include "core/float_mode.h"
#include "core/status.h"

size_t tow_kernels_list(const tow_kernels *sets[TOW_KERNEL_SETS])
{
    size_t count = 0;
    sets[count++] = &tow_scalar_kernels;
    sets[count++] = &tow_baseline_kernels;
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C. */
    if (__builtin_cpu_supports("avx2"))
        sets[count++] = &tow_avx2_kernels;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        sets[count++] = &tow_avx512_kernels;
#endif
    return count;
}

const tow_kernels *tow_kernels_best(void)
{
    const tow_kernels *sets[TOW_KERNEL_SETS];
    return sets[tow_kernels_list(sets) - 1];
}

size_t tow_type_size(tow_type type)
{
#define SIZE(code, name, bytes) bytes,
    static const uint8_t sizes[] = {TOW_TYPE_TABLE(SIZE)};
#undef SIZE
    return sizes[type];
}

const char *tow_type_name(tow_type type)
{
#define NAME(code, name, bytes) name,
    static const char *const names[] = {TOW_TYPE_TABLE(NAME)};
#undef NAME
    return (unsigned)type < TOW_TYPES ? names[type] : "?";
}

const char *tow_operator_name(tow_operator how)
{
    static const char *const names[] = {"sum", "product", "min", "max",
                                        "avg", "band",    "bor", "bxor"};
    return (unsigned)how < TOW_OPERATORS ? names[how] : "?";
}

tow_status tow_operator_check(tow_type type, tow_operator how)
{
    if ((unsigned)how >= TOW_OPERATORS)
        return tow_fail(TOW_INVALID, "there is no operator %d: pass a tow_operator", (int)how);
    if (type >= TOW_FLOAT16 && how >= TOW_BIT_AND)
        return tow_fail(TOW_INVALID, "%s works on integers and bool, not on %s: view them as such",
                        tow_operator_name(how), tow_type_name(type));
    if (type == TOW_BOOL && how == TOW_AVERAGE)
        return tow_fail(TOW_INVALID, "bool has no average: convert it to a float type");
    return TOW_OK;
}

static tow_combiner *combiner(const tow_kernels *kernels, tow_type type, tow_operator how)
{
    bool compares = how == TOW_MINIMUM || how == TOW_MAXIMUM;
    if (type == TOW_BOOL && how < TOW_BIT_AND)
        how = how == TOW_SUM || how == TOW_MAXIMUM ? TOW_BIT_OR : TOW_BIT_AND;
    if (type == TOW_BOOL)
        return kernels->combine[TOW_UINT8][how];
    /* Each signed type comes just before its unsigned one. */
    bool borrows = type < TOW_FLOAT16 && (type - TOW_INT8) % 2 == 0 && !compares;
    return kernels->combine[type + borrows][how];
}

void tow_combine(const tow_arithmetic *arithmetic, char *out, const char *a, const char *b,
                 size_t size)
{
    tow_combiner *quick = combiner(arithmetic->kernels, arithmetic->type, arithmetic->how);
    unsigned mode = tow_float_mode_reset();
    size_t done = quick ? quick(out, a, b, size) : 0;
    if (done < size)
        combiner(&tow_scalar_kernels, arithmetic->type, arithmetic->how)(out + done, a + done,
                                                                         b + done, size - done);
    tow_float_mode_restore(mode);
}

tow_type tow_wide_type(tow_type type)
{
    if (type >= TOW_FLOAT16)
        return type < TOW_FLOAT32 ? TOW_FLOAT32 : TOW_FLOAT64;
    return type < TOW_INT32 ? TOW_UINT32 : TOW_UINT64;
}

size_t tow_wide_size(tow_type type)
{
    return type < TOW_INT16 ? 4 : 2 * tow_type_size(type);
}

void tow_widen(const tow_arithmetic *arithmetic, char *wide, const char *data, size_t size)
{
    tow_type type = arithmetic->type;
    tow_widener *quick = arithmetic->kernels->widen[type];
    unsigned mode = tow_float_mode_reset();
    size_t done = quick ? quick(wide, data, size) : 0;
    tow_scalar_kernels.widen[type](wide + done / tow_type_size(type) * tow_wide_size(type),
                                   data + done, size - done);
    tow_float_mode_restore(mode);
}

void tow_narrow(const tow_arithmetic *arithmetic, char *data, const char *wide, size_t size,
                int divisor)
{
    tow_type type = arithmetic->type;
    tow_narrower *quick = arithmetic->kernels->narrow[type];
    unsigned mode = tow_float_mode_reset();
    size_t done = quick ? quick(data, wide, size, divisor) : 0;
    tow_scalar_kernels.narrow[type](
        data + done, wide + done / tow_type_size(type) * tow_wide_size(type), size - done, divisor);
    tow_float_mode_restore(mode);
}

bool tow_has_large(const tow_arithmetic *arithmetic, const char *data, size_t size)
{
    bool large = false;
    size_t done = arithmetic->kernels->check[arithmetic->type](data, size, &large);
    tow_scalar_kernels.check[arithmetic->type](data + done, size - done, &large);
    return large;
}

void tow_divide(const tow_arithmetic *arithmetic, char *data, size_t size, int divisor)
{
    tow_divider *quick = arithmetic->kernels->divide[arithmetic->type];
    unsigned mode = tow_float_mode_reset();
    size_t done = quick ? quick(data, size, divisor) : 0;
    if (done < size)
        tow_scalar_kernels.divide[arithmetic->type](data + done, size - done, divisor);
    tow_float_mode_restore(mode);
}
