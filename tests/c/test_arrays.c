/* Copies, casts, checksums and patches of strided arrays. */
#include "nodes.h"

#include <stdlib.h>

enum { ROWS = 131, COLUMNS = 77, ELEMENTS = ROWS * COLUMNS, ITEM_MAX = 12 };

static const int64_t shape[] = {ROWS, COLUMNS};

/* A matrix in memory of its own, so that a sanitizer sees a step outside it. */
typedef struct matrix {
    tow_array array;
    int64_t strides[2];
    char *memory;
} matrix;

enum { ROW_MAJOR, COLUMN_MAJOR, BACKWARDS_WITH_GAPS, LAYOUTS };

static void make_matrix(matrix *made, int layout, tow_element_format format, size_t item_size)
{
    int64_t item = (int64_t)item_size;
    const int64_t strides[LAYOUTS][2] = {
        {COLUMNS * item, item}, {item, ROWS * item}, {-2 * COLUMNS * item, 2 * item}};
    memcpy(made->strides, strides[layout], sizeof made->strides);
    made->memory = calloc(1, 1 + ELEMENTS * item_size * (layout == BACKWARDS_WITH_GAPS ? 2 : 1));
    CHECK(made->memory);
    char *first = made->memory + 1 + (made->strides[0] < 0 ? (1 - ROWS) * made->strides[0] : 0);
    made->array = (tow_array){first, format, item_size, 2, shape, made->strides};
}

static char *element(const matrix *of, size_t number)
{
    return (char *)of->array.data + (int64_t)(number / COLUMNS) * of->strides[0] +
           (int64_t)(number % COLUMNS) * of->strides[1];
}

static void randomise(const matrix *which, size_t one_in)
{
    for (size_t i = 0; i < ELEMENTS; i++)
        if (test_random(one_in) == 0)
            for (size_t byte = 0; byte < which->array.item_size; byte++)
                element(which, i)[byte] = (char)test_random(256);
}

static bool equal(const matrix *a, const matrix *b)
{
    for (size_t i = 0; i < ELEMENTS; i++)
        if (memcmp(element(a, i), element(b, i), a->array.item_size) != 0)
            return false;
    return true;
}

static uint64_t checksum(const tow_array *array, tow_element_format format)
{
    uint64_t sum;
    CHECK_OK(tow_array_checksum(array, format, &sum));
    return sum;
}

TEST(copies_checksums_and_patches_agree_for_any_layouts_and_item_size)
{
    static char patch[ELEMENTS * ITEM_MAX];
    static const size_t sizes[] = {1, 2, 3, 4, 8, ITEM_MAX};
    for (size_t trial = 0; trial < COUNT(sizes) * LAYOUTS * LAYOUTS; trial++) {
        size_t item_size = sizes[trial / LAYOUTS / LAYOUTS], size;
        matrix source, copy;
        make_matrix(&source, (int)(trial % LAYOUTS), TOW_FORMAT_OPAQUE, item_size);
        make_matrix(&copy, (int)(trial / LAYOUTS % LAYOUTS), TOW_FORMAT_OPAQUE, item_size);
        randomise(&source, 1);
        CHECK_OK(tow_array_copy(&copy.array, &source.array));
        CHECK(equal(&copy, &source));
        CHECK_EQUAL(checksum(&copy.array, 0), checksum(&source.array, 0));
        randomise(&source, 200);
        CHECK(checksum(&copy.array, 0) != checksum(&source.array, 0));
        CHECK_OK(tow_array_diff(&copy.array, &source.array, 0, patch, sizeof patch, &size));
        CHECK(size < ELEMENTS * item_size / 30);
        CHECK_FAILS(tow_array_diff(&copy.array, &source.array, 0, patch, size - 1, &size),
                    TOW_TRUNCATED);
        CHECK_OK(tow_array_diff(&copy.array, &source.array, 0, patch, size, &size));
        CHECK_OK(tow_array_patch(&copy.array, patch, size));
        CHECK(equal(&copy, &source));
        free(source.memory);
        free(copy.memory);
    }
}

