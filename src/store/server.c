/* A store in memory that is also served, by a node and a thread of its own.
 *
 * A guest has exactly one op at a time, and goes round: it learns the size of a request, receives
 * it, perhaps waits for a key, and sends the reply. So one that is slow or frozen holds up nobody,
 * and costs one request and one reply at most. Only the server's thread touches guests. */
#include "core/process.h"
#include "store/memory.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <towline/message.h>
#include <towline/peer.h>
#include <towline/queue.h>
#include <unistd.h>

typedef struct server {
    tow_store store;
    tow_store *memory;
    tow_node *node;
    tow_queue *queue;
    pthread_t thread;
    int stop; /* An eventfd. */
    bool accepting;
    size_t replying;
    char url[80];
} server;

typedef struct client {
    tow_waiter waiter;
    server *host;
    tow_peer *peer;
    tow_bytes message; /* Holds the bytes of `request`. */
    tow_op *waiting;   /* Ends when the time is up, the guest leaves, or the waiter cancels it. */
    tow_store_request request;
    uint8_t head[TOW_REPLY_HEAD];
    tow_bytes body;
} client;

static void listen_to(client *pending_conn);

/* `op` is the guest's, if it has one. */
static void dismiss(client *pending_conn, tow_op *op)
{
    tow_op *closing;
    tow_op_options aborting = TOW_OP_OPTIONS_INIT;
    aborting.flags = TOW_ABORT;
    if (tow_peer_alive(pending_conn->peer) &&
        tow_peer_close(pending_conn->peer, &aborting, &closing) == TOW_OK)
        tow_op_release(closing);
    if (op) {
        tow_op_cancel(op);
        tow_op_wait(op);
        tow_op_release(op);
    }
    free(pending_conn->message.data);
    tow_peer_release(pending_conn->peer);
    free(pending_conn->body.data);
    free(pending_conn);
}

/* Goes on with `next` once `op`, which is NULL if it did not start, has ended. */
static bool then(client *pending_conn, tow_op *op, tow_callback next)
{
    if (!op || tow_op_on_done(op, pending_conn->host->queue, next, pending_conn) != TOW_OK) {
        dismiss(pending_conn, op);
        return false;
    }
    return true;
}

static void on_replied(tow_op *op, void *context)
{
    client *pending_conn = context;
    pending_conn->host->replying--;
    if (tow_op_status(op) != TOW_OK) {
        dismiss(pending_conn, op);
        return;
    }
    tow_op_release(op);
    free(pending_conn->body.data);
    pending_conn->body = (tow_bytes){0};
    listen_to(pending_conn);
}

static void reply_with(client *pending_conn, tow_status status, tow_reply reply)
{
    if (status != TOW_OK) {
        reply = (tow_reply){0};
        tow_bytes_copy((tow_bytes){(char *)tow_last_error(), strlen(tow_last_error())},
                       &reply.bytes);
    }
    free(pending_conn->message.data);
    pending_conn->message.data = NULL;
    pending_conn->body = reply.bytes;
    tow_reply_encode(status, reply.number, pending_conn->head);
    tow_buffer parts[] = {tow_host_buffer(pending_conn->head, sizeof pending_conn->head),
                          tow_host_buffer(reply.bytes.data, reply.bytes.size)};
    tow_op *op = NULL;
    tow_peer_send(pending_conn->peer, parts, TOW_COUNT(parts), TOW_STORE_TAG, NULL, &op);
    if (then(pending_conn, op, on_replied))
        pending_conn->host->replying++;
}

static void serve(client *pending_conn);

static void on_waited(tow_op *op, void *context)
{
    client *pending_conn = context;
    tow_memory_unwatch(pending_conn->host->memory, &pending_conn->waiter);
    tow_op_release(op);
    serve(pending_conn);
}

static void wake(tow_waiter *waiter)
{
    tow_op_cancel(((client *)waiter)->waiting);
}

static void await_key(client *pending_conn, uint64_t wait)
{
    tow_store *memory = pending_conn->host->memory;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.timeout = tow_to_seconds(wait);
    pending_conn->waiting = NULL;
    tow_status status = tow_peer_closed(pending_conn->peer, &options, &pending_conn->waiting);
    if (status == TOW_OK)
        status = tow_memory_watch(memory, pending_conn->request.key, &pending_conn->waiter);
    if (status == TOW_OK)
        status = tow_op_on_done(pending_conn->waiting, pending_conn->host->queue, on_waited,
                                pending_conn);
    if (status == TOW_OK)
        return;
    tow_memory_unwatch(memory, &pending_conn->waiter);
    if (pending_conn->waiting)
        tow_op_cancel(pending_conn->waiting);
    tow_op_release(pending_conn->waiting);
    reply_with(pending_conn, status, (tow_reply){0});
}

static void serve(client *pending_conn)
{
    /* One that has given up may have made later requests, on another connection. */
    if (!tow_peer_alive(pending_conn->peer)) {
        dismiss(pending_conn, NULL);
        return;
    }
    tow_store_request *request = &pending_conn->request;
    uint64_t wait = 0;
    if (request->opcode == TOW_GET) {
        wait = (uint64_t)request->number;
        request->number = 0;
    }
    tow_reply reply = {0};
    tow_status status = tow_store_ask(pending_conn->host->memory, request, &reply);
    if (status == TOW_NOT_FOUND && wait)
        await_key(pending_conn, wait);
    else
        reply_with(pending_conn, status, reply);
}

