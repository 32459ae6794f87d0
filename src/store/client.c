/* A store that another process serves. Each request, or batch of requests, is one call.
 *
 * All threads share one connection, which the next call replaces once it has ended. Every call has
 * a tag of its own, so that a large value holds up no other call.
 *
 * A call has no deadline. The store's timeout is the node's peer_timeout instead, so that it limits
 * how long the server may be silent, and a large value takes as long as the link needs. */
#include "peer/conn_manager.h"
#include "peer/peer.h"
#include "store/store.h"
#include "store/wire.h"

#include <pthread.h>
#include <towline/call.h>
#include <towline/peer.h>

typedef struct client {
    tow_store store;
    tow_node *node;
    uint64_t timeout;
    _Atomic uint64_t next_tag;
    pthread_mutex_t mutex; /* Guards `peer`. */
    tow_peer *peer;
    char url[272];
} client;

static tow_op_options until(uint64_t deadline, uint64_t flags)
{
    uint64_t now = tow_now();
    double seconds = tow_to_seconds(deadline > now ? deadline - now : 0);
    return (tow_op_options){sizeof(tow_op_options), seconds, flags, 0};
}

/* Returns a reference to the connection if it is alive, and otherwise NULL. If it is not alive,
 * `replacement` takes its place, unless that is NULL. */
static tow_peer *live_peer(client *self, tow_peer *replacement)
{
    tow_message stray;
    pthread_mutex_lock(&self->mutex);
    /* The probe polls the link, so that a server which has just gone is seen to have gone. */
    if (self->peer && tow_peer_probe(self->peer, 0, TOW_ANY_TAG, 0, &stray))
        tow_peer_release(stray.peer);
    if (!self->peer || !tow_peer_alive(self->peer)) {
        tow_peer_release(self->peer);
        self->peer = replacement ? tow_peer_retain(replacement) : NULL;
    }
    tow_peer *peer = self->peer ? tow_peer_retain(self->peer) : NULL;
    pthread_mutex_unlock(&self->mutex);
    return peer;
}

/* If another thread has connected meanwhile, this gives its connection and closes the new one. */
static tow_status connect_once(client *self, uint64_t deadline, tow_peer **peer)
{
    tow_op *op;
    tow_op_options options = until(deadline, TOW_RETRY);
    tow_status status = tow_node_connect(self->node, self->url + strlen("tcp://"), &options, &op);
    if (status != TOW_OK)
        return status;
    status = tow_store_await(op);
    tow_op_cancel(op);
    tow_op_wait(op);
    tow_peer *made = tow_op_peer(op);
    *peer = status == TOW_OK ? live_peer(self, made) : NULL;
    if (made && made != *peer)
        tow_op_put_back(op);
    tow_op_release(op);
    return status;
}

/* A server that is going away breaks handshakes off, so every such failure is worth another try. */
static tow_status connect_by(client *self, uint64_t deadline, tow_peer **peer)
{
    char why[TOW_TEXT_MAX] = "";
    for (uint64_t pause = 0; !(*peer = live_peer(self, NULL));) {
        tow_status status = connect_once(self, deadline, peer);
        if (!tow_store_away(status))
            return status;
        if (status != TOW_TIMEOUT || !*why)
            tow_format(why, sizeof why, "%s", tow_last_error());
        status = tow_store_pause(&pause, deadline);
        if (status != TOW_OK)
            return status;
        if (tow_now() >= deadline)
            return tow_fail(TOW_CONNECT_ERROR,
                            "no store answers at %s (`towline serve` runs one): %s", self->url,
                            why);
    }
    return TOW_OK;
}

/* Waits until `call` no longer uses its buffer. A frozen server would hold on to a large request
 * until it is lost, so the connection is dropped if a cancel does not end the call soon. */
static void abandon(tow_peer *peer, tow_op *call)
{
    tow_op *closing;
    tow_op_options aborting = TOW_OP_OPTIONS_INIT;
    aborting.flags = TOW_ABORT;
    tow_op_cancel(call);
    if (tow_op_wait_for(call, tow_to_seconds(5 * TOW_STORE_SLICE)) == TOW_PENDING &&
        tow_peer_close(peer, &aborting, &closing) == TOW_OK)
        tow_op_release(closing);
    tow_op_wait(call);
    tow_op_release(call);
}

/* Gives the op that holds the reply. Fails with TOW_TIMEOUT if the server has fallen silent, and
 * with TOW_PEER_LOST if the connection has ended in any other way. */
static tow_status call_once(client *self, tow_peer *peer, tow_bytes message, tow_op **call)
{
    tow_buffer buffer = tow_host_buffer(message.data, message.size);
    tow_status status =
        tow_peer_call(peer, TOW_STORE_CALL, self->next_tag++, &buffer, 1, NULL, call);
    if (status != TOW_OK)
        return status;
    status = tow_store_await(*call);
    if (status == TOW_OK)
        return status;
    bool closed = tow_op_status(*call) == TOW_CLOSED; /* As by another thread's abandon(). */
    abandon(peer, *call);
    if (status == TOW_PEER_LOST && tow_peer_fell_silent(peer))
        return TOW_TIMEOUT;
    return closed || status == TOW_PEER_CLOSED ? TOW_PEER_LOST : status;
}

