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
#include "bulk/gpu/tail.h"
#include "message/mailbox.h"
#include "peer/conn_manager.h"

/* What a message costs in credit, beside the bytes that travel with it. */
enum { TOW_MESSAGE_COST = 256 };

typedef struct tow_msg_peer {
    tow_peer peer;
    tow_mailbox *mailbox;
    tow_any_source_queues *any_source;
    tow_msg_stats stats;

    tow_inbox inboxes[TOW_SPACES];
    tow_list pulls;        /* Receives that are pulling, in the order of their messages. */
    uint64_t consumed_seq; /* Of the latest message that a receive has for good. */
    size_t watched_pulls;  /* Receives that are pulling, and have not been overtaken: see pull.c. */
    tow_list masked_pulls; /* Those of them that have a mask. */
    bool voided;           /* An RTS was dropped, since the peer has gone. */
    bool read_by_peer;     /* The program has received from this peer alone. */
    tow_list starved, restricted, departed;
    tow_bulk_peer bulk;

    /* What this side sends: see send.c. */
    struct {
        tow_list queue;   /* Sends and flushes that have not gone, in order. */
        tow_list offered; /* Sends whose RTS has gone, in order. */
        tow_list flushes; /* Flushes that have been sent, in order. */
        uint64_t credit, last_id;
        uint64_t eager_max;     /* Up to this size, a message is eager, and waits for credit. */
        uint64_t medium_max;    /* Up to this size, it is eager if it can go at once. */
        uint64_t followed_id;   /* Offers up to this id have a later send that succeeded. */
        uint64_t kept_id;       /* A close waits for the offers before this flush. */
        bool probing, advanced; /* While closing: see send.c. */
    } out;

    /* The credit that this side gives the peer: see credit.c. */
    struct {
        uint64_t revoked; /* Credit that it had when closing began, and may use until it hears. */
        uint64_t granted; /* Credit that the peer has, as far as we know. */
        uint64_t held, window;
    } grant;
} tow_msg_peer;

/* Adds to a counter of a peer and of its mailbox. */
#define TOW_MSG_STAT_ADD(msg_peer, counter, change)                                                \
    ((msg_peer)->stats.counter += (change), (msg_peer)->mailbox->stats.counter += (change))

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

#endif
