/* Tagged messages, as the node sees them: one mailbox, and a tow_msg_peer for each peer. */
#ifndef TOW_MESSAGE_MAILBOX_H
#define TOW_MESSAGE_MAILBOX_H

#include "core/index.h"
#include "peer/peer.h"

/* Where receives and messages wait for each other. In each tag space, a peer has its own, and
 * shares one with other peers. A message waits in both; a receive waits in one. */
typedef struct tow_inbox {
    tow_list receives; /* All of them. */
    tow_list listed;   /* By `seq`: those that are not in the index, masked ones above all. */
    tow_list unexpected_msgs; /* By `seq`. */
} tow_inbox;

/* For receives from any peer. A peer shares the node's, unless a layer above gives it others. */
typedef struct tow_any_source_queues {
    tow_inbox inboxes[TOW_SPACES];
    /* The latest receive to have taken a message, and the latest to have taken another peer's. */
    struct tow_last_match {
        uint64_t seq;
        const void *msg_peer;
    } last_matches[2];
} tow_any_source_queues;

typedef struct tow_msg_stats {
    uint64_t messages_sent, bytes_sent, messages_received, bytes_received, single_copy_bytes;
    uint64_t unexpected_messages, unexpected_bytes, posted_receives, queued_sends;
} tow_msg_stats;

typedef struct tow_mailbox {
    tow_conn_manager *cm;
    tow_engine *engine;
    tow_any_source_queues any_source;
    uint64_t seq;       /* Orders receives among themselves, and messages among themselves. */
    tow_index receives; /* By inbox and tag. */
    tow_index unexpected_msgs; /* By inbox and tag. */
    tow_index offers;          /* Unexpected RTSs, by peer and bulk id. */
    tow_index pulls;           /* Receives that are pulling, by their peer's inbox and their tag. */
    tow_pool small_unexpected_msgs;

    uint64_t eager_max, cost_max, window_max, pool;
    uint64_t committed;  /* Credit that peers have, and the cost of what is held. */
    uint64_t widened;    /* What the peers' windows have beyond their quotas. */
    tow_list starved;    /* Peers that got less credit than they should have. */
    tow_list restricted; /* Peers that came while the node was full: see credit.c. */
    tow_list departed;   /* Peers that have gone, and whose messages wait. */
    size_t departed_count;
    uint64_t empty_messages; /* Unexpected messages with no bytes. */
    bool read_by_node;       /* The program has received or probed from any peer. */
    tow_msg_stats stats;
} tow_mailbox;

/* Adds messages, and the bulks that they need, to the protocols of `cm`. */
void tow_mailbox_init(tow_mailbox *mailbox, tow_conn_manager *cm);

/* Ends the receives that are left after tow_cm_close(), and drops the unexpected messages. */
void tow_mailbox_close(tow_mailbox *mailbox);

/* For the layers above. Takes the span over, unless memory runs out and it returns NULL. */
tow_op *tow_send_message(tow_peer *peer, tow_span *span, uint64_t tag,
                         const tow_op_settings *settings);

/* What a receive matches. Without a `peer`, it takes from any that shares `any_source`. */
typedef struct tow_wanted {
    tow_peer *peer;
    tow_any_source_queues *any_source;
    uint64_t tag, mask;
    uint64_t seq; /* Its place among receives: a value of ++mailbox->seq. */
} tow_wanted;

/* Like tow_send_message(). Without a span, it allocates. */
tow_op *tow_recv_message(tow_mailbox *mailbox, const tow_wanted *wanted, tow_span *span,
                         const tow_op_settings *settings);

/* Whether the peer has gone with a large message undelivered. Its later small ones are kept. */
bool tow_recv_may_have_skipped(const tow_peer *peer);

void tow_any_source_init(tow_any_source_queues *any_source);

/* Keeps a peer's messages from the program. None has come yet, and `any_source` lasts until the
 * peer has been closed on this side. */
void tow_any_source_add(tow_any_source_queues *any_source, tow_peer *peer);

/* These take the lock. A `peer` of NULL is any. */
tow_status tow_mailbox_recv(tow_mailbox *mailbox, tow_peer *peer, const tow_buffer *parts,
                            size_t count, uint64_t tag, uint64_t mask,
                            const tow_op_options *options, tow_op **op);
bool tow_mailbox_probe(tow_mailbox *mailbox, tow_peer *peer, uint64_t space, uint64_t tag,
                       uint64_t mask, tow_message *message);
tow_status tow_mailbox_flush(tow_mailbox *mailbox, const tow_op_options *options, tow_op **op);

enum { TOW_MSG_COUNTERS = sizeof(tow_msg_stats) / sizeof(uint64_t) };

void tow_mailbox_count(const tow_mailbox *mailbox, tow_counter counters[TOW_MSG_COUNTERS]);
void tow_mailbox_count_peer(const tow_peer *peer, tow_counter counters[TOW_MSG_COUNTERS]);

#endif
