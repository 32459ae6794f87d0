#include "peer/connect_once.h"

#include "core/assert.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"

/* No acceptor has this key. */
#define WITHDRAWN_KEY UINT64_C(1)

enum { BEATS_PER_TIMEOUT = 4 };

static void set_peer(tow_connect_once *once, tow_peer *peer)
{
    TOW_ASSERT(!tow_connect_once_live_peer(once));
    if (once->peer)
        tow_peer_unref(once->peer);
    once->peer = tow_peer_ref(peer);
    once->opened_at = tow_now();
}

/* Returns the connect with its reference. */
static tow_op *take_op(tow_connect_once *once)
{
    tow_op *op = once->op;
    once->op = NULL;
    tow_list_remove(&once->watch.link);
    tow_timer_stop(op->engine, &once->timer);
    return op;
}

static void report_failure(tow_timer *timer)
{
    tow_connect_once *once = TOW_CONTAINER_OF(timer, tow_connect_once, timer);
    tow_op *op = take_op(once);
    once->events->failed(once, op);
    tow_op_unref(op);
}

/* A failure is reported from a timer, since the connect may fail within its own start. */
static void on_ended(tow_watch *watch, tow_op *op)
{
    tow_connect_once *once = TOW_CONTAINER_OF(watch, tow_connect_once, watch);
    if (op->status != TOW_OK) {
        tow_timer_start(op->engine, &once->timer, 0, report_failure);
        return;
    }
    set_peer(once, op->message.peer);
    tow_op_unref(take_op(once));
    once->events->connected(once);
}

/* Like a peer's silence, the timeout is counted in beats and not by the clock, so that a process
 * that was itself stopped does not blame the other side. */
static void on_beat(tow_timer *timer)
{
    tow_connect_once *once = TOW_CONTAINER_OF(timer, tow_connect_once, timer);
    tow_op *op = once->op;
    if (once->beats++ < BEATS_PER_TIMEOUT)
        tow_timer_start(op->engine, timer, op->timeout / BEATS_PER_TIMEOUT, on_beat);
    else
        tow_op_stop(op, TOW_TIMEOUT);
}

bool tow_connect_once_start(tow_connect_once *once, tow_conn_manager *cm,
                            const tow_address *address, const tow_conn_private_data *private_data,
                            const tow_connect_once_events *events)
{
    TOW_ASSERT(!once->op);
    once->op =
        tow_cm_connect(cm, NULL, address, private_data, &(tow_op_settings){.timeout = TOW_NEVER});
    if (!once->op)
        return false;
    once->op->timeout = cm->config->peer_timeout;
    once->events = events;
    once->beats = 0;
    on_beat(&once->timer);
    tow_op_watch(once->op, &once->watch, on_ended);
    return true;
}

tow_accept_decision tow_connect_once_admits(const tow_connect_once *once, const tow_peer *peer,
                                            bool has_priority)
{
    if (tow_connect_once_live_peer(once) || peer->began_at < once->opened_at)
        return TOW_REJECT;
    return has_priority && once->op && tow_op_pending(once->op) ? TOW_DEFER : TOW_ACCEPT;
}

static void cancel_withdrawn(tow_timer *timer)
{
    tow_connect_once_cancel(TOW_CONTAINER_OF(timer, tow_connect_once, timer));
}

/* A link cannot be closed from inside another's frame, so a timer cancels the connect. */
void tow_connect_once_accept(tow_connect_once *once, tow_peer *peer)
{
    set_peer(once, peer);
    if (!once->op)
        return;
    tow_list_remove(&once->watch.link);
    if (tow_op_pending(once->op))
        tow_connect_redirect(once->op, WITHDRAWN_KEY);
    tow_timer_start(peer->engine, &once->timer, 0, cancel_withdrawn);
}

void tow_connect_once_cancel(tow_connect_once *once)
{
    if (!once->op)
        return;
    tow_op *op = take_op(once);
    tow_op_stop(op, TOW_CANCELLED);
    if (op->status == TOW_OK)
        tow_peer_start_closing(op->message.peer, false);
    tow_op_unref(op);
}

void tow_connect_once_free(tow_connect_once *once)
{
    tow_connect_once_cancel(once);
    if (once->peer)
        tow_peer_unref(once->peer);
}
