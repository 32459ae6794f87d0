/* Loops over strided arrays in host memory: copies, casts, checksums and sparse patches.
 *
 * They are what moving a model's weights needs beside regions. Each runs on the caller's thread,
 * takes no lock and allocates nothing. Results are the same on every processor, and depend on an
 * array's elements in C order, never on its strides or its alignment.
 *
 * A cast rounds to the nearest value, and then to even. A value that is too large becomes infinite,
 * or the largest one in TOW_FORMAT_E4M3, which has no infinity. A NaN stays a NaN. */
#ifndef TOWLINE_ARRAY_H
#define TOWLINE_ARRAY_H

#include <towline/base.h>

#define TOW_ARRAY_DIMS_MAX 64

/* X(code, name, bytes) */
#define TOW_FLOAT_FORMAT_TABLE(X)                                                                  \
    X(TOW_FORMAT_E4M3, "float8_e4m3fn", 1)                                                         \
    X(TOW_FORMAT_E5M2, "float8_e5m2", 1)                                                           \
    X(TOW_FORMAT_FLOAT16, "float16", 2)                                                            \
    X(TOW_FORMAT_BFLOAT16, "bfloat16", 2)                                                          \
    X(TOW_FORMAT_FLOAT32, "float32", 4)                                                            \
    X(TOW_FORMAT_FLOAT64, "float64", 8)

typedef enum tow_element_format {
    TOW_FORMAT_OPAQUE, /* Elements of any size, which are never cast. */
#define TOW_FORMAT_CODE(code, name, bytes) code,
    TOW_FLOAT_FORMAT_TABLE(TOW_FORMAT_CODE)
#undef TOW_FORMAT_CODE
} tow_element_format;

typedef struct tow_array {
    void *data; /* The first element. */
    tow_element_format format;
    size_t item_size;
    size_t dims;
    const int64_t *shape;
    const int64_t *strides; /* In bytes. They may be negative, and 0 in an array that is read. */
} tow_array;

/* Copies between arrays of one shape that do not overlap, and casts if their formats differ.
 * Fails with TOW_INVALID. */
TOW_API tow_status tow_array_copy(const tow_array *to, const tow_array *from);

/* Gives 64 bits that stand for the elements after a cast to `format`. They detect accidents, and
 * are no protection against someone who chooses the values. Fails with TOW_INVALID. */
TOW_API tow_status tow_array_checksum(const tow_array *array, tow_element_format format,
                                      uint64_t *checksum);

/* Writes a patch that holds each element whose bits differ between `before` and `after`, once both
 * are cast to `format`. It takes the element's size and about one byte more for each.
 * Fails with TOW_INVALID, or with TOW_TRUNCATED if the patch needs more than `capacity` bytes. */
TOW_API tow_status tow_array_diff(const tow_array *before, const tow_array *after,
                                  tow_element_format format, void *patch, size_t capacity,
                                  size_t *size);

/* Stores the elements of such a patch in an array of that shape and format. Fails with TOW_INVALID,
 * also if the patch does not fit the array, of which some elements may have changed by then. */
TOW_API tow_status tow_array_patch(const tow_array *array, const void *patch, size_t size);

#endif
