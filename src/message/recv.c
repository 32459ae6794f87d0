/* Receives, from their posting to their end. */
#include "core/gpu/gpu.h"
#include "core/progress.h"
#include "message/state.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

/* Huge pages spare a large buffer most of its page faults, and halve the cost of a copy into it. */
static void *allocate(uint64_t size)
{
    void *data;
    if (size < 2 * (uint64_t)HUGE_PAGE)
        return malloc(TOW_MAX(size, 1));
    if (size > PTRDIFF_MAX || posix_memalign(&data, HUGE_PAGE, size) != 0)
        return NULL;
    madvise(data, size, MADV_HUGEPAGE);
    return data;
}

void tow_recv_succeed(tow_receive *receive, tow_channel *channel)
{
    TOW_TALLY(channel, messages_received, 1);
    TOW_TALLY(channel, bytes_received, receive->op.message.size);
    channel->received_rank = TOW_MAX(channel->received_rank, receive->message_rank);
    receive->op.has_message = true;
    tow_op_finish(&receive->op, TOW_OK);
}

/* Ends the receive, unless it has room for the message. */
static bool make_room(tow_receive *receive, const tow_envelope *envelope)
{
    tow_op *op = &receive->op;
    const char *name = envelope->channel->peer.party.name;
    unsigned long long tag = envelope->tag, size = envelope->size;
    if (receive->allocates) {
        op->data = allocate(size);
        receive->load.transfer.span = tow_span_of(op->data, size);
        if (op->data)
            return true;
        tow_op_fail(
            op, TOW_NO_MEMORY,
            "there is no memory for the %llu bytes of the message from %s (tag %llu). It is "
            "still queued: free some memory, or receive it into a buffer",
            size, name, tag);
    } else if (size <= op->size) {
        return true;
    } else {
        op->has_message = true;
        tow_op_fail(op, TOW_TRUNCATED,
                    "the message from %s (tag %llu) has %llu bytes, the buffer %llu. %s", name, tag,
                    size, (unsigned long long)op->size,
                    receive->discards
                        ? "It was discarded: use a larger buffer, or pass none"
                        : "It is still queued: receive it into a larger buffer, or pass none");
    }
    return false;
}

TOW_APART static void claim(tow_receive *receive, const tow_envelope *offer)
{
    tow_channel *channel = offer->channel;
    tow_transfer *transfer = &receive->load.transfer;
    tow_ticket ticket;
    receive->claimed = receive->load.inbound = true;
    transfer->layer = TOW_MESSAGE_FRAMES;
    transfer->id = offer->offer;
    transfer->size = offer->size;
    tow_list_append(&channel->claimed, &receive->link);
    tow_index_add(&channel->mailbox->claims, &receive->keyed, channel, offer->offer, 0);
    tow_transfer_expect(&channel->peer, transfer, &ticket);
    tow_peer_signal(&channel->peer, &(tow_frame){.kind = TOW_FRAME_CLAIM, .id = offer->offer},
                    ticket.pieces, ticket.count * sizeof *ticket.pieces);
}

static void unclaim(tow_receive *receive, tow_channel *channel)
{
    receive->claimed = false;
    tow_list_remove(&receive->link);
    tow_index_remove(&channel->mailbox->claims, &receive->keyed);
}

static bool discard(const tow_envelope *envelope)
{
    if (envelope->offer)
        tow_channel_say(envelope->channel, TOW_FRAME_DONE, envelope->offer);
    return true;
}

/* A message that is put back may be in pieces. */
TOW_APART static void copy_pieces(const tow_span *into, const tow_span *from, size_t size)
{
    struct iovec piece;
    for (size_t at = 0; at < size; at += piece.iov_len) {
        tow_span_slice(from, at, &(size_t){size - at}, &piece, 1);
        tow_span_write(into, at, piece.iov_base, piece.iov_len);
    }
}

static void note_taker(const tow_receive *receive, const tow_channel *channel)
{
    struct tow_taker *takers = channel->commons->takers, taker = {receive->rank, channel};
    bool other = channel != takers[0].channel;
    if (taker.rank > takers[0].rank) {
        if (other)
            takers[1] = takers[0];
        takers[0] = taker;
    } else if (other && taker.rank > takers[1].rank) {
        takers[1] = taker;
    }
}

