/* Chooses the kind of store with which a long payload is written into a ring.
 *
 * An ordinary store must first take its cache line from the reader's core. That is cheap where the
 * two cores share a cache, and three times as dear as a streaming store, which goes to memory,
 * where they do not. A process can move, and in a virtual machine it cannot even tell where it is.
 * So the writer times both kinds now and then. */
#ifndef TOW_LINK_SHM_RING_COPY_H
#define TOW_LINK_SHM_RING_COPY_H

#include <stddef.h>
#include <stdint.h>

enum { TOW_RING_COPY_MIN = 2048 };

/* It begins as zeros. */
typedef struct tow_store_choice {
    unsigned copies;
    int votes;           /* Streaming stores are used while this is above 0. */
    float ordinary_cost; /* Nanoseconds for each byte, in the trial that is under way. */
} tow_store_choice;

/* Other threads see the bytes before any later store of this one. */
void tow_ring_copy_in(tow_store_choice *choice, char *to, const char *from, size_t size);

#endif
