/* Sends and flushes. They share one queue, so that a flush follows all that was sent before it. */
#include "message/state.h"

/* How long a cancelled send waits to hear whether its offer had been claimed. */
#define WITHDRAWAL_GRACE (100 * TOW_MS)

/* The id of the flush that a closing channel sends when it is out of credit. All credit that the
 * peer is willing to give comes before the answer. */
enum { PROBE = 0 };

typedef enum stage { QUEUED, OFFERED, MOVING, FLUSHING, FLUSHED } stage;

typedef struct send_op {
    tow_op op;
    tow_load load;
    tow_list link;
    tow_keyed by_id;
    tow_channel *channel;
    stage stage;
    bool is_flush, keeps; /* The second is TOW_KEEP. */
} send_op;

_Static_assert(sizeof(send_op) <= TOW_OP_SIZE, "a send fits an op");

static send_op *send_at(tow_list *entry)
{
    return TOW_OWNER(entry, send_op, link);
}

/* Takes it out of whatever holds it, for the caller to end or to place anew. */
static tow_op *detach(send_op *send)
{
    tow_list_remove(&send->link);
    if (send->stage == QUEUED && !send->is_flush)
        TOW_TALLY(send->channel, queued_sends, -1);
    if (send->stage == OFFERED || send->stage == MOVING)
        tow_index_remove(&send->channel->mailbox->sends, &send->by_id);
    return &send->op;
}

static void count_sent(tow_channel *channel, uint64_t size)
{
    TOW_TALLY(channel, messages_sent, 1);
    TOW_TALLY(channel, bytes_sent, size);
}

static bool send_eagerly(tow_channel *channel, uint8_t space, uint64_t tag, const tow_span *span)
{
    uint64_t cost = TOW_MESSAGE_COST + span->size;
    tow_peer *peer = &channel->peer;
    tow_frame frame = {TOW_FRAME_EAGER, space, peer->acks.received, tag, 0};
    if (cost > channel->credit || !tow_payload_try(peer, &frame, span))
        return false;
    peer->acks.announced = frame.id;
    tow_ack_sent(peer, true);
    channel->credit -= cost;
    channel->followed_id = channel->last_id;
    count_sent(channel, span->size);
    return true;
}

static uint64_t cost_of(const send_op *send)
{
    uint64_t size = send->op.size;
    return send->is_flush ? 0 : TOW_MESSAGE_COST + (size > send->channel->eager_max ? 0 : size);
}

/* False if the link has no room. */
static bool dispatch(send_op *send)
{
    tow_channel *channel = send->channel;
    tow_op *op = &send->op;
    tow_transfer *transfer = &send->load.transfer;
    if (!send->is_flush && op->size <= channel->eager_max) {
        if (!send_eagerly(channel, op->space, op->tag, &transfer->span))
            return false;
        tow_op_finish(detach(send), TOW_OK);
        return true;
    }
    tow_frame frame = {send->is_flush ? TOW_FRAME_FLUSH : TOW_FRAME_OFFER, op->space,
                       channel->last_id + 1, op->tag, op->size};
    if (!tow_peer_try(&channel->peer, &frame, &(tow_span){0}))
        return false;
    channel->credit -= cost_of(send);
    transfer->id = ++channel->last_id;
    if (send->is_flush && send->keeps)
        channel->kept_id = transfer->id;
    detach(send);
    send->stage = send->is_flush ? FLUSHING : OFFERED;
    tow_list_append(send->is_flush ? &channel->flushes : &channel->offered, &send->link);
    if (!send->is_flush)
        tow_index_add(&channel->mailbox->sends, &send->by_id, channel, transfer->id, 0);
    return true;
}

TOW_APART void tow_send_pump(tow_channel *channel)
{
    while (!tow_list_empty(&channel->queue)) {
        send_op *send = send_at(channel->queue.next);
        if (cost_of(send) <= channel->credit) {
            if (!dispatch(send))
                return;
            channel->advanced = true;
            continue;
        }
        if (channel->peer.closed_here && !channel->probing) {
            channel->probing = true;
            channel->advanced = false;
            tow_channel_say(channel, TOW_FRAME_FLUSH, PROBE);
        }
        return;
    }
}