static void on_request(tow_op *op, void *context)
{
    client *pending_conn = context;
    if (tow_op_status(op) != TOW_OK) {
        dismiss(pending_conn, op);
        return;
    }
    pending_conn->message.size = tow_op_message(op)->size;
    tow_op_release(op);
    tow_status status = tow_store_request_decode(pending_conn->message, &pending_conn->request);
    if (status == TOW_OK)
        serve(pending_conn);
    else
        reply_with(pending_conn, status, (tow_reply){0});
}

static void on_size(tow_op *op, void *context)
{
    client *pending_conn = context;
    const tow_message *message = tow_op_message(op);
    if (tow_op_status(op) != TOW_TRUNCATED || message->size > TOW_REQUEST_MAX ||
        message->tag != TOW_STORE_TAG) {
        dismiss(pending_conn, op);
        return;
    }
    pending_conn->message.data = malloc(message->size);
    tow_buffer into = tow_host_buffer(pending_conn->message.data, message->size);
    tow_op_release(op);
    tow_op *recv = NULL;
    if (into.data)
        tow_peer_recv(pending_conn->peer, &into, 1, 0, TOW_ANY_TAG, NULL, &recv);
    then(pending_conn, recv, on_request);
}

static void listen_to(client *pending_conn)
{
    tow_buffer nothing = tow_host_buffer(pending_conn->head, 0);
    tow_op *op = NULL;
    tow_peer_recv(pending_conn->peer, &nothing, 1, 0, TOW_ANY_TAG, NULL, &op);
    then(pending_conn, op, on_size);
}

static void on_accepted(tow_op *op, void *context)
{
    server *self = context;
    tow_peer *peer = tow_op_peer(op);
    client *pending_conn = peer ? malloc(sizeof *pending_conn) : NULL;
    self->accepting = false;
    if (pending_conn) {
        *pending_conn = (client){.waiter.wake = wake, .host = self, .peer = tow_peer_retain(peer)};
        listen_to(pending_conn);
    } else if (peer) {
        tow_op_put_back(op);
    }
}

static void accept_next(server *self)
{
    tow_op *op;
    if (self->accepting || tow_node_accept(self->node, NULL, &op) != TOW_OK)
        return;
    self->accepting = tow_op_on_done(op, self->queue, on_accepted, self) == TOW_OK;
    if (!self->accepting) {
        tow_op_cancel(op);
        tow_op_put_back(op);
    }
    tow_op_release(op);
}

/* A close would take back a large reply that its guest has yet to claim, as on a slow link. */
static void await_replies(server *self)
{
    tow_op *flush;
    if (tow_node_flush(self->node, NULL, &flush) != TOW_OK)
        return;
    tow_op_ignore(flush);
    tow_op_wait(flush);
    tow_op_release(flush);
}

static void *run(void *argument)
{
    server *self = argument;
    struct pollfd sources[] = {{tow_queue_fd(self->queue), POLLIN, 0}, {self->stop, POLLIN, 0}};
    while (!sources[1].revents) {
        accept_next(self);
        poll(sources, 2, self->accepting ? -1 : (int)(TOW_STORE_SLICE / TOW_MS));
        tow_queue_run(self->queue);
    }
    /* Those who waited for a key that was set just before the close still get it. */
    uint64_t deadline = tow_now() + 2 * TOW_STORE_SLICE;
    while (self->replying && tow_now() < deadline) {
        poll(sources, 1, 10);
        tow_queue_run(self->queue);
    }
    if (self->replying)
        await_replies(self);
    tow_node_destroy(self->node);
    self->node = NULL;
    while (tow_queue_run(self->queue)) {
    }
    return NULL;
}

static tow_status answer(tow_store *store, const tow_store_request *request, tow_reply *reply)
{
    return tow_store_ask(((server *)store)->memory, request, reply);
}

static void close_server(tow_store *store)
{
    server *self = (server *)store;
    eventfd_write(self->stop, 1);
    pthread_join(self->thread, NULL);
}

static void destroy(tow_store *store)
{
    server *self = (server *)store;
    if (self->stop >= 0)
        close(self->stop);
    tow_queue_destroy(self->queue);
    tow_node_destroy(self->node);
    tow_store_release(self->memory);
    free(self);
}

tow_status tow_server_open(const char *address, const tow_store_settings *settings,
                           tow_store **store)
{
    static const tow_store_kind kind = {answer, close_server, destroy};
    server *self = calloc(1, sizeof *self);
    if (!self)
        return tow_fail_memory();
    tow_store_init(&self->store, &kind, self->url);
    tow_listener *listener;
    self->stop = eventfd(0, EFD_CLOEXEC);
    tow_status status = self->stop < 0 ? tow_fail_errno("serve a store") : TOW_OK;
    if (status == TOW_OK)
        status = tow_memory_store_open(TOW_STORE_CAPACITY, &self->memory);
    if (status == TOW_OK)
        status = tow_queue_create(&self->queue);
    if (status == TOW_OK)
        status = tow_node_create(&settings->node, &self->node);
    if (status == TOW_OK)
        status = tow_node_listen(self->node, address, &listener);
    if (status == TOW_OK) {
        tow_format(self->url, sizeof self->url, "tcp://%s", tow_listener_address(listener));
        tow_listener_release(listener);
        status = tow_thread_start(run, self, &self->thread);
    }
    if (status == TOW_OK)
        *store = &self->store;
    else
        destroy(&self->store);
    return status;
}
