/* The queues in which receives and messages wait. Finding by an exact tag takes constant time; only
 * masks are searched, and receives that want a trusted peer. */
#include "message/match.h"
#include "message/credit.h"

enum {
    SMALL_UNEXPECTED_MSG = TOW_MESSAGE_COST,
    BYTES_AT = offsetof(tow_unexpected_msg, first_byte)
};

_Static_assert(sizeof(tow_unexpected_msg) <= SMALL_UNEXPECTED_MSG,
               "credit covers an unexpected message");

void tow_inboxes_init(tow_inbox inboxes[TOW_SPACES])
{
    for (tow_inbox *inbox = inboxes; inbox < inboxes + TOW_SPACES; inbox++) {
        tow_list_init(&inbox->receives);
        tow_list_init(&inbox->listed);
        tow_list_init(&inbox->unexpected_msgs);
    }
}

void tow_any_source_init(tow_any_source_queues *any_source)
{
    *any_source = (tow_any_source_queues){0};
    tow_inboxes_init(any_source->inboxes);
}

void tow_any_source_add(tow_any_source_queues *any_source, tow_peer *peer)
{
    tow_msg_peer *msg_peer = tow_msg_peer_of(peer);
    msg_peer->any_source = any_source;
}

void tow_match_add_receive(tow_mailbox *mailbox, tow_receive *receive)
{
    tow_inbox *inbox = receive->inbox;
    tow_list_append(&inbox->receives, &receive->link);
    /* A receive that waits alone, as most do, is quicker to look at than to look up. */
    receive->indexed = !tow_list_empty(&inbox->listed) && receive->op.mask == TOW_EXACT_TAG &&
                       !receive->trusted_only;
    if (receive->indexed)
        tow_index_add(&mailbox->receives, &receive->keyed, inbox, receive->op.tag, receive->seq);
    else
        tow_ordered_insert(&inbox->listed, &receive->keyed.peers, receive->seq);
    mailbox->stats.posted_receives++;
    if (receive->from)
        receive->from->stats.posted_receives++;
}

void tow_match_remove_receive(tow_mailbox *mailbox, tow_receive *receive)
{
    tow_list_remove(&receive->link);
    if (receive->indexed)
        tow_index_remove(&mailbox->receives, &receive->keyed);
    else
        tow_list_remove(&receive->keyed.peers.link);
    mailbox->stats.posted_receives--;
    if (receive->from)
        receive->from->stats.posted_receives--;
}

static bool matches(const tow_receive *receive, const tow_envelope *envelope)
{
    return !((receive->op.tag ^ envelope->tag) & receive->op.mask) &&
           (!receive->trusted_only || envelope->msg_peer->peer.trusted);
}

static tow_receive *older_match(const tow_inbox *inbox, const tow_envelope *envelope,
                                tow_receive *best)
{
    if (tow_list_empty(&inbox->receives))
        return best;
    tow_keyed *exact = tow_index_find(&envelope->msg_peer->mailbox->receives, inbox, envelope->tag);
    if (exact && (!best || exact->peers.seq < best->seq))
        best = TOW_CONTAINER_OF(exact, tow_receive, keyed);
    TOW_LIST_EACH (entry, &inbox->listed) {
        tow_receive *receive = TOW_CONTAINER_OF(entry, tow_receive, keyed.peers.link);
        if (best && best->seq < receive->seq)
            break;
        if (matches(receive, envelope))
            return receive;
    }
    return best;
}

tow_receive *tow_match_find_receive(const tow_envelope *envelope)
{
    const tow_inbox *own = &envelope->msg_peer->inboxes[envelope->space];
    const tow_inbox *shared = &envelope->msg_peer->any_source->inboxes[envelope->space];
    return older_match(shared, envelope, older_match(own, envelope, NULL));
}

static bool is_small(const tow_envelope *envelope)
{
    return envelope->offer || envelope->size <= SMALL_UNEXPECTED_MSG - BYTES_AT;
}