/* Gives a message to a receive that is in no queue. False if the message is still to be had. */
static bool take(tow_receive *receive, const tow_envelope *envelope, const tow_span *bytes)
{
    tow_channel *channel = envelope->channel;
    const tow_span *into = &receive->load.transfer.span;
    receive->op.message =
        (tow_message){tow_peer_ref(&channel->peer), envelope->tag, envelope->size};
    receive->message_rank = envelope->rank;
    note_taker(receive, channel);
    bool discards = receive->discards; /* A receive that fails may be freed. */
    if (!make_room(receive, envelope))
        return discards && discard(envelope);
    if (envelope->offer) {
        claim(receive, envelope);
        return true;
    }
    if (tow_span_on_gpu(into))
        return tow_landing_begin(receive, bytes);
    if (bytes->pieces)
        copy_pieces(into, bytes, envelope->size);
    else
        tow_span_write(into, 0, bytes->data, envelope->size);
    tow_recv_succeed(receive, channel);
    return true;
}

/* False if the message has to wait, and there is no memory for it. */
static bool deliver(const tow_envelope *envelope, const tow_span *bytes)
{
    tow_channel *channel = envelope->channel;
    for (tow_receive *receive; (receive = tow_match_find_receive(envelope));) {
        tow_match_remove_receive(channel->mailbox, receive);
        if (take(receive, envelope, bytes))
            return true;
    }
    return tow_match_add_arrival(envelope, bytes);
}

static bool may_still_send(const tow_peer *peer)
{
    return tow_peer_state_of(peer) <= TOW_PEER_OPEN;
}

static tow_arrival *next_match(const tow_receive *receive)
{
    return tow_match_find_arrival(receive->mailbox, receive->inbox, receive->from, receive->op.tag,
                                  receive->op.mask);
}

static void post(tow_receive *receive)
{
    tow_mailbox *mailbox = receive->mailbox;
    tow_op *op = &receive->op;
    tow_arrival *arrival = next_match(receive);
    if (arrival) {
        tow_span bytes = tow_span_of(tow_arrival_bytes(arrival), arrival->envelope.size);
        if (take(receive, &arrival->envelope, &bytes))
            tow_match_remove_arrival(arrival);
    } else if (receive->from && !may_still_send(&receive->from->peer)) {
        tow_peer_fail(&receive->from->peer, op);
    } else if (mailbox->roster.closed) {
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    } else {
        tow_match_add_receive(mailbox, receive);
    }
}

/* Whether, posted again, it could get a later message of some peer than a later receive has got:
 * of another peer, or of the one whose message it had claimed. */
static bool would_swap(const tow_receive *receive, const tow_channel *channel)
{
    const struct tow_taker *takers = channel->commons->takers;
    if (!receive->from && takers[takers[0].channel == channel].rank > receive->rank)
        return true;
    const tow_arrival *next = next_match(receive);
    return channel->received_rank > receive->message_rank && next &&
           next->envelope.channel == channel;
}

/* The offer that it claimed has come to nothing, and its buffer is untouched. */
static void post_again(tow_receive *receive, tow_channel *channel)
{
    tow_op *op = &receive->op;
    unclaim(receive, channel);
    tow_op_drop_peer(op);
    op->message.peer = NULL;
    free(op->data);
    op->data = NULL;
    if (op->stopping)
        tow_op_stopped(op);
    else if (!would_swap(receive, channel))
        post(receive);
    else if (channel->peer.state == TOW_PEER_GONE)
        tow_peer_fail(&channel->peer, op);
    else
        tow_op_fail(op, TOW_CANCELLED,
                    "the peer %s took back the message that this recv had matched, and later "
                    "receives have gone ahead. Nothing is lost: receive again",
                    channel->peer.party.name);
}

/* False if it has lost the peer. */
static bool admit(const tow_envelope *envelope, bool offer, const void *payload, size_t size)
{
    tow_channel *channel = envelope->channel;
    uint64_t cost = tow_envelope_cost(envelope);
    bool well_formed =
        offer ? envelope->offer && envelope->size : !size || tow_list_empty(&channel->restricted);
    if (cost > channel->granted || !well_formed ||
        tow_peer_state_of(&channel->peer) != TOW_PEER_OPEN) {
        tow_peer_lose(&channel->peer, "it sent a message that it had no right to");
        return false;
    }
    channel->granted -= cost;
    channel->mailbox->committed -= cost;
    tow_span bytes = tow_span_of(payload, size);
    if (!deliver(envelope, &bytes)) {
        tow_peer_lose(&channel->peer, "memory ran out on this side");
        return false;
    }
    if (channel->granted < channel->window / 2)
        tow_credit_refill(channel);
    return true;
}

