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

typedef struct connection {
    tow_waiter waiter;
    server *host;
    tow_peer *peer;
    tow_bytes message; /* Holds the bytes of `request`. */
    tow_op *waiting;   /* Ends when the time is up, the guest leaves, or the waiter cancels it. */
    tow_store_request request;
    uint8_t head[TOW_REPLY_HEAD];
    tow_bytes body;
} connection;

static void listen_to(connection *conn);

/* `op` is the guest's, if it has one. */
static void dismiss(connection *conn, tow_op *op)
{
    tow_op *closing;
    tow_op_options aborting = TOW_OP_OPTIONS_INIT;
    aborting.flags = TOW_ABORT;
    if (tow_peer_alive(conn->peer) && tow_peer_close(conn->peer, &aborting, &closing) == TOW_OK)
        tow_op_release(closing);
    if (op) {
        tow_op_cancel(op);
        tow_op_wait(op);
        tow_op_release(op);
    }
    free(conn->message.data);
    tow_peer_release(conn->peer);
    free(conn->body.data);
    free(conn);
}

/* Goes on with `next` once `op`, which is NULL if it did not start, has ended. */
static bool then(connection *conn, tow_op *op, tow_callback next)
{
    if (!op || tow_op_on_done(op, conn->host->queue, next, conn) != TOW_OK) {
        dismiss(conn, op);
        return false;
    }
    return true;
}

static void on_replied(tow_op *op, void *context)
{
    connection *conn = context;
    conn->host->replying--;
    if (tow_op_status(op) != TOW_OK) {
        dismiss(conn, op);
        return;
    }
    tow_op_release(op);
    free(conn->body.data);
    conn->body = (tow_bytes){0};
    listen_to(conn);
}

static void reply_with(connection *conn, tow_status status, tow_store_reply reply)
{
    if (status != TOW_OK) {
        reply = (tow_store_reply){0};
        tow_bytes_copy((tow_bytes){(char *)tow_last_error(), strlen(tow_last_error())},
                       &reply.bytes);
    }
    free(conn->message.data);
    conn->message.data = NULL;
    conn->body = reply.bytes;
    tow_reply_encode(status, reply.number, conn->head);
    tow_buffer parts[] = {tow_host_buffer(conn->head, sizeof conn->head),
                          tow_host_buffer(reply.bytes.data, reply.bytes.size)};
    tow_op *op = NULL;
    tow_peer_send(conn->peer, parts, TOW_COUNT(parts), TOW_STORE_TAG, NULL, &op);
    if (then(conn, op, on_replied))
        conn->host->replying++;
}

static void serve(connection *conn);

static void on_waited(tow_op *op, void *context)
{
    connection *conn = context;
    tow_memory_unwatch(conn->host->memory, &conn->waiter);
    tow_op_release(op);
    serve(conn);
}

static void wake(tow_waiter *waiter)
{
    tow_op_cancel(((connection *)waiter)->waiting);
}

static void await_key(connection *conn, uint64_t wait)
{
    tow_store *memory = conn->host->memory;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.timeout = tow_to_seconds(wait);
    conn->waiting = NULL;
    tow_status status = tow_peer_closed(conn->peer, &options, &conn->waiting);
    if (status == TOW_OK)
        status = tow_memory_watch(memory, conn->request.key, &conn->waiter);
    if (status == TOW_OK)
        status = tow_op_on_done(conn->waiting, conn->host->queue, on_waited, conn);
    if (status == TOW_OK)
        return;
    tow_memory_unwatch(memory, &conn->waiter);
    if (conn->waiting)
        tow_op_cancel(conn->waiting);
    tow_op_release(conn->waiting);
    reply_with(conn, status, (tow_store_reply){0});
}

static void serve(connection *conn)
{
    /* One that has given up may have made later requests, on another connection. */
    if (!tow_peer_alive(conn->peer)) {
        dismiss(conn, NULL);
        return;
    }
    tow_store_request *request = &conn->request;
    uint64_t wait = 0;
    if (request->opcode == TOW_GET) {
        wait = (uint64_t)request->number;
        request->number = 0;
    }
    tow_store_reply reply = {0};
    tow_status status = tow_store_ask(conn->host->memory, request, &reply);
    if (status == TOW_NOT_FOUND && wait)
        await_key(conn, wait);
    else
        reply_with(conn, status, reply);
}

static void on_request(tow_op *op, void *context)
{
    connection *conn = context;
    if (tow_op_status(op) != TOW_OK) {
        dismiss(conn, op);
        return;
    }
    conn->message.size = tow_op_message(op)->size;
    tow_op_release(op);
    tow_status status = tow_store_request_decode(conn->message, &conn->request);
    if (status == TOW_OK)
        serve(conn);
    else
        reply_with(conn, status, (tow_store_reply){0});
}

static void on_size(tow_op *op, void *context)
{
    connection *conn = context;
    const tow_message *message = tow_op_message(op);
    if (tow_op_status(op) != TOW_TRUNCATED || message->size > TOW_REQUEST_MAX ||
        message->tag != TOW_STORE_TAG) {
        dismiss(conn, op);
        return;
    }
    conn->message.data = malloc(message->size);
    tow_buffer into = tow_host_buffer(conn->message.data, message->size);
    tow_op_release(op);
    tow_op *recv = NULL;
    if (into.data)
        tow_peer_recv(conn->peer, &into, 1, 0, TOW_ANY_TAG, NULL, &recv);
    then(conn, recv, on_request);
}

static void listen_to(connection *conn)
{
    tow_buffer nothing = tow_host_buffer(conn->head, 0);
    tow_op *op = NULL;
    tow_peer_recv(conn->peer, &nothing, 1, 0, TOW_ANY_TAG, NULL, &op);
    then(conn, op, on_size);
}

static void on_accepted(tow_op *op, void *context)
{
    server *self = context;
    tow_peer *peer = tow_op_peer(op);
    connection *conn = peer ? malloc(sizeof *conn) : NULL;
    self->accepting = false;
    if (conn) {
        *conn = (connection){.waiter.wake = wake, .host = self, .peer = tow_peer_retain(peer)};
        listen_to(conn);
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

static tow_status answer(tow_store *store, const tow_store_request *request, tow_store_reply *reply)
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
