/* The queues in which receives and messages wait for each other. */
#ifndef TOW_MESSAGE_MATCH_H
#define TOW_MESSAGE_MATCH_H

#include "message/state.h"

/* A message, wherever its bytes are. */
typedef struct tow_envelope {
    tow_msg_peer *msg_peer;
    uint64_t tag, size, seq;
    uint64_t offer; /* The id of its bulk; 0 if the bytes are here. */
    uint8_t space;
    uint8_t retries; /* The receives that have abandoned it after work on it had begun. */
} tow_envelope;

/* A message that waits for a receive. It holds a reference to its peer. */
typedef struct tow_unexpected_msg {
    tow_envelope envelope;
    struct tow_queue_entry {
        tow_ordered listed;
        tow_keyed tagged;
    } queue_entries[2]; /* In the shared inbox, and in the peer's. */
    union {
        tow_keyed by_id;
        char first_byte; /* Of the message. */
    };
} tow_unexpected_msg;

static inline char *tow_unexpected_msg_bytes(tow_unexpected_msg *unexpected_msg)
{
    return (char *)unexpected_msg + offsetof(tow_unexpected_msg, first_byte);
}

static inline uint64_t tow_envelope_cost(const tow_envelope *envelope)
{
    return TOW_MESSAGE_COST + (envelope->offer ? 0 : envelope->size);
}

typedef enum tow_receive_state {
    TOW_RECEIVE_WAITING,
    TOW_RECEIVE_PULLING,
    TOW_RECEIVE_COPYING, /* To a GPU: see tow_h2d_copy(). */
} tow_receive_state;

typedef struct tow_receive {
    tow_op op;
    tow_bulk bulk;    /* Its span is the buffer. */
    tow_list link;    /* In its inbox's receives, or its peer's masked_pulls. */
    tow_keyed keyed;  /* By tag, while it waits and while it pulls. */
    tow_ordered pull; /* In its peer's pulls. */
    tow_mailbox *mailbox;
    tow_msg_peer *from; /* NULL for any. */
    tow_inbox *inbox;
    uint64_t seq, message_seq;
    uint8_t state; /* A tow_receive_state. */
    bool indexed, overtaken, allocates, discards, trusted_only;
} tow_receive;

_Static_assert(sizeof(tow_receive) <= TOW_OP_SIZE, "a receive fits an op");

void tow_inboxes_init(tow_inbox inboxes[TOW_SPACES]);
void tow_match_add_receive(tow_mailbox *mailbox, tow_receive *receive);
void tow_match_remove_receive(tow_mailbox *mailbox, tow_receive *receive);
tow_receive *tow_match_find_receive(const tow_envelope *envelope);
/* False if memory ran out. */
bool tow_match_add_unexpected_msg(const tow_envelope *envelope, const tow_span *bytes);
void tow_match_remove_unexpected_msg(tow_unexpected_msg *unexpected_msg);
tow_unexpected_msg *tow_match_find_unexpected_msg(tow_mailbox *mailbox, const tow_inbox *inbox,
                                                  bool in_msg_peer, uint64_t tag, uint64_t mask);
/* The oldest message that a receive with TOW_IF_TRUSTED matches. */
tow_unexpected_msg *tow_match_find_trusted_msg(const tow_receive *receive);
tow_unexpected_msg *tow_match_find_offer(tow_msg_peer *msg_peer, uint64_t id);
void tow_match_drop_unexpected_msgs(tow_msg_peer *msg_peer, bool offers_alone);

#endif
