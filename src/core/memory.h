/* Memory for the bytes of messages, requests and replies. */
#ifndef TOW_CORE_MEMORY_H
#define TOW_CORE_MEMORY_H

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { TOW_HUGE_PAGE = 2 << 20, TOW_HUGE_BUFFER = 2 * TOW_HUGE_PAGE };

/* Like malloc(), but never NULL for a size of 0. From TOW_HUGE_BUFFER on it asks for huge pages,
 * which spare a buffer most of its page faults, and halve the cost of a copy into it. */
static inline void *tow_buffer_allocate(uint64_t size)
{
    void *data;
    if (size < TOW_HUGE_BUFFER)
        return malloc(size ? size : 1);
    if (size > PTRDIFF_MAX || posix_memalign(&data, TOW_HUGE_PAGE, size) != 0)
        return NULL;
    madvise(data, size, MADV_HUGEPAGE);
    return data;
}

#endif
