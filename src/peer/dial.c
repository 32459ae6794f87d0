/* A connect op: it resolves the target, starts the attempts, retries and completes. */
#include "peer/dial.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"

#define FIRST_PAUSE (10 * TOW_MS)
#define LONGEST_PAUSE (200 * TOW_MS)
#define LONGEST_LOOKUP_PAUSE TOW_SECOND /* A whole job may be asking one name server. */

typedef struct connect_op {
    tow_op op;
    tow_dial *dial;
    bool nobody;
} connect_op;

/* A name server cannot be interrupted, so it is asked on a thread that may outlast the dial. */
typedef struct tow_lookup {
    tow_task task;
    tow_engine *engine;
    tow_dial *dial;
    tow_host_port target;
} tow_lookup;

bool tow_connect_found_nobody(const tow_op *op)
{
    return op->status == TOW_CONNECT_ERROR && ((const connect_op *)op)->nobody;
}

void tow_connect_redirect(tow_op *op, uint64_t key)
{
    ((connect_op *)op)->dial->private_data.key = key;
}

tow_peer *tow_connect_opening_peer(const tow_op *op)
{
    return tow_op_pending(op) ? ((const connect_op *)op)->dial->peer : NULL;
}

/* Frees the dial, and returns its op for the caller to complete. */
static tow_op *release(tow_dial *dial)
{
    tow_op *op = dial->op;
    tow_dial_end_attempts(dial);
    tow_timer_stop(op->engine, &dial->again);
    tow_list_remove(&dial->link);
    if (dial->lookup)
        dial->lookup->dial = NULL;
    if (dial->peer) {
        dial->peer->opened = NULL;
        tow_peer_start_closing(dial->peer, true);
    }
    free(dial);
    return op;
}

static void fail(tow_dial *dial, tow_status status, const char *why)
{
    tow_set_error("cannot connect to %s: %s", dial->name, why);
    tow_op_fail(release(dial), status, "%s", tow_last_error());
}

void tow_dials_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &cm->dials)
        fail(TOW_CONTAINER_OF(entry, tow_dial, link), TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
}

static void stop(tow_op *op)
{
    tow_dial *dial = ((connect_op *)op)->dial;
    const char *why =
        dial->unknown_host ? dial->why
        : dial->lookup     ? "the name server has not answered. Check it, or give an IP address"
        : dial->peer ? "the handshake worked, but no data has passed since. Check that the node is "
                       "not frozen. If the hosts' RDMA ports cannot reach each other, leave rdma "
                       "out of the transports"
        : dial->answered ? "the port is open, but the handshake has stalled. Check that it is a "
                           "towline node, and that it is not frozen"
        : dial->pause    ? "the port is still refused. Start the listener, or allow more time"
                         : "nothing answers. Check the address, and any firewall on the way";
    tow_set_error("after %g s, %s", tow_to_seconds(op->timeout), why);
    fail(dial, op->stopping, op->stopping == TOW_TIMEOUT ? tow_last_error() : "it was cancelled");
}

void tow_dial_note(tow_dial *dial, tow_status status, int weight)
{
    dial->refused |= weight == TOW_REFUSED;
    if (dial->failure && weight <= dial->weight)
        return;
    dial->failure = status;
    dial->weight = weight;
    tow_format(dial->why, sizeof dial->why, "%s", tow_last_error());
}

