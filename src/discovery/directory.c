/* Joining and leaving a directory. */
#include "discovery/directory.h"

#include <unistd.h>

#define DEFAULT_LEASE (10 * TOW_SECOND)
/* How long a closing node waits to free the name. Destroying a node may take a second in all. */
#define CLOSING_NODE_TIMEOUT (600 * TOW_MS)

static void free_directory(tow_directory *directory)
{
    sem_destroy(&directory->news);
    free(directory->own.topology.data);
    free(directory->record.data);
    free(directory);
}

void tow_directory_unref(tow_directory *directory)
{
    if (--directory->references)
        return;
    tow_engine_release(directory->engine);
    free_directory(directory);
}

void tow_directory_left(tow_directory *directory)
{
    tow_conn_manager *cm = directory->cm;
    if (directory->state == TOW_LEFT)
        return;
    directory->state = TOW_LEFT;
    tow_timer_stop(directory->engine, &directory->leaving);
    tow_list_remove(&directory->acceptor.link);
    for (tow_op *op; (op = tow_listed_pop(&directory->closers));)
        tow_op_finish(op, TOW_OK);
    cm->memberships--;
    tow_cm_progress(cm);
}

static void on_leaving_deadline(tow_timer *timer)
{
    tow_directory_left(TOW_CONTAINER_OF(timer, tow_directory, leaving));
}

static void start_leaving(tow_directory *directory, uint64_t timeout)
{
    directory->state = TOW_LEAVING;
    tow_connects_close(directory);
    tow_directory_watches_close(directory);
    tow_timer_start(directory->engine, &directory->leaving, timeout, on_leaving_deadline);
    sem_post(&directory->news);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    start_leaving(TOW_CONTAINER_OF(acceptor, tow_directory, acceptor), CLOSING_NODE_TIMEOUT);
}

static void make_name(tow_directory *directory, unsigned number)
{
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    tow_format(directory->name, sizeof directory->name, "%s-%d-%012llx", host, getpid(),
               (unsigned long long)((directory->own.address.instance ^ number) << 16 >> 16));
}

static tow_status make_record(tow_directory *directory, const tow_join_options *options)
{
    static _Atomic uint16_t joins;
    tow_record *own = &directory->own;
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
        status = tow_cm_address(directory->cm, &address, &size);
    if (status == TOW_OK)
        status = tow_address_decode(address, size, &own->address);
    if (status == TOW_OK)
        status = tow_topology_describe("/sys", directory->cm->config, &own->topology);
    if (status != TOW_OK)
        return status;
    uint16_t number = joins++;
    stpcpy(directory->scope, scope);
    if (options->name)
        stpcpy(directory->name, options->name);
    else
        make_name(directory, number);
    own->id = tow_name_hash(directory->name) << TOW_JOIN_BITS | number;
    own->transports = directory->cm->config->transports;
    tow_record whole = *own;
    whole.metadata = options->metadata;
    return tow_record_encode(&whole, &directory->record);
}

/* This runs before the record is written, so that a member which reads the record can connect. */
static tow_status open_acceptor(tow_directory *directory)
{
    tow_conn_manager *cm = directory->cm;
    tow_engine_lock(directory->engine);
    bool closed = cm->closed;
    if (!closed) {
        directory->acceptor = (tow_acceptor){.key = directory->own.id,
                                             .admits = tow_member_conns_admit,
                                             .opened = tow_member_conns_opened,
                                             .closed = on_node_closed};
        tow_list_append(&cm->acceptors, &directory->acceptor.link);
        cm->memberships++;
        tow_engine_retain(directory->engine);
    }
    tow_engine_unlock(directory->engine);
    return closed ? tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT) : TOW_OK;
}

static tow_status start_lease_thread(tow_directory *directory)
{
    pthread_t thread;
    tow_engine_lock(directory->engine);
    tow_status status = directory->state == TOW_JOINING
                            ? tow_thread_start(tow_lease_thread_run, directory, &thread)
                            : tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    if (status == TOW_OK) {
        pthread_detach(thread);
        tow_store_retain(directory->store);
        directory->references++;
        directory->state = TOW_JOINED;
    }
    tow_engine_unlock(directory->engine);
    return status;
}

static tow_status claim_name(tow_directory *directory)
{
    tow_status status = tow_lease_claim(directory);
    if (status != TOW_OK)
        return status;
    status = start_lease_thread(directory);
    if (status != TOW_OK) {
        char why[TOW_TEXT_MAX];
        tow_format(why, sizeof why, "%s", tow_last_error());
        tow_lease_release(directory);
        tow_set_error("%s", why);
    }
    return status;
}

static tow_status join(tow_conn_manager *cm, tow_store *store, const tow_join_options *options,
                       tow_directory **directory)
{
    tow_directory *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_directory){cm->engine, cm, store, .references = 1};
    tow_list *lists[] = {&made->member_conns, &made->connects, &made->watches, &made->closers};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    sem_init(&made->news, 0, 0);
    tow_status status = make_record(made, options);
    if (status == TOW_OK)
        status = open_acceptor(made);
    if (status != TOW_OK) {
        free_directory(made);
        return status;
    }
    status = claim_name(made);
    if (status == TOW_OK) {
        *directory = made;
        return TOW_OK;
    }
    tow_engine *engine = cm->engine;
    tow_engine_lock(engine);
    tow_connects_close(made);
    tow_directory_left(made);
    tow_directory_unref(made);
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
    tow_store_options access = {sizeof access, config->token, tow_to_seconds(config->peer_timeout),
                                config->ucx_fallback, config->allow_anyone ? 1 : -1};
    tow_status status = tow_store_open(options->url, &access, &store);
    if (status == TOW_OK)
        status = join(cm, store, options, directory);
    tow_store_release(store);
    return status;
}

const char *tow_directory_name(const tow_directory *directory)
{
    return directory->name;
}

tow_status tow_directory_store(tow_directory *directory, tow_store **store)
{
    tow_status status = tow_engine_enter(directory->engine);
    if (status != TOW_OK)
        return status;
    if (directory->state == TOW_JOINED)
        *store = tow_store_retain(directory->store);
    else
        status = tow_fail(TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    tow_engine_unlock(directory->engine);
    return status;
}

tow_status tow_directory_update(tow_directory *directory, tow_bytes metadata)
{
    tow_record whole = directory->own;
    tow_bytes record;
    tow_store *store;
    whole.metadata = metadata;
    tow_status status = tow_directory_store(directory, &store);
    if (status != TOW_OK)
        return status;
    status = tow_record_encode(&whole, &record);
    if (status == TOW_OK) {
        tow_engine_lock(directory->engine);
        free(directory->record.data);
        directory->record = record;
        tow_engine_unlock(directory->engine);
        status = tow_lease_renew(directory, store, &(bool){false});
    }
    tow_store_release(store);
    return status;
}

tow_status tow_directory_close(tow_directory *directory, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "close", .stop = tow_listed_stop};
    tow_engine *engine = directory->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    if (directory->state == TOW_LEFT)
        return tow_op_leave(engine, &tow_op_done, op);
    tow_op *started = tow_op_begin(engine, &kind, &settings);
    if (started)
        tow_listed_add(&directory->closers, started);
    if (started && directory->state == TOW_JOINED)
        start_leaving(directory, TOW_LEAVING_TIMEOUT);
    return tow_op_leave(engine, started, op);
}

void tow_directory_release(tow_directory *directory)
{
    if (!directory || tow_engine_inherited(directory->engine))
        return;
    tow_engine *engine = directory->engine;
    tow_engine_lock(engine);
    tow_directory_unref(directory);
    tow_engine_unlock(engine);
}
