/* A receive that has matched an RTS, from then until its bulk ends.
 *
 * If the sender takes the message back, the receive waits again. That would reorder messages once
 * it has been overtaken: a later message that it would have matched has gone to another receive. So
 * a sender that has sent later messages must ask (send.c), and an overtaken receive refuses. To
 * notice that, a receive that pulls stays findable by its tag, as while it waited.
 *
 * A receive that is cancelled gives its message back. For the same reason, one that was overtaken
 * does so only together with all the receives that have later messages. */
#include "message/pull.h"
#include "message/credit.h"
#include "message/match.h"
#include "message/recv.h"

static tow_msg_peer *sender_of(const tow_receive *receive)
{
    return tow_msg_peer_of(receive->op.message.peer);
}

static void watch(tow_receive *receive)
{
    tow_msg_peer *msg_peer = sender_of(receive);
    const tow_op *op = &receive->op;
    receive->overtaken = false;
    msg_peer->watched_pulls++;
    if (op->mask == TOW_EXACT_TAG)
        tow_index_add(&receive->mailbox->pulls, &receive->keyed, &msg_peer->inboxes[op->space],
                      op->tag, 0);
    else
        tow_list_append(&msg_peer->masked_pulls, &receive->link);
}

static void unwatch(tow_receive *receive)
{
    sender_of(receive)->watched_pulls--;
    if (receive->op.mask == TOW_EXACT_TAG)
        tow_index_remove(&receive->mailbox->pulls, &receive->keyed);
    else
        tow_list_remove(&receive->link);
}

static void overtake(tow_receive *receive)
{
    unwatch(receive);
    receive->overtaken = true;
}

TOW_NOINLINE void tow_pull_note_overtaking(const tow_envelope *taken)
{
    tow_msg_peer *msg_peer = taken->msg_peer;
    const tow_inbox *inbox = &msg_peer->inboxes[taken->space];
    for (tow_keyed *found; (found = tow_index_find(&msg_peer->mailbox->pulls, inbox, taken->tag));)
        overtake(TOW_CONTAINER_OF(found, tow_receive, keyed));
    TOW_LIST_EACH (entry, &msg_peer->masked_pulls) {
        tow_receive *receive = TOW_CONTAINER_OF(entry, tow_receive, link);
        const tow_op *op = &receive->op;
        if (op->space == taken->space && !((op->tag ^ taken->tag) & op->mask))
            overtake(receive);
    }
}

/* Whether, posted again, it could get a later message of some peer than a later receive has got:
 * of another peer, or of the one whose message it had matched. */
static bool would_reorder(const tow_receive *receive, const tow_msg_peer *msg_peer)
{
    const struct tow_last_match *last = msg_peer->any_source->last_matches;
    if (!receive->from && last[last[0].msg_peer == msg_peer].seq > receive->seq)
        return true;
    const tow_unexpected_msg *next = tow_recv_next_match(receive);
    return receive->overtaken &&
           (msg_peer->peer.state == TOW_PEER_OPEN || (next && next->envelope.msg_peer == msg_peer));
}

static void forget_message(tow_op *op)
{
    tow_op_drop_peer(op);
    op->message.peer = NULL;
    free(op->data);
    op->data = NULL;
    tow_gpu_tail_drop(&op->gpu_tail);
}

static void post_again(tow_receive *receive, tow_msg_peer *msg_peer)
{
    tow_op *op = &receive->op;
    forget_message(op);
    if (op->stopping)
        tow_op_stopped(op);
    else if (!would_reorder(receive, msg_peer))
        tow_recv_post(receive);
    else if (msg_peer->peer.state != TOW_PEER_OPEN)
        tow_peer_fail(&msg_peer->peer, op);
    else
        tow_op_fail(op, TOW_CANCELLED,
                    "the peer %s took back the message that this recv had matched, and later "
                    "receives have gone ahead. Nothing is lost: receive again",
                    msg_peer->peer.peer_info.name);
}

static void leave_pulls(tow_receive *receive)
{
    if (!receive->overtaken)
        unwatch(receive);
    tow_list_remove(&receive->pull.link);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    tow_receive *receive = TOW_CONTAINER_OF(bulk, tow_receive, bulk);
    tow_msg_peer *msg_peer = sender_of(receive);
    if (result != TOW_BULK_CANCELLED)
        leave_pulls(receive);
    receive->state = TOW_RECEIVE_WAITING;
    msg_peer->voided |= result == TOW_BULK_LOST;
    if (result == TOW_BULK_DONE) {
        msg_peer->consumed_seq = TOW_MAX(msg_peer->consumed_seq, receive->message_seq);
        tow_recv_succeed(receive, msg_peer);
    } else if (result == TOW_BULK_LOST && bulk->started) {
        tow_peer_fail(&msg_peer->peer, &receive->op);
    } else {
        post_again(receive, msg_peer);
    }
}

