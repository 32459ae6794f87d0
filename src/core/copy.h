/* Copies that are not left to memcpy.
 *
 * On AMD processors, the instruction behind a long memcpy runs at a third of its speed or less when
 * the destination is a few bytes further into its page than the source. That is common: NumPy's
 * arrays begin 16 bytes in. */
#ifndef TOW_CORE_COPY_H
#define TOW_CORE_COPY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* The destination is then 1 to TOW_ALIAS_DISTANCE - 1 bytes further into its page. */
enum { TOW_ALIAS_DISTANCE = 32, TOW_ALIAS_PERIOD = 4096 };

/* Whether a long copy that the kernel makes between these addresses would be that slow. */
static inline bool tow_copy_aliases(const void *to, const void *from)
{
#ifdef __x86_64__
    uintptr_t distance = ((uintptr_t)to - (uintptr_t)from) % TOW_ALIAS_PERIOD;
    return distance && distance < TOW_ALIAS_DISTANCE && __builtin_cpu_is("amd");
#else
    (void)to, (void)from;
    return false;
#endif
}

/* Marks a function that is compiled for wide vectors too. The loader picks, before a sanitizer has
 * started. */
#if defined(__x86_64__) && !defined(TOW_SANITIZED)
#define TOW_WIDE __attribute__((target_clones("avx2", "default")))
#else
#define TOW_WIDE
#endif

/* For a TOW_WIDE function. The following copy will read at `next_from`, and write at `next_to`
 * unless that is 0. Neither need be valid. */
static inline void tow_copy_ahead(char *to, const char *from, size_t size, uintptr_t next_to,
                                  uintptr_t next_from)
{
    typedef char half_line __attribute__((vector_size(32), aligned(1), may_alias));
    size_t at = 0;
    for (; size - at >= 2 * sizeof(half_line); at += 2 * sizeof(half_line)) {
        __builtin_prefetch((const void *)(next_from + at));
        if (next_to)
            __builtin_prefetch((const void *)(next_to + at), 1);
        ((half_line *)(to + at))[0] = ((const half_line *)(from + at))[0];
        ((half_line *)(to + at))[1] = ((const half_line *)(from + at))[1];
    }
    if (at < size)
        memcpy(to + at, from + at, size - at);
}

void tow_copy_long(char *to, const char *from, size_t size);

static inline void tow_copy_bytes(char *to, const char *from, size_t size)
{
    if (size > 1024)
        tow_copy_long(to, from, size);
    else
        memcpy(to, from, size);
}

/* A memcpy that does not first read the destination into the cache, where the processor can.
 * Other threads are sure to see the bytes only after tow_copy_fence(), which serves any number. */
void tow_copy_past_cache(char *to, const char *from, size_t size);
void tow_copy_fence(void);

/* The same, for a source that is not in the cache either. The first suits one of many blocks, and
 * `next_from` is as for tow_copy_ahead(). */
void tow_copy_past_cache_ahead(char *to, const char *from, size_t size, uintptr_t next_from);
void tow_copy_large(char *to, const char *from, size_t size);

#endif
