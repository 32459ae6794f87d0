/* A store that another process serves.
 *
 * A connection carries one request at a time, so threads that wait for keys hold up nobody. After a
 * request that did not run its course the connection is dropped, so no reply is ever taken for
 * another's. */
#include "store/store.h"

#include <pthread.h>
#include <towline/message.h>
#include <towline/peer.h>

enum { IDLE_MAX = 4 };

typedef struct client {
    tow_store store;
    tow_node *node;
    uint64_t timeout;
    pthread_mutex_t mutex;
    tow_peer *idle[IDLE_MAX];
    size_t idle_count;
    char url[272];
} client;

static tow_op_options until(uint64_t deadline, uint64_t flags)
{
    uint64_t now = tow_now();
    double seconds = tow_to_seconds(deadline > now ? deadline - now : 0);
    return (tow_op_options){sizeof(tow_op_options), seconds, flags, 0};
}

static void hang_up(tow_peer *peer, uint64_t flags)
{
    tow_op *closing;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.flags = flags;
    if (tow_peer_close(peer, &options, &closing) == TOW_OK)
        tow_op_release(closing);
    tow_peer_release(peer);
}

/* Lets go of an op only once it no longer uses its buffer. */
static void finish(tow_op *op)
{
    if (!op)
        return;
    tow_op_cancel(op);
    tow_op_wait(op);
    tow_op_release(op);
}

static tow_peer *take_idle(client *self)
{
    for (;;) {
        pthread_mutex_lock(&self->mutex);
        tow_peer *peer = self->idle_count ? self->idle[--self->idle_count] : NULL;
        pthread_mutex_unlock(&self->mutex);
        if (!peer)
            return NULL;
        /* The probe takes in any news of the server's end. */
        tow_message stray;
        if (tow_peer_probe(peer, 0, TOW_ANY_TAG, 0, &stray))
            tow_peer_release(stray.peer);
        else if (tow_peer_alive(peer))
            return peer;
        hang_up(peer, TOW_ABORT);
    }
}

static void give_back(client *self, tow_peer *peer)
{
    pthread_mutex_lock(&self->mutex);
    bool kept = self->idle_count < IDLE_MAX;
    if (kept)
        self->idle[self->idle_count++] = peer;
    pthread_mutex_unlock(&self->mutex);
    if (!kept)
        hang_up(peer, 0);
}

static tow_status connect_once(client *self, uint64_t deadline, tow_peer **peer)
{
    tow_op *op = NULL;
    tow_op_options options = until(deadline, TOW_RETRY);
    tow_status status = tow_node_connect(self->node, self->url + strlen("tcp://"), &options, &op);
    if (status != TOW_OK)
        return status;
    status = tow_store_await(op);
    tow_op_cancel(op);
    tow_op_wait(op);
    if (status == TOW_OK)
        *peer = tow_peer_retain(tow_op_peer(op));
    else if (tow_op_peer(op))
        tow_op_put_back(op);
    tow_op_release(op);
    return status;
}

/* A server that is going away breaks handshakes off, so every failure is worth another try. */
static tow_status connect_by(client *self, uint64_t deadline, tow_peer **peer)
{
    char why[TOW_TEXT_MAX] = "";
    for (uint64_t pause = 0;;) {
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
}

/* Gives the receive that holds the reply, or drops the connection. */
static tow_status exchange(tow_peer *peer, const tow_store_request *request, uint64_t deadline,
                           tow_op **answered)
{
    uint8_t head[TOW_REQUEST_HEAD];
    tow_buffer parts[4];
    tow_op *send = NULL, *recv = NULL;
    tow_op_options options = until(deadline, 0);
    tow_store_request_encode(request, head, parts);
    tow_status status = tow_peer_recv(peer, NULL, 0, TOW_STORE_TAG, TOW_EXACT_TAG, &options, &recv);
    if (status == TOW_OK)
        status = tow_peer_send(peer, parts, TOW_COUNT(parts), TOW_STORE_TAG, NULL, &send);
    if (status == TOW_OK)
        status = tow_store_await(recv);
    if (status == TOW_OK) {
        *answered = recv;
    } else {
        hang_up(peer, TOW_ABORT);
        finish(recv);
    }
    finish(send);
    return status == TOW_PEER_CLOSED ? TOW_PEER_LOST : status;
}

static tow_status read_reply(tow_op *answered, tow_store_opcode opcode, tow_store_reply *reply)
{
    tow_store_reply borrowed;
    tow_bytes message = {tow_op_data(answered), tow_op_message(answered)->size};
    tow_status status = tow_reply_decode(message, &borrowed);
    if (status == TOW_OK && (opcode == TOW_GET || opcode == TOW_KEYS))
        status = tow_bytes_copy(borrowed.bytes, &reply->bytes);
    else if (status == TOW_OK)
        reply->number = borrowed.number;
    tow_op_release(answered);
    return status;
}

static tow_status explain(const client *self, tow_store_opcode opcode, tow_status status)
{
    const char *doubt = opcode == TOW_GET || opcode == TOW_KEYS
                            ? ""
                            : ", so the change may or may not have been made";
    if (status == TOW_TIMEOUT)
        return tow_fail(status,
                        "the store at %s did not answer within %g s%s. Check that it is a store, "
                        "and is not frozen",
                        self->url, tow_to_seconds(self->timeout), doubt);
    if (status == TOW_PEER_LOST)
        return tow_fail(status, "the store at %s went away before it answered%s", self->url, doubt);
    return status;
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
{
    client *self = (client *)store;
    tow_store_opcode opcode = request->opcode;
    uint64_t deadline = tow_now() + self->timeout;
    uint64_t wait = opcode == TOW_GET ? (uint64_t)request->number : 0;
    for (;;) {
        tow_op *answered;
        tow_peer *peer = take_idle(self);
        tow_status status = peer ? TOW_OK : connect_by(self, deadline, &peer);
        if (status == TOW_OK)
            status = exchange(peer, request, deadline + wait, &answered);
        if (status == TOW_OK) {
            give_back(self, peer);
            return read_reply(answered, opcode, reply);
        }
        bool repeatable = opcode != TOW_ADD && opcode != TOW_SWAP;
        if (status != TOW_PEER_LOST || !repeatable || tow_now() >= deadline)
            return explain(self, opcode, status);
        status = tow_store_stopped();
        if (status != TOW_OK)
            return status;
    }
}

/* In good order if the server lets it, so that the server does not report a loss. */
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
    while (self->idle_count)
        tow_peer_release(self->idle[--self->idle_count]);
    tow_node_destroy(self->node);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

tow_status tow_client_open(const char *target, const tow_store_settings *settings,
                           tow_store **store)
{
    static const tow_store_kind kind = {answer, close_client, destroy};
    client *self = malloc(sizeof *self);
    if (!self)
        return tow_fail_memory();
    *self = (client){.timeout = settings->timeout, .mutex = PTHREAD_MUTEX_INITIALIZER};
    tow_format(self->url, sizeof self->url, "tcp://%s", target);
    tow_store_init(&self->store, &kind, self->url);
    /* A call's own patience decides when a silent server is given up. */
    tow_node_options options = settings->node;
    options.peer_timeout = 10 + TOW_MIN(tow_to_seconds(self->timeout), 1e6);
    tow_status status = tow_node_create(&options, &self->node);
    if (status != TOW_OK) {
        free(self);
        return status;
    }
    status = connect_by(self, tow_now() + self->timeout, &self->idle[0]);
    if (status != TOW_OK) {
        tow_store_release(&self->store);
        return status;
    }
    self->idle_count = 1;
    *store = &self->store;
    return TOW_OK;
}
