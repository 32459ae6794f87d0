/* Receives, from their posting to their end. */
#include "message/recv.h"
#include "bulk/gpu/gpu_node.h"
#include "core/memory.h"
#include "core/progress.h"
#include "gpu/span.h"
#include "message/credit.h"
#include "message/leftovers.h"
#include "message/match.h"
#include "message/pull.h"

void tow_recv_succeed(tow_receive *receive, tow_msg_peer *msg_peer)
{
    TOW_MSG_STAT_ADD(msg_peer, messages_received, 1);
    TOW_MSG_STAT_ADD(msg_peer, bytes_received, receive->op.message.size);
    receive->op.has_message = true;
    tow_op_finish(&receive->op, TOW_OK);
}

/* Ends the receive, unless it has room for the message. */
static bool make_room(tow_receive *receive, const tow_envelope *envelope)
{
    tow_op *op = &receive->op;
    const char *name = envelope->msg_peer->peer.peer_info.name;
    unsigned long long tag = envelope->tag, size = envelope->size;
    if (receive->allocates) {
        op->data = tow_buffer_allocate(size);
        receive->bulk.span = tow_span_of(op->data, size);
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

static bool discard(const tow_envelope *envelope)
{
    if (envelope->offer)
        tow_bulk_discard(&envelope->msg_peer->peer, envelope->offer);
    return true;
}

/* A message that is put back may be in pieces. */
TOW_NOINLINE static void copy_pieces(const tow_span *into, const tow_span *from, size_t size)
{
    struct iovec piece;
    for (size_t at = 0; at < size; at += piece.iov_len) {
        tow_span_slice(from, at, &(size_t){size - at}, &piece, 1);
        tow_span_write(into, at, piece.iov_base, piece.iov_len);
    }
}

static void fail_copy(tow_receive *receive, tow_status status, const char *fate, const char *why)
{
    const tow_message *message = &receive->op.message;
    tow_op_fail(&receive->op, status, "the message from %s (tag %llu) is %s: %s",
                message->peer->peer_info.name, (unsigned long long)message->tag, fate, why);
}

static bool keeps_messages(const tow_peer *peer)
{
    return !peer->closed_here || peer->keeps_messages;
}

/* Has the receive's message matched anew, unless messages of its peer are no longer wanted. */
static bool deliver_again(const tow_receive *receive, const tow_span *bytes)
{
    const tow_op *op = &receive->op;
    tow_msg_peer *msg_peer = tow_msg_peer_of(op->message.peer);
    tow_envelope envelope = {
        msg_peer, op->message.tag, op->message.size, receive->message_seq, 0, op->space, 0};
    return !keeps_messages(&msg_peer->peer) || msg_peer->mailbox->cm->closed ||
           tow_recv_deliver(&envelope, bytes);
}

static void on_copied(void *user, tow_status status, const tow_span *bytes)
{
    tow_receive *receive = user;
    if (status == TOW_OK) {
        tow_recv_succeed(receive, tow_msg_peer_of(receive->op.message.peer));
    } else if (status == TOW_CLOSED) {
        tow_op_fail(&receive->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    } else {
        char why[TOW_TEXT_MAX];
        tow_format(why, sizeof why, "%s", tow_last_error());
        fail_copy(receive, status, deliver_again(receive, bytes) ? "still queued" : "lost", why);
    }
}

/* False if the receive has failed, and the message is still to be had. Until the copy has ended,
 * the receive has the message and cannot be cancelled. */
TOW_NOINLINE static bool copy_to_gpu(tow_receive *receive, const tow_span *bytes)
{
    tow_status status = tow_h2d_copy(receive->mailbox->cm, &receive->bulk.span, bytes,
                                     receive->op.message.size, on_copied, receive);
    if (status == TOW_OK)
        receive->state = TOW_RECEIVE_COPYING;
    else
        fail_copy(receive, status, "still queued", tow_last_error());
    return status == TOW_OK;
}

static void note_last_match(const tow_receive *receive, const tow_msg_peer *msg_peer)
{
    struct tow_last_match *last_matches = msg_peer->any_source->last_matches,
                          last_match = {receive->seq, msg_peer};
    bool other = msg_peer != last_matches[0].msg_peer;
    if (last_match.seq > last_matches[0].seq) {
        if (other)
            last_matches[1] = last_matches[0];
        last_matches[0] = last_match;
    } else if (other && last_match.seq > last_matches[1].seq) {
        last_matches[1] = last_match;
    }
}

/* Gives a message to a receive that is in no queue. False if the message is still to be had. */
static bool take(tow_receive *receive, const tow_envelope *envelope, const tow_span *bytes)
{
    tow_msg_peer *msg_peer = envelope->msg_peer;
    const tow_span *into = &receive->bulk.span;
    receive->op.message =
        (tow_message){tow_peer_ref(&msg_peer->peer), envelope->tag, envelope->size};
    receive->message_seq = envelope->seq;
    note_last_match(receive, msg_peer);
    if (msg_peer->watched_pulls)
        tow_pull_note_overtaking(envelope);
    bool discards = receive->discards; /* A receive that fails may be freed. */
    if (!make_room(receive, envelope))
        return discards && discard(envelope);
    if (envelope->offer) {
        tow_pull_begin(receive, envelope);
        return true;
    }
    msg_peer->consumed_seq = TOW_MAX(msg_peer->consumed_seq, envelope->seq);
    if (tow_span_on_gpu(into))
        return copy_to_gpu(receive, bytes);
    if (bytes->pieces)
        copy_pieces(into, bytes, envelope->size);
    else
        tow_span_write(into, 0, bytes->data, envelope->size);
    tow_recv_succeed(receive, msg_peer);
    return true;
}

bool tow_recv_deliver(const tow_envelope *envelope, const tow_span *bytes)
{
    tow_msg_peer *msg_peer = envelope->msg_peer;
    for (tow_receive *receive; (receive = tow_match_find_receive(envelope));) {
        tow_match_remove_receive(msg_peer->mailbox, receive);
        if (take(receive, envelope, bytes))
            return true;
    }
    return tow_match_add_unexpected_msg(envelope, bytes);
}

static bool may_still_send(const tow_peer *peer)
{
    return tow_peer_state_of(peer) <= TOW_PEER_OPEN;
}

tow_unexpected_msg *tow_recv_next_match(const tow_receive *receive)
{
    tow_unexpected_msg *oldest = tow_match_find_unexpected_msg(
        receive->mailbox, receive->inbox, receive->from, receive->op.tag, receive->op.mask);
    if (oldest && receive->trusted_only && !oldest->envelope.msg_peer->peer.trusted)
        return tow_match_find_trusted_msg(receive);
    return oldest;
}

void tow_recv_post(tow_receive *receive)
{
    tow_mailbox *mailbox = receive->mailbox;
    tow_op *op = &receive->op;
    tow_unexpected_msg *unexpected_msg = tow_recv_next_match(receive);
    if (unexpected_msg) {
        tow_span bytes =
            tow_span_of(tow_unexpected_msg_bytes(unexpected_msg), unexpected_msg->envelope.size);
        if (take(receive, &unexpected_msg->envelope, &bytes))
            tow_match_remove_unexpected_msg(unexpected_msg);
    } else if (receive->from && !may_still_send(&receive->from->peer)) {
        tow_peer_fail(&receive->from->peer, op);
    } else if (mailbox->cm->closed) {
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    } else {
        tow_match_add_receive(mailbox, receive);
    }
}

/* False if it has lost the peer. */
static bool admit(const tow_envelope *envelope, bool offer, const void *payload, size_t size)
{
    tow_msg_peer *msg_peer = envelope->msg_peer;
    uint64_t cost = tow_envelope_cost(envelope);
    bool well_formed = offer ? envelope->size != 0 : !size || tow_list_empty(&msg_peer->restricted);
    if (cost > msg_peer->grant.granted || !well_formed ||
        tow_peer_state_of(&msg_peer->peer) != TOW_PEER_OPEN) {
        tow_peer_lose(&msg_peer->peer, "it sent a message that it had no right to");
        return false;
    }
    msg_peer->grant.granted -= cost;
    msg_peer->mailbox->committed -= cost;
    tow_span bytes = tow_span_of(payload, size);
    if (!tow_recv_deliver(envelope, &bytes)) {
        tow_peer_lose(&msg_peer->peer, TOW_OUT_OF_MEMORY_TEXT);
        return false;
    }
    if (msg_peer->grant.granted < msg_peer->grant.window / 2)
        tow_credit_refill(msg_peer);
    return true;
}

/* A small message that crosses our close has ended its send, so TOW_KEEP keeps it too. */
TOW_NOINLINE static void keep_crossing(const tow_envelope *envelope, const void *payload)
{
    tow_msg_peer *msg_peer = envelope->msg_peer;
    uint64_t cost = tow_envelope_cost(envelope);
    tow_span bytes = tow_span_of(payload, envelope->size);
    if (!msg_peer->peer.keeps_messages || msg_peer->mailbox->cm->closed ||
        cost > msg_peer->grant.revoked)
        return;
    msg_peer->grant.revoked -= cost;
    if (!tow_recv_deliver(envelope, &bytes))
        tow_peer_lose(&msg_peer->peer, TOW_OUT_OF_MEMORY_TEXT);
}

/* An EAGER frame has its space and its tag where an RTS has them. */
void tow_recv_on_message(tow_msg_peer *msg_peer, const tow_frame *frame, const void *payload,
                         size_t size)
{
    tow_mailbox *mailbox = msg_peer->mailbox;
    bool offer = frame->kind == TOW_FRAME_RTS;
    tow_envelope envelope = {msg_peer,
                             frame->rts.tag,
                             offer ? frame->rts.size : size,
                             ++mailbox->seq,
                             offer ? TOW_BULK_ID(TOW_MESSAGE_FRAMES, frame->rts.id) : 0,
                             (uint8_t)frame->rts.space,
                             0};
    if (msg_peer->peer.closed_here && !offer)
        keep_crossing(&envelope, payload);
    else if (!msg_peer->peer.closed_here && !admit(&envelope, offer, payload, size))
        return;
    if (!offer) {
        msg_peer->peer.acks.acknowledged = frame->eager.ack_count;
        tow_ack_received(&msg_peer->peer);
    }
}

void tow_recv_on_change(tow_msg_peer *msg_peer)
{
    tow_peer *peer = &msg_peer->peer;
    tow_credit_revoke(msg_peer);
    tow_match_drop_unexpected_msgs(msg_peer, keeps_messages(peer));
    for (int space = 0; space < TOW_SPACES; space++) {
        TOW_LIST_EACH (entry, &msg_peer->inboxes[space].receives) {
            tow_receive *receive = TOW_CONTAINER_OF(entry, tow_receive, link);
            tow_match_remove_receive(msg_peer->mailbox, receive);
            tow_peer_fail(peer, &receive->op);
        }
    }
    if (peer->state == TOW_PEER_GONE)
        tow_leftovers_keep(msg_peer);
}

bool tow_recv_may_have_skipped(const tow_peer *peer)
{
    return tow_msg_peer_of(peer)->voided;
}

void tow_recv_close(tow_mailbox *mailbox)
{
    for (int space = 0; space < TOW_SPACES; space++) {
        tow_inbox *inbox = &mailbox->any_source.inboxes[space];
        TOW_LIST_EACH (entry, &inbox->receives) {
            tow_receive *receive = TOW_CONTAINER_OF(entry, tow_receive, link);
            tow_match_remove_receive(mailbox, receive);
            tow_op_fail(&receive->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
        }
        for (tow_unexpected_msg *unexpected_msg; (unexpected_msg = tow_match_find_unexpected_msg(
                                                      mailbox, inbox, false, 0, TOW_ANY_TAG));)
            tow_match_remove_unexpected_msg(unexpected_msg);
    }
}

static void stop(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    if (receive->state == TOW_RECEIVE_PULLING) {
        tow_bulk_cancel(&receive->bulk);
    } else if (receive->state == TOW_RECEIVE_WAITING) {
        tow_match_remove_receive(receive->mailbox, receive);
        tow_op_stopped(op);
    }
}

static void dispose(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    if (op->data)
        free(op->data);
    tow_gpu_tail_drop(&op->gpu_tail);
    tow_span_free(&receive->bulk.span);
    tow_op_drop_peer(op);
    if (receive->from)
        tow_peer_unref(&receive->from->peer);
}

/* The lock is released during the copy, in which time no other thread may put the op back. */
static tow_status put_back_from_gpu(tow_receive *receive, const tow_span *span)
{
    tow_op *op = &receive->op;
    char *bytes;
    op->was_put_back = true;
    tow_status status = tow_d2h_copy(op->engine, span, op->message.size, &bytes);
    op->was_put_back = false;
    tow_span copy = tow_span_of(bytes, op->message.size);
    if (status == TOW_OK && !deliver_again(receive, &copy))
        status = tow_fail_memory();
    free(bytes);
    return status;
}

static tow_status put_back(tow_op *op)
{
    tow_receive *receive = (tow_receive *)op;
    tow_msg_peer *msg_peer = tow_msg_peer_of(op->message.peer);
    const tow_span *span = op->gpu_tail ? tow_gpu_tail_span(op->gpu_tail) : &receive->bulk.span;
    tow_status status = tow_span_on_gpu(span)          ? put_back_from_gpu(receive, span)
                        : deliver_again(receive, span) ? TOW_OK
                                                       : tow_fail_memory();
    if (status != TOW_OK)
        return status;
    TOW_MSG_STAT_ADD(msg_peer, messages_received, -1);
    TOW_MSG_STAT_ADD(msg_peer, bytes_received, -op->message.size);
    return TOW_OK;
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    bool matched = ((const tow_receive *)op)->state != TOW_RECEIVE_WAITING;
    tow_format(text, capacity, "%s from %s", matched ? "the bytes of its message" : "a message",
               op->peer_info ? op->peer_info->name : "any peer");
}

tow_op *tow_recv_message(tow_mailbox *mailbox, const tow_wanted *wanted, tow_span *span,
                         const tow_op_settings *settings)
{
    static const tow_op_kind kind = {"recv", stop, dispose, put_back, awaits};
    tow_peer *peer = wanted->peer;
    tow_receive *receive = (tow_receive *)tow_op_begin(mailbox->engine, &kind, settings);
    if (!receive)
        return NULL;
    receive->op.peer_info = peer ? &peer->peer_info : NULL;
    receive->op.tag = wanted->tag;
    receive->op.mask = wanted->mask;
    receive->bulk.span = span ? *span : tow_span_of(NULL, 0);
    receive->op.size = receive->bulk.span.size;
    receive->mailbox = mailbox;
    receive->from = peer ? tow_msg_peer_of(tow_peer_ref(peer)) : NULL;
    receive->inbox = tow_inbox_of(wanted->any_source, receive->from, settings->space);
    receive->seq = wanted->seq;
    receive->state = TOW_RECEIVE_WAITING;
    receive->allocates = !span;
    receive->discards = span && (settings->flags & TOW_DISCARD);
    receive->trusted_only = settings->flags & TOW_IF_TRUSTED;
    if (span)
        *span = tow_span_of(NULL, 0);
    tow_recv_post(receive);
    return &receive->op;
}

static void note_reader(tow_mailbox *mailbox, tow_peer *peer)
{
    *(peer ? &tow_msg_peer_of(peer)->read_by_peer : &mailbox->read_by_node) = true;
}

tow_status tow_mailbox_recv(tow_mailbox *mailbox, tow_peer *peer, const tow_buffer *parts,
                            size_t count, uint64_t tag, uint64_t mask,
                            const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = mailbox->engine;
    tow_op_settings settings;
    tow_span span = tow_span_of(NULL, 0);
    tow_status status = parts ? tow_span_init(&span, parts, count) : TOW_OK;
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(engine, options, &settings);
    if (status == TOW_OK) {
        note_reader(mailbox, peer);
        tow_wanted wanted = {peer, &mailbox->any_source, tag, mask, ++mailbox->seq};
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
    return tow_mailbox_recv(tow_msg_peer_of(peer)->mailbox, peer, parts, count, tag, mask, options,
                            op);
}

bool tow_mailbox_probe(tow_mailbox *mailbox, tow_peer *peer, uint64_t space, uint64_t tag,
                       uint64_t mask, tow_message *message)
{
    tow_engine *engine = mailbox->engine;
    if (space >= TOW_SPACES || tow_engine_enter(engine) != TOW_OK)
        return false;
    note_reader(mailbox, peer);
    const tow_inbox *inbox =
        tow_inbox_of(&mailbox->any_source, peer ? tow_msg_peer_of(peer) : NULL, (uint8_t)space);
    const tow_unexpected_msg *unexpected_msg =
        tow_match_find_unexpected_msg(mailbox, inbox, peer, tag, mask);
    if (!unexpected_msg) {
        tow_engine_catch_up(engine, peer ? &peer->peer_info : NULL);
        unexpected_msg = tow_match_find_unexpected_msg(mailbox, inbox, peer, tag, mask);
    }
    if (unexpected_msg) {
        const tow_envelope *envelope = &unexpected_msg->envelope;
        *message =
            (tow_message){tow_peer_ref(&envelope->msg_peer->peer), envelope->tag, envelope->size};
    }
    tow_engine_unlock(engine);
    return unexpected_msg != NULL;
}

bool tow_peer_probe(tow_peer *peer, uint64_t tag, uint64_t mask, uint64_t space,
                    tow_message *message)
{
    return tow_mailbox_probe(tow_msg_peer_of(peer)->mailbox, peer, space, tag, mask, message);
}
