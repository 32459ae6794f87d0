/* What both sides of a bulk do alike: its life, its attempts, and its place in a peer. */
#include "bulk/gpu/pipeline.h"
#include "bulk/state.h"

/* How long a cancelled bulk may go on. Most finish in that time, which leaves no buffer half full
 * and no receive to be posted again. */
#define CANCEL_GRACE (100 * TOW_MS)

enum { GRACE_DOUBLINGS_MAX = 20 };

static tow_bulk_peer *state_of(const tow_peer *peer)
{
    return peer->protocol_states[TOW_BULK_PROTOCOL];
}

static const void *scope_of(const tow_bulk_peer *state, bool inbound)
{
    return inbound ? state : NULL;
}

tow_bulk *tow_bulk_find(tow_bulk_peer *state, uint64_t id, bool inbound)
{
    tow_keyed *found = tow_index_find(&state->offers_and_pulls, scope_of(state, inbound), id);
    return found ? TOW_CONTAINER_OF(found, tow_bulk, by_id) : NULL;
}

void tow_bulk_begin(tow_peer *peer, tow_bulk *bulk, uint64_t id, const tow_bulk_kind *kind,
                    bool inbound)
{
    TOW_ASSERT_LOCKED(peer->engine);
    TOW_ASSERT(bulk->size && bulk->size <= bulk->span.size);
    tow_bulk_peer *state = state_of(peer);
    if (tow_bulk_find(state, id, inbound))
        tow_link_break(peer->link, "it used the id of a transfer twice");
    bulk->started = bulk->abandoned = false;
    bulk->inbound = inbound;
    bulk->state = inbound ? TOW_BULK_MOVING : TOW_BULK_OFFERED;
    bulk->attempts = bulk->retries = 0;
    bulk->attempt = NULL;
    bulk->kind = kind;
    bulk->owner = state;
    tow_list_init(&bulk->waiting);
    tow_list_append(&state->bulks, &bulk->member);
    tow_index_add(&state->offers_and_pulls, &bulk->by_id, scope_of(state, inbound), id, 0);
}

static void free_attempt(tow_bulk_attempt *attempt)
{
    tow_bulk *bulk = attempt->bulk;
    bulk->attempts--;
    if (bulk->attempt == attempt)
        bulk->attempt = NULL;
    tow_list_remove(&attempt->link);
    tow_span_free(&attempt->transfer.remote);
    free(attempt);
}

static void on_released(tow_transfer *transfer)
{
    tow_bulk_attempt *attempt = (tow_bulk_attempt *)transfer;
    tow_bulk *bulk = attempt->bulk;
    bool arrived = bulk->attempt == attempt;
    int fault = transfer->fault;
    bulk->started |= transfer->started;
    free_attempt(attempt);
    if (arrived)
        tow_bulk_receiver_on_arrived(bulk, fault);
    else if (bulk->state == TOW_BULK_ENDING)
        tow_bulk_end(bulk, bulk->result);
}

tow_transfer *tow_bulk_start_attempt(tow_bulk *bulk, uint64_t transfer_id)
{
    TOW_ASSERT(!bulk->attempt);
    tow_bulk_attempt *attempt = malloc(sizeof *attempt);
    if (!attempt) {
        tow_link_break(bulk->owner->peer->link, TOW_OUT_OF_MEMORY_TEXT);
        return NULL;
    }
    attempt->transfer = (tow_transfer){.id = transfer_id,
                                       .size = bulk->size,
                                       .span = bulk->span,
                                       .released = on_released,
                                       .revocable = bulk->kind->revocable,
                                       .host_only = bulk->kind->host_only};
    if (bulk->kind->gpu_tail)
        attempt->transfer.gpu_tail = bulk->kind->gpu_tail(bulk);
    tow_list_init(&attempt->transfer.link);
    attempt->bulk = bulk;
    tow_list_append(&bulk->owner->attempts, &attempt->link);
    bulk->attempt = attempt;
    bulk->attempts++;
    return &attempt->transfer;
}

void tow_bulk_stop_attempt(tow_bulk *bulk)
{
    tow_bulk_attempt *attempt = bulk->attempt;
    tow_peer *peer = bulk->owner->peer;
    if (!attempt)
        return;
    tow_transfer *transfer = &attempt->transfer;
    bulk->attempt = NULL;
    bulk->started |= transfer->started;
    /* A link that is closing lets go of everything as it reports `closed`. */
    if (tow_peer_state_of(peer) >= TOW_PEER_ENDING)
        return;
    if (transfer->on_gpu_path ? tow_gpu_stop(peer, transfer)
                              : peer->link->methods->stop(peer->link, transfer))
        free_attempt(attempt);
}

bool tow_bulk_resolve(tow_bulk *bulk, tow_bulk_result result)
{
    if (!tow_bulk_ending(bulk))
        tow_index_remove(&bulk->owner->offers_and_pulls, &bulk->by_id);
    bulk->state = TOW_BULK_ENDING;
    bulk->result = (uint8_t)result;
    tow_list_remove(&bulk->waiting);
    tow_bulk_stop_attempt(bulk);
    if (bulk->attempts)
        return false;
    tow_list_remove(&bulk->member);
    return true;
}

void tow_bulk_end(tow_bulk *bulk, tow_bulk_result result)
{
    if (tow_bulk_resolve(bulk, result))
        bulk->kind->ended(bulk, result);
}

bool tow_bulk_moving(const tow_bulk *bulk)
{
    return bulk->state != TOW_BULK_OFFERED;
}

bool tow_bulk_ending(const tow_bulk *bulk)
{
    return bulk->state == TOW_BULK_ENDING;
}