TEST(a_checksum_after_a_cast_is_that_of_the_cast_copy)
{
    static const size_t sizes[] = {0, 1, 1, 2, 2, 4, 8};
    for (tow_element_format from = TOW_FORMAT_E4M3; from <= TOW_FORMAT_FLOAT64; from++) {
        for (tow_element_format to = TOW_FORMAT_E4M3; to <= TOW_FORMAT_FLOAT64; to++) {
            matrix source, copy;
            make_matrix(&source, (int)test_random(LAYOUTS), from, sizes[from]);
            make_matrix(&copy, (int)test_random(LAYOUTS), to, sizes[to]);
            randomise(&source, 1);
            CHECK_OK(tow_array_copy(&copy.array, &source.array));
            CHECK_EQUAL(checksum(&source.array, to), checksum(&copy.array, to));
            free(source.memory);
            free(copy.memory);
        }
    }
}

static int by_value(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* Mostly zeros, and changes that cancel in a plain sum, are what a weak checksum misses. */
TEST(a_checksum_tells_where_in_an_array_of_zeros_two_bits_are)
{
    enum { WORDS = 600, PLACES = 150, PAIRS = PLACES * (PLACES - 1) / 2 };
    static uint64_t words[WORDS], sums[3 * PAIRS];
    const tow_array array = {words, TOW_FORMAT_OPAQUE, 8, 1, (int64_t[]){WORDS}, (int64_t[]){8}};
    static const unsigned bits[] = {0, 31, 63};
    size_t count = 0;
    for (size_t bit = 0; bit < COUNT(bits); bit++) {
        for (size_t i = 0; i < WORDS; i += WORDS / PLACES) {
            for (size_t j = 0; j < i; j += WORDS / PLACES) {
                words[i] = words[j] = UINT64_C(1) << bits[bit];
                sums[count++] = checksum(&array, TOW_FORMAT_OPAQUE);
                words[i] = words[j] = 0;
            }
        }
    }
    qsort(sums, count, sizeof *sums, by_value);
    for (size_t i = 1; i < count; i++)
        CHECK(sums[i] != sums[i - 1]);
}

static uint16_t narrowed(double value, tow_element_format format)
{
    uint16_t result;
    CHECK_OK(
        tow_array_copy(&(tow_array){.data = &result, .format = format, .item_size = 2},
                       &(tow_array){.data = &value, .format = TOW_FORMAT_FLOAT64, .item_size = 8}));
    return result;
}

TEST(a_cast_from_float64_rounds_once)
{
    CHECK_EQUAL(narrowed(1 + 0x1p-11, TOW_FORMAT_FLOAT16), 0x3c00);
    CHECK_EQUAL(narrowed(1 + 0x1p-11 + 0x1p-40, TOW_FORMAT_FLOAT16), 0x3c01);
    CHECK_EQUAL(narrowed(-1 - 0x3p-8 + 0x1p-40, TOW_FORMAT_BFLOAT16), 0xbf81);
    CHECK_EQUAL(narrowed(1e300, TOW_FORMAT_BFLOAT16), 0x7f80);
    CHECK_EQUAL(narrowed(-1e-300, TOW_FORMAT_FLOAT16), 0x8000);
}

TEST(arrays_and_patches_that_do_not_fit_are_refused)
{
    matrix floats, bytes;
    make_matrix(&floats, ROW_MAJOR, TOW_FORMAT_FLOAT32, 4);
    make_matrix(&bytes, ROW_MAJOR, TOW_FORMAT_OPAQUE, 4);
    tow_array row = floats.array, odd = floats.array, negative = floats.array;
    row.dims = 1;
    odd.item_size = 2;
    negative.shape = (int64_t[]){-1, 1};
    CHECK_FAILS(tow_array_copy(&floats.array, &bytes.array), TOW_INVALID);
    CHECK_FAILS(tow_array_copy(&floats.array, &row), TOW_INVALID);
    CHECK_FAILS(tow_array_copy(&odd, &odd), TOW_INVALID);
    CHECK_FAILS(tow_array_copy(&negative, &negative), TOW_INVALID);
    CHECK_FAILS(tow_array_patch(&row, "\x83\x01....", 6), TOW_INVALID);
    CHECK_OK(tow_array_patch(&row, "\x82\x01....", 6));
    CHECK_FAILS(tow_array_patch(&row, "\x82\x01....", 5), TOW_INVALID);
    for (int trial = 0; trial < 2000; trial++) {
        uint8_t noise[24];
        for (size_t i = 0; i < sizeof noise; i++)
            noise[i] = (uint8_t)(test_random(256) | (trial % 2 ? 0x80 : 0));
        tow_status status = tow_array_patch(&bytes.array, noise, test_random(sizeof noise));
        CHECK(status == TOW_OK || status == TOW_INVALID);
    }
    free(floats.memory);
    free(bytes.memory);
}