/* Whether an offer that came before a flush with TOW_KEEP still awaits its receive. */
static bool has_kept_offer(const tow_channel *channel)
{
    return !tow_list_empty(&channel->offered) &&
           send_at(channel->offered.next)->load.transfer.id < channel->kept_id;
}

bool tow_send_drained(const tow_channel *channel)
{
    return tow_list_empty(&channel->queue) && !has_kept_offer(channel);
}

static void note_failed_send(tow_peer *peer)
{
    /* A close on this side ends unmatched sends by design, unless that close fails itself. */
    if (peer->closed_here && !peer->loss.interrupted)
        return;
    peer->loss.send_failed = true;
    tow_loss_review(peer);
}

/* Ends what can no longer go. A flush succeeds if the peer lacks nothing all the same. */
static void end_unsent(send_op *send)
{
    tow_peer *peer = &send->channel->peer;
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
static void settle_flushes(tow_channel *channel)
{
    TOW_LIST_EACH (entry, &channel->flushes) {
        send_op *flush = send_at(entry);
        if (flush->stage != FLUSHED)
            return;
        TOW_LIST_EACH (other, &channel->moving)
            if (send_at(other)->load.transfer.id < flush->load.transfer.id)
                return;
        tow_op_finish(detach(flush), TOW_OK);
    }
}

static void on_flushed(tow_channel *channel, uint64_t id)
{
    if (id == PROBE && channel->probing) {
        channel->probing = false;
        if (!channel->advanced && !tow_list_empty(&channel->queue) &&
            cost_of(send_at(channel->queue.next)) > channel->credit)
            fail_all(&channel->queue);
        tow_send_pump(channel);
    }
    TOW_LIST_EACH (entry, &channel->flushes) {
        if (send_at(entry)->load.transfer.id > id)
            break;
        send_at(entry)->stage = FLUSHED;
    }
    settle_flushes(channel);
}

void tow_send_on_moved(tow_channel *channel, tow_load *load)
{
    send_op *send = TOW_OWNER(load, send_op, load);
    count_sent(channel, send->op.size);
    tow_op_finish(detach(send), TOW_OK);
    settle_flushes(channel);
}

TOW_APART void tow_send_on_frame(tow_channel *channel, const tow_frame *frame, const void *payload,
                                 size_t size)
{
    if (frame->kind == TOW_FRAME_FLUSHED) {
        on_flushed(channel, frame->id);
        return;
    }
    tow_keyed *found = tow_index_find(&channel->mailbox->sends, channel, frame->id);
    if (!found)
        return; /* It crossed our GONE. */
    send_op *send = TOW_OWNER(found, send_op, by_id);
    if (frame->kind == TOW_FRAME_CLAIM && send->stage == OFFERED) {
        send->stage = MOVING;
        tow_list_move(&channel->moving, &send->link);
        tow_transfer_deliver(&channel->peer, &send->load.transfer, payload, size);
    } else if (frame->kind == TOW_FRAME_DONE && send->stage == MOVING) {
        if (tow_transfer_drop(&channel->peer, &send->load.transfer))
            tow_send_on_moved(channel, &send->load);
    } else if (frame->kind == TOW_FRAME_DONE && send->stage == OFFERED) {
        tow_send_on_moved(channel, &send->load); /* The peer has discarded it. */
    } else if (frame->kind == TOW_FRAME_WITHDRAWN && send->stage == OFFERED && send->op.stopping) {
        tow_op_stopped(detach(send));
    } else {
        tow_peer_lose(&channel->peer, "it answered an offer out of turn");
    }
}

void tow_send_on_change(tow_channel *channel)
{
    tow_peer *peer = &channel->peer;
    if (peer->state == TOW_PEER_ENDING && !peer->heard_bye && has_kept_offer(channel)) {
        peer->loss.unacknowledged = true;
        tow_loss_review(peer);
    }
    /* These keep their buffers until the link has closed, but flushes need not wait for that. */
    if (peer->state == TOW_PEER_ENDING && !tow_list_empty(&channel->moving))
        note_failed_send(peer);
    if (peer->heard_bye || peer->state >= TOW_PEER_ENDING) {
        fail_all(&channel->offered);
        fail_all(&channel->queue);
    }
    if (peer->state == TOW_PEER_GONE)
        fail_all(&channel->moving);
    if (peer->state >= TOW_PEER_ENDING)
        fail_all(&channel->flushes);
    tow_send_pump(channel);
}

/* A receive that had claimed one of these waits again. Had a later message gone to a later receive
 * meanwhile, the two would be swapped; so only the last messages sent can be taken back unheard. */
static void withdraw_unheard(tow_timer *timer)
{
    tow_channel *channel = TOW_OWNER(timer, send_op, op.deadline)->channel;
    while (!tow_list_empty(&channel->offered)) {
        send_op *last = send_at(channel->offered.prev);
        if (!last->op.stopping || last->load.transfer.id <= channel->followed_id)
            return;
        tow_channel_say(channel, TOW_FRAME_GONE, last->load.transfer.id);
        tow_op_stopped(detach(last));
    }
}

static void stop(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_channel *channel = send->channel;
    if (send->stage == OFFERED) {
        tow_channel_say(channel, TOW_FRAME_WITHDRAW, send->load.transfer.id);
        tow_timer_start(op->engine, &op->deadline, WITHDRAWAL_GRACE, withdraw_unheard);
    } else if (send->stage != MOVING) {
        tow_op_stopped(detach(send));
        tow_send_pump(channel);
        tow_peer_advance(&channel->peer);
    }
}

static void dispose(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_span_free(&send->load.transfer.span);
    tow_peer_unref(&send->channel->peer);
}

/* Takes the span over. Without one, it is a flush. It fails if the peer is past `latest`. */
TOW_APART static tow_op *enqueue(tow_channel *channel, tow_span *span, uint64_t tag,
                                 const tow_op_settings *settings, tow_peer_state latest)
{
    static const tow_op_kind kinds[] = {{.name = "send", .stop = stop, .dispose = dispose},
                                        {.name = "flush", .stop = stop, .dispose = dispose}};
    tow_peer *peer = &channel->peer;
    send_op *send = (send_op *)tow_op_begin(peer->engine, &kinds[!span], settings);
    if (!send)
        return NULL;
    send->op.party = &tow_peer_ref(peer)->party;
    send->channel = channel;
    send->stage = QUEUED;
    send->is_flush = !span;
    send->keeps = settings->flags & TOW_KEEP;
    send->load.inbound = false;
    send->load.transfer.layer = TOW_MESSAGE_FRAMES;
    send->load.transfer.span = span ? *span : tow_span_of(NULL, 0);
    if (span) {
        send->op.tag = tag;
        send->op.mask = TOW_EXACT_TAG;
        send->op.size = send->load.transfer.size = span->size;
        *span = tow_span_of(NULL, 0);
        TOW_TALLY(channel, queued_sends, 1);
    }
    bool first = tow_list_empty(&channel->queue);
    tow_list_append(&channel->queue, &send->link);
    if (tow_peer_state_of(peer) > latest || peer->heard_bye)
        end_unsent(send);
    else if (first)
        tow_send_pump(channel);
    return &send->op;
}

TOW_HOT tow_status tow_peer_send(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, const tow_op_options *options, tow_op **op)
{
    tow_channel *channel = (tow_channel *)peer;
    tow_op_settings settings;
    tow_span span;
    tow_status status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(peer->engine, options, &settings);
    if (status == TOW_OK) {
        bool sent = span.size <= channel->eager_max && tow_list_empty(&channel->queue) &&
                    tow_peer_state_of(peer) == TOW_PEER_OPEN &&
                    send_eagerly(channel, settings.space, tag, &span);
        tow_op *started =
            sent ? &tow_op_done : enqueue(channel, &span, tag, &settings, TOW_PEER_OPEN);
        status = tow_op_leave(peer->engine, started, op);
    }
    tow_span_free(&span);
    return status;
}

tow_op *tow_send_message(tow_peer *peer, tow_span *span, uint64_t tag,
                         const tow_op_settings *settings)
{
    return enqueue((tow_channel *)peer, span, tag, settings, TOW_PEER_DRAINING);
}

tow_op *tow_send_flush(tow_channel *channel, const tow_op_settings *settings)
{
    return enqueue(channel, NULL, 0, settings, TOW_PEER_OPEN);
}

tow_status tow_peer_flush(tow_peer *peer, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(peer->engine, tow_send_flush((tow_channel *)peer, &settings), op);
}
