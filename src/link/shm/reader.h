/* Copying published transfers out of the sender's memory.
 *
 * The transfers in `reading` take turns, a share at a time. One of them owns the slot, through
 * which the sender can write shares too (copy.c). The others are read by this side alone.
 *
 * A large source in allocated memory is mapped for as long as its transfer lasts, and read with
 * streaming stores. No mapping is kept for later, since it would keep freed memory alive.
 *
 * If the `slot_owner` is stopped or can no longer be read, the slot is revoked. The
 * transfer keeps one of its `requests`, and so its buffer, until no write can reach that. */
#ifndef TOW_LINK_SHM_READER_H
#define TOW_LINK_SHM_READER_H

#include "link/shm/request.h"

typedef struct tow_shm_reader {
    tow_list reading;         /* Transfers whose START has come. It is the first one's turn. */
    tow_list mapped;          /* The sources of some of those. */
    tow_transfer *slot_owner; /* The one that the sender may help with. */
    bool slot_revoked;        /* The owner holds a request until no writer can touch it. */
    bool source_gone;
    tow_shm_copy read;
} tow_shm_reader;

void tow_shm_reader_init(tow_shm_reader *reader);
void tow_shm_reader_expect(tow_link *link, tow_transfer *transfer,
                           tow_buffer_descriptor *descriptor);
void tow_shm_reader_on_start(tow_shm_link *shm, const tow_frame *frame, const void *pieces,
                             size_t size);

/* Revokes the slot, if that transfer has it. */
void tow_shm_reader_stop(tow_shm_link *shm, const tow_transfer *transfer);

/* Follows whatever has taken a transfer out of the link's `inbound`. */
void tow_shm_reader_unmap_unused(tow_shm_link *shm);
void tow_shm_reader_free(tow_shm_reader *reader);

unsigned tow_shm_reader_poll(tow_shm_link *shm);
bool tow_shm_reader_has_work(const tow_shm_link *shm);

static inline bool tow_shm_reader_has_slot_owner(const tow_shm_reader *reader)
{
    return reader->slot_owner != NULL;
}

static inline bool tow_shm_reader_busy(const tow_shm_reader *reader)
{
    return reader->read.io.busy;
}

#endif
