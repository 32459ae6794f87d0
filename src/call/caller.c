/* Our calls, from their start to their answer.
 *
 * A call that has left holds a reference to its op, so that the op can end before the answer comes.
 * Each event records what has happened and calls settle(), which draws the conclusions. */
#include "call/state.h"

typedef enum request_stage {
    QUEUED,
    OFFERED,
    MOVING,
    DELIVERED, /* The callee has it, and the link has yet to let go. */
    SENT,
} request_stage;

/* The calls with one name and tag. It lasts while there are any. */
typedef struct call_lane {
    tow_keyed keyed;
    tow_list waiting; /* In its trunk's list, unless the queue is empty. */
    tow_list queue;
    tow_call_window asked;
    tow_trunk *trunk;
    uint64_t name_key, tag;
    bool blocked; /* By a large request. */
    char name[];
} call_lane;

typedef struct arrival {
    tow_parcel parcel;
    struct call_op *call;
} arrival;

typedef struct call_op {
    tow_op op;
    tow_parcel parcel;
    tow_list link; /* In its lane's queue, or its trunk's calls. */
    tow_keyed by_id;
    call_lane *lane;
    arrival *arriving; /* A large reply. */
    request_stage stage;
    tow_status answer; /* TOW_PENDING until it is whole. `op.data` is the reply, or why not. */
    bool told;
} call_op;

_Static_assert(sizeof(call_op) <= TOW_OP_SIZE, "a call fits an op");

static call_lane *lane_for(tow_trunk *trunk, const char *name, uint64_t name_key, uint64_t tag)
{
    tow_index *lanes = &trunk->exchange->lanes;
    uint64_t key = name_key + (tag * UINT64_C(0x9e3779b97f4a7c15));
    call_lane *lane = (call_lane *)tow_index_find(lanes, trunk, key);
    for (; lane; lane = (call_lane *)tow_index_find(lanes, trunk, ++key))
        if (lane->name_key == name_key && lane->tag == tag)
            return lane;
    size_t size = strlen(name) + 1;
    lane = malloc(sizeof *lane + size);
    if (!lane)
        return NULL;
    tow_index_add(lanes, &lane->keyed, trunk, key, 0);
    tow_list_init(&lane->waiting);
    tow_list_init(&lane->queue);
    lane->asked = (tow_call_window){0};
    lane->trunk = trunk;
    lane->name_key = name_key;
    lane->tag = tag;
    lane->blocked = false;
    memcpy(lane->name, name, size);
    return lane;
}

static void tidy(call_lane *lane)
{
    if (!tow_list_empty(&lane->queue))
        return;
    tow_list_remove(&lane->waiting);
    if (lane->asked.calls)
        return;
    tow_index_remove(&lane->trunk->exchange->lanes, &lane->keyed);
    free(lane);
}

