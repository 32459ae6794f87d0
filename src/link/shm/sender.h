/* Transfers on a shared-memory link, as the sender sees them.
 *
 * If the receiver can read the sender's memory, the sender publishes its buffer in a START frame.
 * The receiver copies it (reader.c), and a sender that is waiting anyway writes a share. Otherwise
 * the bytes go through the ring, in DATA frames. */
#ifndef TOW_LINK_SHM_SENDER_H
#define TOW_LINK_SHM_SENDER_H

#include "link/shm/request.h"

typedef struct tow_shm_sender {
    tow_list published; /* Transfers whose START has gone. */
    uint32_t serial;    /* Of the latest. */
    bool bulk_turn;     /* Frames from above have had room since bulk data last did. */
    bool write_failed;  /* So it takes no more shares. */
    tow_shm_copy write;
} tow_shm_sender;

void tow_shm_sender_init(tow_shm_sender *sender);
void tow_shm_sender_deliver(tow_link *link, tow_transfer *transfer);
void tow_shm_sender_on_denied(tow_shm_link *shm, uint64_t id);

/* Two halves of a poll. The first fills the ring, and the second writes a share. */
unsigned tow_shm_sender_push(tow_shm_link *shm);
unsigned tow_shm_sender_share(tow_shm_link *shm);

bool tow_shm_sender_has_work(const tow_shm_link *shm);
bool tow_shm_sender_would_share(const tow_shm_link *shm);

static inline void tow_shm_sender_on_frame_sent(tow_shm_sender *sender)
{
    sender->bulk_turn = true;
}

static inline bool tow_shm_sender_has_published(const tow_shm_sender *sender)
{
    return !tow_list_empty(&sender->published);
}

static inline bool tow_shm_sender_busy(const tow_shm_sender *sender)
{
    return sender->write.io.busy;
}

#endif
