/* Our calls, from their start to their answer.
 *
 * A call that has left holds a reference to its op, so that the op can end before the answer comes.
 * Each event records what has happened and calls progress(), which ends the op or retires the call
 * if that is due. */
#include "rpc/caller.h"
#include "gpu/span.h"
#include "peer/conn_manager.h"
#include "rpc/block.h"

typedef enum request_state { QUEUED, SENDING /* Its bulk has not ended. */, SENT } request_state;

/* The calls with one name and tag. It lasts while there are any. */
typedef struct call_queue {
    tow_keyed keyed;
    tow_list waiting; /* In its peer's list, unless the queue is empty. */
    tow_list unsent;
    tow_call_window asked;
    tow_rpc_peer *rpc_peer;
    uint64_t name_key, tag;
    bool blocked; /* By a large request. */
    char name[];
} call_queue;

typedef struct inbound_reply {
    tow_bulk bulk;
    struct call_op *call;
} inbound_reply;

typedef struct call_op {
    tow_op op;
    tow_bulk bulk;
    tow_list link; /* In its call queue, or its peer's calls. */
    tow_keyed by_id;
    call_queue *queue;
    inbound_reply *arriving; /* A large reply. */
    request_state state;
    tow_status answer; /* TOW_PENDING until it is whole. `op.data` is the reply, or why not. */
    bool one_way, delivered;
} call_op;

_Static_assert(sizeof(call_op) <= TOW_OP_SIZE, "a call fits an op");

static call_queue *call_queue_for(tow_rpc_peer *rpc_peer, const char *name, uint64_t name_key,
                                  uint64_t tag)
{
    tow_index *call_queues = &rpc_peer->rpc_node->call_queues;
    uint64_t key = name_key + (tag * UINT64_C(0x9e3779b97f4a7c15));
    call_queue *queue = (call_queue *)tow_index_find(call_queues, rpc_peer, key);
    for (; queue; queue = (call_queue *)tow_index_find(call_queues, rpc_peer, ++key))
        if (queue->name_key == name_key && queue->tag == tag)
            return queue;
    size_t size = strlen(name) + 1;
    queue = malloc(sizeof *queue + size);
    if (!queue)
        return NULL;
    tow_index_add(call_queues, &queue->keyed, rpc_peer, key, 0);
    tow_list_init(&queue->waiting);
    tow_list_init(&queue->unsent);
    queue->asked = (tow_call_window){0};
    queue->rpc_peer = rpc_peer;
    queue->name_key = name_key;
    queue->tag = tag;
    queue->blocked = false;
    memcpy(queue->name, name, size);
    return queue;
}

static void release_if_idle(call_queue *queue)
{
    if (!tow_list_empty(&queue->unsent))
        return;
    tow_list_remove(&queue->waiting);
    if (queue->asked.calls)
        return;
    tow_index_remove(&queue->rpc_peer->rpc_node->call_queues, &queue->keyed);
    free(queue);
}

static void report(call_op *call)
{
    tow_op *op = &call->op;
    const char *peer = op->peer_info->name, *name = call->queue->name;
    if (call->answer == TOW_OK) {
        op->has_message = true;
        op->message.peer->cm->moved.call_bytes_received += op->message.size;
        tow_op_finish(op, TOW_OK);
    } else if (call->answer == TOW_NOT_FOUND) {
        tow_op_fail(op, TOW_NOT_FOUND,
                    "the peer %s does not serve '%s'. Check the name, and have that node serve it "
                    "before it is called",
                    peer, name);
    } else if (call->answer == TOW_NO_MEMORY) {
        tow_op_fail(op, TOW_NO_MEMORY,
                    "the call of '%s' with %s failed, since there was no memory for its %s. Free "
                    "some, or send less at a time",
                    name, peer, op->message.size ? "reply here" : "request there");
    } else {
        tow_op_fail(op, TOW_REMOTE_ERROR, "the handler of '%s' at %s failed: %s", name, peer,
                    op->data ? (const char *)op->data : "its reason was lost");
    }
}

