/* Sends and flushes. They share one queue, so that a flush follows all that was sent before it. */
#include "message/send.h"
#include "gpu/span.h"

/* The id of the flush that a closing peer sends when it is out of credit. All credit that the
 * peer is willing to give comes before the answer. */
enum { PROBE = 0 };

typedef enum state { QUEUED, OFFERED, FLUSHING, FLUSHED } state;

typedef struct send_op {
    tow_op op;
    tow_bulk bulk; /* Its span is the buffer. */
    tow_list link;
    uint64_t id; /* Of its RTS or FLUSH. */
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
    tow_frame frame = {
        .eager = {TOW_FRAME_EAGER, .space = space, .ack_count = peer->acks.received, .tag = tag}};
    if (cost > msg_peer->out.credit || !tow_payload_try(peer, &frame, span))
        return false;
    peer->acks.announced = frame.eager.ack_count;
    tow_ack_sent(peer, true);
    msg_peer->out.credit -= cost;
    msg_peer->out.followed_id = msg_peer->out.last_id;
    count_sent(msg_peer, span->size);
    return true;
}

/* Behind an RTS, a message of the same size must be one too: if the first is lost with its sender,
 * a collective must not take the second for it. */
static bool may_go_eagerly(const tow_msg_peer *msg_peer, const tow_span *span)
{
    return span->size <= msg_peer->out.eager_max ||
           (span->size <= msg_peer->out.medium_max &&
            TOW_MESSAGE_COST + span->size <= msg_peer->out.credit &&
            tow_list_empty(&msg_peer->out.offered) && !tow_span_on_gpu(span));
}

static uint64_t cost_of(const send_op *send)
{
    uint64_t size = send->op.size;
    return send->is_flush ? 0
                          : TOW_MESSAGE_COST + (size > send->msg_peer->out.eager_max ? 0 : size);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result);
static void on_bulk_paused(tow_bulk *bulk);
static void on_bulk_overdue(tow_bulk *bulk);
static const tow_bulk_kind bulk_kind = {
    .ended = on_bulk_ended, .paused = on_bulk_paused, .overdue = on_bulk_overdue};

/* False if the link has no room. */
static bool dispatch(send_op *send)
{
    tow_msg_peer *msg_peer = send->msg_peer;
    tow_op *op = &send->op;
    if (!send->is_flush && may_go_eagerly(msg_peer, &send->bulk.span)) {
        if (!send_eagerly(msg_peer, op->space, op->tag, &send->bulk.span))
            return false;
        tow_op_finish(detach(send), TOW_OK);
        return true;
    }
    uint64_t id = msg_peer->out.last_id + 1;
    tow_frame frame = send->is_flush
                          ? (tow_frame){.flush = {TOW_FRAME_FLUSH, .id = id}}
                          : (tow_frame){.rts = {TOW_FRAME_RTS, .space = op->space, .id = id,
                                                .tag = op->tag, .size = op->size}};
    if (!tow_peer_try(&msg_peer->peer, &frame, &(tow_span){0}))
        return false;
    msg_peer->out.credit -= cost_of(send);
    send->id = ++msg_peer->out.last_id;
    if (send->is_flush && send->keeps)
        msg_peer->out.kept_id = send->id;
    detach(send);
    send->state = send->is_flush ? FLUSHING : OFFERED;
    tow_list_append(send->is_flush ? &msg_peer->out.flushes : &msg_peer->out.offered, &send->link);
    if (send->is_flush)
        return true;
    tow_bulk_offer(&msg_peer->peer, &send->bulk, TOW_BULK_ID(TOW_MESSAGE_FRAMES, send->id),
                   &bulk_kind);
    /* A rank of a group seldom idles until the CTS, so it would only pay for the extra copy. */
    if (!msg_peer->peer.private_data.hidden)
        tow_bulk_send_first_chunk(&send->bulk);
    return true;
}

TOW_NOINLINE void tow_send_pump(tow_msg_peer *msg_peer)
{
    while (!tow_list_empty(&msg_peer->out.queue)) {
        send_op *send = send_at(msg_peer->out.queue.next);
        if (cost_of(send) <= msg_peer->out.credit) {
            if (!dispatch(send))
                return;
            msg_peer->out.advanced = true;
            continue;
        }
        if (msg_peer->peer.closed_here && !msg_peer->out.probing) {
            msg_peer->out.probing = true;
            msg_peer->out.advanced = false;
            tow_msg_peer_say_flush(msg_peer, TOW_FRAME_FLUSH, PROBE);
        }
        return;
    }
}