/* On this host, loopback leads to the node; from another, it leads anywhere but there. */
static void attempt_by_address(tow_dial *dial)
{
    const tow_sockaddrs *sockaddrs = &dial->address.sockaddrs;
    unsigned transports = dial->cm->config->transports;
    uint64_t host;
    tow_status status = tow_host_id(&host);
    if (status != TOW_OK) {
        tow_dial_note(dial, status, TOW_DECISIVE);
        return;
    }
    bool here = dial->address.host == host, tried = false;
    dial->elsewhere = !here;
    for (size_t i = 0; i < sockaddrs->count && !(here && tried); i++) {
        if (!here && tow_sockaddr_is_loopback(&sockaddrs->at[i]))
            continue;
        tow_dial_sockaddr(dial, &sockaddrs->at[i]);
        tried = true;
    }
    if (tried)
        return;
    bool ended = here && (transports & TOW_USE_SHM);
    ((connect_op *)dial->op)->nobody = ended;
    if (ended)
        tow_set_error("its process has ended or closed the node. Get the new node's address");
    else if (!sockaddrs->count)
        tow_set_error("its transports allow shm alone. Allow tcp there, or use shm on one host");
    else
        tow_set_error("it is on another host, and reachable only through loopback. Have it listen "
                      "on another interface, or on none, before it gives its address, and check "
                      "its interfaces option");
    tow_dial_note(dial, TOW_CONNECT_ERROR, TOW_DECISIVE);
}

static void start_lookup(tow_dial *dial);

/* Returns false if it has to wait for a name server first. */
static bool attempt_target(tow_dial *dial)
{
    tow_sockaddrs *sockaddrs = &dial->address.sockaddrs;
    if (dial->target.is_path) {
        tow_dial_path(dial);
        return true;
    }
    if (!sockaddrs->count && tow_host_port_resolve(&dial->target, true, sockaddrs) != TOW_OK)
        return false;
    for (size_t i = 0; i < sockaddrs->count; i++)
        tow_dial_sockaddr(dial, &sockaddrs->at[i]);
    return true;
}

static void attempt(tow_dial *dial)
{
    dial->failure = TOW_OK;
    dial->refused = dial->answered = false;
    bool may_be_local = dial->by_address && (dial->cm->config->transports & TOW_USE_SHM);
    bool is_local = may_be_local && (tow_dial_local_peer(dial) || dial->failure);
    if (!is_local && dial->by_address && !*dial->target.host) {
        attempt_by_address(dial);
    } else if (!is_local && !attempt_target(dial)) {
        start_lookup(dial);
        return;
    }
    tow_dial_progress(dial);
}

static void attempt_again(tow_timer *timer)
{
    attempt(TOW_CONTAINER_OF(timer, tow_dial, again));
}

void tow_dial_progress(tow_dial *dial)
{
    if (!tow_list_empty(&dial->attempts))
        return;
    bool busy = dial->failure == TOW_PENDING;
    if (busy || (dial->retry && dial->refused && dial->weight == TOW_REFUSED)) {
        dial->answered = busy;
        dial->pause = tow_backoff(dial->pause, FIRST_PAUSE, LONGEST_PAUSE);
        tow_timer_start(dial->op->engine, &dial->again, dial->pause, attempt_again);
    } else {
        ((connect_op *)dial->op)->nobody |=
            dial->weight == TOW_WRONG_NODE || (dial->weight == TOW_REFUSED && !dial->answered);
        fail(dial, dial->failure, dial->why);
    }
}

static void on_opened(void *opener, tow_peer *peer)
{
    tow_dial *dial = opener;
    dial->peer = NULL;
    if (peer->state == TOW_PEER_OPEN) {
        dial->op->message.peer = tow_peer_ref(peer);
        tow_op_finish(release(dial), TOW_OK);
        return;
    }
    if (dial->private_data.key) {
        /* Over a network, or after a long silence, the link itself may be what failed. */
        ((connect_op *)dial->op)->nobody =
            tow_link_has(peer->link, TOW_LINK_SAME_HOST) &&
            tow_now() - peer->began_at < dial->cm->config->peer_timeout / 2;
        tow_set_error("it no longer expects this connection, or no data passed (%s)", peer->why);
        fail(dial, TOW_CONNECT_ERROR, tow_last_error());
        return;
    }
    tow_set_error("the handshake worked, but then no data passed: %s", peer->why);
    fail(dial, TOW_CONNECT_ERROR,
         tow_link_has(peer->link, TOW_LINK_SAME_HOST) ? peer->why : tow_last_error());
}

