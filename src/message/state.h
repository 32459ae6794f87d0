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

#include "ferry/ferry.h"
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

typedef struct tow_channel {
    tow_peer peer;
    tow_mailbox *mailbox;
    tow_commons *commons;
    tow_tally tally;

    tow_list queue;   /* Sends and flushes that have not gone, in order. */
    tow_list offered; /* Sends. */
    tow_list moving;  /* Sends. */
    tow_list flushes; /* That have gone, in order. */
    uint64_t credit, eager_max, last_id;
    uint64_t followed_id;   /* Offers up to this one were followed by an eager message. */
    uint64_t kept_id;       /* A close waits for the offers before this flush. */
    bool probing, advanced; /* While closing: see send.c. */

    tow_inbox inboxes[TOW_SPACES];
    tow_list claimed;       /* Receives. */
    uint64_t received_rank; /* Of the latest message that a receive has ended with. */
    uint64_t granted;       /* Credit that the peer has, as far as we know. */
    uint64_t held, window;
    bool voided;       /* The peer's going has taken an offer with it. */
    bool read_by_peer; /* The program has received from this peer alone. */
    tow_list starved, restricted, departed;
} tow_channel;

/* Adds to a counter of a channel and of its mailbox. */
#define TOW_TALLY(channel, counter, change)                                                        \
    ((channel)->tally.counter += (change), (channel)->mailbox->tally.counter += (change))

/* A message, wherever its bytes are. */
typedef struct tow_envelope {
    tow_channel *channel;
    uint64_t tag, size, rank;
    uint64_t offer; /* Its id; 0 if the bytes are here. */
    uint8_t space;
} tow_envelope;

/* A message that waits for a receive. It holds a reference to its peer. */
typedef struct tow_arrival {
    tow_envelope envelope;
    struct tow_berth {
        tow_ranked listed;
        tow_keyed tagged;
    } berths[2]; /* In the shared inbox, and in the channel's. */
    union {
        tow_keyed by_id;
        char first_byte; /* Of the message. */
    };
} tow_arrival;

static inline char *tow_arrival_bytes(tow_arrival *arrival)
{
    return (char *)arrival + offsetof(tow_arrival, first_byte);
}

static inline uint64_t tow_envelope_cost(const tow_envelope *envelope)
{
    return TOW_MESSAGE_COST + (envelope->offer ? 0 : envelope->size);
}

/* A transfer, and which kind of op it is part of. */
typedef struct tow_load {
    tow_transfer transfer;
    bool inbound;
} tow_load;

typedef struct tow_receive {
    tow_op op;
    tow_load load;
    tow_list link;   /* In its inbox's receives, or its channel's claimed. */
    tow_keyed keyed; /* While it waits, and while it is claimed. */
    tow_mailbox *mailbox;
    tow_channel *from; /* NULL for any. */
    tow_inbox *inbox;
    uint64_t rank, message_rank;
    bool indexed, claimed, allocates, discards;
} tow_receive;

_Static_assert(sizeof(tow_receive) <= TOW_OP_SIZE, "a receive fits an op");

static inline tow_mailbox *tow_mailbox_of(const tow_roster *roster)
{
    return (tow_mailbox *)roster;
}

static inline tow_inbox *tow_inbox_of(tow_commons *commons, tow_channel *from, uint8_t space)
{
    return from ? &from->inboxes[space] : &commons->inboxes[space];
}

static inline void tow_channel_say(tow_channel *channel, uint32_t kind, uint64_t id)
{
    tow_peer_signal(&channel->peer, &(tow_frame){.kind = kind, .id = id}, NULL, 0);
}

/* match.c */
void tow_inboxes_init(tow_inbox inboxes[TOW_SPACES]);
void tow_match_add_receive(tow_mailbox *mailbox, tow_receive *receive);
void tow_match_remove_receive(tow_mailbox *mailbox, tow_receive *receive);
tow_receive *tow_match_find_receive(const tow_envelope *envelope);
/* False if memory ran out. */
bool tow_match_add_arrival(const tow_envelope *envelope, const tow_span *bytes);
void tow_match_remove_arrival(tow_arrival *arrival);
tow_arrival *tow_match_find_arrival(tow_mailbox *mailbox, const tow_inbox *inbox, bool in_channel,
                                    uint64_t tag, uint64_t mask);
tow_arrival *tow_match_find_offer(tow_channel *channel, uint64_t id);
void tow_match_drop_arrivals(tow_channel *channel, bool offers_alone);

/* credit.c */
void tow_credit_init(tow_mailbox *mailbox, uint64_t limit);
void tow_credit_start(tow_channel *channel);
void tow_credit_refill(tow_channel *channel);
void tow_credit_hold(tow_channel *channel, uint64_t cost);
void tow_credit_release(tow_channel *channel, uint64_t cost);
void tow_credit_revoke(tow_channel *channel);

/* leftovers.c */
void tow_leftovers_keep(tow_channel *channel);           /* Its peer has gone. */
void tow_leftovers_gone(tow_channel *channel);           /* None of its messages waits any more. */
uint64_t tow_leftovers_held(const tow_mailbox *mailbox); /* Towards unexpected_limit. */
tow_status tow_leftovers_admit(tow_roster *roster);

/* recv.c */
void tow_recv_on_message(tow_channel *channel, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_recv_on_withdrawal(tow_channel *channel, const tow_frame *frame);
void tow_recv_on_moved(tow_channel *channel, tow_receive *receive);
void tow_recv_on_change(tow_channel *channel);
void tow_recv_close(tow_mailbox *mailbox);

/* Ends a receive whose buffer has the message. */
void tow_recv_succeed(tow_receive *receive, tow_channel *channel);

/* landing.c. False if the receive has failed, and the message is still to be had. */
bool tow_landing_begin(tow_receive *receive, const tow_span *bytes);
void tow_landings_close(tow_mailbox *mailbox);

/* send.c */
void tow_send_pump(tow_channel *channel);
void tow_send_on_frame(tow_channel *channel, const tow_frame *frame, const void *payload,
                       size_t size);
void tow_send_on_moved(tow_channel *channel, tow_load *load);
void tow_send_on_change(tow_channel *channel);
bool tow_send_drained(const tow_channel *channel);
tow_op *tow_send_flush(tow_channel *channel, const tow_op_settings *settings);

#endif