/* Whether the answer can no longer come, or is no longer waited for. */
static bool cut_off(const call_op *call, const tow_peer *peer)
{
    return peer->closed_here || peer->state >= TOW_PEER_ENDING ||
           (peer->heard_bye && !call->arriving);
}

static void end_if_due(call_op *call, tow_rpc_peer *rpc_peer)
{
    tow_op *op = &call->op;
    bool answered = call->answer != TOW_PENDING;
    if (call->one_way && call->delivered) {
        tow_op_finish(op, TOW_OK);
    } else if (answered && call->answer != TOW_CANCELLED && (call->delivered || !op->stopping)) {
        report(call);
    } else if (op->stopping) {
        if (!answered)
            tow_peer_signal(rpc_peer->peer,
                            &(tow_frame){.call = {TOW_FRAME_CANCEL, .id = call->by_id.key}}, NULL,
                            0);
        tow_op_stopped(op);
    } else if (answered || cut_off(call, rpc_peer->peer)) {
        tow_peer_fail(rpc_peer->peer, op);
    }
}

static void retire(call_op *call)
{
    TOW_ASSERT(call->state == SENT && !tow_op_pending(&call->op));
    call_queue *queue = call->queue;
    tow_call_window_leave(&queue->asked, call->op.size);
    tow_call_window_leave(&queue->rpc_peer->caller.asked, call->op.size);
    tow_index_remove(&queue->rpc_peer->rpc_node->calls, &call->by_id);
    tow_list_remove(&call->link);
    release_if_idle(queue);
    tow_op_unref(&call->op);
}

static void note_sent(call_op *call, bool delivered)
{
    call->state = SENT;
    call->delivered = delivered;
    if (delivered)
        call->queue->rpc_peer->peer->cm->moved.call_bytes_sent += call->op.size;
    call->queue->blocked = false;
}

/* Whether the callee is yet to pull a request that no longer matters. */
static bool is_in_vain(const call_op *call)
{
    return !tow_bulk_moving(&call->bulk) && (call->op.stopping || call->answer != TOW_PENDING ||
                                             cut_off(call, call->queue->rpc_peer->peer));
}

/* TOW_CANCELLED stands for a reply that has been given up. */
static void note_reply(call_op *call, tow_status answer)
{
    free(call->arriving);
    call->arriving = NULL;
    call->answer = answer;
    if (answer != TOW_OK)
        tow_gpu_tail_drop(&call->op.gpu_tail);
}

static void progress(call_op *call)
{
    if (call->state == SENDING && is_in_vain(call) && tow_bulk_abort(&call->bulk))
        note_sent(call, false);
    if (call->state == SENDING)
        return;
    if (tow_op_pending(&call->op))
        end_if_due(call, call->queue->rpc_peer);
    if (call->arriving && !tow_op_pending(&call->op) && tow_bulk_abort(&call->arriving->bulk))
        note_reply(call, TOW_CANCELLED);
    if (call->answer != TOW_PENDING)
        retire(call);
}

static void on_request_ended(tow_bulk *bulk, tow_bulk_result result)
{
    call_op *call = TOW_CONTAINER_OF(bulk, call_op, bulk);
    tow_rpc_peer *rpc_peer = call->queue->rpc_peer;
    note_sent(call, result == TOW_BULK_DONE);
    progress(call);
    tow_caller_pump(rpc_peer);
}

