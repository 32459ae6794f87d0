/* Joining and leaving a directory. */
#include "discovery/directory.h"

#include "discovery/lease_thread.h"
#include "discovery/topology.h"
#include "peer/conn_manager.h"
#include "store/store.h"

#include <unistd.h>

#define DEFAULT_LEASE (10 * TOW_SECOND)
/* How long a closing node waits to free the name. Destroying a node may take a second in all. */
#define CLOSING_NODE_TIMEOUT (600 * TOW_MS)

typedef enum membership {
    JOINING,
    JOINED,
    LEAVING, /* The lease thread is freeing the name, and a close waits for that. */
    LEFT,
} membership;

struct tow_directory {
    tow_engine *engine;
    size_t references; /* The program's, and the lease thread's. */
    membership state;
    tow_identity self;
    tow_lease lease;
    tow_connects connects;
    tow_watches watches;
    tow_lease_thread thread;
    sem_t wakeup; /* For that thread. */
    tow_acceptor acceptor;
    tow_list closers; /* Ops that wait for LEFT. */
    tow_timer leaving;
};

static void free_directory(tow_directory *directory)
{
    sem_destroy(&directory->wakeup);
    free(directory->self.record.topology.data);
    tow_lease_free(&directory->lease);
    free(directory);
}

static void unref(tow_directory *directory)
{
    if (--directory->references)
        return;
    tow_engine_release(directory->engine);
    free_directory(directory);
}

static void finish_leaving(tow_directory *directory)
{
    tow_conn_manager *cm = directory->self.cm;
    if (directory->state == LEFT)
        return;
    directory->state = LEFT;
    tow_timer_stop(directory->engine, &directory->leaving);
    tow_list_remove(&directory->acceptor.link);
    for (tow_op *op; (op = tow_listed_pop(&directory->closers));)
        tow_op_finish(op, TOW_OK);
    cm->close_holds--;
    tow_cm_progress(cm);
}

static void on_leaving_deadline(tow_timer *timer)
{
    finish_leaving(TOW_CONTAINER_OF(timer, tow_directory, leaving));
}

static void start_leaving(tow_directory *directory, uint64_t timeout)
{
    directory->state = LEAVING;
    tow_lease_stop(&directory->lease);
    tow_connects_close(&directory->connects);
    tow_watches_close(&directory->watches);
    tow_timer_start(directory->engine, &directory->leaving, timeout, on_leaving_deadline);
    tow_lease_thread_stop(&directory->thread);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    start_leaving(TOW_CONTAINER_OF(acceptor, tow_directory, acceptor), CLOSING_NODE_TIMEOUT);
}

static void make_name(tow_identity *self, unsigned number)
{
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    tow_format(self->name, sizeof self->name, "%s-%d-%012llx", host, getpid(),
               (unsigned long long)((self->record.address.instance ^ number) << 16 >> 16));
}

static tow_status make_identity(tow_identity *self, const tow_join_options *options)
{
    static _Atomic uint16_t joins;
    tow_record *own = &self->record;
    const char *scope = options->scope ? options->scope : "default";
    own->lease = options->lease == 0 ? DEFAULT_LEASE : tow_from_seconds(options->lease);
    if (own->lease < TOW_LEASE_MIN || own->lease > TOW_LEASE_MAX)
        return tow_fail(TOW_INVALID, "the lease is %g: give %g to %g seconds", options->lease,
                        tow_to_seconds(TOW_LEASE_MIN), tow_to_seconds(TOW_LEASE_MAX));
    const void *address;
    size_t size;
    tow_status status = tow_member_name_check("scope", scope);
    if (status == TOW_OK && options->name)
        status = tow_member_name_check("name", options->name);
    if (status == TOW_OK)
        status = tow_cm_address(self->cm, &address, &size);
    if (status == TOW_OK)
        status = tow_address_decode(address, size, &own->address);
    if (status == TOW_OK)
        status = tow_topology_describe("/sys", self->cm->config, &own->topology);
    if (status != TOW_OK)
        return status;
    uint16_t number = joins++;
    stpcpy(self->scope, scope);
    if (options->name)
        stpcpy(self->name, options->name);
    else
        make_name(self, number);
    own->id = tow_name_hash(self->name) << TOW_JOIN_BITS | number;
    own->transports = self->cm->config->transports;
    return TOW_OK;
}

static tow_accept_decision admits(tow_acceptor *acceptor, const tow_peer *peer)
{
    return tow_connects_admit(&TOW_CONTAINER_OF(acceptor, tow_directory, acceptor)->connects, peer);
}

static void on_opened(tow_acceptor *acceptor, tow_peer *peer)
{
    tow_connects_opened(&TOW_CONTAINER_OF(acceptor, tow_directory, acceptor)->connects, peer);
}

/* This runs before the record is written, so that a member which reads the record can connect. */
static tow_status open_acceptor(tow_directory *directory)
{
    tow_conn_manager *cm = directory->self.cm;
    tow_engine_lock(directory->engine);
    bool closed = cm->closed;
    if (!closed) {
        directory->acceptor = (tow_acceptor){.key = directory->self.record.id,
                                             .admits = admits,
                                             .opened = on_opened,
                                             .closed = on_node_closed};
        tow_list_append(&cm->acceptors, &directory->acceptor.link);
        cm->close_holds++;
        tow_engine_retain(directory->engine);
    }
    tow_engine_unlock(directory->engine);
    return closed ? tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT) : TOW_OK;
}

static void on_thread_ended(tow_lease_thread *thread)
{
    tow_directory *directory = TOW_CONTAINER_OF(thread, tow_directory, thread);
    finish_leaving(directory);
    unref(directory);
}

