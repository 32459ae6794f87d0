/* A peer's calls, from their arrival until their answers have gone. */
#include "rpc/callee.h"
#include "peer/conn_manager.h"
#include "rpc/block.h"
#include "rpc/names.h"

/* A stream of peers that tell and leave must be stopped somewhere. */
#define LEFT_BEHIND_MAX ((uint64_t)1 << 30)

#define NOT_SERVED_TEXT "this node does not serve their name, or has stopped"
#define CLOSED_HERE_TEXT "this side closed before it took them"

static uint64_t cost_of(const tow_request *request)
{
    return sizeof *request + request->size;
}

static void free_request(tow_request *request)
{
    if (request->data)
        tow_block_give(request->rpc_peer->rpc_node, request->data, request->size);
    tow_gpu_tail_drop(&request->gpu_tail);
    tow_peer_unref(request->rpc_peer->peer);
    free(request);
}

static void leave_window(tow_request *request)
{
    tow_list_remove(&request->member);
    if (!request->owed)
        return;
    request->owed = false;
    tow_call_window_leave(&request->rpc_peer->callee.owed, request->size);
    tow_index_remove(&request->rpc_peer->rpc_node->requests, &request->by_id);
}

void tow_request_unqueue(tow_request *request)
{
    if (request->state == TOW_REQUEST_WAITING && !request->owed)
        request->rpc_peer->rpc_node->left_behind -= cost_of(request);
    tow_list_remove(&request->queued);
}

static tow_op *take_watch(tow_request *request)
{
    tow_op *watch = request->watch;
    request->watch = NULL;
    return watch;
}

static void complete(tow_request *request)
{
    TOW_ASSERT(request->state != TOW_REQUEST_OVER);
    tow_request_unqueue(request);
    leave_window(request);
    request->state = TOW_REQUEST_OVER;
    if (request->watch)
        tow_op_fail(take_watch(request), TOW_CLOSED, "the call has been answered");
    if (!request->take)
        free_request(request);
}

/* A node that closes refuses nothing: its callers learn more from their peer's end. */
static void send_refusal(tow_rpc_peer *rpc_peer, uint64_t id, tow_status status, const char *why)
{
    tow_frame frame = {.refusal = {TOW_FRAME_REFUSAL, .id = id, .status = status}};
    if (tow_peer_state_of(rpc_peer->peer) == TOW_PEER_OPEN && !rpc_peer->peer->cm->closed)
        tow_peer_signal(rpc_peer->peer, &frame, why, TOW_MIN(strlen(why), TOW_REFUSAL_MAX));
}

/* The caller of a tell takes it for delivered, and no op here can fail in its place. */
static void report_dropped_tell(tow_rpc_peer *rpc_peer, const char *why)
{
    char text[TOW_TEXT_MAX];
    if (rpc_peer->callee.dropped_tell)
        return;
    rpc_peer->callee.dropped_tell = true;
    tow_format(text, sizeof text, "dropped one or more tells from %s: %s",
               rpc_peer->peer->peer_info.name, why);
    tow_scrub(text);
    tow_print_error(text);
}

void tow_request_refuse(tow_request *request, tow_status status, const char *why)
{
    if (request->one_way && status == TOW_NOT_FOUND)
        report_dropped_tell(request->rpc_peer, NOT_SERVED_TEXT);
    send_refusal(request->rpc_peer, request->id, status, why);
    complete(request);
}

void tow_request_let_go(tow_request *request)
{
    request->take = NULL;
    if (request->state == TOW_REQUEST_TAKEN)
        tow_request_refuse(request, TOW_REMOTE_ERROR, "it dropped the call without an answer");
    else if (request->state == TOW_REQUEST_OVER)
        free_request(request);
}

static void abandon(tow_request *request)
{
    request->abandoned = true;
    if (request->watch)
        tow_op_finish(take_watch(request), TOW_OK);
}

static void end_reply(tow_request *request, bool delivered)
{
    tow_op *reply = request->reply;
    tow_peer *peer = request->rpc_peer->peer;
    request->rpc_peer->callee.offered_replies -= request->state == TOW_REQUEST_OFFERED;
    if (!delivered)
        tow_payload_give_up(peer, reply, &request->bulk.span);
    tow_span_free(&request->bulk.span);
    if (delivered)
        tow_op_finish(reply, TOW_OK);
    else
        tow_peer_fail(peer, reply);
    complete(request);
}

/* A caller that abandons the reply no longer wants it, which is no failure here. */
static void on_reply_ended(tow_bulk *bulk, tow_bulk_result result)
{
    tow_request *request = TOW_CONTAINER_OF(bulk, tow_request, bulk);
    if (result == TOW_BULK_DONE)
        request->rpc_peer->peer->cm->moved.call_bytes_sent += bulk->size;
    end_reply(request, result != TOW_BULK_LOST);
}

