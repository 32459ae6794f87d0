/* Connecting by name.
 *
 * Two members share one connection, whichever of them connects (peer/connect_once.h). Its private
 * data names the ids of both, and the member with the lower instance and id has priority.
 *
 * A connect op looks its name up again and again until it has a peer, and so moves on to a member's
 * successor. A connection attempt outlasts the ops that wanted it, since the other member may be
 * using it already. */
#include "discovery/connect.h"

#include "core/progress.h"
#include "discovery/members.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"
#include "peer/connect_once.h"
#include "store/store.h"

#define LONGEST_PAUSE (200 * TOW_MS)
/* After this, a connect op takes a peer that it knows rather than wait for the store. */
#define STORE_TIMEOUT (500 * TOW_MS)
/* How long after two members have connected a withdrawn connect may still arrive. */
#define WITHDRAWN_LIFE (10 * TOW_SECOND)

typedef struct member_conn {
    tow_list link;
    tow_connects *connects;
    uint64_t instance, id;
    tow_connect_once once;
} member_conn;

typedef struct connect_op {
    tow_op op;
    tow_list link;
    tow_connects *connects;
    struct name_lookup *name_lookup;
} connect_op;

typedef struct name_lookup {
    char name[TOW_MEMBER_NAME_MAX + 1];
    uint64_t hash;
    uint64_t lookup_at, pause;
    tow_timer store_timer; /* Runs until the store has answered. */
    connect_op *connect;
    /* Of the member that was last found. */
    uint64_t instance, id, lease;
    uint64_t failing_since;
    char last_error[TOW_TEXT_MAX / 2];
} name_lookup;

static void free_member_conn(member_conn *conn)
{
    tow_connect_once_free(&conn->once);
    tow_list_remove(&conn->link);
    free(conn);
}

static bool is_obsolete(const member_conn *conn, uint64_t now)
{
    const tow_connect_once *once = &conn->once;
    return !once->op && !tow_connect_once_live_peer(once) &&
           (!once->peer || now > once->opened_at + WITHDRAWN_LIFE);
}

/* Finds or makes it, and frees the obsolete ones that it passes. NULL if memory ran out. */
static member_conn *member_conn_to(tow_connects *connects, uint64_t instance, uint64_t id)
{
    uint64_t now = tow_now();
    TOW_LIST_EACH (entry, &connects->member_conns) {
        member_conn *each = TOW_CONTAINER_OF(entry, member_conn, link);
        if (each->instance == instance && each->id == id)
            return each;
        if (is_obsolete(each, now))
            free_member_conn(each);
    }
    member_conn *made = malloc(sizeof *made);
    if (made) {
        *made = (member_conn){.connects = connects, .instance = instance, .id = id};
        tow_list_append(&connects->member_conns, &made->link);
    }
    return made;
}

/* Takes the op off the pending list, and returns it for the caller to end. */
static tow_op *retire(connect_op *connect)
{
    tow_timer_stop(connect->op.engine, &connect->name_lookup->store_timer);
    tow_list_remove(&connect->link);
    return &connect->op;
}

static void succeed(connect_op *connect, tow_peer *peer)
{
    tow_peer_set_label(peer, connect->name_lookup->name);
    connect->op.message.peer = tow_peer_ref(peer);
    tow_op_finish(retire(connect), TOW_OK);
}

static void fail(connect_op *connect, tow_status status, const char *why)
{
    tow_op_fail(retire(connect), status, "cannot connect to the member \"%.100s\": %s",
                connect->name_lookup->name, why);
}

/* A dead member refuses connects until its lease ends, and a live one until it has seen our last
 * connection end. Only a member that refuses for longer than that is out of reach. */
static void note_failure(connect_op *connect, const tow_op *attempt)
{
    name_lookup *lookup = connect->name_lookup;
    uint64_t now = tow_now(), peer_timeout = connect->connects->self->cm->config->peer_timeout;
    uint64_t grace = TOW_MAX(lookup->lease, peer_timeout);
    if (!lookup->failing_since)
        lookup->failing_since = now;
    tow_format(lookup->last_error, sizeof lookup->last_error, "%s", tow_op_error(attempt));
    if (!tow_store_away(attempt->status) || now - lookup->failing_since > grace + grace / 2)
        fail(connect, attempt->status, tow_op_error(attempt));
}

/* Whether the op's last lookup found this member. */
static bool waits_for(const connect_op *connect, const member_conn *conn)
{
    return connect->name_lookup->instance == conn->instance && connect->name_lookup->id == conn->id;
}

