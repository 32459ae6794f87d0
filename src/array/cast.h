/* Casts between the floating-point formats. */
#ifndef TOW_ARRAY_CAST_H
#define TOW_ARRAY_CAST_H

#include <towline/array.h>

/* How many elements the loops of this folder take at a time, so that their work stays in the cache.
 */
enum { TOW_ARRAY_BLOCK = 2048 };

/* 0 for TOW_FORMAT_OPAQUE, and for a number that is no format. */
size_t tow_format_size(tow_element_format format);

/* Casts up to TOW_ARRAY_BLOCK contiguous elements between two different floating-point formats. */
void tow_cast(void *to, tow_element_format to_format, const void *from,
              tow_element_format from_format, size_t count);

#endif