/* False if the link has no room. */
static bool dispatch(call_op *call)
{
    static const tow_bulk_kind kind = {.ended = on_request_ended};
    call_queue *queue = call->queue;
    tow_rpc_peer *rpc_peer = queue->rpc_peer;
    const tow_span *span = &call->bulk.span;
    uint64_t size = call->op.size, id = rpc_peer->caller.last_id + 1;
    bool large = size > TOW_PAYLOAD_MAX;
    tow_frame frame = {.request = {large ? TOW_FRAME_REQUEST_RTS : TOW_FRAME_REQUEST,
                                   .one_way = call->one_way, .id = id, .tag = queue->tag,
                                   .name_key = queue->name_key}};
    tow_span offer = tow_span_of(&size, sizeof size);
    if (!tow_payload_try(rpc_peer->peer, &frame, large ? &offer : span))
        return false;
    rpc_peer->caller.last_id = id;
    if (large)
        tow_bulk_offer(rpc_peer->peer, &call->bulk, tow_rpc_bulk_id(id, false), &kind);
    else
        rpc_peer->peer->cm->moved.call_bytes_sent += size;
    queue->blocked = large;
    call->state = large ? SENDING : SENT;
    call->delivered = !large;
    call->op.references++;
    tow_call_window_enter(&queue->asked, size);
    tow_call_window_enter(&rpc_peer->caller.asked, size);
    tow_list_move(&rpc_peer->caller.calls, &call->link);
    tow_index_add(&rpc_peer->rpc_node->calls, &call->by_id, rpc_peer, id, 0);
    if (call->one_way && !large) {
        tow_ack_sent(rpc_peer->peer, true);
        tow_op_finish(&call->op, TOW_OK);
    }
    return true;
}

/* False if the link has no room. */
static bool pump_call_queue(call_queue *queue)
{
    while (!tow_list_empty(&queue->unsent)) {
        call_op *call = TOW_CONTAINER_OF(queue->unsent.next, call_op, link);
        if (queue->blocked || !tow_call_window_admits(&queue->asked, call->op.size, 1) ||
            !tow_call_window_admits(&queue->rpc_peer->caller.asked, call->op.size,
                                    TOW_CALL_QUEUES_IN_WINDOW))
            return true;
        if (!dispatch(call))
            return false;
    }
    tow_list_remove(&queue->waiting);
    return true;
}

/* A call queue that has had a turn goes to the back, so that none can keep the others waiting. */
void tow_caller_pump(tow_rpc_peer *rpc_peer)
{
    if (tow_list_empty(&rpc_peer->caller.waiting) ||
        tow_peer_state_of(rpc_peer->peer) != TOW_PEER_OPEN)
        return;
    const tow_list *last = rpc_peer->caller.waiting.prev;
    TOW_LIST_EACH (entry, &rpc_peer->caller.waiting) {
        uint64_t before = rpc_peer->caller.last_id;
        bool room = pump_call_queue(TOW_CONTAINER_OF(entry, call_queue, waiting));
        if (rpc_peer->caller.last_id != before && !tow_list_empty(entry))
            tow_list_move(&rpc_peer->caller.waiting, entry);
        if (!room || entry == last)
            return;
    }
}

static void on_reply_ended(tow_bulk *bulk, tow_bulk_result result)
{
    call_op *call = ((inbound_reply *)bulk)->call;
    tow_rpc_peer *rpc_peer = call->queue->rpc_peer;
    note_reply(call, result == TOW_BULK_DONE      ? TOW_OK
                     : result == TOW_BULK_REFUSED ? TOW_REMOTE_ERROR
                                                  : TOW_CANCELLED);
    if (result == TOW_BULK_REFUSED)
        *(char *)call->op.data = '\0'; /* It is read as the reason. */
    progress(call);
    tow_caller_pump(rpc_peer);
}

static tow_gpu_tail **tail_of(tow_bulk *bulk)
{
    tow_op *op = &((inbound_reply *)bulk)->call->op;
    return op->takes_gpu_tail ? &op->gpu_tail : NULL;
}

static void on_reply_rts(call_op *call, tow_rpc_peer *rpc_peer, uint64_t size)
{
    static const tow_bulk_kind kind = {.ended = on_reply_ended, .gpu_tail = tail_of};
    tow_op *op = &call->op;
    uint64_t id = tow_rpc_bulk_id(call->by_id.key, true);
    op->message.size = size;
    op->data = tow_op_pending(op) ? tow_block_take(rpc_peer->rpc_node, size) : NULL;
    call->arriving = op->data ? malloc(sizeof *call->arriving) : NULL;
    if (!call->arriving) {
        call->answer = TOW_NO_MEMORY;
        tow_bulk_discard(rpc_peer->peer, id);
        return;
    }
    *call->arriving = (inbound_reply){{.span = tow_span_of(op->data, size), .size = size}, call};
    tow_bulk_pull(rpc_peer->peer, &call->arriving->bulk, id, &kind);
}

