#include "core/copy.h"

#include "core/list.h"

#ifdef __SSE2__
#include <emmintrin.h>

enum { LINE = 64 }; /* A line that is streamed only in part is slow. */

static inline void stream_line(char *to, const char *from)
{
    __m128i parts[LINE / sizeof(__m128i)];
    memcpy(parts, from, LINE);
#pragma GCC unroll 4
    for (size_t i = 0; i < TOW_COUNT(parts); i++)
        _mm_stream_si128((__m128i *)to + i, parts[i]);
}
#endif

/* The clones stay private, since GCC would export them. */
TOW_WIDE static void copy_wide(char *to, const char *from, size_t size)
{
    tow_copy_ahead(to, from, size, 0, (uintptr_t)from + 512);
}

void tow_copy_long(char *to, const char *from, size_t size)
{
    copy_wide(to, from, size);
}

static inline void stream(char *to, const char *from, size_t size, uintptr_t next_from)
{
    size_t at = 0;
#ifdef __SSE2__
    at = TOW_MIN(-(uintptr_t)to % LINE, size);
    memcpy(to, from, at);
    for (size_t end = size - (size - at) % LINE; at < end; at += LINE) {
        if (next_from)
            __builtin_prefetch((const void *)(next_from + at), 0, 2);
        stream_line(to + at, from + at);
    }
#else
    (void)next_from;
#endif
    memcpy(to + at, from + at, size - at);
}

void tow_copy_past_cache(char *to, const char *from, size_t size)
{
    stream(to, from, size, 0);
}

void tow_copy_past_cache_ahead(char *to, const char *from, size_t size, uintptr_t next_from)
{
    stream(to, from, size, next_from);
}

/* One stream stalls at each new page of the source or the destination, and two hide that. */
void tow_copy_large(char *to, const char *from, size_t size)
{
    size_t at = 0;
#ifdef __SSE2__
    at = TOW_MIN(-(uintptr_t)to % LINE, size);
    memcpy(to, from, at);
    size_t half = (size - at) / 2 / LINE * LINE;
    for (size_t end = at + half; at < end; at += LINE) {
        for (size_t line = at; line <= at + half; line += half) {
            __builtin_prefetch((const void *)((uintptr_t)from + line + 512));
            stream_line(to + line, from + line);
        }
    }
    at += half;
#endif
    memcpy(to + at, from + at, size - at);
}

void tow_copy_fence(void)
{
#ifdef __SSE2__
    _mm_sfence();
#endif
}
