/* Keeps freed blocks of one size, so that a steady flow of messages never calls malloc. */
#ifndef TOW_CORE_POOL_H
#define TOW_CORE_POOL_H

#include <stdlib.h>

/* A kept block would hide a use after free from AddressSanitizer. */
#ifdef TOW_SANITIZED
enum { TOW_POOL_KEEPS = 0 };
#else
enum { TOW_POOL_KEEPS = 1024 };
#endif

typedef struct tow_pool {
    void *first;
    int count;
} tow_pool;

static inline void *tow_pool_take(tow_pool *pool, size_t size)
{
    void *block = pool->first;
    if (!block)
        return malloc(size);
    pool->first = *(void **)block;
    pool->count--;
    return block;
}

static inline void tow_pool_give(tow_pool *pool, void *block)
{
    if (pool->count >= TOW_POOL_KEEPS) {
        free(block);
        return;
    }
    *(void **)block = pool->first;
    pool->first = block;
    pool->count++;
}

static inline void tow_pool_free(tow_pool *pool)
{
    for (void *block; (block = pool->first); free(block))
        pool->first = *(void **)block;
}

#endif