static tow_status explain(const client *self, tow_store_opcode opcode, tow_status status)
{
    const char *doubt =
        tow_store_opcode_reads(opcode) ? "" : ", so the change may or may not have been made";
    switch (status) {
    case TOW_TIMEOUT:
        return tow_fail(status,
                        "the store at %s has been silent for %g s%s. Check that it is not frozen "
                        "or cut off",
                        self->url, tow_to_seconds(self->timeout), doubt);
    case TOW_PEER_LOST:
        return tow_fail(status, "the store at %s went away before it answered%s", self->url, doubt);
    case TOW_NOT_FOUND:
        return tow_fail(TOW_MISMATCH,
                        "the node at %s serves no store. Check the port, or run `towline serve`",
                        self->url);
    case TOW_REMOTE_ERROR:
        return tow_fail(TOW_NO_MEMORY, "the store at %s had no memory for its answer%s", self->url,
                        doubt);
    default:
        return status;
    }
}

/* Makes the call, and repeats it on a new connection where that is harmless. */
static tow_status call_store(client *self, tow_store_opcode opcode, tow_bytes message,
                             tow_op **call)
{
    uint64_t deadline = tow_now() + self->timeout;
    for (tow_status last = TOW_OK;;) {
        tow_peer *peer;
        tow_status status = connect_by(self, deadline, &peer);
        if (status != TOW_OK)
            return status == TOW_CONNECT_ERROR && last == TOW_TIMEOUT ? explain(self, opcode, last)
                                                                      : status;
        status = call_once(self, peer, message, call);
        tow_peer_release(peer);
        /* The time in which the server still answered does not count as time that it is away. */
        if (status == TOW_PEER_LOST && last == TOW_OK)
            deadline = tow_now() + self->timeout;
        bool repeatable = opcode != TOW_ADD && opcode != TOW_SWAP;
        if (!tow_store_away(status) || !repeatable || tow_now() >= deadline)
            return explain(self, opcode, status);
        last = status;
        status = tow_store_stopped();
        if (status != TOW_OK)
            return status;
    }
}

static tow_status answer_many(tow_store *store, const tow_store_request *requests, size_t count,
                              tow_store_reply *replies)
{
    tow_bytes message;
    tow_op *call = NULL;
    tow_status status = tow_store_requests_encode(requests, count, &message);
    if (status != TOW_OK)
        return status;
    status = call_store((client *)store, requests->opcode, message, &call);
    free(message.data);
    if (status != TOW_OK)
        return status;
    tow_bytes reply = {tow_op_data(call), tow_op_message(call)->size};
    status = tow_store_replies_decode(reply, requests, count, replies);
    tow_op_release(call);
    return status;
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    tow_status status = answer_many(store, request, 1, reply);
    if (status != TOW_OK)
        tow_store_replies_clear(reply, 1);
    else if (request->opcode == TOW_GET && !reply->bytes.data)
        status = tow_fail(TOW_NOT_FOUND, "no such key");
    return status;
}

/* It first tries to close in good order, so that the server does not report a loss. */
static void close_client(tow_store *store)
{
    tow_op *closing;
    for (uint64_t flags = 0; flags <= TOW_ABORT; flags += TOW_ABORT) {
        tow_op_options options = until(tow_now() + 3 * TOW_STORE_SLICE, flags);
        if (tow_node_close(((client *)store)->node, &options, &closing) != TOW_OK)
            continue;
        tow_op_wait(closing);
        tow_op_release(closing);
    }
}

static void destroy(tow_store *store)
{
    client *self = (client *)store;
    tow_peer_release(self->peer);
    tow_node_destroy(self->node);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

tow_status tow_client_open(const char *target, const tow_store_settings *settings,
                           tow_store **store)
{
    static const tow_store_kind kind = {answer, close_client, destroy, answer_many};
    client *self = malloc(sizeof *self);
    if (!self)
        return tow_fail_memory();
    *self = (client){.timeout = settings->timeout, .mutex = PTHREAD_MUTEX_INITIALIZER};
    tow_format(self->url, sizeof self->url, "tcp://%s", target);
    tow_store_init(&self->store, &kind, self->url);
    tow_node_options options = settings->node;
    options.peer_timeout = TOW_MIN(tow_to_seconds(TOW_MAX(self->timeout, TOW_STORE_SLICE)), 1e6);
    tow_status status = tow_node_create(&options, &self->node);
    if (status != TOW_OK) {
        free(self);
        return status;
    }
    tow_peer *peer;
    status = connect_by(self, tow_now() + self->timeout, &peer);
    if (status != TOW_OK) {
        tow_store_release(&self->store);
        return status;
    }
    tow_peer_release(peer);
    *store = &self->store;
    return TOW_OK;
}
