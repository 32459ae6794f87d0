/* Connecting by name.
 *
 * A tie is what two members share: one peer, or a call that may become it. A call names the
 * callee's id and the caller's, and the callee alone decides. It turns the call away if the two
 * have a live peer, or if its own call is under way and it is the senior of the two. So of two
 * calls that cross, exactly one gets through. The other never does, even once that peer has closed:
 * its caller withdraws it, and if it is past its handshake, the callee knows it by its age.
 *
 * A connect looks its name up again and again until it has a peer, and so moves on to a member's
 * successor. A call outlasts the connects that wanted it, since the callee may be using it. */
#include "discovery/directory.h"

#include "core/progress.h"

#define DEFAULT_TIMEOUT (30 * TOW_SECOND)
#define LONGEST_PAUSE (200 * TOW_MS)
/* After this, a connect goes by what it knows rather than wait for the store. */
#define STORE_TIMEOUT (500 * TOW_MS)
/* How long after two members met a call that was overtaken may still turn up. */
#define MEMORY (10 * TOW_SECOND)

typedef struct member_conn {
    tow_list link;
    tow_directory *directory;
    uint64_t instance, id;
    tow_peer *peer;
    uint64_t met_at; /* When `peer` opened. */
    tow_op *call;
    tow_watch watch;
    tow_timer called;
} member_conn;

typedef struct connect_op {
    tow_op op;
    tow_list link;
    tow_directory *directory;
    struct name_lookup *name_lookup;
} connect_op;

typedef struct name_lookup {
    char name[TOW_MEMBER_NAME_MAX + 1];
    uint64_t hash;
    uint64_t asked_at, lookup_at, pause;
    tow_timer impatience; /* Runs until the store has answered. */
    connect_op *connect;
    /* Of the member that was last found. */
    uint64_t instance, id, lease;
    uint64_t failing_since;
    char hindrance[TOW_TEXT_MAX / 2];
} name_lookup;

static bool is_live(const tow_peer *peer)
{
    return peer && peer->state == TOW_PEER_OPEN;
}

static void drop_call(member_conn *with)
{
    tow_timer_stop(with->directory->engine, &with->called);
    if (!with->call)
        return;
    tow_list_remove(&with->watch.link);
    tow_op_stop(with->call, TOW_CANCELLED);
    tow_op_unref(with->call);
    with->call = NULL;
}

static void untie(member_conn *old)
{
    drop_call(old);
    if (old->peer)
        tow_peer_unref(old->peer);
    tow_list_remove(&old->link);
    free(old);
}

/* Makes it if need be, or returns NULL. Forgets on its way those that have come to nothing. */
static member_conn *member_conn_to(tow_directory *directory, uint64_t instance, uint64_t id)
{
    uint64_t now = tow_now();
    TOW_LIST_EACH (entry, &directory->member_conns) {
        member_conn *each = TOW_CONTAINER_OF(entry, member_conn, link);
        if (each->instance == instance && each->id == id)
            return each;
        if (!each->call && !is_live(each->peer) && (!each->peer || now > each->met_at + MEMORY))
            untie(each);
    }
    member_conn *made = malloc(sizeof *made);
    if (made) {
        *made = (member_conn){.directory = directory, .instance = instance, .id = id};
        tow_list_append(&directory->member_conns, &made->link);
    }
    return made;
}

static void hold(member_conn *with, tow_peer *peer)
{
    if (with->peer)
        tow_peer_unref(with->peer);
    with->peer = tow_peer_ref(peer);
    with->met_at = tow_now();
}

/* Returns the op, for the caller to end. */
static tow_op *wind_up(connect_op *connect)
{
    tow_timer_stop(connect->op.engine, &connect->name_lookup->impatience);
    tow_list_remove(&connect->link);
    return &connect->op;
}

static void succeed(connect_op *connect, tow_peer *peer)
{
    connect->op.message.peer = tow_peer_ref(peer);
    tow_op_finish(wind_up(connect), TOW_OK);
}

static void fail(connect_op *connect, tow_status status, const char *why)
{
    tow_op_fail(wind_up(connect), status, "cannot connect to the member \"%.100s\": %s",
                connect->name_lookup->name, why);
}

/* A dead member refuses calls until its lease ends, and a live one until it has seen our last
 * connection go. Only a member that does so for longer cannot be reached. */
static void note_failure(connect_op *connect, const tow_op *call)
{
    name_lookup *asked = connect->name_lookup;
    uint64_t now = tow_now(), peer_timeout = connect->directory->cm->config->peer_timeout;
    uint64_t excused = TOW_MAX(asked->lease, peer_timeout);
    if (!asked->failing_since)
        asked->failing_since = now;
    tow_format(asked->hindrance, sizeof asked->hindrance, "%s", tow_op_error(call));
    if (!tow_store_away(call->status) || now - asked->failing_since > excused + excused / 2)
        fail(connect, call->status, tow_op_error(call));
}