static bool send_small(const tow_request *request, const tow_span *span)
{
    tow_frame frame = {.call = {TOW_FRAME_REPLY, .id = request->id}};
    if (!tow_payload_try(request->rpc_peer->peer, &frame, span))
        return false;
    tow_ack_sent(request->rpc_peer->peer, false);
    request->rpc_peer->peer->cm->moved.call_bytes_sent += span->size;
    return true;
}

void tow_callee_pump(tow_rpc_peer *rpc_peer)
{
    static const tow_bulk_kind kind = {.ended = on_reply_ended};
    TOW_LIST_EACH (entry, &rpc_peer->callee.replies) {
        tow_request *request = TOW_CONTAINER_OF(entry, tow_request, queued);
        const tow_span *span = &request->bulk.span;
        tow_frame offer = {
            .reply_rts = {TOW_FRAME_REPLY_RTS, .id = request->id, .size = span->size}};
        if (span->size <= TOW_PAYLOAD_MAX) {
            if (!send_small(request, span))
                return;
            end_reply(request, true);
        } else {
            if (!tow_peer_try(rpc_peer->peer, &offer, &(tow_span){0}))
                return;
            tow_list_remove(entry);
            request->state = TOW_REQUEST_OFFERED;
            rpc_peer->callee.offered_replies++;
            tow_bulk_offer(rpc_peer->peer, &request->bulk, tow_rpc_bulk_id(request->id, true),
                           &kind);
        }
    }
}

static void go_on(tow_op *op)
{
    (void)op;
}

tow_op *tow_request_reply(tow_request *request, tow_span *span)
{
    static const tow_op_kind kind = {.name = "reply", .stop = go_on, .dispose = tow_op_drop_peer};
    tow_rpc_peer *rpc_peer = request->rpc_peer;
    tow_peer *peer = rpc_peer->peer;
    if (request->one_way || request->abandoned) {
        tow_request_refuse(request, TOW_CANCELLED, "");
        return &tow_op_done;
    }
    /* A reply that ends here has no op, and so would be missing from a trace. */
    if (!peer->engine->tracer && span->size <= TOW_PAYLOAD_MAX &&
        tow_list_empty(&rpc_peer->callee.replies) && send_small(request, span)) {
        complete(request);
        return &tow_op_done;
    }
    tow_op *reply = tow_op_begin(peer->engine, &kind, &(tow_op_settings){.timeout = TOW_NEVER});
    if (!reply)
        return NULL;
    reply->peer_info = &peer->peer_info;
    reply->message.peer = tow_peer_ref(peer);
    reply->size = span->size;
    request->reply = reply;
    request->state = TOW_REQUEST_REPLYING;
    request->bulk.span = *span;
    request->bulk.size = span->size;
    *span = tow_span_of(NULL, 0);
    tow_list_append(&rpc_peer->callee.replies, &request->queued);
    tow_callee_pump(rpc_peer);
    return reply;
}

/* The peer of a request that waits is no longer open. */
static void leave_behind(tow_request *request)
{
    tow_rpc_node *rpc_node = request->rpc_peer->rpc_node;
    tow_peer *peer = request->rpc_peer->peer;
    if (!request->one_way) {
        complete(request);
    } else if (peer->closed_here && !peer->keeps_messages) {
        report_dropped_tell(request->rpc_peer, CLOSED_HERE_TEXT);
        complete(request);
    } else if (rpc_node->left_behind >= LEFT_BEHIND_MAX) {
        report_dropped_tell(request->rpc_peer, "1 GiB of tells from departed peers is waiting");
        complete(request);
    } else {
        rpc_node->left_behind += cost_of(request);
        leave_window(request);
    }
}

static void on_request_ended(tow_bulk *bulk, tow_bulk_result result)
{
    tow_request *request = TOW_CONTAINER_OF(bulk, tow_request, bulk);
    bool open = request->rpc_peer->peer->state == TOW_PEER_OPEN;
    if (result == TOW_BULK_DONE && (request->one_way || (open && !request->abandoned)))
        tow_names_deliver(request);
    else
        tow_request_refuse(request, TOW_CANCELLED, "");
}

static tow_gpu_tail **tail_of(tow_bulk *bulk)
{
    tow_request *request = TOW_CONTAINER_OF(bulk, tow_request, bulk);
    return tow_names_take_gpu_tails(request->rpc_peer->rpc_node, request->name) ? &request->gpu_tail
                                                                                : NULL;
}

static void pull_request(tow_request *request)
{
    static const tow_bulk_kind kind = {.ended = on_request_ended, .gpu_tail = tail_of};
    request->bulk.span = tow_span_of(request->data, request->size);
    request->bulk.size = request->size;
    tow_bulk_pull(request->rpc_peer->peer, &request->bulk, tow_rpc_bulk_id(request->id, false),
                  &kind);
}

