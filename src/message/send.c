/* Sends and flushes. They share one queue, so that a flush follows all that was sent before it. */
#include "message/state.h"

/* How long a cancelled send waits to hear whether its offer had been claimed. */
#define WITHDRAWAL_GRACE (100 * TOW_MS)

/* The id of the flush that a closing channel sends when it is out of credit. All credit that the
 * peer is willing to give comes before the answer. */
enum { PROBE = 0 };

typedef enum state { QUEUED, OFFERED, MOVING, FLUSHING, FLUSHED } state;

typedef struct send_op {
    tow_op op;
    tow_msg_bulk bulk;
    tow_list link;
    tow_keyed by_id;
    tow_msg_peer *msg_peer;
    state state;
    bool is_flush, keeps; /* The second is TOW_KEEP. */
} send_op;

_Static_assert(sizeof(send_op) <= TOW_OP_SIZE, "a send fits an op");

static send_op *send_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, send_op, link);
}

/* Takes it out of whatever holds it, for the caller to end or to place anew. */
static tow_op *detach(send_op *send)
{
    tow_list_remove(&send->link);
    if (send->state == QUEUED && !send->is_flush)
        TOW_MSG_STAT_ADD(send->msg_peer, queued_sends, -1);
    if (send->state == OFFERED || send->state == MOVING)
        tow_index_remove(&send->msg_peer->mailbox->sends, &send->by_id);
    return &send->op;
}

static void count_sent(tow_msg_peer *msg_peer, uint64_t size)
{
    TOW_MSG_STAT_ADD(msg_peer, messages_sent, 1);
    TOW_MSG_STAT_ADD(msg_peer, bytes_sent, size);
}

static bool send_eagerly(tow_msg_peer *msg_peer, uint8_t space, uint64_t tag, const tow_span *span)
{
    uint64_t cost = TOW_MESSAGE_COST + span->size;
    tow_peer *peer = &msg_peer->peer;
    tow_frame frame = {TOW_FRAME_EAGER, space, peer->acks.received, tag, 0};
    if (cost > msg_peer->credit || !tow_payload_try(peer, &frame, span))
        return false;
    peer->acks.announced = frame.id;
    tow_ack_sent(peer, true);
    msg_peer->credit -= cost;
    msg_peer->followed_id = msg_peer->last_id;
    count_sent(msg_peer, span->size);
    return true;
}

static uint64_t cost_of(const send_op *send)
{
    uint64_t size = send->op.size;
    return send->is_flush ? 0 : TOW_MESSAGE_COST + (size > send->msg_peer->eager_max ? 0 : size);
}

/* False if the link has no room. */
static bool dispatch(send_op *send)
{
    tow_msg_peer *msg_peer = send->msg_peer;
    tow_op *op = &send->op;
    tow_transfer *transfer = &send->bulk.transfer;
    if (!send->is_flush && op->size <= msg_peer->eager_max) {
        if (!send_eagerly(msg_peer, op->space, op->tag, &transfer->span))
            return false;
        tow_op_finish(detach(send), TOW_OK);
        return true;
    }
    tow_frame frame = {send->is_flush ? TOW_FRAME_FLUSH : TOW_FRAME_OFFER, op->space,
                       msg_peer->last_id + 1, op->tag, op->size};
    if (!tow_peer_try(&msg_peer->peer, &frame, &(tow_span){0}))
        return false;
    msg_peer->credit -= cost_of(send);
    transfer->id = ++msg_peer->last_id;
    if (send->is_flush && send->keeps)
        msg_peer->kept_id = transfer->id;
    detach(send);
    send->state = send->is_flush ? FLUSHING : OFFERED;
    tow_list_append(send->is_flush ? &msg_peer->flushes : &msg_peer->offered, &send->link);
    if (!send->is_flush)
        tow_index_add(&msg_peer->mailbox->sends, &send->by_id, msg_peer, transfer->id, 0);
    return true;
}

TOW_NOINLINE void tow_send_pump(tow_msg_peer *msg_peer)
{
    while (!tow_list_empty(&msg_peer->queue)) {
        send_op *send = send_at(msg_peer->queue.next);
        if (cost_of(send) <= msg_peer->credit) {
            if (!dispatch(send))
                return;
            msg_peer->advanced = true;
            continue;
        }
        if (msg_peer->peer.closed_here && !msg_peer->probing) {
            msg_peer->probing = true;
            msg_peer->advanced = false;
            tow_msg_peer_say(msg_peer, TOW_FRAME_FLUSH, PROBE);
        }
        return;
    }
}

/* Whether an offer that came before a flush with TOW_KEEP still awaits its receive. */
static bool has_kept_offer(const tow_msg_peer *msg_peer)
{
    return !tow_list_empty(&msg_peer->offered) &&
           send_at(msg_peer->offered.next)->bulk.transfer.id < msg_peer->kept_id;
}