static void on_called(tow_timer *timer)
{
    member_conn *with = TOW_CONTAINER_OF(timer, member_conn, called);
    tow_op *call = with->call;
    with->call = NULL;
    TOW_LIST_EACH (entry, &with->directory->connects) {
        connect_op *connect = TOW_CONTAINER_OF(entry, connect_op, link);
        if (connect->name_lookup->instance != with->instance ||
            connect->name_lookup->id != with->id)
            continue;
        if (call->status != TOW_OK)
            note_failure(connect, call);
        else if (connect->name_lookup->asked_at < with->met_at || is_live(with->peer))
            succeed(connect, with->peer);
    }
    tow_op_unref(call);
}

static void on_call_ended(tow_watch *watch, tow_op *call)
{
    member_conn *with = TOW_CONTAINER_OF(watch, member_conn, watch);
    if (call->status == TOW_OK)
        hold(with, call->message.peer);
    tow_timer_start(call->engine, &with->called, 0, on_called);
}

static void on_overtaken(tow_timer *timer)
{
    drop_call(TOW_CONTAINER_OF(timer, member_conn, called));
}

/* A link cannot be closed from inside another's frame, so the call is dropped a moment later.
 * Should it get as far as saying its purpose before then, it names a member that cannot exist. */
static void withdraw_call(member_conn *with)
{
    tow_connect_redirect(with->call, TOW_NOBODY);
    tow_timer_start(with->directory->engine, &with->called, 0, on_overtaken);
}

static bool start_call(member_conn *with, const tow_address *address)
{
    tow_directory *directory = with->directory;
    tow_conn_private_data private_data = {.key = with->id, .detail = directory->own.id};
    with->call = tow_cm_connect(directory->cm, NULL, address, &private_data,
                                &(tow_op_settings){.timeout = TOW_NEVER});
    if (with->call)
        tow_op_watch(with->call, &with->watch, on_call_ended);
    return with->call;
}

/* Whether it is a would-be successor that asks if we live, or this member itself. */
static bool needs_no_member_conn(const tow_directory *directory, const tow_peer *peer)
{
    return peer->private_data.hidden || (peer->instance == directory->own.address.instance &&
                                         peer->private_data.detail == directory->own.id);
}

bool tow_member_conns_admit(tow_acceptor *acceptor, const tow_peer *peer)
{
    tow_directory *directory = TOW_CONTAINER_OF(acceptor, tow_directory, acceptor);
    if (directory->state >= TOW_LEAVING)
        return false;
    if (needs_no_member_conn(directory, peer))
        return true;
    const member_conn *with = member_conn_to(directory, peer->instance, peer->private_data.detail);
    if (!with || is_live(with->peer) || peer->began_at < with->met_at)
        return false;
    uint64_t instance = directory->own.address.instance;
    bool senior =
        instance == with->instance ? directory->own.id < with->id : instance < with->instance;
    return !(senior && with->call && tow_op_pending(with->call));
}

void tow_member_conns_opened(tow_acceptor *acceptor, tow_peer *peer)
{
    tow_directory *directory = TOW_CONTAINER_OF(acceptor, tow_directory, acceptor);
    bool wanted = peer->private_data.hidden;
    if (!needs_no_member_conn(directory, peer)) {
        member_conn *with = member_conn_to(directory, peer->instance, peer->private_data.detail);
        if (with)
            hold(with, peer);
        if (with && with->call && tow_op_pending(with->call))
            withdraw_call(with);
        TOW_LIST_EACH (entry, &directory->connects) {
            connect_op *connect = TOW_CONTAINER_OF(entry, connect_op, link);
            if (connect->name_lookup->hash != peer->private_data.detail >> TOW_JOIN_BITS)
                continue;
            succeed(connect, peer);
            wanted = true;
        }
    }
    if (!wanted)
        tow_cm_announce(directory->cm, peer);
}

static void on_found(connect_op *connect, const tow_record *record)
{
    name_lookup *asked = connect->name_lookup;
    if (asked->instance != record->address.instance || asked->id != record->id) {
        asked->instance = record->address.instance;
        asked->id = record->id;
        asked->lease = record->lease;
        asked->failing_since = 0;
        tow_format(asked->hindrance, sizeof asked->hindrance,
                   "it is listed, but does not answer. Check that it is not frozen or cut off");
    }
    member_conn *with = member_conn_to(connect->directory, asked->instance, asked->id);
    if (with && is_live(with->peer))
        succeed(connect, with->peer);
    else if (!with || (!with->call && !start_call(with, &record->address)))
        fail(connect, TOW_NO_MEMORY, "out of memory");
}

static void go_by_memory(tow_timer *timer)
{
    name_lookup *asked = TOW_CONTAINER_OF(timer, name_lookup, impatience);
    tow_peer *latest = NULL;
    TOW_LIST_EACH (entry, &asked->connect->directory->member_conns) {
        const member_conn *each = TOW_CONTAINER_OF(entry, member_conn, link);
        if (each->id >> TOW_JOIN_BITS == asked->hash && is_live(each->peer))
            latest = each->peer;
    }
    if (latest)
        succeed(asked->connect, latest);
}

