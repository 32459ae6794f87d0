/* A peer as the program sees it: its facts, its references, and the ops that wait for it to go. */
#include "peer/peer.h"
#include "peer/listener.h"

typedef struct close_waiter {
    tow_listed_op listed;
    tow_peer *peer;
    bool reports_loss; /* It is a close, and not an abort. */
} close_waiter;

void tow_peer_fail(tow_peer *peer, tow_op *op)
{
    const char *name = peer->peer_info.name, *what = op->kind->name;
    if (peer->error == TOW_PEER_LOST)
        tow_loss_tell(peer, op);
    if (peer->error == TOW_PEER_LOST)
        tow_op_fail(op, TOW_PEER_LOST, "the %s failed, since the peer %s is lost: %s", what, name,
                    peer->why);
    else if (peer->error == TOW_PEER_CLOSED)
        tow_op_fail(op, TOW_PEER_CLOSED,
                    "the %s failed, since the peer %s has closed the connection. Connect again to "
                    "go on",
                    what, name);
    else
        tow_op_fail(op, TOW_CLOSED,
                    "the %s failed, since the connection to %s was closed on this side. Wait for "
                    "ops before closing their peer or node",
                    what, name);
}

static void complete(tow_peer *peer, tow_op *op)
{
    if (((close_waiter *)op)->reports_loss && (peer->loss.unacknowledged || peer->loss.interrupted))
        tow_loss_fail(peer, op);
    else
        tow_op_finish(op, TOW_OK);
}

void tow_peer_end_close_waiters(tow_peer *peer)
{
    for (tow_op *op; (op = tow_listed_pop(&peer->close_waiters));)
        complete(peer, op);
}

static void dispose(tow_op *op)
{
    tow_peer_unref(((close_waiter *)op)->peer);
}

static tow_op *await_departure(tow_peer *peer, const tow_op_kind *kind,
                               const tow_op_settings *settings, bool reports_loss)
{
    tow_op *op = tow_op_begin(peer->engine, kind, settings);
    if (!op)
        return NULL;
    op->peer_info = &peer->peer_info;
    ((close_waiter *)op)->peer = tow_peer_ref(peer);
    ((close_waiter *)op)->reports_loss = reports_loss;
    if (peer->state == TOW_PEER_GONE)
        complete(peer, op);
    else
        tow_listed_add(&peer->close_waiters, op);
    return op;
}

tow_op *tow_peer_await_departure(tow_peer *peer, const tow_op_settings *settings)
{
    static const tow_op_kind kind = {.name = "closed", .stop = tow_listed_stop, .dispose = dispose};
    return await_departure(peer, &kind, settings, false);
}

tow_status tow_peer_close(tow_peer *peer, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "close", .stop = tow_listed_stop, .dispose = dispose};
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    bool abort = settings.flags & TOW_ABORT;
    bool given_up = abort || peer->loss.aborted || peer->close_status == TOW_CLOSED;
    tow_op *started = await_departure(peer, &kind, &settings, !given_up);
    if (started) {
        peer->loss.aborted |= abort;
        if (abort)
            tow_loss_dismiss(peer);
        peer->keeps_messages = settings.flags & TOW_KEEP;
        tow_peer_start_closing(peer, abort);
    }
    return tow_op_leave(peer->engine, started, op);
}

tow_status tow_peer_closed(tow_peer *peer, const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(peer->engine, tow_peer_await_departure(peer, &settings), op);
}

bool tow_peer_alive(const tow_peer *peer)
{
    return peer->state == TOW_PEER_OPEN && !tow_engine_inherited(peer->engine);
}

bool tow_peer_trusted(const tow_peer *peer)
{
    return peer->trusted;
}

bool tow_peer_encrypted(const tow_peer *peer)
{
    return peer->encrypted;
}

tow_status tow_peer_check_trust(tow_peer *peer, tow_op **op)
{
    static const tow_op_kind kind = {.name = "check"};
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, NULL, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *check = peer->trusted ? &tow_op_done : tow_op_begin(peer->engine, &kind, &settings);
    if (check && !peer->trusted)
        tow_op_fail(check, TOW_AUTH_ERROR,
                    "the peer %s is not trusted to run code here: it has proved no token, and is "
                    "not the same user connected by shared memory. Give both nodes the same token",
                    peer->peer_info.name);
    return tow_op_leave(peer->engine, check, op);
}

const char *tow_peer_name(const tow_peer *peer)
{
    return peer->name;
}

void tow_peer_set_label(tow_peer *peer, const char *label)
{
    int length = (int)strnlen(label, TOW_LABEL_MAX - 1);
    while (length && (label[length] & 0xc0) == 0x80) /* It is cut between two characters. */
        length--;
    tow_format(peer->peer_info.name, sizeof peer->peer_info.name, "%.*s (%s)", length, label,
               peer->name);
}

const char *tow_peer_local_address(const tow_peer *peer)
{
    return *peer->local_address ? peer->local_address : NULL;
}

const char *tow_peer_remote_address(const tow_peer *peer)
{
    return *peer->remote_address ? peer->remote_address : NULL;
}

tow_listener *tow_peer_listener(const tow_peer *peer)
{
    return peer->listener;
}

size_t tow_peer_transports(const tow_peer *peer, const tow_transport **transports)
{
    *transports = peer->transports;
    return peer->transport_count;
}

double tow_peer_estimate(const tow_peer *peer, uint64_t size)
{
    return peer->latency + (double)size / peer->bandwidth;
}

void tow_peer_set_context(tow_peer *peer, void *context)
{
    peer->context = context;
}

void *tow_peer_context(const tow_peer *peer)
{
    return peer->context;
}

void tow_peer_free(tow_peer *peer)
{
    TOW_ASSERT(peer->state == TOW_PEER_GONE && tow_list_empty(&peer->close_waiters));
    if (peer->listener)
        tow_listener_unref(peer->listener);
    tow_protocols_free_peer(peer);
    tow_engine_release(peer->engine);
    free(peer);
}

void tow_op_drop_peer(tow_op *op)
{
    if (op->message.peer)
        tow_peer_unref(op->message.peer);
}

tow_peer *tow_peer_retain(tow_peer *peer)
{
    if (tow_engine_inherited(peer->engine))
        return peer;
    tow_engine_lock(peer->engine);
    tow_peer_ref(peer);
    tow_engine_unlock(peer->engine);
    return peer;
}

void tow_peer_release(tow_peer *peer)
{
    if (!peer || tow_engine_inherited(peer->engine))
        return;
    tow_engine *engine = peer->engine;
    tow_engine_lock(engine);
    tow_peer_unref(peer);
    tow_engine_unlock(engine);
}