bool tow_bulk_aborted(const tow_bulk *bulk)
{
    return tow_bulk_ending(bulk) && bulk->result == TOW_BULK_CANCELLED;
}

bool tow_bulk_abort(tow_bulk *bulk)
{
    TOW_ASSERT_LOCKED(bulk->owner->peer->engine);
    if (tow_bulk_ending(bulk))
        return false;
    /* Whether the receiver has completed can no longer be learnt. */
    if (tow_peer_state_of(bulk->owner->peer) >= TOW_PEER_ENDING && tow_bulk_moving(bulk))
        return false;
    bulk->abandoned = true;
    tow_list_remove(&bulk->waiting);
    return bulk->inbound ? tow_bulk_receiver_abort(bulk) : tow_bulk_sender_abort(bulk);
}

void tow_bulk_expire(tow_bulk *bulk)
{
    if (bulk->kind->overdue)
        bulk->kind->overdue(bulk);
    else if (tow_bulk_abort(bulk))
        bulk->kind->ended(bulk, TOW_BULK_CANCELLED);
}

static void on_abort_timer(tow_timer *timer)
{
    tow_bulk_peer *state = TOW_CONTAINER_OF(timer, tow_bulk_peer, abort_timer);
    tow_peer *peer = tow_peer_ref(state->peer);
    uint64_t now = tow_now();
    while (!tow_list_empty(&state->cancelled)) {
        tow_bulk *bulk = TOW_CONTAINER_OF(state->cancelled.next, tow_bulk, waiting);
        if (bulk->abort_at > now) {
            tow_timer_start(peer->engine, timer, bulk->abort_at - now, on_abort_timer);
            break;
        }
        tow_list_remove(&bulk->waiting);
        tow_bulk_expire(bulk);
    }
    tow_peer_advance(peer);
    tow_peer_unref(peer);
}

void tow_bulk_cancel(tow_bulk *bulk)
{
    TOW_ASSERT_LOCKED(bulk->owner->peer->engine);
    tow_bulk_peer *state = bulk->owner;
    if (bulk->state > TOW_BULK_MOVING || !tow_list_empty(&bulk->waiting) ||
        tow_peer_state_of(state->peer) >= TOW_PEER_ENDING)
        return;
    bulk->abandoned = true;
    if (bulk->state == TOW_BULK_OFFERED)
        tow_bulk_say(state, (tow_frame){.withdraw = {TOW_FRAME_WITHDRAW, .id = bulk->by_id.key}});
    uint64_t grace = CANCEL_GRACE << TOW_MIN(bulk->retries, GRACE_DOUBLINGS_MAX);
    bulk->abort_at = tow_now() + grace;
    tow_list *before = state->cancelled.prev;
    while (before != &state->cancelled &&
           TOW_CONTAINER_OF(before, tow_bulk, waiting)->abort_at > bulk->abort_at)
        before = before->prev;
    tow_list_append(before->next, &bulk->waiting);
    if (before == &state->cancelled)
        tow_timer_start(state->peer->engine, &state->abort_timer, grace, on_abort_timer);
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    if (frame->kind < TOW_FRAME_WITHDRAW)
        tow_bulk_sender_on_frame(state_of(peer), frame, payload, size);
    else if (frame->kind <= TOW_FRAME_ABORT)
        tow_bulk_receiver_on_frame(state_of(peer), frame);
    else if (frame->kind == TOW_FRAME_FIRST_CHUNK && peer->link->first_chunk)
        tow_bulk_receiver_on_first_chunk(state_of(peer), frame->bulk.id, payload, size);
    else
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
}

/* An `ended` may end other bulks, so the list is taken apart one bulk at a time. */
static void on_change(tow_peer *peer)
{
    tow_bulk_peer *state = state_of(peer);
    if (peer->state < TOW_PEER_ENDING)
        return;
    tow_timer_stop(peer->engine, &state->abort_timer);
    if (peer->state == TOW_PEER_GONE)
        TOW_LIST_EACH (entry, &state->attempts)
            free_attempt(TOW_CONTAINER_OF(entry, tow_bulk_attempt, link));
    tow_list unseen;
    tow_list_take(&unseen, &state->bulks);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each bulk leaves `unseen` in turn.
    for (tow_list *entry; (entry = tow_list_pop(&unseen));) {
        tow_bulk *bulk = TOW_CONTAINER_OF(entry, tow_bulk, member);
        tow_list_append(&state->bulks, entry);
        tow_bulk_end(bulk, tow_bulk_ending(bulk) ? bulk->result : TOW_BULK_LOST);
    }
}

static bool quiet(const tow_peer *peer)
{
    const tow_bulk_peer *state = state_of(peer);
    return tow_list_empty(&state->attempts) && tow_list_empty(&state->awaiting_abort);
}

/* The state itself lies within the peer's allocation. */
static void free_state(void *state)
{
    tow_index_free(&((tow_bulk_peer *)state)->offers_and_pulls);
}

void tow_bulk_peer_init(tow_bulk_peer *state, tow_peer *peer,
                        void (*withdrawn)(tow_peer *peer, uint64_t id))
{
    state->peer = peer;
    state->withdrawn = withdrawn;
    tow_index_init(&state->offers_and_pulls);
    tow_list *lists[] = {&state->bulks, &state->attempts, &state->cancelled, &state->awaiting_fin,
                         &state->awaiting_abort};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    peer->protocol_states[TOW_BULK_PROTOCOL] = state;
}

const tow_protocol *tow_bulk_protocol(void)
{
    static const tow_protocol protocol = {
        .frame = on_frame, .changed = on_change, .quiet = quiet, .free_peer = free_state};
    return &protocol;
}
