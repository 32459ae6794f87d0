/* Where the memory of tow_allocate() is, for a local peer that wants to map it. */
#ifndef TOW_LINK_SHM_ALLOCATION_H
#define TOW_LINK_SHM_ALLOCATION_H

#include "gpu/host_memory.h"

#include <sys/uio.h>

/* This travels in a window's key, or in a START frame. */
typedef struct tow_backing {
    uint64_t descriptor, inode, offset; /* `inode` is 0 for any other memory. */
} tow_backing;

typedef struct tow_backed_piece {
    struct iovec place;
    tow_backing backing;
} tow_backed_piece;

/* Like a shared mmap(), at an address that huge pages can have. */
void *tow_map_aligned(int fd, size_t size, int protection);

/* Takes no engine's lock. */
tow_backing tow_backing_of(const char *data, size_t size);

/* The allocation that has those bytes, or an empty mapping. Takes no engine's lock. */
tow_host_mapping tow_allocation_at(const char *data, size_t size);

#endif
