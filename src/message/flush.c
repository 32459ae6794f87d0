/* A node's flush. It waits for each peer to confirm what was sent to it, or to go, and then reports
 * the oldest loss that the program has not been told of. */
#include "message/send.h"
#include "message/state.h"

typedef struct peer_flush {
    tow_watch watch;
    struct node_flush *owner;
    tow_op *op;
} peer_flush;

typedef struct node_flush {
    tow_op op;
    tow_conn_manager *cm;
    peer_flush *peers;
    size_t count, outstanding;
    uint64_t flags; /* For each peer's flush. */
    bool out_of_memory;
} node_flush;

/* A flush that fails because its peer is lost is reported with the losses. Any other failure means
 * that an earlier send has failed. */
static const tow_op *first_failure(const node_flush *flush)
{
    for (size_t i = 0; i < flush->count; i++) {
        tow_status status = flush->peers[i].op->status;
        if (status != TOW_OK && status != TOW_PEER_LOST)
            return flush->peers[i].op;
    }
    return NULL;
}

static void count_down(node_flush *flush)
{
    if (--flush->outstanding)
        return;
    tow_op *op = &flush->op;
    const tow_op *failed = first_failure(flush);
    if (flush->out_of_memory)
        tow_op_fail(op, TOW_NO_MEMORY, "the flush failed, since memory ran out");
    else if (op->stopping)
        tow_op_stopped(op);
    else if (failed)
        tow_op_fail(op, failed->status, "%s", tow_op_error(failed));
    else
        tow_losses_report(flush->cm, op);
}

static void on_peer_flushed(tow_watch *watch, tow_op *op)
{
    (void)op;
    count_down(TOW_CONTAINER_OF(watch, peer_flush, watch)->owner);
}

static void stop_peers(node_flush *flush)
{
    for (size_t i = 0; i < flush->count; i++)
        tow_op_stop(flush->peers[i].op, TOW_CANCELLED);
}

static void stop(tow_op *op)
{
    node_flush *flush = (node_flush *)op;
    flush->outstanding++;
    stop_peers(flush);
    count_down(flush);
}

static void dispose(tow_op *op)
{
    node_flush *flush = (node_flush *)op;
    for (size_t i = 0; i < flush->count; i++)
        tow_op_unref(flush->peers[i].op);
    free(flush->peers);
    tow_op_drop_peer(op);
}

/* A peer that is closing takes no flush, but its close confirms as much. */
static bool needs_flush(const tow_peer *peer)
{
    return !peer->private_data.hidden &&
           (peer->state == TOW_PEER_OPEN ||
            (peer->closed_here && peer->state < TOW_PEER_ENDING && tow_peer_has_traffic(peer)));
}

static bool add_peer(node_flush *flush, tow_peer *peer)
{
    const tow_op_settings settings = {.timeout = TOW_NEVER, .flags = flush->flags};
    tow_op *op = peer->state == TOW_PEER_OPEN ? tow_send_flush(tow_msg_peer_of(peer), &settings)
                                              : tow_peer_await_departure(peer, &settings);
    if (!op)
        return false;
    peer_flush *one = &flush->peers[flush->count++];
    *one = (peer_flush){.owner = flush, .op = op};
    op->ignored = true;
    flush->outstanding++;
    tow_op_watch(op, &one->watch, on_peer_flushed);
    return true;
}

static bool add_peers(node_flush *flush)
{
    const tow_list *peers = &flush->cm->peers;
    size_t most = 1;
    TOW_LIST_EACH (entry, peers)
        most++;
    flush->peers = calloc(most, sizeof *flush->peers);
    if (!flush->peers)
        return false;
    TOW_LIST_EACH (entry, peers) {
        tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, member);
        if (needs_flush(peer) && !add_peer(flush, peer))
            return false;
    }
    return true;
}

static void start(node_flush *flush, tow_conn_manager *cm, uint64_t flags)
{
    flush->flags = flags & TOW_KEEP;
    flush->cm = cm;
    flush->peers = NULL;
    flush->count = 0;
    flush->outstanding = 1;
    if (cm->closed) {
        tow_op_fail(&flush->op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
        return;
    }
    flush->out_of_memory = !add_peers(flush);
    if (flush->out_of_memory)
        stop_peers(flush);
    count_down(flush);
}

tow_status tow_mailbox_flush(tow_mailbox *mailbox, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "flush", .stop = stop, .dispose = dispose};
    tow_engine *engine = mailbox->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *flush = tow_op_begin(engine, &kind, &settings);
    if (flush)
        start((node_flush *)flush, mailbox->cm, settings.flags);
    return tow_op_leave(engine, flush, op);
}
