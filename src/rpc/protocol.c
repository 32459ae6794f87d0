/* Joins calls to peers. */
#include "peer/conn_manager.h"
#include "rpc/block.h"
#include "rpc/callee.h"
#include "rpc/caller.h"
#include "rpc/names.h"
#include "rpc/state.h"

static void each_index(tow_rpc_node *rpc_node, void (*apply)(tow_index *))
{
    apply(&rpc_node->names);
    apply(&rpc_node->call_queues);
    apply(&rpc_node->calls);
    apply(&rpc_node->requests);
}

tow_rpc_node *tow_rpc_node_of(tow_conn_manager *cm)
{
    tow_rpc_node *rpc_node = cm->protocol_states[TOW_RPC_PROTOCOL];
    if (rpc_node)
        return rpc_node;
    rpc_node = calloc(1, sizeof *rpc_node);
    if (!rpc_node)
        return NULL;
    rpc_node->cm = cm;
    tow_list_init(&rpc_node->served);
    each_index(rpc_node, tow_index_init);
    return cm->protocol_states[TOW_RPC_PROTOCOL] = rpc_node;
}

tow_rpc_peer *tow_rpc_peer_of(tow_peer *peer)
{
    tow_rpc_peer *rpc_peer = peer->protocol_states[TOW_RPC_PROTOCOL];
    if (rpc_peer)
        return rpc_peer;
    tow_rpc_node *rpc_node = tow_rpc_node_of(peer->cm);
    rpc_peer = rpc_node ? calloc(1, sizeof *rpc_peer) : NULL;
    if (!rpc_peer)
        return NULL;
    rpc_peer->peer = peer;
    rpc_peer->rpc_node = rpc_node;
    tow_list *lists[] = {&rpc_peer->caller.calls, &rpc_peer->caller.waiting,
                         &rpc_peer->callee.requests, &rpc_peer->callee.replies};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    return peer->protocol_states[TOW_RPC_PROTOCOL] = rpc_peer;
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
    tow_rpc_peer *rpc_peer = tow_rpc_peer_of(peer);
    if (!rpc_peer)
        tow_peer_lose(peer, TOW_OUT_OF_MEMORY_TEXT);
    else if (frame->kind < TOW_FRAME_REPLY)
        tow_callee_on_frame(rpc_peer, frame, payload, size);
    else
        tow_caller_on_frame(rpc_peer, frame, payload, size);
}

static void on_room(tow_peer *peer)
{
    tow_callee_pump(peer->protocol_states[TOW_RPC_PROTOCOL]);
    tow_caller_pump(peer->protocol_states[TOW_RPC_PROTOCOL]);
}

static void on_change(tow_peer *peer)
{
    tow_callee_on_change(peer->protocol_states[TOW_RPC_PROTOCOL]);
    tow_caller_on_change(peer->protocol_states[TOW_RPC_PROTOCOL]);
}

static bool drained(const tow_peer *peer)
{
    const tow_rpc_peer *rpc_peer = peer->protocol_states[TOW_RPC_PROTOCOL];
    return tow_list_empty(&rpc_peer->callee.replies);
}

static bool quiet(const tow_peer *peer)
{
    const tow_rpc_peer *rpc_peer = peer->protocol_states[TOW_RPC_PROTOCOL];
    return !rpc_peer->callee.offered_replies;
}

static void on_close(tow_conn_manager *cm)
{
    tow_names_close(cm->protocol_states[TOW_RPC_PROTOCOL]);
    tow_block_drop_spare(cm->protocol_states[TOW_RPC_PROTOCOL]);
}

static void free_rpc_node(tow_conn_manager *cm)
{
    each_index(cm->protocol_states[TOW_RPC_PROTOCOL], tow_index_free);
    free(cm->protocol_states[TOW_RPC_PROTOCOL]);
}

const tow_protocol *tow_rpc_protocol(void)
{
    static const tow_protocol protocol = {.frame = on_frame,
                                          .room = on_room,
                                          .changed = on_change,
                                          .drained = drained,
                                          .quiet = quiet,
                                          .close = on_close,
                                          .free = free_rpc_node,
                                          .free_peer = free};
    return &protocol;
}
