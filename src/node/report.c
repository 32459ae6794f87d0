/* What a node says of itself: its peers, its counters and its pending ops. */
#include "node/node.h"

static size_t list_peers(tow_node *node, tow_peer **peers, size_t capacity)
{
    size_t count = 0;
    TOW_LIST_EACH (entry, &node->cm.peers) {
        tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, member);
        if (peer->state != TOW_PEER_OPEN || peer->private_data.hidden)
            continue;
        if (count < capacity)
            peers[count] = tow_peer_ref(peer);
        count++;
    }
    return count;
}

size_t tow_node_peers(tow_node *node, tow_peer **peers, size_t capacity)
{
    if (tow_engine_enter(&node->engine) != TOW_OK)
        return 0;
    size_t count = list_peers(node, peers, capacity);
    tow_engine_unlock(&node->engine);
    return count;
}

static size_t list_pending(const tow_node *node, tow_pending *pending, size_t capacity)
{
    size_t count = 0;
    TOW_LIST_EACH (entry, &node->engine.ops) {
        const tow_op *op = TOW_CONTAINER_OF(entry, tow_op, link);
        if (count++ >= capacity)
            continue;
        *pending = (tow_pending){op->kind->name, "", op->tag, op->mask, op->size, tow_op_age(op)};
        if (op->peer_info)
            tow_format(pending->peer, sizeof pending->peer, "%s", op->peer_info->name);
        pending++;
    }
    return count;
}

size_t tow_node_pending(tow_node *node, tow_pending *pending, size_t capacity)
{
    if (tow_engine_enter(&node->engine) != TOW_OK)
        return 0;
    size_t count = list_pending(node, pending, capacity);
    tow_engine_unlock(&node->engine);
    return count;
}

size_t tow_node_count(tow_node *node, tow_counter counters[TOW_NODE_COUNTERS_MAX])
{
    const tow_conn_manager *cm = &node->cm;
    const tow_counter own[] = {
        {"peers", list_peers(node, NULL, 0)},
        {"unaccepted_peers", cm->unaccepted_count},
        {"peers_lost", cm->peers_lost},
        {"handshakes", cm->listening.pending_conn_count},
        {"refused_handshakes", cm->refused_handshakes},
        {"pending_ops", list_pending(node, NULL, 0)},
        {"regions", node->regions.count},
        {"region_bytes_read", node->regions.bytes_read},
        {"region_bytes_written", node->regions.bytes_written},
        {"region_bytes_served", node->regions.bytes_served},
        {"one_sided_bytes", node->regions.one_sided_bytes},
        {"call_bytes_sent", cm->moved.call_bytes_sent},
        {"call_bytes_received", cm->moved.call_bytes_received},
        {"collective_bytes", cm->moved.collective_bytes},
        {"gpu_staged_bytes", node->gpu.staged_bytes},
        {"gpu_ipc_bytes", node->gpu.ipc_bytes},
        {"gpu_direct_bytes", node->gpu.direct_bytes},
    };
    _Static_assert(TOW_COUNT(own) + TOW_MSG_COUNTERS <= TOW_NODE_COUNTERS_MAX, "they fit");
    tow_mailbox_count(&node->mailbox, mempcpy(counters, own, sizeof own));
    return TOW_COUNT(own) + TOW_MSG_COUNTERS;
}

size_t tow_node_stats(tow_node *node, tow_counter *counters, size_t capacity)
{
    tow_counter all[TOW_NODE_COUNTERS_MAX];
    if (tow_engine_enter(&node->engine) != TOW_OK)
        return 0;
    size_t count = tow_node_count(node, all);
    tow_engine_unlock(&node->engine);
    for (size_t i = 0; i < TOW_MIN(capacity, count); i++)
        counters[i] = all[i];
    return count;
}
