/* A peer's calls, from their arrival until their answers have gone. */
#include "call/state.h"

#include <stdio.h>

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
        tow_block_give(request->trunk->exchange, request->data, request->size);
    tow_peer_unref(request->trunk->peer);
    free(request);
}

static void write_off(tow_request *request)
{
    tow_list_remove(&request->member);
    if (!request->owed)
        return;
    request->owed = false;
    tow_call_window_leave(&request->trunk->owed, request->size);
    tow_index_remove(&request->trunk->exchange->requests, &request->by_id);
}

void tow_request_unqueue(tow_request *request)
{
    if (request->stage == TOW_REQUEST_WAITING && !request->owed)
        request->trunk->exchange->left_behind -= cost_of(request);
    tow_list_remove(&request->queued);
}

static tow_op *take_watch(tow_request *request)
{
    tow_op *watch = request->watch;
    request->watch = NULL;
    return watch;
}

static void conclude(tow_request *request)
{
    tow_request_unqueue(request);
    write_off(request);
    request->stage = TOW_REQUEST_OVER;
    if (request->watch)
        tow_op_fail(take_watch(request), TOW_CLOSED, "the call has been answered");
    if (!request->take)
        free_request(request);
}

/* A node that closes refuses nothing: its callers learn more from their peer's end. */
static void say_refusal(tow_trunk *trunk, uint64_t id, tow_status status, const char *why)
{
    tow_frame frame = {.kind = TOW_FRAME_REFUSAL, .id = id, .tag = status};
    if (tow_peer_state_of(trunk->peer) == TOW_PEER_OPEN && !trunk->peer->roster->closed)
        tow_peer_signal(trunk->peer, &frame, why, TOW_MIN(strlen(why), TOW_REFUSAL_MAX));
}

/* The caller of a tell takes it for delivered, and no op here can fail in its place. */
static void report_dropped_tell(tow_trunk *trunk, const char *why)
{
    char text[TOW_TEXT_MAX];
    if (trunk->dropped_tell)
        return;
    trunk->dropped_tell = true;
    tow_format(text, sizeof text, "dropped one or more tells from %s: %s", trunk->peer->party.name,
               why);
    tow_scrub(text);
    (void)fprintf(stderr, "towline: %s\n", text);
}

void tow_request_refuse(tow_request *request, tow_status status, const char *why)
{
    if (request->told && status == TOW_NOT_FOUND)
        report_dropped_tell(request->trunk, NOT_SERVED_TEXT);
    say_refusal(request->trunk, request->id, status, why);
    conclude(request);
}

void tow_request_let_go(tow_request *request)
{
    request->take = NULL;
    if (request->stage == TOW_REQUEST_TAKEN)
        tow_request_refuse(request, TOW_REMOTE_ERROR, "it dropped the call without an answer");
    else if (request->stage == TOW_REQUEST_OVER)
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
    tow_peer *peer = request->trunk->peer;
    request->trunk->parcels -= request->stage >= TOW_REQUEST_OFFERED;
    tow_span_free(&request->parcel.transfer.span);
    if (delivered)
        tow_op_finish(reply, TOW_OK);
    else
        tow_peer_fail(peer, reply);
    conclude(request);
}

static void on_reply_moved(tow_parcel *parcel)
{
    end_reply(TOW_OWNER(parcel, tow_request, parcel), true);
}

static bool send_small(const tow_request *request, const tow_span *span)
{
    tow_frame frame = {.kind = TOW_FRAME_REPLY, .id = request->id};
    if (!tow_payload_try(request->trunk->peer, &frame, span))
        return false;
    tow_ack_sent(request->trunk->peer, false);
    return true;
}

