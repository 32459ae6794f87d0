/* The side of a bulk that gets the bytes. */
#include "bulk/gpu/pipeline.h"
#include "bulk/state.h"

TOW_NOINLINE void tow_bulk_pull(tow_peer *peer, tow_bulk *bulk, uint64_t id,
                                const tow_bulk_kind *kind)
{
    tow_bulk_begin(peer, bulk, id, kind, true);
    tow_transfer *transfer =
        tow_peer_state_of(peer) < TOW_PEER_ENDING
            ? tow_bulk_start_attempt(bulk, tow_link_next_transfer_id(peer->link))
            : NULL;
    if (!transfer)
        return;
    tow_buffer_descriptor descriptor;
    if (tow_span_on_gpu(&transfer->span))
        tow_gpu_expect(peer, transfer, &descriptor);
    else
        peer->link->methods->expect(peer->link, transfer, &descriptor);
    bool takes = id != bulk->owner->first_chunk_seen && !tow_span_on_gpu(&bulk->span);
    tow_frame cts = {
        .cts = {TOW_FRAME_CTS, .takes_first_chunk = takes, .id = id, .transfer = transfer->id}};
    tow_peer_signal(peer, &cts, descriptor.pieces, descriptor.count * sizeof *descriptor.pieces);
}

void tow_bulk_receiver_on_first_chunk(tow_bulk_peer *state, uint64_t id, const void *bytes,
                                      size_t size)
{
    tow_bulk *bulk = tow_bulk_find(state, id, true);
    state->first_chunk_seen = id;
    if (!bulk || !bulk->attempt || tow_span_on_gpu(&bulk->span))
        return;
    tow_transfer *transfer = &bulk->attempt->transfer;
    if (size >= transfer->size || transfer->on_gpu_path) {
        tow_peer_lose(state->peer, "it sent data that was not asked for");
        return;
    }
    tow_span_write(&transfer->span, 0, bytes, size);
    tow_link_arrived(state->peer->link, transfer, size);
}

void tow_bulk_discard(tow_peer *peer, uint64_t id)
{
    tow_bulk_say(peer->protocol_states[TOW_BULK_PROTOCOL],
                 (tow_frame){.fin = {TOW_FRAME_BULK_FIN, .id = id, .result = TOW_FIN_DISCARDED}});
}

bool tow_bulk_receiver_abort(tow_bulk *bulk)
{
    tow_bulk_say(bulk->owner, (tow_frame){.fin = {TOW_FRAME_BULK_FIN, .id = bulk->by_id.key,
                                                  .result = TOW_FIN_ABANDONED}});
    return tow_bulk_resolve(bulk, TOW_BULK_CANCELLED);
}

/* A copy may fail because the sender has
 * aborted and freed its buffer, so a failure breaks the link only once no ABORT is on its way. */
static void commit(tow_bulk *bulk)
{
    tow_bulk_peer *state = bulk->owner;
    if (!tow_commit_receipt(&state->commits, state->peer->link)) {
        tow_list_move(&state->awaiting_abort, &bulk->waiting);
    } else if (bulk->fault) {
        tow_link_break(state->peer->link,
                       "a copy from its memory failed (%s): was a buffer freed too soon?",
                       strerror(bulk->fault));
    } else {
        tow_bulk_say(state, (tow_frame){.fin = {TOW_FRAME_BULK_FIN, .id = bulk->by_id.key,
                                                .result = TOW_FIN_RECEIVED}});
        tow_bulk_end(bulk, TOW_BULK_DONE);
    }
}

void tow_bulk_receiver_on_arrived(tow_bulk *bulk, int fault)
{
    bulk->state = TOW_BULK_UNCOMMITTED;
    bulk->fault = (uint8_t)fault;
    commit(bulk);
}

static void retry_commits(tow_bulk_peer *state)
{
    tow_list due;
    tow_list_take(&due, &state->awaiting_abort);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each bulk leaves `due` in turn.
    for (tow_list *entry; (entry = tow_list_pop(&due));)
        commit(TOW_CONTAINER_OF(entry, tow_bulk, waiting));
}

static bool gives_up(tow_bulk *bulk)
{
    return !bulk->kind->withdrawing || bulk->kind->withdrawing(bulk, false);
}

static void on_withdraw(tow_bulk_peer *state, tow_bulk *bulk, const tow_frame *frame)
{
    if (bulk && (!frame->withdraw.even_if_moving || !gives_up(bulk)))
        return;
    tow_bulk_say(state, (tow_frame){.bulk = {TOW_FRAME_WITHDRAWN, .id = frame->bulk.id}});
    if (bulk)
        tow_bulk_end(bulk, TOW_BULK_REFUSED);
}

void tow_bulk_receiver_on_frame(tow_bulk_peer *state, const tow_frame *frame)
{
    tow_bulk *bulk = tow_bulk_find(state, frame->bulk.id, true);
    if (!bulk)
        state->withdrawn(state->peer, frame->bulk.id);
    if (frame->kind == TOW_FRAME_WITHDRAW) {
        on_withdraw(state, bulk, frame);
        return;
    }
    if (frame->abort.counted)
        tow_commit_on_abort(&state->commits);
    if (bulk && bulk->kind->withdrawing)
        bulk->kind->withdrawing(bulk, true);
    if (bulk)
        tow_bulk_end(bulk, TOW_BULK_REFUSED);
    if (frame->abort.counted)
        retry_commits(state);
}