static void on_reply(call_op *call, const void *payload, size_t size)
{
    tow_op *op = &call->op;
    op->message.size = size;
    op->data = tow_op_pending(op) ? tow_block_take(call->queue->rpc_peer->rpc_node, size) : NULL;
    call->answer = op->data ? TOW_OK : TOW_NO_MEMORY;
    if (op->data && size)
        memcpy(op->data, payload, size);
}

static void on_refusal(call_op *call, uint64_t status, const void *why, size_t size)
{
    bool known = status == TOW_NOT_FOUND || status == TOW_NO_MEMORY;
    call->answer = known ? (tow_status)status : TOW_REMOTE_ERROR;
    size = TOW_MIN(size, TOW_REFUSAL_MAX);
    call->op.data = size ? calloc(1, size + 1) : NULL;
    if (call->op.data)
        memcpy(call->op.data, why, size);
}

/* False if the frame is out of turn. */
static bool note(call_op *call, const tow_frame *frame, const void *payload, size_t size)
{
    tow_rpc_peer *rpc_peer = call->queue->rpc_peer;
    bool unanswered = call->answer == TOW_PENDING && !call->arriving;
    bool may_reply = unanswered && (call->state == SENT || tow_bulk_ending(&call->bulk));
    if (frame->kind == TOW_FRAME_REPLY && may_reply) {
        on_reply(call, payload, size);
        tow_ack_received(rpc_peer->peer);
    } else if (frame->kind == TOW_FRAME_REPLY_RTS && may_reply &&
               frame->reply_rts.size > TOW_PAYLOAD_MAX) {
        on_reply_rts(call, rpc_peer, frame->reply_rts.size);
    } else if (frame->kind == TOW_FRAME_REFUSAL &&
               (may_reply || (unanswered && !tow_bulk_moving(&call->bulk)))) {
        on_refusal(call, frame->refusal.status, payload, size);
    } else {
        return false;
    }
    return true;
}

TOW_HOT void tow_caller_on_frame(tow_rpc_peer *rpc_peer, const tow_frame *frame,
                                 const void *payload, size_t size)
{
    tow_keyed *found = tow_index_find(&rpc_peer->rpc_node->calls, rpc_peer, frame->call.id);
    call_op *call = found ? TOW_CONTAINER_OF(found, call_op, by_id) : NULL;
    if (!call || !note(call, frame, payload, size)) {
        tow_peer_lose(rpc_peer->peer, "it answered a call out of turn");
        return;
    }
    progress(call);
    tow_caller_pump(rpc_peer);
}

static void fail_queued(call_queue *queue)
{
    for (tow_list *entry; (entry = tow_list_pop(&queue->unsent));) {
        call_op *call = TOW_CONTAINER_OF(entry, call_op, link);
        tow_payload_give_up(queue->rpc_peer->peer, &call->op, &call->bulk.span);
        tow_peer_fail(queue->rpc_peer->peer, &call->op);
    }
    release_if_idle(queue);
}

void tow_caller_on_change(tow_rpc_peer *rpc_peer)
{
    for (tow_list *entry; (entry = tow_list_pop(&rpc_peer->caller.waiting));)
        fail_queued(TOW_CONTAINER_OF(entry, call_queue, waiting));
    TOW_LIST_EACH (entry, &rpc_peer->caller.calls) {
        call_op *call = TOW_CONTAINER_OF(entry, call_op, link);
        if (rpc_peer->peer->state == TOW_PEER_GONE && call->answer == TOW_PENDING)
            call->answer = TOW_CANCELLED;
        progress(call);
    }
}

static void stop(tow_op *op)
{
    call_op *call = (call_op *)op;
    tow_rpc_peer *rpc_peer = call->queue->rpc_peer;
    tow_peer *peer = tow_peer_ref(rpc_peer->peer);
    if (call->state == QUEUED) {
        tow_list_remove(&call->link);
        release_if_idle(call->queue);
        tow_payload_give_up(peer, op, &call->bulk.span);
        tow_op_stopped(op);
    } else if (call->state == SENDING && tow_bulk_moving(&call->bulk)) {
        tow_bulk_cancel(&call->bulk);
    } else {
        progress(call);
    }
    tow_caller_pump(rpc_peer);
    tow_peer_advance(peer);
    tow_peer_unref(peer);
}