static void on_looked_up(connect_op *connect, tow_status status, const tow_record *record)
{
    name_lookup *asked = connect->name_lookup;
    asked->pause = TOW_MIN(asked->pause + asked->pause / 2 + 2 * TOW_MS, LONGEST_PAUSE);
    asked->lookup_at = tow_now() + asked->pause;
    if (status == TOW_OK || status == TOW_NOT_FOUND)
        tow_timer_stop(connect->op.engine, &asked->impatience);
    if (status == TOW_OK) {
        on_found(connect, record);
    } else if (status == TOW_NOT_FOUND) {
        asked->id = 0;
        tow_format(asked->hindrance, sizeof asked->hindrance,
                   "the scope \"%.100s\" has no such member. Check the name, and that both use the "
                   "same store and scope",
                   connect->directory->scope);
    } else if (tow_store_away(status) || status == TOW_SYSTEM) {
        tow_format(asked->hindrance, sizeof asked->hindrance, "%s", tow_last_error());
    } else {
        fail(connect, status, tow_last_error());
    }
}

uint64_t tow_connects_step(tow_directory *directory)
{
    connect_op *first = NULL;
    TOW_LIST_EACH (entry, &directory->connects) {
        connect_op *each = TOW_CONTAINER_OF(entry, connect_op, link);
        if (!first || each->name_lookup->lookup_at < first->name_lookup->lookup_at)
            first = each;
    }
    if (!first || first->name_lookup->lookup_at > tow_now())
        return first ? first->name_lookup->lookup_at : TOW_NEVER;
    tow_bytes bytes;
    tow_record record;
    first->op.references++;
    tow_engine_unlock(directory->engine);
    tow_status status = tow_record_read(directory->store, directory->scope,
                                        first->name_lookup->name, &bytes, &record);
    tow_engine_lock(directory->engine);
    /* So that a peer which has just died is not given out. */
    if (status == TOW_OK && tow_op_pending(&first->op))
        tow_engine_catch_up(directory->engine, NULL);
    if (tow_op_pending(&first->op))
        on_looked_up(first, status, &record);
    free(bytes.data);
    tow_op_unref(&first->op);
    return 0;
}

void tow_connects_close(tow_directory *directory)
{
    TOW_LIST_EACH (entry, &directory->connects)
        fail(TOW_CONTAINER_OF(entry, connect_op, link), TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    TOW_LIST_EACH (entry, &directory->member_conns)
        untie(TOW_CONTAINER_OF(entry, member_conn, link));
}

static void stop(tow_op *op)
{
    connect_op *connect = (connect_op *)op;
    char why[TOW_TEXT_MAX];
    tow_format(why, sizeof why, "after %g s, %s", tow_to_seconds(op->timeout),
               connect->name_lookup->hindrance);
    fail(connect, op->stopping, op->stopping == TOW_TIMEOUT ? why : "it was cancelled");
}

static void dispose(tow_op *op)
{
    tow_op_drop_peer(op);
    free(((connect_op *)op)->name_lookup);
}

static tow_op *begin(tow_directory *directory, const char *name, tow_op_settings settings)
{
    /* It is never put back, since others may have been given the same peer. */
    static const tow_op_kind kind = {.name = "connect", .stop = stop, .dispose = dispose};
    if (!settings.has_timeout)
        settings.timeout = DEFAULT_TIMEOUT;
    name_lookup *asked = malloc(sizeof *asked);
    tow_op *op = asked ? tow_op_begin(directory->engine, &kind, &settings) : NULL;
    if (!op) {
        free(asked);
        return NULL;
    }
    connect_op *connect = (connect_op *)op;
    *asked = (name_lookup){
        .hash = tow_name_hash(name),
        .asked_at = tow_now(),
        .lookup_at = tow_now(),
        .connect = connect,
        .hindrance = "the store has not answered. Check that it runs, or allow more time"};
    stpcpy(asked->name, name);
    connect->name_lookup = asked;
    connect->directory = directory;
    tow_list_append(&directory->connects, &connect->link);
    tow_timer_start(directory->engine, &asked->impatience,
                    TOW_MIN(STORE_TIMEOUT, settings.timeout / 2), go_by_memory);
    if (directory->state != TOW_JOINED) {
        fail(connect, TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    } else if (settings.timeout) {
        sem_post(&directory->news);
    } else {
        go_by_memory(&asked->impatience);
        if (tow_op_pending(op))
            fail(connect, TOW_TIMEOUT, "it is not connected yet, and the timeout is 0. Allow time");
    }
    return op;
}

tow_status tow_directory_connect(tow_directory *directory, const char *name,
                                 const tow_op_options *options, tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_member_name_check("name", name);
    if (status == TOW_OK)
        status = tow_op_enter(directory->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    return tow_op_leave(directory->engine, begin(directory, name, settings), op);
}