/* The caller frees a call's place once it has the reply, while the link here may still hold it. */
static bool has_room_for(tow_rpc_peer *rpc_peer, uint64_t size)
{
    if (tow_call_window_admits(&rpc_peer->callee.owed, size, TOW_CALL_QUEUES_IN_WINDOW))
        return true;
    TOW_LIST_EACH (entry, &rpc_peer->callee.requests) {
        tow_request *request = TOW_CONTAINER_OF(entry, tow_request, member);
        if (request->state == TOW_REQUEST_OFFERED && tow_bulk_ending(&request->bulk))
            leave_window(request);
    }
    return tow_call_window_admits(&rpc_peer->callee.owed, size, TOW_CALL_QUEUES_IN_WINDOW);
}

static tow_request *admit(tow_rpc_peer *rpc_peer, const tow_frame *frame, uint64_t size)
{
    tow_request *request = malloc(sizeof *request);
    void *data = request ? tow_block_take(rpc_peer->rpc_node, size) : NULL;
    if (!data) {
        free(request);
        return NULL;
    }
    request->rpc_peer = rpc_peer;
    request->state = TOW_REQUEST_ARRIVING;
    request->one_way = frame->request.one_way;
    request->abandoned = false;
    request->owed = true;
    request->id = frame->request.id;
    request->name = frame->request.name_key;
    request->tag = frame->request.tag;
    request->size = size;
    request->data = data;
    request->gpu_tail = NULL;
    request->take = request->reply = request->watch = NULL;
    tow_peer_ref(rpc_peer->peer);
    tow_list_init(&request->queued);
    tow_list_append(&rpc_peer->callee.requests, &request->member);
    tow_index_add(&rpc_peer->rpc_node->requests, &request->by_id, rpc_peer, frame->request.id, 0);
    tow_call_window_enter(&rpc_peer->callee.owed, size);
    return request;
}

/* False if the peer had no right to send it. */
static bool on_request(tow_rpc_peer *rpc_peer, const tow_frame *frame, const void *payload,
                       size_t bytes)
{
    bool large = frame->kind == TOW_FRAME_REQUEST_RTS;
    uint64_t size = bytes;
    if (large && bytes == sizeof size)
        memcpy(&size, payload, sizeof size);
    if (large != (size > TOW_PAYLOAD_MAX) || frame->request.id > TOW_CALL_ID_MAX ||
        rpc_peer->peer->heard_bye || !has_room_for(rpc_peer, size))
        return false;
    bool ended =
        frame->request.one_way && !large; /* The caller's op has, since it is a small tell. */
    if (rpc_peer->peer->closed_here) {
        if (ended)
            report_dropped_tell(rpc_peer, CLOSED_HERE_TEXT);
        return true;
    }
    bool served = tow_names_serve(rpc_peer->rpc_node, frame->request.name_key);
    tow_request *request = served ? admit(rpc_peer, frame, size) : NULL;
    if (!request) {
        if (ended)
            report_dropped_tell(rpc_peer, served ? "memory ran out" : NOT_SERVED_TEXT);
        send_refusal(rpc_peer, frame->request.id, served ? TOW_NO_MEMORY : TOW_NOT_FOUND, "");
    } else if (large) {
        pull_request(request);
    } else {
        if (size)
            memcpy(request->data, payload, size);
        tow_names_deliver(request);
    }
    return true;
}

/* A request that is still arriving is refused when its bulk ends. */
static void on_cancel(tow_request *request)
{
    if (request->state == TOW_REQUEST_WAITING)
        tow_request_refuse(request, TOW_CANCELLED, "");
    else
        abandon(request);
}

TOW_HOT void tow_callee_on_frame(tow_rpc_peer *rpc_peer, const tow_frame *frame,
                                 const void *payload, size_t size)
{
    tow_keyed *found = tow_index_find(&rpc_peer->rpc_node->requests, rpc_peer, frame->call.id);
    if (frame->kind == TOW_FRAME_CANCEL) {
        if (found) /* Otherwise it has crossed the answer. */
            on_cancel(TOW_CONTAINER_OF(found, tow_request, by_id));
        return;
    }
    if (found || !on_request(rpc_peer, frame, payload, size))
        tow_peer_lose(rpc_peer->peer, "it made a call that it had no right to, or out of turn");
    else if (frame->kind == TOW_FRAME_REQUEST && frame->request.one_way)
        tow_ack_received(rpc_peer->peer);
}

void tow_callee_on_change(tow_rpc_peer *rpc_peer)
{
    const tow_peer *peer = rpc_peer->peer;
    TOW_LIST_EACH (entry, &rpc_peer->callee.requests) {
        tow_request *request = TOW_CONTAINER_OF(entry, tow_request, member);
        if (request->state == TOW_REQUEST_WAITING) {
            leave_behind(request);
        } else if (request->state == TOW_REQUEST_TAKEN) {
            leave_window(request);
            if (!request->one_way)
                abandon(request);
        } else if (request->state == TOW_REQUEST_REPLYING &&
                   (peer->heard_bye || peer->state >= TOW_PEER_ENDING)) {
            end_reply(request, false);
        }
    }
}
