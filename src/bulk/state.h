/* What the files of this folder share. bulk.h describes the protocol. */
#ifndef TOW_BULK_STATE_H
#define TOW_BULK_STATE_H

#include "bulk/bulk.h"

typedef enum tow_fin { TOW_FIN_RECEIVED, TOW_FIN_DISCARDED, TOW_FIN_ABANDONED } tow_fin;

typedef enum tow_bulk_state {
    TOW_BULK_OFFERED,
    TOW_BULK_MOVING,
    TOW_BULK_UNCOMMITTED, /* All has arrived, but an ABORT is on its way: see commit.h. */
    TOW_BULK_ENDING,      /* It has its result, and waits for its attempts to be released. */
} tow_bulk_state;

/* An attempt is the transfer that one CTS starts. A bulk that is abandoned and pulled again has a
 * new one, and the stopped attempt may still hold the buffer when that starts. */
typedef struct tow_bulk_attempt {
    tow_transfer transfer;
    tow_bulk *bulk;
    tow_list link;
} tow_bulk_attempt;

static inline void tow_bulk_say(tow_bulk_peer *state, tow_frame frame)
{
    tow_peer_signal(state->peer, &frame, NULL, 0);
}

/* bulk.c */
void tow_bulk_begin(tow_peer *peer, tow_bulk *bulk, uint64_t id, const tow_bulk_kind *kind,
                    bool inbound);
tow_bulk *tow_bulk_find(tow_bulk_peer *state, uint64_t id, bool inbound);

/* Gives the bulk its result, and stops its attempt. Returns true if its buffer is free, and it has
 * thus ended without a call of `ended`. */
bool tow_bulk_resolve(tow_bulk *bulk, tow_bulk_result result);

/* The same, but it calls `ended`. The bulk may be gone on return. */
void tow_bulk_end(tow_bulk *bulk, tow_bulk_result result);

/* Aborts a cancelled bulk that has had its time, or has its layer decide. */
void tow_bulk_expire(tow_bulk *bulk);

/* Gives the bulk a new attempt, and returns its transfer. NULL if that has broken the link. */
tow_transfer *tow_bulk_start_attempt(tow_bulk *bulk, uint64_t transfer_id);
void tow_bulk_stop_attempt(tow_bulk *bulk);

/* sender.c and receiver.c. Each `abort` is tow_bulk_abort(). */
bool tow_bulk_sender_abort(tow_bulk *bulk);
void tow_bulk_sender_on_frame(tow_bulk_peer *state, const tow_frame *frame, const void *payload,
                              size_t size);
bool tow_bulk_receiver_abort(tow_bulk *bulk);
void tow_bulk_receiver_on_frame(tow_bulk_peer *state, const tow_frame *frame);
void tow_bulk_receiver_on_first_chunk(tow_bulk_peer *state, uint64_t id, const void *bytes,
                                      size_t size);
void tow_bulk_receiver_on_arrived(tow_bulk *bulk, int fault);

#endif