void tow_recv_on_message(tow_channel *channel, const tow_frame *frame, const void *payload,
                         size_t size)
{
    tow_mailbox *mailbox = channel->mailbox;
    bool offer = frame->kind == TOW_FRAME_OFFER;
    tow_envelope envelope = {channel,
                             frame->tag,
                             offer ? frame->size : size,
                             ++mailbox->rank,
                             offer ? frame->id : 0,
                             (uint8_t)frame->channel};
    if (!channel->peer.closed_here && !admit(&envelope, offer, payload, size))
        return;
    if (!offer) {
        channel->peer.acks.acknowledged = frame->id;
        tow_ack_received(&channel->peer);
    }
}

TOW_APART void tow_recv_on_withdrawal(tow_channel *channel, const tow_frame *frame)
{
    tow_arrival *offer = tow_match_find_offer(channel, frame->id);
    tow_keyed *claimed = tow_index_find(&channel->mailbox->claims, channel, frame->id);
    if (offer)
        tow_match_remove_arrival(offer);
    if (frame->kind == TOW_FRAME_WITHDRAW && !claimed)
        tow_channel_say(channel, TOW_FRAME_WITHDRAWN, frame->id);
    if (frame->kind == TOW_FRAME_WITHDRAW || !claimed)
        return;
    tow_receive *receive = TOW_OWNER(claimed, tow_receive, keyed);
    if (!receive->load.transfer.started &&
        tow_transfer_drop(&channel->peer, &receive->load.transfer))
        post_again(receive, channel);
    else
        tow_peer_lose(&channel->peer, "it took back a message that was moving");
}

void tow_recv_on_moved(tow_channel *channel, tow_receive *receive)
{
    unclaim(receive, channel);
    tow_channel_say(channel, TOW_FRAME_DONE, receive->load.transfer.id);
    tow_recv_succeed(receive, channel);
}

static bool keeps_messages(const tow_peer *peer)
{
    return !peer->closed_here || peer->keeps_messages;
}

void tow_recv_on_change(tow_channel *channel)
{
    tow_peer *peer = &channel->peer;
    tow_credit_revoke(channel);
    tow_match_drop_arrivals(channel, keeps_messages(peer));
    for (int space = 0; space < TOW_SPACES; space++) {
        TOW_LIST_EACH (entry, &channel->inboxes[space].receives) {
            tow_receive *receive = TOW_OWNER(entry, tow_receive, link);
            tow_match_remove_receive(channel->mailbox, receive);
            tow_peer_fail(peer, &receive->op);
        }
    }
    if (peer->state != TOW_PEER_GONE)
        return;
    tow_leftovers_keep(channel);
    TOW_LIST_EACH (entry, &channel->claimed) {
        tow_receive *receive = TOW_OWNER(entry, tow_receive, link);
        channel->voided = true;
        if (!receive->load.transfer.started) {
            post_again(receive, channel);
            continue;
        }
        unclaim(receive, channel);
        tow_peer_fail(peer, &receive->op);
    }
}

bool tow_recv_may_have_skipped(const tow_peer *peer)
{
    return ((const tow_channel *)peer)->voided;
}

