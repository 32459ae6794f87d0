/* Two processes exchange messages, in the two ways that a C program can use towline.
 *
 * The client sends arrays and waits for each sum. The server has an event loop of its own: it polls
 * a queue's descriptor, and answers from callbacks.
 *
 *     cc messaging.c $(pkg-config --cflags --libs towline) -o messaging && ./messaging */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <towline/towline.h>
#include <unistd.h>

enum { TAG_NUMBERS = 1, TAG_SUM = 2 };

static _Noreturn void fail(const char *why)
{
    (void)fprintf(stderr, "messaging: %s\n", why);
    _Exit(EXIT_FAILURE);
}

/* A call fails only if it could not start... */
static void check(tow_status status)
{
    if (status != TOW_OK)
        fail(tow_last_error());
}

/* ...and whatever goes wrong later ends its op. */
static void wait_for(tow_op *op)
{
    if (tow_op_wait(op) != TOW_OK)
        fail(tow_op_error(op));
}

/* The client: waiting. */

static uint64_t ask_for_sum(tow_peer *server, const uint64_t *numbers, size_t count)
{
    uint64_t sum = 0;
    tow_buffer request = tow_host_buffer(numbers, count * sizeof *numbers);
    tow_buffer reply = tow_host_buffer(&sum, sizeof sum);
    tow_op *send = NULL;
    tow_op *recv = NULL;

    /* Both start at once. Each borrows its buffer until it has ended. */
    check(tow_peer_send(server, &request, 1, TAG_NUMBERS, NULL, &send));
    check(tow_peer_recv(server, &reply, 1, TAG_SUM, TOW_EXACT_TAG, NULL, &recv));
    wait_for(send);
    wait_for(recv);
    tow_op_release(send);
    tow_op_release(recv);
    return sum;
}

static void run_client(const char *address)
{
    enum { MOST = 1000000 };
    static uint64_t numbers[MOST];
    for (size_t i = 0; i < MOST; i++)
        numbers[i] = i + 1;

    tow_node *node = NULL;
    tow_op *connect = NULL;
    check(tow_node_create(NULL, &node));
    check(tow_node_connect(node, address, NULL, &connect));
    wait_for(connect);
    tow_peer *server = tow_op_peer(connect); /* Ours for as long as we keep the op. */

    const tow_transport *transports = NULL;
    if (tow_peer_transports(server, &transports) > 0)
        printf("connected over %s\n", transports[0].name);
    for (size_t count = 100; count <= MOST; count *= 100)
        printf("1 + ... + %zu = %" PRIu64 "\n", count, ask_for_sum(server, numbers, count));

    tow_op_release(connect);
    tow_node_destroy(node);
}

/* The server: callbacks. */

struct server {
    tow_queue *queue;
    tow_peer *client;
    uint64_t sum; /* Outlives the callback that sends it. */
    bool done;
};

static void on_numbers(tow_op *op, void *context);

static void then(struct server *server, tow_op *op, tow_callback callback)
{
    check(tow_op_on_done(op, server->queue, callback, server));
    tow_op_release(op); /* It runs on, and the callback still gets it. */
}

static void expect_numbers(struct server *server)
{
    tow_op *recv = NULL;
    /* With no buffer, towline allocates one of the message's size. */
    check(tow_peer_recv(server->client, NULL, 0, TAG_NUMBERS, TOW_EXACT_TAG, NULL, &recv));
    then(server, recv, on_numbers);
}

static void on_sum_sent(tow_op *op, void *context)
{
    if (tow_op_status(op) != TOW_OK)
        fail(tow_op_error(op));
    expect_numbers(context);
}

static void on_numbers(tow_op *op, void *context)
{
    struct server *server = context;
    if (tow_op_status(op) == TOW_PEER_CLOSED) {
        server->done = true;
        return;
    }
    if (tow_op_status(op) != TOW_OK)
        fail(tow_op_error(op));

    const uint64_t *numbers = tow_op_data(op);
    size_t count = tow_op_message(op)->size / sizeof *numbers;
    server->sum = 0;
    for (size_t i = 0; i < count; i++)
        server->sum += numbers[i];

    tow_buffer reply = tow_host_buffer(&server->sum, sizeof server->sum);
    tow_op *send = NULL;
    check(tow_peer_send(server->client, &reply, 1, TAG_SUM, NULL, &send));
    then(server, send, on_sum_sent);
}

static void on_client(tow_op *op, void *context)
{
    struct server *server = context;
    if (tow_op_status(op) != TOW_OK)
        fail(tow_op_error(op));
    server->client = tow_peer_retain(tow_op_peer(op));
    expect_numbers(server);
}

static void run_server(tow_node *node)
{
    struct server server = {0};
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.timeout = 30;
    tow_op *accept = NULL;
    check(tow_queue_create(&server.queue));
    check(tow_node_accept(node, &options, &accept));
    then(&server, accept, on_client);

    /* A real program would watch its other descriptors here too. */
    struct pollfd watched = {.fd = tow_queue_fd(server.queue), .events = POLLIN};
    while (!server.done) {
        if (poll(&watched, 1, -1) < 0 && errno != EINTR)
            fail("poll failed");
        tow_queue_run(server.queue);
    }
    tow_peer_release(server.client);
    tow_queue_destroy(server.queue);
}

/* Runs this program again, as the client. */
static pid_t start_client(const char *address)
{
    pid_t child = fork();
    if (child < 0)
        fail("fork failed");
    if (child == 0) {
        execl("/proc/self/exe", "messaging", address, (char *)NULL);
        _exit(EXIT_FAILURE);
    }
    return child;
}

int main(int argc, char **argv)
{
    if (argc == 2) {
        run_client(argv[1]);
        return EXIT_SUCCESS;
    }

    tow_node *node = NULL;
    tow_listener *listener = NULL;
    check(tow_node_create(NULL, &node));
    check(tow_node_listen(node, "127.0.0.1:0", &listener));
    pid_t client = start_client(tow_listener_address(listener));
    run_server(node);
    tow_listener_release(listener);
    tow_node_destroy(node);

    int status = 0;
    return waitpid(client, &status, 0) == client && status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