TOW_NOINLINE bool tow_match_add_unexpected_msg(const tow_envelope *envelope, const tow_span *bytes)
{
    tow_msg_peer *msg_peer = envelope->msg_peer;
    tow_mailbox *mailbox = msg_peer->mailbox;
    tow_unexpected_msg *unexpected_msg =
        is_small(envelope) ? tow_pool_take(&mailbox->small_unexpected_msgs, SMALL_UNEXPECTED_MSG)
                           : malloc(BYTES_AT + envelope->size);
    if (!unexpected_msg)
        return false;
    unexpected_msg->envelope = *envelope;
    for (int i = 0; i < 2; i++) {
        tow_inbox *inbox = tow_inbox_of(msg_peer->any_source, i ? msg_peer : NULL, envelope->space);
        struct tow_queue_entry *queue_entry = &unexpected_msg->queue_entries[i];
        tow_ordered_insert(&inbox->unexpected_msgs, &queue_entry->listed, envelope->seq);
        tow_index_add(&mailbox->unexpected_msgs, &queue_entry->tagged, inbox, envelope->tag,
                      envelope->seq);
    }
    if (envelope->offer)
        tow_index_add(&mailbox->offers, &unexpected_msg->by_id, msg_peer, envelope->offer, 0);
    else
        tow_span_read(bytes, 0, tow_unexpected_msg_bytes(unexpected_msg), envelope->size);
    mailbox->empty_messages += !envelope->size;
    tow_peer_ref(&msg_peer->peer);
    tow_credit_hold(msg_peer, tow_envelope_cost(envelope));
    return true;
}

TOW_NOINLINE void tow_match_remove_unexpected_msg(tow_unexpected_msg *unexpected_msg)
{
    tow_envelope envelope = unexpected_msg->envelope;
    tow_mailbox *mailbox = envelope.msg_peer->mailbox;
    for (int i = 0; i < 2; i++) {
        tow_list_remove(&unexpected_msg->queue_entries[i].listed.link);
        tow_index_remove(&mailbox->unexpected_msgs, &unexpected_msg->queue_entries[i].tagged);
    }
    if (envelope.offer)
        tow_index_remove(&mailbox->offers, &unexpected_msg->by_id);
    if (is_small(&envelope))
        tow_pool_give(&mailbox->small_unexpected_msgs, unexpected_msg);
    else
        free(unexpected_msg);
    mailbox->empty_messages -= !envelope.size;
    tow_credit_release(envelope.msg_peer, tow_envelope_cost(&envelope));
    tow_peer_unref(&envelope.msg_peer->peer);
}

static tow_unexpected_msg *unexpected_msg_of(struct tow_queue_entry *queue_entry, bool in_msg_peer)
{
    return TOW_CONTAINER_OF(queue_entry - in_msg_peer, tow_unexpected_msg, queue_entries);
}

tow_unexpected_msg *tow_match_find_unexpected_msg(tow_mailbox *mailbox, const tow_inbox *inbox,
                                                  bool in_msg_peer, uint64_t tag, uint64_t mask)
{
    if (mask == TOW_EXACT_TAG && !tow_list_empty(&inbox->unexpected_msgs)) {
        tow_keyed *exact = tow_index_find(&mailbox->unexpected_msgs, inbox, tag);
        return exact ? unexpected_msg_of(TOW_CONTAINER_OF(exact, struct tow_queue_entry, tagged),
                                         in_msg_peer)
                     : NULL;
    }
    TOW_LIST_EACH (entry, &inbox->unexpected_msgs) {
        tow_unexpected_msg *unexpected_msg = unexpected_msg_of(
            TOW_CONTAINER_OF(entry, struct tow_queue_entry, listed.link), in_msg_peer);
        if (!((unexpected_msg->envelope.tag ^ tag) & mask))
            return unexpected_msg;
    }
    return NULL;
}

TOW_NOINLINE tow_unexpected_msg *tow_match_find_trusted_msg(const tow_receive *receive)
{
    TOW_LIST_EACH (entry, &receive->inbox->unexpected_msgs) {
        tow_unexpected_msg *unexpected_msg = unexpected_msg_of(
            TOW_CONTAINER_OF(entry, struct tow_queue_entry, listed.link), receive->from);
        if (matches(receive, &unexpected_msg->envelope))
            return unexpected_msg;
    }
    return NULL;
}

tow_unexpected_msg *tow_match_find_offer(tow_msg_peer *msg_peer, uint64_t id)
{
    tow_keyed *found = tow_index_find(&msg_peer->mailbox->offers, msg_peer, id);
    return found ? TOW_CONTAINER_OF(found, tow_unexpected_msg, by_id) : NULL;
}

void tow_match_drop_unexpected_msgs(tow_msg_peer *msg_peer, bool offers_alone)
{
    tow_peer_ref(&msg_peer->peer);
    for (int space = 0; space < TOW_SPACES; space++) {
        TOW_LIST_EACH (entry, &msg_peer->inboxes[space].unexpected_msgs) {
            tow_unexpected_msg *unexpected_msg = unexpected_msg_of(
                TOW_CONTAINER_OF(entry, struct tow_queue_entry, listed.link), true);
            msg_peer->voided |= unexpected_msg->envelope.offer != 0;
            if (unexpected_msg->envelope.offer || !offers_alone)
                tow_match_remove_unexpected_msg(unexpected_msg);
        }
    }
    tow_peer_unref(&msg_peer->peer);
}
