/* The I/O request with which sender.c and reader.c copy between the two processes. */
#ifndef TOW_LINK_SHM_REQUEST_H
#define TOW_LINK_SHM_REQUEST_H

#include "core/io.h"
#include "link/link.h"
#include "link/shm/copy.h"

typedef struct tow_shm_link tow_shm_link;

/* One share of a transfer. */
typedef struct tow_shm_copy {
    tow_io io;
    tow_shm_link *shm;
    tow_transfer *transfer;
    tow_copy copy;
    bool in_slot; /* It takes its share from the slot, and not from `offset`. */
    bool briefly; /* Another transfer has the slot. */
    size_t offset;
    uint64_t copied;
    tow_copy_result result;
    int error;
} tow_shm_copy;

#endif
