/* A store in memory that is also served, by a node and a thread of its own.
 *
 * The thread takes the calls to TOW_STORE_CALL in the order in which they arrive, and never waits
 * for a client. A get that waits for its key is put aside, and a reply leaves in the background, so
 * a slow or frozen client holds up nobody. Only that thread touches a served_call. */
#include "core/process.h"
#include "store/memory.h"
#include "store/wire.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <towline/call.h>
#include <towline/peer.h>
#include <towline/queue.h>
#include <unistd.h>

typedef struct server {
    tow_store store;
    tow_store *memory;
    tow_node *node;
    tow_queue *queue;
    pthread_t thread;
    int stop;                      /* An eventfd. */
    tow_op *accept, *take, *stray; /* The op of each kind that is pending, or NULL. */
    char url[80];
} server;

/* A call that has been taken and not yet answered. */
typedef struct served_call {
    tow_waiter waiter;
    server *server;
    tow_op *call;
    tow_store_request *requests; /* They borrow from `call`. */
    size_t count;
    tow_op *wait; /* Ends when the time is up, when the client leaves, or when wake() cancels it. */
} served_call;

static void free_call(served_call *served)
{
    tow_op_release(served->call);
    free(served->requests);
    free(served);
}

static void on_replied(tow_op *op, void *message)
{
    (void)op;
    free(message);
}

/* If memory runs out, the call is released unanswered, which fails it. */
static void reply(served_call *served, tow_status status, const tow_store_reply *replies)
{
    tow_bytes message = {0};
    tow_op *op = NULL;
    if (tow_store_replies_encode(status, replies, served->count, &message) == TOW_OK) {
        tow_buffer buffer = tow_host_buffer(message.data, message.size);
        tow_call_reply(served->call, &buffer, 1, &op);
    }
    if (!op || tow_op_status(op) != TOW_PENDING ||
        tow_op_on_done(op, served->server->queue, on_replied, message.data) != TOW_OK) {
        if (op)
            tow_op_wait(op);
        free(message.data);
    }
    tow_op_release(op);
    free_call(served);
}

static void serve(served_call *served);

static void wake(tow_waiter *waiter)
{
    tow_op_cancel(TOW_CONTAINER_OF(waiter, served_call, waiter)->wait);
}

static void on_waited(tow_op *op, void *context)
{
    served_call *served = context;
    tow_memory_unwatch(served->server->memory, &served->waiter);
    tow_op_release(op);
    serve(served);
}

/* Serves the call again once its key has been set, or after `timeout`. */
static void await_key(served_call *served, uint64_t timeout)
{
    tow_store *memory = served->server->memory;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.timeout = tow_to_seconds(timeout);
    tow_status status =
        tow_peer_closed(tow_op_message(served->call)->peer, &options, &served->wait);
    if (status == TOW_OK)
        status = tow_memory_watch(memory, served->requests->key, &served->waiter);
    if (status == TOW_OK)
        status = tow_op_on_done(served->wait, served->server->queue, on_waited, served);
    if (status == TOW_OK)
        return;
    tow_memory_unwatch(memory, &served->waiter);
    if (served->wait)
        tow_op_cancel(served->wait);
    tow_op_release(served->wait);
    reply(served, status, NULL);
}

static void serve(served_call *served)
{
    /* A client that has given up on this connection may have made later changes on another. */
    if (!tow_peer_alive(tow_op_message(served->call)->peer)) {
        free_call(served);
        return;
    }
    size_t count = served->count;
    tow_store_request *requests = served->requests;
    uint64_t timeout = count == 1 && requests->opcode == TOW_GET ? (uint64_t)requests->number : 0;
    for (size_t i = 0; i < count; i++)
        if (requests[i].opcode == TOW_GET)
            requests[i].number = 0; /* The memory store must not wait on this thread. */
    tow_store_reply *replies = calloc(count + 1, sizeof *replies);
    tow_status status = replies
                            ? tow_store_ask_many(served->server->memory, requests, count, replies)
                            : tow_fail_memory();
    if (replies && status == TOW_OK && timeout && !replies->bytes.data)
        await_key(served, TOW_MIN(timeout, TOW_SECOND));
    else
        reply(served, status, replies);
    if (replies)
        tow_store_replies_clear(replies, count);
    free(replies);
}

static void on_call(tow_op *call, void *context)
{
    server *self = context;
    self->take = NULL;
    served_call *served = tow_op_status(call) == TOW_OK ? malloc(sizeof *served) : NULL;
    if (!served) {
        tow_op_release(call);
        return;
    }
    *served = (served_call){.waiter.wake = wake, .server = self, .call = call};
    tow_bytes message = {tow_op_data(call), tow_op_message(call)->size};
    tow_status status = tow_store_requests_decode(message, &served->requests, &served->count);
    if (status == TOW_OK)
        serve(served);
    else
        reply(served, status, NULL);
}

/* Clients are accepted only because a node limits its unaccepted peers. */
static void on_accepted(tow_op *op, void *context)
{
    ((server *)context)->accept = NULL;
    tow_op_release(op);
}

/* A peer that sends a message has mistaken this node for another. It is dropped, so that it finds
 * out, and so that its messages do not pile up. */
static void on_stray_message(tow_op *op, void *context)
{
    const tow_message *message = tow_op_message(op);
    tow_op *closing;
    tow_op_options aborting = TOW_OP_OPTIONS_INIT;
    aborting.flags = TOW_ABORT;
    ((server *)context)->stray = NULL;
    if (message && tow_peer_close(message->peer, &aborting, &closing) == TOW_OK)
        tow_op_release(closing);
    tow_op_release(op);
}

/* Has `callback` run when `*op` ends, if `started` is TOW_OK. Otherwise `*op` is left NULL. */
static void follow(server *self, tow_status started, tow_op **op, tow_callback callback)
{
    if (started != TOW_OK || tow_op_on_done(*op, self->queue, callback, self) == TOW_OK)
        return;
    tow_op_cancel(*op);
    tow_op_release(*op);
    *op = NULL;
}

/* Returns false if an op could not be started for lack of memory, and must be tried again. */
static bool start_ops(server *self)
{
    tow_buffer nothing = tow_host_buffer(self->url, 0);
    tow_node *node = self->node;
    if (!self->take)
        follow(self, tow_node_take_call(node, TOW_STORE_CALL, NULL, &self->take), &self->take,
               on_call);
    if (!self->accept)
        follow(self, tow_node_accept(node, NULL, &self->accept), &self->accept, on_accepted);
    if (!self->stray)
        follow(self, tow_node_recv(node, &nothing, 1, 0, TOW_ANY_TAG, NULL, &self->stray),
               &self->stray, on_stray_message);
    return self->take && self->accept && self->stray;
}

/* The queue runs once more after the stop, and the node's close delivers the replies. So a client
 * that waits for a key which was set just before the close still gets it. */
static void *run(void *argument)
{
    server *self = argument;
    struct pollfd sources[] = {{tow_queue_fd(self->queue), POLLIN, 0}, {self->stop, POLLIN, 0}};
    while (!sources[1].revents) {
        poll(sources, 2, start_ops(self) ? -1 : (int)(TOW_STORE_SLICE / TOW_MS));
        tow_queue_run(self->queue);
    }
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
    static const tow_store_kind kind = {
        .answer = answer, .close = close_server, .destroy = destroy};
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
        status = tow_node_serve(self->node, TOW_STORE_CALL);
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
