/* The queues in which receives and messages wait. Finding by an exact tag takes constant time; only
 * masks are searched. */
#include "message/state.h"

enum { SMALL_ARRIVAL = TOW_MESSAGE_COST, BYTES_AT = offsetof(tow_arrival, first_byte) };

_Static_assert(sizeof(tow_arrival) <= SMALL_ARRIVAL, "credit covers what an arrival takes");

void tow_inboxes_init(tow_inbox inboxes[TOW_SPACES])
{
    for (tow_inbox *inbox = inboxes; inbox < inboxes + TOW_SPACES; inbox++) {
        tow_list_init(&inbox->receives);
        tow_list_init(&inbox->listed);
        tow_list_init(&inbox->arrivals);
    }
}

void tow_commons_init(tow_commons *commons)
{
    *commons = (tow_commons){0};
    tow_inboxes_init(commons->inboxes);
}

void tow_commons_add(tow_commons *commons, tow_peer *peer)
{
    tow_channel *channel = (tow_channel *)peer;
    channel->commons = commons;
}

void tow_match_add_receive(tow_mailbox *mailbox, tow_receive *receive)
{
    tow_inbox *inbox = receive->inbox;
    tow_list_append(&inbox->receives, &receive->link);
    /* A receive that waits alone, as most do, is quicker to look at than to look up. */
    receive->indexed = receive->op.mask == TOW_EXACT_TAG && !tow_list_empty(&inbox->listed);
    if (receive->indexed)
        tow_index_add(&mailbox->receives, &receive->keyed, inbox, receive->op.tag, receive->rank);
    else
        tow_ranked_insert(&inbox->listed, &receive->keyed.peers, receive->rank);
    mailbox->tally.posted_receives++;
    if (receive->from)
        receive->from->tally.posted_receives++;
}

void tow_match_remove_receive(tow_mailbox *mailbox, tow_receive *receive)
{
    tow_list_remove(&receive->link);
    if (receive->indexed)
        tow_index_remove(&mailbox->receives, &receive->keyed);
    else
        tow_list_remove(&receive->keyed.peers.link);
    mailbox->tally.posted_receives--;
    if (receive->from)
        receive->from->tally.posted_receives--;
}

static tow_receive *older_match(const tow_mailbox *mailbox, const tow_inbox *inbox, uint64_t tag,
                                tow_receive *best)
{
    if (tow_list_empty(&inbox->receives))
        return best;
    tow_keyed *exact = tow_index_find(&mailbox->receives, inbox, tag);
    if (exact && (!best || exact->peers.rank < best->rank))
        best = TOW_OWNER(exact, tow_receive, keyed);
    TOW_LIST_EACH (entry, &inbox->listed) {
        tow_receive *receive = TOW_OWNER(entry, tow_receive, keyed.peers.link);
        if (best && best->rank < receive->rank)
            break;
        if (!((receive->op.tag ^ tag) & receive->op.mask))
            return receive;
    }
    return best;
}

tow_receive *tow_match_find_receive(const tow_envelope *envelope)
{
    const tow_mailbox *mailbox = envelope->channel->mailbox;
    const tow_inbox *own = &envelope->channel->inboxes[envelope->space];
    return older_match(mailbox, &envelope->channel->commons->inboxes[envelope->space],
                       envelope->tag, older_match(mailbox, own, envelope->tag, NULL));
}

static bool is_small(const tow_envelope *envelope)
{
    return envelope->offer || envelope->size <= SMALL_ARRIVAL - BYTES_AT;
}

TOW_APART bool tow_match_add_arrival(const tow_envelope *envelope, const tow_span *bytes)
{
    tow_channel *channel = envelope->channel;
    tow_mailbox *mailbox = channel->mailbox;
    tow_arrival *arrival = is_small(envelope)
                               ? tow_pool_take(&mailbox->small_arrivals, SMALL_ARRIVAL)
                               : malloc(BYTES_AT + envelope->size);
    if (!arrival)
        return false;
    arrival->envelope = *envelope;
    for (int i = 0; i < 2; i++) {
        tow_inbox *inbox = tow_inbox_of(channel->commons, i ? channel : NULL, envelope->space);
        struct tow_berth *berth = &arrival->berths[i];
        tow_ranked_insert(&inbox->arrivals, &berth->listed, envelope->rank);
        tow_index_add(&mailbox->arrivals, &berth->tagged, inbox, envelope->tag, envelope->rank);
    }
    if (envelope->offer)
        tow_index_add(&mailbox->offers, &arrival->by_id, channel, envelope->offer, 0);
    else
        tow_span_read(bytes, 0, tow_arrival_bytes(arrival), envelope->size);
    mailbox->empty_messages += !envelope->size;
    tow_peer_ref(&channel->peer);
    tow_credit_hold(channel, tow_envelope_cost(envelope));
    return true;
}

TOW_APART void tow_match_remove_arrival(tow_arrival *arrival)
{
    tow_envelope envelope = arrival->envelope;
    tow_mailbox *mailbox = envelope.channel->mailbox;
    for (int i = 0; i < 2; i++) {
        tow_list_remove(&arrival->berths[i].listed.link);
        tow_index_remove(&mailbox->arrivals, &arrival->berths[i].tagged);
    }
    if (envelope.offer)
        tow_index_remove(&mailbox->offers, &arrival->by_id);
    if (is_small(&envelope))
        tow_pool_give(&mailbox->small_arrivals, arrival);
    else
        free(arrival);
    mailbox->empty_messages -= !envelope.size;
    tow_credit_release(envelope.channel, tow_envelope_cost(&envelope));
    tow_peer_unref(&envelope.channel->peer);
}

static tow_arrival *arrival_of(struct tow_berth *berth, bool in_channel)
{
    return TOW_OWNER(berth - in_channel, tow_arrival, berths);
}

tow_arrival *tow_match_find_arrival(tow_mailbox *mailbox, const tow_inbox *inbox, bool in_channel,
                                    uint64_t tag, uint64_t mask)
{
    if (mask == TOW_EXACT_TAG && !tow_list_empty(&inbox->arrivals)) {
        tow_keyed *exact = tow_index_find(&mailbox->arrivals, inbox, tag);
        return exact ? arrival_of(TOW_OWNER(exact, struct tow_berth, tagged), in_channel) : NULL;
    }
    TOW_LIST_EACH (entry, &inbox->arrivals) {
        tow_arrival *arrival =
            arrival_of(TOW_OWNER(entry, struct tow_berth, listed.link), in_channel);
        if (!((arrival->envelope.tag ^ tag) & mask))
            return arrival;
    }
    return NULL;
}

tow_arrival *tow_match_find_offer(tow_channel *channel, uint64_t id)
{
    tow_keyed *found = tow_index_find(&channel->mailbox->offers, channel, id);
    return found ? TOW_OWNER(found, tow_arrival, by_id) : NULL;
}

void tow_match_drop_arrivals(tow_channel *channel, bool offers_alone)
{
    tow_peer_ref(&channel->peer);
    for (int space = 0; space < TOW_SPACES; space++) {
        TOW_LIST_EACH (entry, &channel->inboxes[space].arrivals) {
            tow_arrival *arrival =
                arrival_of(TOW_OWNER(entry, struct tow_berth, listed.link), true);
            channel->voided |= arrival->envelope.offer != 0;
            if (arrival->envelope.offer || !offers_alone)
                tow_match_remove_arrival(arrival);
        }
    }
    tow_peer_unref(&channel->peer);
}
