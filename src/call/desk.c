/* Joins calls to peers. */
#include "call/state.h"

static void each_index(tow_call_exchange *exchange, void (*apply)(tow_index *))
{
    apply(&exchange->names);
    apply(&exchange->lanes);
    apply(&exchange->calls);
    apply(&exchange->requests);
}

tow_call_exchange *tow_call_exchange_of(tow_roster *roster)
{
    tow_call_exchange *exchange = roster->desk_states[TOW_CALL_DESK];
    if (exchange)
        return exchange;
    exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return NULL;
    exchange->roster = roster;
    tow_list_init(&exchange->served);
    each_index(exchange, tow_index_init);
    return roster->desk_states[TOW_CALL_DESK] = exchange;
}

tow_trunk *tow_trunk_of(tow_peer *peer)
{
    tow_trunk *trunk = peer->desk_states[TOW_CALL_DESK];
    if (trunk)
        return trunk;
    tow_call_exchange *exchange = tow_call_exchange_of(peer->roster);
    trunk = exchange ? calloc(1, sizeof *trunk) : NULL;
    if (!trunk)
        return NULL;
    trunk->peer = peer;
    trunk->exchange = exchange;
    tow_list *lists[] = {&trunk->calls, &trunk->waiting, &trunk->requests, &trunk->replies};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    return peer->desk_states[TOW_CALL_DESK] = trunk;
}

tow_status tow_name_key(const char *name, uint64_t *key)
{
    size_t size = name ? strnlen(name, TOW_CALL_NAME_MAX + 1) : 0;
    if (!size || size > TOW_CALL_NAME_MAX)
        return tow_fail(TOW_INVALID, "a call's name has from 1 to %d bytes", TOW_CALL_NAME_MAX);
    *key = tow_hash(name, size);
    return TOW_OK;
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_trunk *trunk = tow_trunk_of(peer);
    if (!trunk)
        tow_peer_lose(peer, "memory ran out on this side");
    else if (frame->kind < TOW_FRAME_REQUEST_CLAIM)
        tow_callee_on_frame(trunk, frame, payload, size);
    else
        tow_caller_on_frame(trunk, frame, payload, size);
}

static void on_room(tow_peer *peer)
{
    tow_callee_pump(peer->desk_states[TOW_CALL_DESK]);
    tow_caller_pump(peer->desk_states[TOW_CALL_DESK]);
}

static void on_moved(tow_peer *peer, tow_transfer *transfer)
{
    (void)peer;
    tow_parcel *parcel = TOW_OWNER(transfer, tow_parcel, transfer);
    parcel->moved(parcel);
}

static void on_change(tow_peer *peer)
{
    tow_callee_on_change(peer->desk_states[TOW_CALL_DESK]);
    tow_caller_on_change(peer->desk_states[TOW_CALL_DESK]);
}

static bool drained(const tow_peer *peer)
{
    const tow_trunk *trunk = peer->desk_states[TOW_CALL_DESK];
    return tow_list_empty(&trunk->replies);
}

static bool quiet(const tow_peer *peer)
{
    const tow_trunk *trunk = peer->desk_states[TOW_CALL_DESK];
    return !trunk->parcels;
}

static void on_close(tow_roster *roster)
{
    tow_names_close(roster->desk_states[TOW_CALL_DESK]);
    tow_block_drop_spare(roster->desk_states[TOW_CALL_DESK]);
}

static void free_exchange(tow_roster *roster)
{
    each_index(roster->desk_states[TOW_CALL_DESK], tow_index_free);
    free(roster->desk_states[TOW_CALL_DESK]);
}

const tow_desk *tow_call_desk(void)
{
    static const tow_desk desk = {.frame = on_frame,
                                  .room = on_room,
                                  .moved = on_moved,
                                  .changed = on_change,
                                  .drained = drained,
                                  .quiet = quiet,
                                  .close = on_close,
                                  .free = free_exchange};
    return &desk;
}
