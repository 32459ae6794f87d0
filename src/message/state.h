/* What the files of this folder share.
 *
 * A small message is one EAGER frame. A large one is a bulk (bulk/bulk.h), whose opening frame is
 * an RTS. The RTS is matched like a small message, and the receive that takes it pulls the bytes.
 *
 * If the sender abandons the bulk, that receive waits again. If the receiver does, the RTS goes
 * back to the queue of unexpected messages. BYE voids every RTS that has not been matched.
 *
 * No waiting receive ever matches a waiting message: whichever comes second looks for the other. */
#ifndef TOW_MESSAGE_STATE_H
#define TOW_MESSAGE_STATE_H

#include "bulk/bulk.h"
#include "bulk/gpu/pipeline.h"
#include "message/mailbox.h"

/* What a message costs in credit, beside the bytes that travel with it. */
enum { TOW_MESSAGE_COST = 256 };

typedef struct tow_msg_peer {
    tow_peer peer;
    tow_mailbox *mailbox;
    tow_any_source_queues *any_source;
    tow_msg_stats stats;

    tow_list queue;   /* Sends and flushes that have not gone, in order. */
    tow_list offered; /* Sends whose RTS has gone, in order. */
    tow_list flushes; /* Flushes that have been sent, in order. */
    uint64_t credit, last_id;
    uint64_t eager_max;   /* A message up to this size goes eagerly, and waits for credit to. */
    uint64_t medium_max;  /* One up to this size does if it can at once, and otherwise as an RTS. */
    uint64_t followed_id; /* The sends up to this one were followed by one that has ended well. */
    uint64_t kept_id;     /* A close waits for the offers before this flush. */
    bool probing, advanced; /* While closing: see send.c. */

    tow_inbox inboxes[TOW_SPACES];
    tow_list pulls;        /* Receives that are pulling, in the order of their messages. */
    uint64_t consumed_seq; /* Of the latest message that a receive has for good. */
    size_t watched_pulls;  /* Receives that are pulling, and have not been overtaken: see pull.c. */
    tow_list masked_pulls; /* Those of them that have a mask. */
    uint64_t revoked;      /* Credit that it had when closing began, and may use until it hears. */
    uint64_t granted;      /* Credit that the peer has, as far as we know. */
    uint64_t held, window;
    bool voided;       /* An RTS was dropped, since the peer has gone. */
    bool read_by_peer; /* The program has received from this peer alone. */
    tow_list starved, restricted, departed;
    tow_bulk_peer bulk;
} tow_msg_peer;

/* Adds to a counter of a peer and of its mailbox. */
#define TOW_MSG_STAT_ADD(msg_peer, counter, change)                                                \
    ((msg_peer)->stats.counter += (change), (msg_peer)->mailbox->stats.counter += (change))

/* A message, wherever its bytes are. */
typedef struct tow_envelope {
    tow_msg_peer *msg_peer;
    uint64_t tag, size, seq;
    uint64_t offer; /* The id of its bulk; 0 if the bytes are here. */
    uint8_t space;
    uint8_t retries; /* The receives that have abandoned it after some of its bytes had come. */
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
    tow_receive_state state;
    bool indexed, overtaken, allocates, discards;
} tow_receive;

_Static_assert(sizeof(tow_receive) <= TOW_OP_SIZE, "a receive fits an op");

static inline tow_mailbox *tow_mailbox_of(const tow_conn_manager *cm)
{
    return cm->protocol_states[TOW_MESSAGE_PROTOCOL];
}

static inline tow_msg_peer *tow_msg_peer_of(const tow_peer *peer)
{
    return TOW_CONTAINER_OF(peer, tow_msg_peer, peer);
}

static inline tow_inbox *tow_inbox_of(tow_any_source_queues *any_source, tow_msg_peer *from,
                                      uint8_t space)
{
    return from ? &from->inboxes[space] : &any_source->inboxes[space];
}

static inline void tow_msg_peer_say_flush(tow_msg_peer *msg_peer, uint32_t kind, uint64_t id)
{
    tow_peer_signal(&msg_peer->peer, &(tow_frame){.flush = {kind, .id = id}}, NULL, 0);
}

/* match.c */
void tow_inboxes_init(tow_inbox inboxes[TOW_SPACES]);
void tow_match_add_receive(tow_mailbox *mailbox, tow_receive *receive);
void tow_match_remove_receive(tow_mailbox *mailbox, tow_receive *receive);
tow_receive *tow_match_find_receive(const tow_envelope *envelope);
/* False if memory ran out. */
bool tow_match_add_unexpected_msg(const tow_envelope *envelope, const tow_span *bytes);
void tow_match_remove_unexpected_msg(tow_unexpected_msg *unexpected_msg);
tow_unexpected_msg *tow_match_find_unexpected_msg(tow_mailbox *mailbox, const tow_inbox *inbox,
                                                  bool in_msg_peer, uint64_t tag, uint64_t mask);
tow_unexpected_msg *tow_match_find_offer(tow_msg_peer *msg_peer, uint64_t id);
void tow_match_drop_unexpected_msgs(tow_msg_peer *msg_peer, bool offers_alone);

/* credit.c */
void tow_credit_init(tow_mailbox *mailbox, uint64_t limit);
void tow_credit_start(tow_msg_peer *msg_peer);
void tow_credit_refill(tow_msg_peer *msg_peer);
void tow_credit_widen(tow_msg_peer *msg_peer, uint64_t size); /* A receive takes such an RTS. */
void tow_credit_hold(tow_msg_peer *msg_peer, uint64_t cost);
void tow_credit_release(tow_msg_peer *msg_peer, uint64_t cost);
void tow_credit_revoke(tow_msg_peer *msg_peer);

/* leftovers.c */
void tow_leftovers_keep(tow_msg_peer *msg_peer);         /* Its peer has gone. */
void tow_leftovers_gone(tow_msg_peer *msg_peer);         /* None of its messages waits any more. */
uint64_t tow_leftovers_held(const tow_mailbox *mailbox); /* Towards unexpected_limit. */
tow_status tow_leftovers_admit(tow_conn_manager *cm);

/* recv.c */
void tow_recv_on_message(tow_msg_peer *msg_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_recv_on_change(tow_msg_peer *msg_peer);
void tow_recv_close(tow_mailbox *mailbox);

/* Matches a receive that is in no queue, or has it wait. */
void tow_recv_post(tow_receive *receive);
tow_unexpected_msg *tow_recv_next_match(const tow_receive *receive);

/* Gives a message to a receive, or has it wait. False if there is no memory for that. */
bool tow_recv_deliver(const tow_envelope *envelope, const tow_span *bytes);

/* Ends a receive whose buffer has the message. */
void tow_recv_succeed(tow_receive *receive, tow_msg_peer *msg_peer);

/* pull.c */
void tow_pull_begin(tow_receive *receive, const tow_envelope *rts);
void tow_pull_note_overtaking(const tow_envelope *taken);
void tow_pull_on_withdrawn(tow_peer *peer, uint64_t id);

/* send.c */
void tow_send_pump(tow_msg_peer *msg_peer);
void tow_send_on_flushed(tow_msg_peer *msg_peer, uint64_t id);
void tow_send_on_change(tow_msg_peer *msg_peer);
bool tow_send_drained(const tow_msg_peer *msg_peer);
tow_op *tow_send_flush(tow_msg_peer *msg_peer, const tow_op_settings *settings);

#endif