void tow_dial_await_opening(tow_dial *dial, tow_peer *peer)
{
    tow_dial_end_attempts(dial);
    dial->peer = peer;
    peer->opened = on_opened;
    peer->opener = dial;
}

static void *look_up(void *argument)
{
    tow_lookup *lookup = argument;
    tow_engine *engine = lookup->engine;
    tow_sockaddrs sockaddrs;
    tow_status status = tow_host_port_resolve(&lookup->target, false, &sockaddrs);
    tow_engine_lock(engine);
    tow_dial *dial = lookup->dial;
    if (dial)
        dial->lookup = NULL;
    if (dial && status == TOW_OK) {
        dial->unknown_host = false;
        dial->pause = 0;
        dial->address.sockaddrs = sockaddrs;
        attempt(dial);
    } else if (dial && dial->retry && status == TOW_CONNECT_ERROR) {
        /* A service or a container may get its name only once it has started. */
        dial->unknown_host = true;
        tow_dial_note(dial, status, TOW_DECISIVE);
        dial->pause = tow_backoff(dial->pause, FIRST_PAUSE, LONGEST_LOOKUP_PAUSE);
        tow_timer_start(engine, &dial->again, dial->pause, attempt_again);
    } else if (dial) {
        fail(dial, status, tow_last_error());
    }
    free(lookup);
    tow_engine_release(engine);
    tow_engine_unlock(engine);
    return NULL;
}

/* This is a task, so that it can look the name up itself, unlocked, if no thread can be started. */
static void run_lookup(tow_task *task)
{
    tow_run_aside(look_up, TOW_CONTAINER_OF(task, tow_lookup, task));
}

static void start_lookup(tow_dial *dial)
{
    tow_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup) {
        tow_status status = tow_fail_memory();
        fail(dial, status, tow_last_error());
        return;
    }
    *lookup = (tow_lookup){.engine = dial->op->engine, .dial = dial, .target = dial->target};
    dial->lookup = lookup;
    tow_engine_retain(lookup->engine);
    tow_engine_defer(lookup->engine, &lookup->task, run_lookup);
}

static void name_dial(tow_dial *dial)
{
    char target[TOW_HOST_PORT_TEXT];
    tow_host_port_format(&dial->target, target);
    if (dial->by_address)
        tow_format(dial->name, sizeof dial->name, "node %08x%s%s",
                   tow_short_id(dial->address.instance), *dial->target.host ? " at " : "",
                   *dial->target.host ? target : "");
    else
        tow_format(dial->name, sizeof dial->name, "%s", target);
}

static tow_status put_back(tow_op *op)
{
    tow_peer_start_closing(op->message.peer, false);
    return TOW_OK;
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    tow_format(text, capacity, "an answer from %s", ((const connect_op *)op)->dial->name);
}

tow_op *tow_cm_connect(tow_conn_manager *cm, const tow_host_port *target,
                       const tow_address *address, const tow_conn_private_data *private_data,
                       const tow_op_settings *settings)
{
    static const tow_op_kind kind = {"connect", stop, tow_op_drop_peer, put_back, awaits};
    tow_dial *dial = calloc(1, sizeof *dial);
    tow_op *op = dial ? tow_op_begin(cm->engine, &kind, settings) : NULL;
    if (!op) {
        free(dial);
        return NULL;
    }
    ((connect_op *)op)->dial = dial;
    ((connect_op *)op)->nobody = false;
    dial->op = op;
    dial->cm = cm;
    dial->retry = settings->flags & TOW_RETRY;
    dial->by_address = address != NULL;
    if (private_data)
        dial->private_data = *private_data;
    tow_list_init(&dial->attempts);
    tow_list_append(&cm->dials, &dial->link);
    if (address)
        dial->address = *address;
    dial->target = address ? address->advertised : *target;
    name_dial(dial);
    tow_status status = tow_auth_prepare(&cm->auth, cm->config);
    if (cm->closed)
        fail(dial, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    else if (status != TOW_OK)
        fail(dial, status, tow_last_error());
    else
        attempt(dial);
    return op;
}