bool tow_send_drained(const tow_msg_peer *msg_peer)
{
    return tow_list_empty(&msg_peer->queue) && !has_kept_offer(msg_peer);
}

static void note_failed_send(tow_peer *peer)
{
    /* A close on this side ends unmatched sends by design, unless that close fails itself. */
    if (peer->closed_here && !peer->loss.interrupted)
        return;
    peer->loss.send_failed = true;
    tow_loss_progress(peer);
}

/* Ends what can no longer go. A flush succeeds if the peer lacks nothing all the same. */
static void end_unsent(send_op *send)
{
    tow_peer *peer = &send->msg_peer->peer;
    if (!send->is_flush)
        note_failed_send(peer);
    if (peer->closed_here || peer->loss.unacknowledged || peer->loss.send_failed)
        tow_peer_fail(peer, detach(send));
    else
        tow_op_finish(detach(send), TOW_OK);
}

static void fail_all(tow_list *list)
{
    TOW_LIST_EACH (entry, list)
        end_unsent(send_at(entry));
}

/* A flush also waits for the earlier messages that were claimed before it was answered. */
static void progress_flushes(tow_msg_peer *msg_peer)
{
    TOW_LIST_EACH (entry, &msg_peer->flushes) {
        send_op *flush = send_at(entry);
        if (flush->state != FLUSHED)
            return;
        TOW_LIST_EACH (other, &msg_peer->moving)
            if (send_at(other)->bulk.transfer.id < flush->bulk.transfer.id)
                return;
        tow_op_finish(detach(flush), TOW_OK);
    }
}

static void on_flushed(tow_msg_peer *msg_peer, uint64_t id)
{
    if (id == PROBE && msg_peer->probing) {
        msg_peer->probing = false;
        if (!msg_peer->advanced && !tow_list_empty(&msg_peer->queue) &&
            cost_of(send_at(msg_peer->queue.next)) > msg_peer->credit)
            fail_all(&msg_peer->queue);
        tow_send_pump(msg_peer);
    }
    TOW_LIST_EACH (entry, &msg_peer->flushes) {
        if (send_at(entry)->bulk.transfer.id > id)
            break;
        send_at(entry)->state = FLUSHED;
    }
    progress_flushes(msg_peer);
}

void tow_send_on_moved(tow_msg_peer *msg_peer, tow_msg_bulk *bulk)
{
    send_op *send = TOW_CONTAINER_OF(bulk, send_op, bulk);
    count_sent(msg_peer, send->op.size);
    tow_op_finish(detach(send), TOW_OK);
    progress_flushes(msg_peer);
}

TOW_NOINLINE void tow_send_on_frame(tow_msg_peer *msg_peer, const tow_frame *frame,
                                    const void *payload, size_t size)
{
    if (frame->kind == TOW_FRAME_FLUSHED) {
        on_flushed(msg_peer, frame->id);
        return;
    }
    tow_keyed *found = tow_index_find(&msg_peer->mailbox->sends, msg_peer, frame->id);
    if (!found)
        return; /* It crossed our GONE. */
    send_op *send = TOW_CONTAINER_OF(found, send_op, by_id);
    if (frame->kind == TOW_FRAME_CLAIM && send->state == OFFERED) {
        send->state = MOVING;
        tow_list_move(&msg_peer->moving, &send->link);
        tow_transfer_deliver(&msg_peer->peer, &send->bulk.transfer, payload, size);
    } else if (frame->kind == TOW_FRAME_DONE && send->state == MOVING) {
        if (tow_transfer_drop(&msg_peer->peer, &send->bulk.transfer))
            tow_send_on_moved(msg_peer, &send->bulk);
    } else if (frame->kind == TOW_FRAME_DONE && send->state == OFFERED) {
        tow_send_on_moved(msg_peer, &send->bulk); /* The peer has discarded it. */
    } else if (frame->kind == TOW_FRAME_WITHDRAWN && send->state == OFFERED && send->op.stopping) {
        tow_op_stopped(detach(send));
    } else {
        tow_peer_lose(&msg_peer->peer, "it answered an offer out of turn");
    }
}

void tow_send_on_change(tow_msg_peer *msg_peer)
{
    tow_peer *peer = &msg_peer->peer;
    if (peer->state == TOW_PEER_ENDING && !peer->heard_bye && has_kept_offer(msg_peer)) {
        peer->loss.unacknowledged = true;
        tow_loss_progress(peer);
    }
    /* These keep their buffers until the link has closed, but flushes need not wait for that. */
    if (peer->state == TOW_PEER_ENDING && !tow_list_empty(&msg_peer->moving))
        note_failed_send(peer);
    if (peer->heard_bye || peer->state >= TOW_PEER_ENDING) {
        fail_all(&msg_peer->offered);
        fail_all(&msg_peer->queue);
    }
    if (peer->state == TOW_PEER_GONE)
        fail_all(&msg_peer->moving);
    if (peer->state >= TOW_PEER_ENDING)
        fail_all(&msg_peer->flushes);
    tow_send_pump(msg_peer);
}