/* Whether an offer that came before a flush with TOW_KEEP still awaits its receive. */
static bool has_kept_offer(const tow_msg_peer *msg_peer)
{
    return !tow_list_empty(&msg_peer->out.offered) &&
           send_at(msg_peer->out.offered.next)->id < msg_peer->out.kept_id;
}

bool tow_send_drained(const tow_msg_peer *msg_peer)
{
    return tow_list_empty(&msg_peer->out.queue) && !has_kept_offer(msg_peer);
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
    tow_payload_give_up(peer, &send->op, &send->bulk.span);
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

static bool is_moving_before(const tow_msg_peer *msg_peer, uint64_t id)
{
    TOW_LIST_EACH (entry, &msg_peer->out.offered) {
        if (send_at(entry)->id > id)
            break;
        if (tow_bulk_moving(&send_at(entry)->bulk))
            return true;
    }
    return false;
}

/* A flush also waits for the earlier messages that are moving. */
static void progress_flushes(tow_msg_peer *msg_peer)
{
    TOW_LIST_EACH (entry, &msg_peer->out.flushes) {
        send_op *flush = send_at(entry);
        if (flush->state != FLUSHED || is_moving_before(msg_peer, flush->id))
            return;
        tow_op_finish(detach(flush), TOW_OK);
    }
}

TOW_NOINLINE void tow_send_on_flushed(tow_msg_peer *msg_peer, uint64_t id)
{
    if (id == PROBE && msg_peer->out.probing) {
        msg_peer->out.probing = false;
        if (!msg_peer->out.advanced && !tow_list_empty(&msg_peer->out.queue) &&
            cost_of(send_at(msg_peer->out.queue.next)) > msg_peer->out.credit)
            fail_all(&msg_peer->out.queue);
        tow_send_pump(msg_peer);
    }
    TOW_LIST_EACH (entry, &msg_peer->out.flushes) {
        if (send_at(entry)->id > id)
            break;
        send_at(entry)->state = FLUSHED;
    }
    progress_flushes(msg_peer);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    send_op *send = TOW_CONTAINER_OF(bulk, send_op, bulk);
    tow_msg_peer *msg_peer = send->msg_peer;
    if (result == TOW_BULK_DONE) {
        count_sent(msg_peer, send->op.size);
        msg_peer->out.followed_id = TOW_MAX(msg_peer->out.followed_id, send->id);
        tow_op_finish(detach(send), TOW_OK);
    } else if (result == TOW_BULK_CANCELLED && send->op.stopping) {
        tow_op_stopped(detach(send));
    } else {
        end_unsent(send);
    }
    progress_flushes(msg_peer);
}

/* A receive whose message is taken back waits again. If a later message had gone to a later
 * receive, the two would be swapped. So a send is aborted without asking only if every later send
 * is aborted too, the last one first. Any other send asks the receiver with tow_bulk_withdraw(). */
static void on_bulk_overdue(tow_bulk *bulk)
{
    send_op *overdue = TOW_CONTAINER_OF(bulk, send_op, bulk);
    tow_msg_peer *msg_peer = overdue->msg_peer;
    bool asks = true;
    for (tow_list *entry = msg_peer->out.offered.prev; entry != &msg_peer->out.offered;) {
        send_op *last = send_at(entry);
        entry = entry->prev;
        if (!last->op.stopping || last->id <= msg_peer->out.followed_id)
            break;
        asks &= last != overdue;
        if (tow_bulk_abort(&last->bulk))
            on_bulk_ended(&last->bulk, TOW_BULK_CANCELLED);
        else if (!tow_bulk_aborted(&last->bulk))
            break;
    }
    if (asks)
        tow_bulk_withdraw(bulk);
}

/* A peer that has said BYE matches no more messages. */
static void void_if_unmatched(send_op *send)
{
    if (!tow_bulk_moving(&send->bulk) && tow_bulk_abort(&send->bulk))
        end_unsent(send);
}

static void on_bulk_paused(tow_bulk *bulk)
{
    send_op *send = TOW_CONTAINER_OF(bulk, send_op, bulk);
    tow_msg_peer *msg_peer = send->msg_peer;
    if (msg_peer->peer.heard_bye)
        void_if_unmatched(send);
    progress_flushes(msg_peer);
}

void tow_send_on_change(tow_msg_peer *msg_peer)
{
    tow_peer *peer = &msg_peer->peer;
    if (peer->state == TOW_PEER_ENDING && !peer->heard_bye && has_kept_offer(msg_peer)) {
        peer->loss.unacknowledged = true;
        tow_loss_progress(peer);
    }
    /* These end with their bulks, but flushes need not wait for that. */
    if (peer->state == TOW_PEER_ENDING && !tow_list_empty(&msg_peer->out.offered))
        note_failed_send(peer);
    if (peer->heard_bye)
        TOW_LIST_EACH (entry, &msg_peer->out.offered)
            void_if_unmatched(send_at(entry));
    if (peer->heard_bye || peer->state >= TOW_PEER_ENDING)
        fail_all(&msg_peer->out.queue);
    if (peer->state >= TOW_PEER_ENDING)
        fail_all(&msg_peer->out.flushes);
    tow_send_pump(msg_peer);
}

static void stop(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_msg_peer *msg_peer = send->msg_peer;
    if (send->state == OFFERED) {
        tow_bulk_cancel(&send->bulk);
    } else {
        tow_payload_give_up(&msg_peer->peer, op, &send->bulk.span);
        tow_op_stopped(detach(send));
        tow_send_pump(msg_peer);
        tow_peer_advance(&msg_peer->peer);
    }
}

static void dispose(tow_op *op)
{
    send_op *send = (send_op *)op;
    tow_span_free(&send->bulk.span);
    tow_peer_unref(&send->msg_peer->peer);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    const send_op *send = (const send_op *)op;
    const char *what = send->state == QUEUED          ? "make room"
                       : send->is_flush               ? "confirm what has arrived"
                       : tow_bulk_moving(&send->bulk) ? "take the bytes"
                                                      : "start a matching receive";
    tow_format(text, capacity, "%s to %s", op->peer_info->name, what);
}

/* Takes the span over. Without one, it is a flush. It fails if the peer is past `latest`. */
TOW_NOINLINE static tow_op *enqueue(tow_msg_peer *msg_peer, tow_span *span, uint64_t tag,
                                    const tow_op_settings *settings, tow_peer_state latest)
{
    static const tow_op_kind kinds[] = {
        {.name = "send", .stop = stop, .dispose = dispose, .awaits = awaits},
        {.name = "flush", .stop = stop, .dispose = dispose, .awaits = awaits}};
    tow_peer *peer = &msg_peer->peer;
    send_op *send = (send_op *)tow_op_begin(peer->engine, &kinds[!span], settings);
    if (!send)
        return NULL;
    send->op.peer_info = &tow_peer_ref(peer)->peer_info;
    send->msg_peer = msg_peer;
    send->state = QUEUED;
    send->is_flush = !span;
    send->keeps = settings->flags & TOW_KEEP;
    send->bulk.span = span ? *span : tow_span_of(NULL, 0);
    if (span) {
        send->op.tag = tag;
        send->op.mask = TOW_EXACT_TAG;
        send->op.size = send->bulk.size = span->size;
        *span = tow_span_of(NULL, 0);
        TOW_MSG_STAT_ADD(msg_peer, queued_sends, 1);
    }
    bool first = tow_list_empty(&msg_peer->out.queue);
    tow_list_append(&msg_peer->out.queue, &send->link);
    if (tow_peer_state_of(peer) > latest || peer->heard_bye)
        end_unsent(send);
    else if (first)
        tow_send_pump(msg_peer);
    return &send->op;
}

TOW_HOT tow_status tow_peer_send(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, const tow_op_options *options, tow_op **op)
{
    tow_msg_peer *msg_peer = tow_msg_peer_of(peer);
    tow_op_settings settings;
    tow_span span;
    tow_status status = tow_payload_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(peer->engine, options, &settings);
    if (status == TOW_OK) {
        /* A send that ends here has no op, and so would be missing from a trace. */
        bool sent = !peer->engine->tracer && may_go_eagerly(msg_peer, &span) &&
                    tow_list_empty(&msg_peer->out.queue) &&
                    tow_peer_state_of(peer) == TOW_PEER_OPEN &&
                    send_eagerly(msg_peer, settings.space, tag, &span);
        tow_op *started =
            sent ? &tow_op_done : enqueue(msg_peer, &span, tag, &settings, TOW_PEER_OPEN);
        status = tow_op_leave(peer->engine, started, op);
    }
    tow_payload_free(&span);
    return status;
}

tow_op *tow_send_message(tow_peer *peer, tow_span *span, uint64_t tag,
                         const tow_op_settings *settings)
{
    TOW_ASSERT_LOCKED(peer->engine);
    return enqueue(tow_msg_peer_of(peer), span, tag, settings, TOW_PEER_DRAINING);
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
    return tow_op_leave(peer->engine, tow_send_flush(tow_msg_peer_of(peer), &settings), op);
}