void tow_recv_close(tow_mailbox *mailbox)
{
    for (int space = 0; space < TOW_SPACES; space++) {
        tow_inbox *inbox = &mailbox->commons.inboxes[space];
        TOW_LIST_EACH (entry, &inbox->receives) {
            tow_receive *receive = TOW_OWNER(entry, tow_receive, link);
            tow_match_remove_receive(mailbox, receive);
            tow_op_fail(&receive->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
        }
        for (tow_arrival *arrival;
             (arrival = tow_match_find_arrival(mailbox, inbox, false, 0, TOW_ANY_TAG));)
            tow_match_remove_arrival(arrival);
    }
}

static void stop(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    if (receive->claimed)
        return;
    tow_match_remove_receive(receive->mailbox, receive);
    tow_op_stopped(op);
}

static void dispose(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    if (op->data)
        free(op->data);
    tow_span_free(&receive->load.transfer.span);
    tow_op_drop_peer(op);
    if (receive->from)
        tow_peer_unref(&receive->from->peer);
}

static tow_status deliver_again(const tow_envelope *envelope, const tow_span *buffer)
{
    if (!tow_span_on_gpu(buffer))
        return deliver(envelope, buffer) ? TOW_OK : tow_fail_memory();
    char *bytes = allocate(envelope->size);
    if (!bytes)
        return tow_fail_memory();
    tow_span copy = tow_span_of(bytes, envelope->size);
    tow_status status = tow_gpu_copy(buffer, 0, bytes, copy.size, false);
    if (status == TOW_OK && !deliver(envelope, &copy))
        status = tow_fail_memory();
    free(bytes);
    return status;
}

static tow_status put_back(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    tow_channel *channel = (tow_channel *)op->message.peer;
    tow_envelope envelope = {channel, op->message.tag, op->message.size, receive->message_rank,
                             0,       op->space};
    bool wanted = keeps_messages(&channel->peer) && !channel->mailbox->roster.closed;
    tow_status status = wanted ? deliver_again(&envelope, &receive->load.transfer.span) : TOW_OK;
    if (status != TOW_OK)
        return status;
    TOW_TALLY(channel, messages_received, -1);
    TOW_TALLY(channel, bytes_received, -envelope.size);
    return TOW_OK;
}

tow_op *tow_recv_message(tow_mailbox *mailbox, const tow_wanted *wanted, tow_span *span,
                         const tow_op_settings *settings)
{
    static const tow_op_kind kind = {"recv", stop, dispose, put_back};
    tow_peer *peer = wanted->peer;
    tow_receive *receive = (tow_receive *)tow_op_begin(mailbox->roster.engine, &kind, settings);
    if (!receive)
        return NULL;
    receive->op.party = peer ? &peer->party : NULL;
    receive->op.tag = wanted->tag;
    receive->op.mask = wanted->mask;
    receive->load.transfer.span = span ? *span : tow_span_of(NULL, 0);
    receive->op.size = receive->load.transfer.span.size;
    receive->mailbox = mailbox;
    receive->from = peer ? (tow_channel *)tow_peer_ref(peer) : NULL;
    receive->inbox = tow_inbox_of(wanted->commons, receive->from, settings->space);
    receive->rank = wanted->rank;
    receive->claimed = false;
    receive->allocates = !span;
    receive->discards = span && (settings->flags & TOW_DISCARD);
    if (span)
        *span = tow_span_of(NULL, 0);
    post(receive);
    return &receive->op;
}

static void note_reader(tow_mailbox *mailbox, tow_peer *peer)
{
    *(peer ? &((tow_channel *)peer)->read_by_peer : &mailbox->read_by_node) = true;
}

tow_status tow_mailbox_recv(tow_mailbox *mailbox, tow_peer *peer, const tow_buffer *parts,
                            size_t count, uint64_t tag, uint64_t mask,
                            const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = mailbox->roster.engine;
    tow_op_settings settings;
    tow_span span = tow_span_of(NULL, 0);
    tow_status status = parts ? tow_span_init(&span, parts, count) : TOW_OK;
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(engine, options, &settings);
    if (status == TOW_OK) {
        note_reader(mailbox, peer);
        tow_wanted wanted = {peer, &mailbox->commons, tag, mask, ++mailbox->rank};
        tow_op *started = tow_recv_message(mailbox, &wanted, parts ? &span : NULL, &settings);
        status = tow_op_leave(engine, started, op);
    }
    tow_span_free(&span);
    return status;
}

TOW_HOT tow_status tow_peer_recv(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, uint64_t mask, const tow_op_options *options,
                                 tow_op **op)
{
    return tow_mailbox_recv(tow_mailbox_of(peer->roster), peer, parts, count, tag, mask, options,
                            op);
}

bool tow_mailbox_probe(tow_mailbox *mailbox, tow_peer *peer, uint64_t space, uint64_t tag,
                       uint64_t mask, tow_message *message)
{
    tow_engine *engine = mailbox->roster.engine;
    if (space >= TOW_SPACES || tow_engine_enter(engine) != TOW_OK)
        return false;
    note_reader(mailbox, peer);
    const tow_inbox *inbox = tow_inbox_of(&mailbox->commons, (tow_channel *)peer, (uint8_t)space);
    const tow_arrival *arrival = tow_match_find_arrival(mailbox, inbox, peer, tag, mask);
    if (!arrival) {
        tow_engine_catch_up(engine, peer ? &peer->party : NULL);
        arrival = tow_match_find_arrival(mailbox, inbox, peer, tag, mask);
    }
    if (arrival) {
        const tow_envelope *envelope = &arrival->envelope;
        *message =
            (tow_message){tow_peer_ref(&envelope->channel->peer), envelope->tag, envelope->size};
    }
    tow_engine_unlock(engine);
    return arrival != NULL;
}

bool tow_peer_probe(tow_peer *peer, uint64_t tag, uint64_t mask, uint64_t space,
                    tow_message *message)
{
    return tow_mailbox_probe(tow_mailbox_of(peer->roster), peer, space, tag, mask, message);
}