static void report(call_op *call)
{
    tow_op *op = &call->op;
    const char *peer = op->party->name, *name = call->lane->name;
    if (call->answer == TOW_OK) {
        op->has_message = true;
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

static void end_if_due(call_op *call, tow_trunk *trunk)
{
    tow_op *op = &call->op;
    bool answered = call->answer != TOW_PENDING;
    if (answered) {
        report(call);
    } else if (call->told && call->stage == SENT) {
        tow_op_finish(op, TOW_OK);
    } else if (op->stopping) {
        tow_trunk_say(trunk, TOW_FRAME_CANCEL, call->by_id.key);
        tow_op_stopped(op);
    } else if (cut_off(call, trunk->peer)) {
        if (call->stage == OFFERED)
            tow_trunk_say(trunk, TOW_FRAME_CANCEL, call->by_id.key);
        tow_peer_fail(trunk->peer, op);
    }
}

static void retire(call_op *call)
{
    call_lane *lane = call->lane;
    tow_call_window_leave(&lane->asked, call->op.size);
    tow_call_window_leave(&lane->trunk->asked, call->op.size);
    tow_index_remove(&lane->trunk->exchange->calls, &call->by_id);
    tow_list_remove(&call->link);
    tidy(lane);
    tow_op_unref(&call->op);
}

static void settle(call_op *call)
{
    if (call->stage == MOVING || call->stage == DELIVERED)
        return;
    if (tow_op_pending(&call->op))
        end_if_due(call, call->lane->trunk);
    if (call->answer != TOW_PENDING)
        retire(call);
}

static void on_request_moved(tow_parcel *parcel)
{
    call_op *call = TOW_OWNER(parcel, call_op, parcel);
    tow_trunk *trunk = call->lane->trunk;
    trunk->parcels--;
    call->stage = SENT;
    settle(call);
    tow_caller_pump(trunk);
}

/* False if the link has no room. */
static bool dispatch(call_op *call)
{
    call_lane *lane = call->lane;
    tow_trunk *trunk = lane->trunk;
    const tow_span *span = &call->parcel.transfer.span;
    uint64_t size = call->op.size, id = trunk->last_id + 1;
    bool large = size > TOW_PAYLOAD_MAX;
    tow_frame frame = {large ? TOW_FRAME_REQUEST_OFFER : TOW_FRAME_REQUEST, call->told, id,
                       lane->tag, lane->name_key};
    tow_span offer = tow_span_of(&size, sizeof size);
    if (!tow_payload_try(trunk->peer, &frame, large ? &offer : span))
        return false;
    trunk->last_id = id;
    if (large)
        tow_parcel_init(&call->parcel, id, false, *span, on_request_moved);
    lane->blocked = large;
    call->stage = large ? OFFERED : SENT;
    call->op.references++;
    tow_call_window_enter(&lane->asked, size);
    tow_call_window_enter(&trunk->asked, size);
    tow_list_move(&trunk->calls, &call->link);
    tow_index_add(&trunk->exchange->calls, &call->by_id, trunk, id, 0);
    if (call->told && !large) {
        tow_ack_sent(trunk->peer, true);
        tow_op_finish(&call->op, TOW_OK);
    }
    return true;
}

/* False if the link has no room. */
static bool pump_lane(call_lane *lane)
{
    while (!tow_list_empty(&lane->queue)) {
        call_op *call = TOW_OWNER(lane->queue.next, call_op, link);
        if (lane->blocked || !tow_call_window_admits(&lane->asked, call->op.size, 1) ||
            !tow_call_window_admits(&lane->trunk->asked, call->op.size, TOW_LANES_IN_WINDOW))
            return true;
        if (!dispatch(call))
            return false;
    }
    tow_list_remove(&lane->waiting);
    return true;
}

/* A lane that has had a turn goes to the back, so that none can keep the others waiting. */
void tow_caller_pump(tow_trunk *trunk)
{
    if (tow_list_empty(&trunk->waiting) || tow_peer_state_of(trunk->peer) != TOW_PEER_OPEN)
        return;
    const tow_list *last = trunk->waiting.prev;
    TOW_LIST_EACH (entry, &trunk->waiting) {
        uint64_t before = trunk->last_id;
        bool room = pump_lane(TOW_OWNER(entry, call_lane, waiting));
        if (trunk->last_id != before && !tow_list_empty(entry))
            tow_list_move(&trunk->waiting, entry);
        if (!room || entry == last)
            return;
    }
}

static void on_reply_moved(tow_parcel *parcel)
{
    call_op *call = ((arrival *)parcel)->call;
    tow_trunk *trunk = call->lane->trunk;
    free(call->arriving);
    call->arriving = NULL;
    call->answer = TOW_OK;
    trunk->parcels--;
    tow_trunk_say(trunk, TOW_FRAME_REPLY_HAVE, call->by_id.key);
    settle(call);
    tow_caller_pump(trunk);
}

static void on_reply_offer(call_op *call, tow_trunk *trunk, uint64_t size)
{
    tow_op *op = &call->op;
    uint64_t id = call->by_id.key;
    op->message.size = size;
    op->data = tow_op_pending(op) ? tow_block_take(call->lane->trunk->exchange, size) : NULL;
    call->arriving = op->data ? malloc(sizeof *call->arriving) : NULL;
    if (!call->arriving) {
        call->answer = TOW_NO_MEMORY;
        tow_trunk_say(trunk, TOW_FRAME_REPLY_HAVE, id);
        return;
    }
    call->arriving->call = call;
    trunk->parcels++;
    tow_parcel_init(&call->arriving->parcel, id, true, tow_span_of(op->data, size), on_reply_moved);
    tow_parcel_claim(&call->arriving->parcel, trunk->peer, TOW_FRAME_REPLY_CLAIM, id);
}

static void on_reply(call_op *call, const void *payload, size_t size)
{
    tow_op *op = &call->op;
    op->message.size = size;
    op->data = tow_op_pending(op) ? tow_block_take(call->lane->trunk->exchange, size) : NULL;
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
    if (call->stage == OFFERED) {
        call->stage = SENT;
        call->lane->blocked = false;
    } else if (call->told) {
        call->answer = TOW_OK; /* It was delivered, which is all that a tell waits for. */
    }
}

/* False if the frame is out of turn. */
static bool note(call_op *call, const tow_frame *frame, const void *payload, size_t size)
{
    tow_trunk *trunk = call->lane->trunk;
    bool unanswered = call->answer == TOW_PENDING && !call->arriving;
    bool may_reply = unanswered && call->stage >= DELIVERED;
    if (frame->kind == TOW_FRAME_REPLY && may_reply) {
        on_reply(call, payload, size);
        tow_ack_received(trunk->peer);
    } else if (frame->kind == TOW_FRAME_REPLY_OFFER && may_reply && frame->size > TOW_PAYLOAD_MAX) {
        on_reply_offer(call, trunk, frame->size);
    } else if (frame->kind == TOW_FRAME_REFUSAL && unanswered && call->stage != MOVING) {
        on_refusal(call, frame->tag, payload, size);
    } else if (frame->kind == TOW_FRAME_REQUEST_CLAIM && call->stage == OFFERED) {
        if (!tow_op_pending(&call->op))
            return true;
        call->stage = MOVING;
        trunk->parcels++;
        tow_transfer_deliver(trunk->peer, &call->parcel.transfer, payload, size);
    } else if (frame->kind == TOW_FRAME_REQUEST_HAVE && call->stage == MOVING) {
        bool dropped = tow_transfer_drop(trunk->peer, &call->parcel.transfer);
        call->lane->blocked = false;
        call->stage = dropped ? SENT : DELIVERED;
        trunk->parcels -= dropped;
    } else {
        return false;
    }
    return true;
}

TOW_HOT void tow_caller_on_frame(tow_trunk *trunk, const tow_frame *frame, const void *payload,
                                 size_t size)
{
    tow_keyed *found = tow_index_find(&trunk->exchange->calls, trunk, frame->id);
    call_op *call = found ? TOW_OWNER(found, call_op, by_id) : NULL;
    if (!call || !note(call, frame, payload, size)) {
        tow_peer_lose(trunk->peer, "it answered a call out of turn");
        return;
    }
    settle(call);
    tow_caller_pump(trunk);
}

static void fail_queued(call_lane *lane)
{
    for (tow_list *entry; (entry = tow_list_pop(&lane->queue));)
        tow_peer_fail(lane->trunk->peer, &TOW_OWNER(entry, call_op, link)->op);
    tidy(lane);
}

void tow_caller_on_change(tow_trunk *trunk)
{
    for (tow_list *entry; (entry = tow_list_pop(&trunk->waiting));)
        fail_queued(TOW_OWNER(entry, call_lane, waiting));
    TOW_LIST_EACH (entry, &trunk->calls) {
        call_op *call = TOW_OWNER(entry, call_op, link);
        if (trunk->peer->state != TOW_PEER_GONE) {
            settle(call);
            continue;
        }
        free(call->arriving);
        if (tow_op_pending(&call->op) && call->answer != TOW_PENDING)
            report(call);
        else if (tow_op_pending(&call->op))
            tow_peer_fail(trunk->peer, &call->op);
        retire(call);
    }
}

static void stop(tow_op *op)
{
    call_op *call = (call_op *)op;
    tow_trunk *trunk = call->lane->trunk;
    if (call->stage != QUEUED) {
        settle(call);
        return;
    }
    tow_list_remove(&call->link);
    tidy(call->lane);
    tow_op_stopped(op);
    tow_caller_pump(trunk);
}

static void dispose(tow_op *op)
{
    tow_span_free(&((call_op *)op)->parcel.transfer.span);
    if (op->data)
        tow_block_give(tow_trunk_of(op->message.peer)->exchange, op->data, op->message.size);
    tow_op_drop_peer(op);
}

/* Takes the span over, unless memory runs out. */
static tow_op *begin(call_lane *lane, tow_span *span, bool told, const tow_op_settings *settings)
{
    static const tow_op_kind kinds[] = {{.name = "call", .stop = stop, .dispose = dispose},
                                        {.name = "tell", .stop = stop, .dispose = dispose}};
    tow_trunk *trunk = lane->trunk;
    tow_peer *peer = trunk->peer;
    call_op *call = (call_op *)tow_op_begin(peer->engine, &kinds[told], settings);
    if (!call) {
        tidy(lane);
        return NULL;
    }
    call->op.party = &peer->party;
    call->op.message = (tow_message){tow_peer_ref(peer), lane->tag, 0};
    call->op.size = span->size;
    call->parcel.transfer.span = *span;
    *span = tow_span_of(NULL, 0);
    call->lane = lane;
    call->arriving = NULL;
    call->stage = QUEUED;
    call->answer = TOW_PENDING;
    call->told = told;
    bool first = tow_list_empty(&lane->queue);
    tow_list_append(&lane->queue, &call->link);
    if (tow_peer_state_of(peer) != TOW_PEER_OPEN) {
        fail_queued(lane);
    } else if (first) {
        tow_list_append(&trunk->waiting, &lane->waiting);
        pump_lane(lane);
    }
    return &call->op;
}

static tow_status start(tow_peer *peer, const char *name, uint64_t tag, const tow_buffer *parts,
                        size_t count, bool told, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_span span;
    uint64_t key;
    tow_status status = tow_name_key(name, &key);
    if (status == TOW_OK)
        status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_op_enter(peer->engine, options, &settings);
    if (status == TOW_OK) {
        tow_trunk *trunk = tow_trunk_of(peer);
        call_lane *lane = trunk ? lane_for(trunk, name, key, tag) : NULL;
        status = tow_op_leave(peer->engine, lane ? begin(lane, &span, told, &settings) : NULL, op);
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
    const call_op *call = tow_op_pending(op) && op->kind->stop == stop ? (call_op *)op : NULL;
    bool awaits = call && !call->told && call->lane->name_key == name &&
                  call->lane->trunk->peer->instance == instance;
    tow_engine_unlock(op->engine);
    return awaits;
}
