#include "core/copy.h"

#include "core/list.h"

#ifdef __SSE2__
#include <emmintrin.h>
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

void tow_copy_past_cache(char *to, const char *from, size_t size)
{
    size_t at = 0;
#ifdef __SSE2__
    enum { LINE = 64 }; /* A line that is streamed only in part is slow. */
    at = TOW_MIN(-(uintptr_t)to % LINE, size);
    memcpy(to, from, at);
    for (size_t end = size - (size - at) % LINE; at < end; at += sizeof(__m128i))
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
#endif
    memcpy(to + at, from + at, size - at);
}

/* One stream stalls at each new page of the source or the destination, and two hide that. */
void tow_copy_large(char *to, const char *from, size_t size)
{
    size_t at = 0;
#ifdef __SSE2__
    enum { LINE = 64 };
    at = TOW_MIN(-(uintptr_t)to % LINE, size);
    memcpy(to, from, at);
    size_t half = (size - at) / 2 / LINE * LINE;
    for (size_t end = at + half; at < end; at += LINE) {
        for (size_t line = at; line <= at + half; line += half) {
            __m128i parts[LINE / sizeof(__m128i)];
            __builtin_prefetch((const void *)((uintptr_t)from + line + 512));
            memcpy(parts, from + line, LINE);
            for (size_t i = 0; i < TOW_COUNT(parts); i++)
                _mm_stream_si128((__m128i *)(to + line) + i, parts[i]);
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