static void on_connected(tow_connect_once *once)
{
    const member_conn *conn = TOW_CONTAINER_OF(once, member_conn, once);
    TOW_LIST_EACH (entry, &conn->connects->pending)
        if (waits_for(TOW_CONTAINER_OF(entry, connect_op, link), conn))
            succeed(TOW_CONTAINER_OF(entry, connect_op, link), once->peer);
}

static void on_failed(tow_connect_once *once, const tow_op *attempt)
{
    const member_conn *conn = TOW_CONTAINER_OF(once, member_conn, once);
    TOW_LIST_EACH (entry, &conn->connects->pending)
        if (waits_for(TOW_CONTAINER_OF(entry, connect_op, link), conn))
            note_failure(TOW_CONTAINER_OF(entry, connect_op, link), attempt);
}

static bool start_attempt(member_conn *conn, const tow_address *address)
{
    static const tow_connect_once_events events = {on_connected, on_failed};
    tow_connects *connects = conn->connects;
    tow_conn_private_data private_data = {.key = conn->id, .detail = connects->self->record.id};
    tow_format(private_data.label, sizeof private_data.label, "%s", connects->self->name);
    return tow_connect_once_start(&conn->once, connects->self->cm, address, &private_data, &events);
}

/* Whether the peer is the probe of a process that wants this name, or is this member itself. */
static bool needs_no_member_conn(const tow_connects *connects, const tow_peer *peer)
{
    return peer->private_data.hidden ||
           (peer->instance == connects->self->record.address.instance &&
            peer->private_data.detail == connects->self->record.id);
}

tow_accept_decision tow_connects_admit(tow_connects *connects, const tow_peer *peer)
{
    if (connects->closed)
        return TOW_REJECT;
    if (needs_no_member_conn(connects, peer))
        return TOW_ACCEPT;
    const member_conn *conn = member_conn_to(connects, peer->instance, peer->private_data.detail);
    if (!conn)
        return TOW_REJECT;
    uint64_t instance = connects->self->record.address.instance;
    bool has_priority = instance == conn->instance ? connects->self->record.id < conn->id
                                                   : instance < conn->instance;
    return tow_connect_once_admits(&conn->once, peer, has_priority);
}

void tow_connects_opened(tow_connects *connects, tow_peer *peer)
{
    bool wanted = peer->private_data.hidden;
    if (!needs_no_member_conn(connects, peer)) {
        member_conn *conn = member_conn_to(connects, peer->instance, peer->private_data.detail);
        if (conn)
            tow_connect_once_accept(&conn->once, peer);
        TOW_LIST_EACH (entry, &connects->pending) {
            connect_op *connect = TOW_CONTAINER_OF(entry, connect_op, link);
            if (connect->name_lookup->hash != peer->private_data.detail >> TOW_JOIN_BITS)
                continue;
            succeed(connect, peer);
            wanted = true;
        }
    }
    if (!wanted)
        tow_cm_announce(connects->self->cm, peer);
}

static void on_found(connect_op *connect, const tow_record *record)
{
    name_lookup *lookup = connect->name_lookup;
    if (lookup->instance != record->address.instance || lookup->id != record->id) {
        lookup->instance = record->address.instance;
        lookup->id = record->id;
        lookup->lease = record->lease;
        lookup->failing_since = 0;
        tow_format(lookup->last_error, sizeof lookup->last_error,
                   "it is listed, but does not answer. Check that it is not frozen or cut off");
    }
    member_conn *conn = member_conn_to(connect->connects, lookup->instance, lookup->id);
    if (conn && tow_connect_once_live_peer(&conn->once))
        succeed(connect, conn->once.peer);
    else if (!conn || (!conn->once.op && !start_attempt(conn, &record->address)))
        fail(connect, TOW_NO_MEMORY, "out of memory");
}

static void use_known_peer(tow_timer *timer)
{
    name_lookup *lookup = TOW_CONTAINER_OF(timer, name_lookup, store_timer);
    tow_peer *latest = NULL;
    TOW_LIST_EACH (entry, &lookup->connect->connects->member_conns) {
        const member_conn *each = TOW_CONTAINER_OF(entry, member_conn, link);
        if (each->id >> TOW_JOIN_BITS == lookup->hash && tow_connect_once_live_peer(&each->once))
            latest = each->once.peer;
    }
    if (latest)
        succeed(lookup->connect, latest);
}

