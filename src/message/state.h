/* What the files of this folder share.
 *
 * A small message is one EAGER frame. A large one is
 *
 *     OFFER ->     <- CLAIM     (the link moves the bytes)     <- DONE
 *
 * and stays the sender's until the CLAIM reaches it. To cancel, the sender asks with WITHDRAW, and
 * gets either WITHDRAWN or the CLAIM. If neither comes soon it ends the send anyway and says GONE,
 * upon which a receive that had claimed the message waits again. BYE voids all unclaimed offers.
 *
 * No waiting receive ever matches a waiting message: whichever comes second looks for the other. */
#ifndef TOW_MESSAGE_STATE_H
#define TOW_MESSAGE_STATE_H

#include "bulk/gpu/pipeline.h"
#include "message/mailbox.h"

enum {
    TOW_FRAME_TERMS = TOW_MESSAGE_FRAMES, /* size: credit; tag: the longest EAGER payload. */
    TOW_FRAME_CREDIT,                     /* The same. */
    TOW_FRAME_EAGER,                      /* tag; id: as in an ACK; the message */
    TOW_FRAME_OFFER,                      /* id, tag, size */
    TOW_FRAME_CLAIM,                      /* id; a ticket */
    TOW_FRAME_DONE,                       /* id, as have the rest */
    TOW_FRAME_WITHDRAW,
    TOW_FRAME_WITHDRAWN,
    TOW_FRAME_GONE,
    TOW_FRAME_FLUSH,
    TOW_FRAME_FLUSHED,
};

/* What a message costs in credit, beside the bytes that travel with it. */
enum { TOW_MESSAGE_COST = 256 };

typedef struct tow_msg_peer {
    tow_peer peer;
    tow_mailbox *mailbox;
    tow_any_source_queues *any_source;
    tow_msg_stats stats;

    tow_list queue;   /* Sends and flushes that have not gone, in order. */
    tow_list offered; /* Sends. */
    tow_list moving;  /* Sends. */
    tow_list flushes; /* That have gone, in order. */
    uint64_t credit, eager_max, last_id;
    uint64_t followed_id;   /* Offers up to this one were followed by an eager message. */
    uint64_t kept_id;       /* A close waits for the offers before this flush. */
    bool probing, advanced; /* While closing: see send.c. */

    tow_inbox inboxes[TOW_SPACES];
    tow_list claimed;      /* Receives. */
    uint64_t received_seq; /* Of the latest message that a receive has ended with. */
    uint64_t granted;      /* Credit that the peer has, as far as we know. */
    uint64_t held, window;
    bool voided;       /* The peer's going has taken an offer with it. */
    bool read_by_peer; /* The program has received from this peer alone. */
    tow_list starved, restricted, departed;
} tow_msg_peer;

/* Adds to a counter of a channel and of its mailbox. */
#define TOW_MSG_STAT_ADD(msg_peer, counter, change)                                                \
    ((msg_peer)->stats.counter += (change), (msg_peer)->mailbox->stats.counter += (change))

/* A message, wherever its bytes are. */
typedef struct tow_envelope {
    tow_msg_peer *msg_peer;
    uint64_t tag, size, seq;
    uint64_t offer; /* Its id; 0 if the bytes are here. */
    uint8_t space;
} tow_envelope;

/* A message that waits for a receive. It holds a reference to its peer. */
typedef struct tow_unexpected_msg {
    tow_envelope envelope;
    struct tow_queue_entry {
        tow_ordered listed;
        tow_keyed tagged;
    } queue_entries[2]; /* In the shared inbox, and in the channel's. */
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

/* A transfer, and which kind of op it is part of. */
typedef struct tow_msg_bulk {
    tow_transfer transfer;
    bool inbound;
} tow_msg_bulk;

typedef struct tow_receive {
    tow_op op;
    tow_msg_bulk bulk;
    tow_list link;   /* In its inbox's receives, or its channel's claimed. */
    tow_keyed keyed; /* While it waits, and while it is claimed. */
    tow_mailbox *mailbox;
    tow_msg_peer *from; /* NULL for any. */
    tow_inbox *inbox;
    uint64_t seq, message_seq;
    bool indexed, claimed, allocates, discards;
} tow_receive;

_Static_assert(sizeof(tow_receive) <= TOW_OP_SIZE, "a receive fits an op");

static inline tow_mailbox *tow_mailbox_of(const tow_conn_manager *cm)
{
    return (tow_mailbox *)cm;
}

static inline tow_inbox *tow_inbox_of(tow_any_source_queues *any_source, tow_msg_peer *from,
                                      uint8_t space)
{
    return from ? &from->inboxes[space] : &any_source->inboxes[space];
}

static inline void tow_msg_peer_say(tow_msg_peer *msg_peer, uint32_t kind, uint64_t id)
{
    tow_peer_signal(&msg_peer->peer, &(tow_frame){.kind = kind, .id = id}, NULL, 0);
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
void tow_recv_on_withdrawal(tow_msg_peer *msg_peer, const tow_frame *frame);
void tow_recv_on_moved(tow_msg_peer *msg_peer, tow_receive *receive);
void tow_recv_on_change(tow_msg_peer *msg_peer);
void tow_recv_close(tow_mailbox *mailbox);

/* Ends a receive whose buffer has the message. */
void tow_recv_succeed(tow_receive *receive, tow_msg_peer *msg_peer);

/* h2d_copy.c. False if the receive has failed, and the message is still to be had. */
bool tow_h2d_copy_begin(tow_receive *receive, const tow_span *bytes);
void tow_h2d_copies_close(tow_mailbox *mailbox);

/* send.c */
void tow_send_pump(tow_msg_peer *msg_peer);
void tow_send_on_frame(tow_msg_peer *msg_peer, const tow_frame *frame, const void *payload,
                       size_t size);
void tow_send_on_moved(tow_msg_peer *msg_peer, tow_msg_bulk *bulk);
void tow_send_on_change(tow_msg_peer *msg_peer);
bool tow_send_drained(const tow_msg_peer *msg_peer);
tow_op *tow_send_flush(tow_msg_peer *msg_peer, const tow_op_settings *settings);

#endif
