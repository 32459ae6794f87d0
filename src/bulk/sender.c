/* The side of a bulk that has the bytes. */
#include "bulk/gpu/pipeline.h"
#include "bulk/state.h"

/* After a first chunk that was not taken, so many offers go without one. A receiver that is always
 * late, or is frozen, thus wastes little of the network. */
enum { FIRST_CHUNK_PAUSE = 8 };

/* A bulk of this many times the size of a first chunk would gain next to nothing by one. */
enum { FIRST_CHUNKS_MAX = 32 };

void tow_bulk_offer(tow_peer *peer, tow_bulk *bulk, uint64_t id, const tow_bulk_kind *kind)
{
    tow_bulk_begin(peer, bulk, id, kind, false);
}

/* Only one bulk at a time has a first chunk, so each side needs to remember only the latest. */
void tow_bulk_send_first_chunk(tow_bulk *bulk)
{
    tow_bulk_peer *state = bulk->owner;
    tow_span bytes = bulk->span;
    bytes.size = state->peer->link->first_chunk;
    bool pays = bulk->size > 2 * bytes.size && bulk->size < FIRST_CHUNKS_MAX * bytes.size;
    if (!pays || tow_span_on_gpu(&bulk->span) ||
        tow_bulk_find(state, state->first_chunk_sent, false))
        return;
    tow_frame frame = {.bulk = {TOW_FRAME_FIRST_CHUNK, .id = tow_bulk_id(bulk)}};
    if (state->first_chunk_pause) {
        state->first_chunk_pause--;
    } else if (tow_peer_try(state->peer, &frame, &bytes)) {
        state->first_chunk_sent = tow_bulk_id(bulk);
        state->first_chunk_pause = FIRST_CHUNK_PAUSE;
    }
}

/* The bytes that the receiver gets from the bulk's first chunk, given this CTS. */
static uint64_t account_first_chunk(tow_bulk_peer *state, const tow_frame *frame)
{
    if (frame->cts.id != state->first_chunk_sent || !frame->cts.takes_first_chunk)
        return 0;
    state->first_chunk_pause = 0;
    return state->peer->link->first_chunk;
}

/* Whether the receiver cannot complete without more from us. */
static bool holds_bytes_back(const tow_bulk *bulk)
{
    return !bulk->attempt || bulk->attempt->transfer.done < bulk->size;
}

/* Once no bytes are held back, the receiver may complete by itself. On shared memory, commit.h then
 * decides, and an abort that loses is tried again at the next receipt (retry_aborts()). On other
 * links the bulk goes on, and the receiver's answer ends it. */
bool tow_bulk_sender_abort(tow_bulk *bulk)
{
    tow_bulk_peer *state = bulk->owner;
    bool counted = !bulk->kind->revocable && !holds_bytes_back(bulk);
    if (counted && !tow_commit_abort(&state->commits, state->peer->link)) {
        if (state->peer->link->outbound_commits)
            tow_list_append(&state->awaiting_fin, &bulk->waiting);
        return false;
    }
    tow_bulk_say(
        state, (tow_frame){.abort = {TOW_FRAME_ABORT, .id = bulk->by_id.key, .counted = counted}});
    return tow_bulk_resolve(bulk, TOW_BULK_CANCELLED);
}

void tow_bulk_withdraw(tow_bulk *bulk)
{
    if (!tow_bulk_ending(bulk))
        tow_bulk_say(bulk->owner,
                     (tow_frame){.withdraw = {TOW_FRAME_WITHDRAW, .id = bulk->by_id.key,
                                              .even_if_moving = 1}});
}

/* Each bulk goes through tow_bulk_expire() again, since its layer may have sent later messages in
 * the meantime, and must then ask with WITHDRAW. */
static void retry_aborts(tow_bulk_peer *state)
{
    tow_list due;
    tow_list_take(&due, &state->awaiting_fin);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each bulk leaves `due` in turn.
    for (tow_list *entry; (entry = tow_list_pop(&due));)
        tow_bulk_expire(TOW_CONTAINER_OF(entry, tow_bulk, waiting));
}

static void on_cts(tow_bulk *bulk, const tow_frame *frame, const void *descriptor, size_t size)
{
    tow_peer *peer = bulk->owner->peer;
    bulk->state = TOW_BULK_MOVING;
    tow_transfer *transfer = tow_bulk_start_attempt(bulk, frame->cts.transfer);
    uint64_t ahead = account_first_chunk(bulk->owner, frame);
    if (!transfer || tow_gpu_deliver(peer, transfer, descriptor, size))
        return;
    transfer->done = ahead;
    tow_link_deliver(peer->link, transfer, descriptor, size);
}

static void on_abandoned(tow_bulk *bulk)
{
    if (!bulk->kind->paused) {
        tow_bulk_end(bulk, TOW_BULK_REFUSED);
        return;
    }
    bulk->state = TOW_BULK_OFFERED;
    tow_bulk_stop_attempt(bulk);
    tow_list_remove(&bulk->waiting);
    if (bulk->abandoned)
        tow_bulk_cancel(bulk);
    bulk->kind->paused(bulk);
}

/* False if the frame is out of order. */
static bool handle(tow_bulk *bulk, const tow_frame *frame, const void *payload, size_t size)
{
    bool moving = bulk->state == TOW_BULK_MOVING, fin = frame->kind == TOW_FRAME_BULK_FIN;
    if (frame->kind == TOW_FRAME_CTS && !moving)
        on_cts(bulk, frame, payload, size);
    else if (frame->kind == TOW_FRAME_WITHDRAWN && bulk->abandoned)
        tow_bulk_end(bulk, TOW_BULK_CANCELLED);
    else if (fin && frame->fin.result == (moving ? TOW_FIN_RECEIVED : TOW_FIN_DISCARDED) &&
             !(moving && holds_bytes_back(bulk)))
        tow_bulk_end(bulk, TOW_BULK_DONE);
    else if (fin && frame->fin.result == TOW_FIN_ABANDONED && moving)
        on_abandoned(bulk);
    else
        return false;
    return true;
}

void tow_bulk_sender_on_frame(tow_bulk_peer *state, const tow_frame *frame, const void *payload,
                              size_t size)
{
    tow_bulk *bulk = tow_bulk_find(state, frame->bulk.id, false);
    bool receipt = frame->kind == TOW_FRAME_BULK_FIN && frame->fin.result == TOW_FIN_RECEIVED;
    if (receipt)
        tow_commit_on_receipt(&state->commits);
    if (bulk && !handle(bulk, frame, payload, size))
        tow_peer_lose(state->peer, "it answered an offer out of turn");
    else if (receipt)
        retry_aborts(state);
}