/* The sender still offers the message, so its RTS goes to the next receive. That happens at once,
 * ahead of later messages, though the link may not yet have let go of this receive's buffer.
 *
 * The next receive starts from the first byte. It gets more time, or else a program that receives
 * with a short timeout, again and again, would never get a message that takes longer. */
static void give_back(tow_receive *receive)
{
    tow_msg_peer *msg_peer = sender_of(receive);
    const tow_op *op = &receive->op;
    tow_bulk *bulk = &receive->bulk;
    bool ended = tow_bulk_abort(bulk);
    tow_envelope rts = {.msg_peer = msg_peer,
                        .tag = op->message.tag,
                        .size = op->message.size,
                        .seq = receive->message_seq,
                        .offer = tow_bulk_id(bulk),
                        .space = op->space,
                        .retries = (uint8_t)(bulk->retries + (bulk->started || op->gpu_tail))};
    leave_pulls(receive);
    if (msg_peer->peer.state != TOW_PEER_OPEN)
        msg_peer->voided = true;
    else if (!tow_recv_deliver(&rts, &(tow_span){0}))
        tow_link_break(msg_peer->peer.link, TOW_OUT_OF_MEMORY_TEXT);
    if (ended)
        on_bulk_ended(bulk, TOW_BULK_CANCELLED);
}

static tow_receive *pull_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, tow_receive, pull.link);
}

static bool later_pulls_are_stopping(const tow_receive *receive)
{
    const tow_list *pulls = &sender_of(receive)->pulls;
    for (tow_list *entry = receive->pull.link.next; entry != pulls; entry = entry->next)
        if (!pull_at(entry)->op.stopping)
            return false;
    return true;
}

/* The oldest goes first, for the receive that has waited longest. That one then pulls, and so joins
 * the list ahead of `next`. */
static void give_back_with_later_pulls(tow_receive *receive)
{
    const tow_list *pulls = &sender_of(receive)->pulls;
    for (tow_list *entry = &receive->pull.link, *next; entry != pulls; entry = next) {
        next = entry->next;
        if (!tow_bulk_ending(&pull_at(entry)->bulk))
            give_back(pull_at(entry));
    }
}

/* A peer that is closing offers nothing again, so its message would be lost. A receive that goes on
 * for that reason, or for the sake of order, ends with its message. */
static void on_overdue(tow_bulk *bulk)
{
    tow_receive *receive = TOW_CONTAINER_OF(bulk, tow_receive, bulk);
    const tow_msg_peer *msg_peer = sender_of(receive);
    if (msg_peer->peer.heard_bye && !msg_peer->peer.closed_here)
        return;
    if (!receive->overtaken)
        give_back(receive);
    else if (msg_peer->consumed_seq > receive->message_seq)
        return;
    else if (later_pulls_are_stopping(receive))
        give_back_with_later_pulls(receive);
    else
        tow_bulk_cancel(bulk);
}

/* A sender that does not ask has also taken back every message that had overtaken this one. */
static bool on_withdrawing(tow_bulk *bulk, bool forced)
{
    tow_receive *receive = TOW_CONTAINER_OF(bulk, tow_receive, bulk);
    if (forced && receive->overtaken)
        watch(receive);
    return !would_reorder(receive, sender_of(receive));
}

static tow_gpu_tail **tail_of(tow_bulk *bulk)
{
    tow_receive *receive = TOW_CONTAINER_OF(bulk, tow_receive, bulk);
    return receive->allocates && receive->op.takes_gpu_tail ? &receive->op.gpu_tail : NULL;
}

TOW_NOINLINE void tow_pull_begin(tow_receive *receive, const tow_envelope *rts)
{
    TOW_ASSERT(rts->offer && receive->state == TOW_RECEIVE_WAITING);
    static const tow_bulk_kind kind = {.ended = on_bulk_ended,
                                       .overdue = on_overdue,
                                       .withdrawing = on_withdrawing,
                                       .gpu_tail = tail_of};
    receive->state = TOW_RECEIVE_PULLING;
    receive->bulk.size = rts->size;
    watch(receive);
    tow_ordered_insert(&rts->msg_peer->pulls, &receive->pull, rts->seq);
    tow_credit_widen(rts->msg_peer, rts->size);
    tow_bulk_pull(&rts->msg_peer->peer, &receive->bulk, rts->offer, &kind);
    receive->bulk.retries = rts->retries;
}

void tow_pull_on_withdrawn(tow_peer *peer, uint64_t id)
{
    tow_unexpected_msg *rts = tow_match_find_offer(tow_msg_peer_of(peer), id);
    if (rts)
        tow_match_remove_unexpected_msg(rts);
}