static void on_looked_up(connect_op *connect, tow_status status, const tow_record *record)
{
    name_lookup *lookup = connect->name_lookup;
    lookup->pause = tow_backoff(lookup->pause, 2 * TOW_MS, LONGEST_PAUSE);
    lookup->lookup_at = tow_now() + lookup->pause;
    if (status == TOW_OK || status == TOW_NOT_FOUND)
        tow_timer_stop(connect->op.engine, &lookup->store_timer);
    if (status == TOW_OK) {
        on_found(connect, record);
    } else if (status == TOW_NOT_FOUND) {
        lookup->id = 0;
        tow_format(lookup->last_error, sizeof lookup->last_error,
                   "the scope \"%.100s\" has no such member. Check the name, and that both use the "
                   "same store and scope",
                   connect->connects->self->scope);
    } else if (tow_store_away(status) || status == TOW_SYSTEM) {
        tow_format(lookup->last_error, sizeof lookup->last_error, "%s", tow_last_error());
    } else {
        fail(connect, status, tow_last_error());
    }
}

uint64_t tow_connects_step(tow_connects *connects, tow_store *store)
{
    connect_op *first = NULL;
    TOW_LIST_EACH (entry, &connects->pending) {
        connect_op *each = TOW_CONTAINER_OF(entry, connect_op, link);
        if (!first || each->name_lookup->lookup_at < first->name_lookup->lookup_at)
            first = each;
    }
    if (!first || first->name_lookup->lookup_at > tow_now())
        return first ? first->name_lookup->lookup_at : TOW_NEVER;
    tow_bytes bytes;
    tow_record record;
    first->op.references++;
    tow_engine_unlock(connects->self->cm->engine);
    tow_status status =
        tow_record_read(store, connects->self->scope, first->name_lookup->name, &bytes, &record);
    tow_engine_lock(connects->self->cm->engine);
    /* So that a peer which has just died is not given out. */
    if (status == TOW_OK && tow_op_pending(&first->op))
        tow_engine_catch_up(connects->self->cm->engine, NULL);
    if (tow_op_pending(&first->op))
        on_looked_up(first, status, &record);
    free(bytes.data);
    tow_op_unref(&first->op);
    return 0;
}

void tow_connects_close(tow_connects *connects)
{
    connects->closed = true;
    TOW_LIST_EACH (entry, &connects->pending)
        fail(TOW_CONTAINER_OF(entry, connect_op, link), TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    TOW_LIST_EACH (entry, &connects->member_conns)
        free_member_conn(TOW_CONTAINER_OF(entry, member_conn, link));
}

static void stop(tow_op *op)
{
    connect_op *connect = (connect_op *)op;
    char why[TOW_TEXT_MAX];
    tow_format(why, sizeof why, "after %g s, %s", tow_to_seconds(op->timeout),
               connect->name_lookup->last_error);
    fail(connect, op->stopping, op->stopping == TOW_TIMEOUT ? why : "it was cancelled");
}

static void dispose(tow_op *op)
{
    tow_op_drop_peer(op);
    free(((connect_op *)op)->name_lookup);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    const name_lookup *lookup = ((const connect_op *)op)->name_lookup;
    tow_format(text, capacity, "the member \"%.100s\": %s", lookup->name, lookup->last_error);
}

tow_op *tow_connects_begin(tow_connects *connects, const char *name, tow_op_settings settings)
{
    /* It is never put back, since others may have been given the same peer. */
    static const tow_op_kind kind = {
        .name = "connect", .stop = stop, .dispose = dispose, .awaits = awaits};
    if (!settings.has_timeout)
        settings.timeout = TOW_CONNECT_TIMEOUT;
    name_lookup *lookup = malloc(sizeof *lookup);
    tow_op *op = lookup ? tow_op_begin(connects->self->cm->engine, &kind, &settings) : NULL;
    if (!op) {
        free(lookup);
        return NULL;
    }
    connect_op *connect = (connect_op *)op;
    *lookup = (name_lookup){
        .hash = tow_name_hash(name),
        .lookup_at = tow_now(),
        .connect = connect,
        .last_error = "the store has not answered. Check that it runs, or allow more time"};
    stpcpy(lookup->name, name);
    connect->name_lookup = lookup;
    connect->connects = connects;
    tow_list_append(&connects->pending, &connect->link);
    tow_timer_start(connects->self->cm->engine, &lookup->store_timer,
                    TOW_MIN(STORE_TIMEOUT, settings.timeout / 2), use_known_peer);
    if (connects->closed) {
        fail(connect, TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    } else if (settings.timeout) {
        sem_post(connects->wakeup);
    } else {
        use_known_peer(&lookup->store_timer);
        if (tow_op_pending(op))
            fail(connect, TOW_TIMEOUT, "it is not connected yet, and the timeout is 0. Allow time");
    }
    return op;
}

void tow_connects_init(tow_connects *connects, const tow_identity *self, sem_t *wakeup)
{
    *connects = (tow_connects){.self = self, .wakeup = wakeup};
    tow_list_init(&connects->member_conns);
    tow_list_init(&connects->pending);
}