static tow_status start_lease_thread(tow_directory *directory, tow_store *store)
{
    tow_engine_lock(directory->engine);
    tow_status status = directory->state == JOINING
                            ? tow_lease_thread_start(&directory->thread, store)
                            : tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    if (status == TOW_OK) {
        directory->references++;
        directory->state = JOINED;
    }
    tow_engine_unlock(directory->engine);
    return status;
}

static tow_status claim_name(tow_directory *directory, tow_store *store)
{
    tow_status status = tow_lease_claim(&directory->lease, store);
    if (status != TOW_OK)
        return status;
    status = start_lease_thread(directory, store);
    if (status != TOW_OK) {
        char why[TOW_TEXT_MAX];
        tow_format(why, sizeof why, "%s", tow_last_error());
        tow_lease_release(&directory->lease, store);
        tow_set_error("%s", why);
    }
    return status;
}

static void init_directory(tow_directory *directory, tow_conn_manager *cm)
{
    *directory = (tow_directory){cm->engine, .references = 1, .self.cm = cm};
    sem_init(&directory->wakeup, 0, 0);
    tow_list_init(&directory->closers);
    tow_connects_init(&directory->connects, &directory->self, &directory->wakeup);
    tow_watches_init(&directory->watches, &directory->self, &directory->wakeup);
    directory->thread = (tow_lease_thread){.engine = cm->engine,
                                           .wakeup = &directory->wakeup,
                                           .lease = &directory->lease,
                                           .connects = &directory->connects,
                                           .watches = &directory->watches,
                                           .ended = on_thread_ended};
}

static tow_status join(tow_conn_manager *cm, tow_store *store, const tow_join_options *options,
                       tow_directory **directory)
{
    tow_directory *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    init_directory(made, cm);
    tow_status status = make_identity(&made->self, options);
    if (status == TOW_OK)
        status = tow_lease_init(&made->lease, &made->self, options->metadata);
    if (status == TOW_OK)
        status = open_acceptor(made);
    if (status != TOW_OK) {
        free_directory(made);
        return status;
    }
    status = claim_name(made, store);
    if (status == TOW_OK) {
        *directory = made;
        return TOW_OK;
    }
    tow_engine *engine = cm->engine;
    tow_engine_lock(engine);
    tow_connects_close(&made->connects);
    finish_leaving(made);
    unref(made);
    tow_engine_unlock(engine);
    return status;
}

tow_status tow_directory_join(tow_conn_manager *cm, tow_store *store,
                              const tow_join_options *options, tow_directory **directory)
{
    static const tow_join_options defaults = TOW_JOIN_OPTIONS_INIT;
    if (!options)
        options = &defaults;
    if (options->size < sizeof *options)
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_JOIN_OPTIONS_INIT");
    if (store)
        return join(cm, store, options, directory);
    const tow_config *config = cm->config;
    tow_store_options access = {sizeof access,
                                config->token,
                                tow_to_seconds(config->peer_timeout),
                                config->ucx_fallback,
                                config->allow_anyone ? 1 : -1,
                                config->encrypt ? 1 : -1};
    tow_status status = tow_store_open(options->url, &access, &store);
    if (status == TOW_OK)
        status = join(cm, store, options, directory);
    tow_store_release(store);
    return status;
}

const char *tow_directory_name(const tow_directory *directory)
{
    return directory->self.name;
}

tow_status tow_directory_store(tow_directory *directory, tow_store **store)
{
    tow_status status = tow_engine_enter(directory->engine);
    if (status != TOW_OK)
        return status;
    if (directory->state == JOINED)
        *store = tow_lease_thread_store(&directory->thread);
    else
        status = tow_fail(TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    tow_engine_unlock(directory->engine);
    return status;
}

tow_status tow_directory_update(tow_directory *directory, tow_bytes metadata)
{
    tow_store *store = NULL;
    tow_status status = tow_directory_store(directory, &store);
    if (status == TOW_OK)
        status = tow_lease_update(&directory->lease, store, metadata);
    tow_store_release(store);
    return status;
}

tow_status tow_directory_members(tow_directory *directory, tow_member ***members)
{
    tow_store *store = NULL;
    tow_status status = tow_directory_store(directory, &store);
    if (status == TOW_OK)
        status = tow_store_members(store, directory->self.scope, members);
    tow_store_release(store);
    return status;
}

static tow_status add_watch(tow_directory *directory, bool updates, tow_changes **changes)
{
    tow_store *store = NULL;
    tow_status status = tow_directory_store(directory, &store);
    if (status == TOW_OK)
        status = tow_watches_add(&directory->watches, store, updates, changes);
    tow_store_release(store);
    return status;
}

tow_status tow_directory_changes(tow_directory *directory, tow_changes **changes)
{
    return add_watch(directory, false, changes);
}

tow_status tow_directory_changes_with_updates(tow_directory *directory, tow_changes **changes)
{
    return add_watch(directory, true, changes);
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
    return tow_op_leave(directory->engine, tow_connects_begin(&directory->connects, name, settings),
                        op);
}

tow_status tow_directory_close(tow_directory *directory, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "close", .stop = tow_listed_stop};
    tow_engine *engine = directory->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    if (directory->state == LEFT)
        return tow_op_leave(engine, &tow_op_done, op);
    tow_op *started = tow_op_begin(engine, &kind, &settings);
    if (started)
        tow_listed_add(&directory->closers, started);
    if (started && directory->state == JOINED)
        start_leaving(directory, TOW_LEAVING_TIMEOUT);
    return tow_op_leave(engine, started, op);
}

void tow_directory_release(tow_directory *directory)
{
    if (!directory || tow_engine_inherited(directory->engine))
        return;
    tow_engine *engine = directory->engine;
    tow_engine_lock(engine);
    unref(directory);
    tow_engine_unlock(engine);
}
