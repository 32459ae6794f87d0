/* A local peer's allocated memory, mapped here for reading. It keeps that memory alive. */
#ifndef TOW_LINK_SHM_MAPPING_H
#define TOW_LINK_SHM_MAPPING_H

#include "link/shm/allocation.h"

#include <sys/types.h>

/* It covers the whole allocation. */
typedef struct tow_mapping {
    char *data;
    size_t size;
    uint64_t inode;
} tow_mapping;

/* False if the memory has no backing, the system refuses, or this process has too many mappings. */
bool tow_mapping_open(tow_mapping *mapping, pid_t owner, const tow_backing *backing);
void tow_mapping_close(const tow_mapping *mapping);

/* NULL unless the mapping has `size` bytes at `offset`. */
static inline char *tow_mapping_at(const tow_mapping *mapping, uint64_t offset, size_t size)
{
    return size <= mapping->size && offset <= mapping->size - size ? mapping->data + offset : NULL;
}

#endif