static void dispose(tow_op *op)
{
    tow_span_free(&((call_op *)op)->bulk.span);
    if (op->data)
        tow_block_give(tow_rpc_peer_of(op->message.peer)->rpc_node, op->data, op->message.size);
    tow_gpu_tail_drop(&op->gpu_tail);
    tow_op_drop_peer(op);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    const call_op *call = (const call_op *)op;
    tow_format(text, capacity, "%s to %s '%s'", op->peer_info->name,
               call->state == QUEUED    ? "answer earlier calls, before"
               : call->state == SENDING ? "take the request of"
                                        : "answer",
               call->queue->name);
}

/* Takes the span over, unless memory runs out. */
static tow_op *begin(call_queue *queue, tow_span *span, bool one_way,
                     const tow_op_settings *settings)
{
    static const tow_op_kind kinds[] = {
        {.name = "call", .stop = stop, .dispose = dispose, .awaits = awaits},
        {.name = "tell", .stop = stop, .dispose = dispose, .awaits = awaits}};
    tow_rpc_peer *rpc_peer = queue->rpc_peer;
    tow_peer *peer = rpc_peer->peer;
    call_op *call = (call_op *)tow_op_begin(peer->engine, &kinds[one_way], settings);
    if (!call) {
        release_if_idle(queue);
        return NULL;
    }
    call->op.peer_info = &peer->peer_info;
    call->op.message = (tow_message){tow_peer_ref(peer), queue->tag, 0};
    call->op.size = call->bulk.size = span->size;
    call->bulk.span = *span;
    *span = tow_span_of(NULL, 0);
    call->queue = queue;
    call->arriving = NULL;
    call->state = QUEUED;
    call->answer = TOW_PENDING;
    call->one_way = one_way;
    bool first = tow_list_empty(&queue->unsent);
    tow_list_append(&queue->unsent, &call->link);
    if (tow_peer_state_of(peer) != TOW_PEER_OPEN) {
        fail_queued(queue);
    } else if (first) {
        tow_list_append(&rpc_peer->caller.waiting, &queue->waiting);
        pump_call_queue(queue);
    }
    return &call->op;
}

static tow_status start(tow_peer *peer, const char *name, uint64_t tag, const tow_buffer *parts,
                        size_t count, bool one_way, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_span span;
    uint64_t key;
    tow_status status = tow_name_key(name, &key);
    if (status == TOW_OK)
        status = tow_payload_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(peer->engine, options, &settings);
    if (status == TOW_OK) {
        tow_rpc_peer *rpc_peer = tow_rpc_peer_of(peer);
        call_queue *queue = rpc_peer ? call_queue_for(rpc_peer, name, key, tag) : NULL;
        status =
            tow_op_leave(peer->engine, queue ? begin(queue, &span, one_way, &settings) : NULL, op);
    }
    tow_span_free(&span);
    return status;
}

TOW_HOT tow_status tow_peer_call(tow_peer *peer, const char *name, uint64_t tag,
                                 const tow_buffer *parts, size_t count,
                                 const tow_op_options *options, tow_op **op)
{
    return start(peer, name, tag, parts, count, false, options, op);
}

tow_status tow_peer_tell(tow_peer *peer, const char *name, uint64_t tag, const tow_buffer *parts,
                         size_t count, const tow_op_options *options, tow_op **op)
{
    return start(peer, name, tag, parts, count, true, options, op);
}

bool tow_caller_awaits(tow_op *op, uint64_t instance, uint64_t name)
{
    if (!op->engine || tow_engine_inherited(op->engine))
        return false;
    tow_engine_lock(op->engine);
    const call_op *call =
        tow_op_pending(op) && !op->ends_later && op->kind->stop == stop ? (call_op *)op : NULL;
    bool awaits = call && !call->one_way && call->queue->name_key == name &&
                  call->queue->rpc_peer->peer->instance == instance;
    tow_engine_unlock(op->engine);
    return awaits;
}