/* A receive that had claimed one of these waits again. Had a later message gone to a later receive
 * meanwhile, the two would be swapped; so only the last messages sent can be taken back unheard. */
static void withdraw_unheard(tow_timer *timer)
{
    tow_msg_peer *msg_peer = TOW_CONTAINER_OF(timer, send_op, op.deadline)->msg_peer;
    while (!tow_list_empty(&msg_peer->offered)) {
        send_op *last = send_at(msg_peer->offered.prev);
        if (!last->op.stopping || last->bulk.transfer.id <= msg_peer->followed_id)
            return;
        tow_msg_peer_say(msg_peer, TOW_FRAME_GONE, last->bulk.transfer.id);
        tow_op_stopped(detach(last));
    }
}

static void stop(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_msg_peer *msg_peer = send->msg_peer;
    if (send->state == OFFERED) {
        tow_msg_peer_say(msg_peer, TOW_FRAME_WITHDRAW, send->bulk.transfer.id);
        tow_timer_start(op->engine, &op->deadline, WITHDRAWAL_GRACE, withdraw_unheard);
    } else if (send->state != MOVING) {
        tow_op_stopped(detach(send));
        tow_send_pump(msg_peer);
        tow_peer_advance(&msg_peer->peer);
    }
}

static void dispose(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_span_free(&send->bulk.transfer.span);
    tow_peer_unref(&send->msg_peer->peer);
}

/* Takes the span over. Without one, it is a flush. It fails if the peer is past `latest`. */
TOW_NOINLINE static tow_op *enqueue(tow_msg_peer *msg_peer, tow_span *span, uint64_t tag,
                                    const tow_op_settings *settings, tow_peer_state latest)
{
    static const tow_op_kind kinds[] = {{.name = "send", .stop = stop, .dispose = dispose},
                                        {.name = "flush", .stop = stop, .dispose = dispose}};
    tow_peer *peer = &msg_peer->peer;
    send_op *send = (send_op *)tow_op_begin(peer->engine, &kinds[!span], settings);
    if (!send)
        return NULL;
    send->op.peer_info = &tow_peer_ref(peer)->peer_info;
    send->msg_peer = msg_peer;
    send->state = QUEUED;
    send->is_flush = !span;
    send->keeps = settings->flags & TOW_KEEP;
    send->bulk.inbound = false;
    send->bulk.transfer.layer = TOW_MESSAGE_FRAMES;
    send->bulk.transfer.span = span ? *span : tow_span_of(NULL, 0);
    if (span) {
        send->op.tag = tag;
        send->op.mask = TOW_EXACT_TAG;
        send->op.size = send->bulk.transfer.size = span->size;
        *span = tow_span_of(NULL, 0);
        TOW_MSG_STAT_ADD(msg_peer, queued_sends, 1);
    }
    bool first = tow_list_empty(&msg_peer->queue);
    tow_list_append(&msg_peer->queue, &send->link);
    if (tow_peer_state_of(peer) > latest || peer->heard_bye)
        end_unsent(send);
    else if (first)
        tow_send_pump(msg_peer);
    return &send->op;
}

TOW_HOT tow_status tow_peer_send(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, const tow_op_options *options, tow_op **op)
{
    tow_msg_peer *msg_peer = (tow_msg_peer *)peer;
    tow_op_settings settings;
    tow_span span;
    tow_status status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(peer->engine, options, &settings);
    if (status == TOW_OK) {
        bool sent = span.size <= msg_peer->eager_max && tow_list_empty(&msg_peer->queue) &&
                    tow_peer_state_of(peer) == TOW_PEER_OPEN &&
                    send_eagerly(msg_peer, settings.space, tag, &span);
        tow_op *started =
            sent ? &tow_op_done : enqueue(msg_peer, &span, tag, &settings, TOW_PEER_OPEN);
        status = tow_op_leave(peer->engine, started, op);
    }
    tow_span_free(&span);
    return status;
}

tow_op *tow_send_message(tow_peer *peer, tow_span *span, uint64_t tag,
                         const tow_op_settings *settings)
{
    return enqueue((tow_msg_peer *)peer, span, tag, settings, TOW_PEER_DRAINING);
}

tow_op *tow_send_flush(tow_msg_peer *msg_peer, const tow_op_settings *settings)
{
    return enqueue(msg_peer, NULL, 0, settings, TOW_PEER_OPEN);
}

tow_status tow_peer_flush(tow_peer *peer, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(peer->engine, tow_send_flush((tow_msg_peer *)peer, &settings), op);
}