void tow_callee_pump(tow_trunk *trunk)
{
    TOW_LIST_EACH (entry, &trunk->replies) {
        tow_request *request = TOW_OWNER(entry, tow_request, queued);
        const tow_span *span = &request->parcel.transfer.span;
        tow_frame offer = {.kind = TOW_FRAME_REPLY_OFFER, .id = request->id, .size = span->size};
        if (span->size <= TOW_PAYLOAD_MAX) {
            if (!send_small(request, span))
                return;
            end_reply(request, true);
        } else {
            if (!tow_peer_try(trunk->peer, &offer, &(tow_span){0}))
                return;
            tow_list_remove(entry);
            request->stage = TOW_REQUEST_OFFERED;
            trunk->parcels++;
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
    tow_trunk *trunk = request->trunk;
    tow_peer *peer = trunk->peer;
    if (request->told || request->abandoned) {
        tow_request_refuse(request, TOW_CANCELLED, "");
        return &tow_op_done;
    }
    if (span->size <= TOW_PAYLOAD_MAX && tow_list_empty(&trunk->replies) &&
        send_small(request, span)) {
        conclude(request);
        return &tow_op_done;
    }
    tow_op *reply = tow_op_begin(peer->engine, &kind, &(tow_op_settings){.timeout = TOW_NEVER});
    if (!reply)
        return NULL;
    reply->party = &peer->party;
    reply->message.peer = tow_peer_ref(peer);
    reply->size = span->size;
    request->reply = reply;
    request->stage = TOW_REQUEST_REPLYING;
    tow_parcel_init(&request->parcel, request->id, true, *span, on_reply_moved);
    *span = tow_span_of(NULL, 0);
    tow_list_append(&trunk->replies, &request->queued);
    tow_callee_pump(trunk);
    return reply;
}

/* The peer of a request that waits is no longer open. */
static void leave_behind(tow_request *request)
{
    tow_call_exchange *exchange = request->trunk->exchange;
    tow_peer *peer = request->trunk->peer;
    if (!request->told) {
        conclude(request);
    } else if (peer->closed_here && !peer->keeps_messages) {
        report_dropped_tell(request->trunk, CLOSED_HERE_TEXT);
        conclude(request);
    } else if (exchange->left_behind >= LEFT_BEHIND_MAX) {
        report_dropped_tell(request->trunk, "1 GiB of tells from departed peers is waiting");
        conclude(request);
    } else {
        exchange->left_behind += cost_of(request);
        write_off(request);
    }
}

static void on_request_moved(tow_parcel *parcel)
{
    tow_request *request = TOW_OWNER(parcel, tow_request, parcel);
    tow_trunk *trunk = request->trunk;
    bool open = trunk->peer->state == TOW_PEER_OPEN;
    trunk->parcels--;
    tow_trunk_say(trunk, TOW_FRAME_REQUEST_HAVE, request->id);
    if (open || request->told)
        tow_names_deliver(request);
    else
        conclude(request);
}

static tow_request *admit(tow_trunk *trunk, const tow_frame *frame, uint64_t size)
{
    tow_request *request = malloc(sizeof *request);
    void *data = request ? tow_block_take(trunk->exchange, size) : NULL;
    if (!data) {
        free(request);
        return NULL;
    }
    request->trunk = trunk;
    request->stage = TOW_REQUEST_ARRIVING;
    request->told = frame->channel;
    request->abandoned = false;
    request->owed = true;
    request->id = frame->id;
    request->name = frame->size;
    request->tag = frame->tag;
    request->size = size;
    request->data = data;
    request->take = request->reply = request->watch = NULL;
    tow_peer_ref(trunk->peer);
    tow_list_init(&request->queued);
    tow_list_append(&trunk->requests, &request->member);
    tow_index_add(&trunk->exchange->requests, &request->by_id, trunk, frame->id, 0);
    tow_call_window_enter(&trunk->owed, size);
    return request;
}

/* False if the peer had no right to send it. */
static bool on_request(tow_trunk *trunk, const tow_frame *frame, const void *payload, size_t bytes)
{
    bool large = frame->kind == TOW_FRAME_REQUEST_OFFER;
    uint64_t size = bytes;
    if (large && bytes == sizeof size)
        memcpy(&size, payload, sizeof size);
    if (large != (size > TOW_PAYLOAD_MAX) || frame->id > TOW_CALL_ID_MAX ||
        trunk->peer->heard_bye || !tow_call_window_admits(&trunk->owed, size, TOW_LANES_IN_WINDOW))
        return false;
    bool ended = frame->channel && !large; /* The caller's op has, since it is a small tell. */
    if (trunk->peer->closed_here) {
        if (ended)
            report_dropped_tell(trunk, CLOSED_HERE_TEXT);
        return true;
    }
    bool served = tow_names_serve(trunk->exchange, frame->size);
    tow_request *request = served ? admit(trunk, frame, size) : NULL;
    if (!request) {
        if (ended)
            report_dropped_tell(trunk, served ? "memory ran out" : NOT_SERVED_TEXT);
        say_refusal(trunk, frame->id, served ? TOW_NO_MEMORY : TOW_NOT_FOUND, "");
    } else if (large) {
        trunk->parcels++;
        tow_parcel_init(&request->parcel, frame->id, false, tow_span_of(request->data, size),
                        on_request_moved);
        tow_parcel_claim(&request->parcel, trunk->peer, TOW_FRAME_REQUEST_CLAIM, frame->id);
    } else {
        if (size)
            memcpy(request->data, payload, size);
        tow_names_deliver(request);
    }
    return true;
}

static bool on_cancel(tow_request *request)
{
    tow_peer *peer = request->trunk->peer;
    tow_transfer *transfer = &request->parcel.transfer;
    if (request->stage == TOW_REQUEST_ARRIVING) {
        if (transfer->started || !tow_transfer_drop(peer, transfer))
            return false;
        request->trunk->parcels--;
    }
    if (request->stage <= TOW_REQUEST_WAITING)
        tow_request_refuse(request, TOW_CANCELLED, "");
    else
        abandon(request);
    return true;
}

/* False if the frame is out of turn. */
static bool note(tow_request *request, const tow_frame *frame, const void *payload, size_t size)
{
    tow_peer *peer = request->trunk->peer;
    tow_transfer *transfer = &request->parcel.transfer;
    if (frame->kind == TOW_FRAME_CANCEL)
        return on_cancel(request);
    if (frame->kind == TOW_FRAME_REPLY_CLAIM && request->stage == TOW_REQUEST_OFFERED) {
        request->stage = TOW_REQUEST_LEAVING;
        tow_transfer_deliver(peer, transfer, payload, size);
        return true;
    }
    if (frame->kind != TOW_FRAME_REPLY_HAVE ||
        (request->stage != TOW_REQUEST_OFFERED && request->stage != TOW_REQUEST_LEAVING))
        return false;
    if (request->stage == TOW_REQUEST_OFFERED || tow_transfer_drop(peer, transfer)) {
        end_reply(request, true);
        return true;
    }
    /* Its place in the window is free now, since the caller counts on that. */
    request->stage = TOW_REQUEST_DELIVERED;
    write_off(request);
    tow_list_append(&request->trunk->requests, &request->member);
    return true;
}

TOW_HOT void tow_callee_on_frame(tow_trunk *trunk, const tow_frame *frame, const void *payload,
                                 size_t size)
{
    tow_keyed *found = tow_index_find(&trunk->exchange->requests, trunk, frame->id);
    bool in_turn;
    if (frame->kind <= TOW_FRAME_REQUEST_OFFER)
        in_turn = !found && on_request(trunk, frame, payload, size);
    else if (found)
        in_turn = note(TOW_OWNER(found, tow_request, by_id), frame, payload, size);
    else
        in_turn = frame->kind == TOW_FRAME_CANCEL; /* It crossed the answer. */
    if (!in_turn)
        tow_peer_lose(trunk->peer, "it made a call that it had no right to, or out of turn");
    else if (frame->kind == TOW_FRAME_REQUEST && frame->channel)
        tow_ack_received(trunk->peer);
}

void tow_callee_on_change(tow_trunk *trunk)
{
    const tow_peer *peer = trunk->peer;
    bool ending = peer->state >= TOW_PEER_ENDING, gone = peer->state == TOW_PEER_GONE;
    TOW_LIST_EACH (entry, &trunk->requests) {
        tow_request *request = TOW_OWNER(entry, tow_request, member);
        tow_request_stage stage = request->stage;
        if (stage == TOW_REQUEST_ARRIVING) {
            if (gone)
                conclude(request);
        } else if (stage == TOW_REQUEST_WAITING) {
            leave_behind(request);
        } else if (stage == TOW_REQUEST_TAKEN) {
            write_off(request);
            if (!request->told)
                abandon(request);
        } else if (gone || (ending && stage <= TOW_REQUEST_OFFERED) ||
                   (peer->heard_bye && stage == TOW_REQUEST_REPLYING)) {
            end_reply(request, stage == TOW_REQUEST_DELIVERED);
        }
    }
}
