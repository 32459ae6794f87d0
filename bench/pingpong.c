/* An 8-byte ping-pong between two processes, for compare.py.
 *
 *     pingpong listen ADDRESS
 *     pingpong connect ADDRESS SECONDS
 *
 * The second prints, as JSON, the mean time of one way. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <towline/towline.h>

#define WARM_UP_SECONDS 0.05

/* The number that asks the other side to stop. */
#define LAST UINT64_MAX

static _Noreturn void fail(const char *why)
{
    (void)fprintf(stderr, "pingpong: %s\n", why);
    _Exit(EXIT_FAILURE);
}

static void check(tow_status status)
{
    if (status != TOW_OK)
        fail(tow_last_error());
}

static void wait_for(tow_op *op)
{
    if (tow_op_wait(op) != TOW_OK)
        fail(tow_op_error(op));
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void send_number(tow_peer *peer, uint64_t number)
{
    tow_buffer buffer = tow_host_buffer(&number, sizeof number);
    tow_op *op = NULL;
    check(tow_peer_send(peer, &buffer, 1, 0, NULL, &op));
    wait_for(op);
    tow_op_release(op);
}

static uint64_t receive_number(tow_peer *peer)
{
    uint64_t number = 0;
    tow_buffer buffer = tow_host_buffer(&number, sizeof number);
    tow_op *op = NULL;
    check(tow_peer_recv(peer, &buffer, 1, 0, TOW_EXACT_TAG, NULL, &op));
    wait_for(op);
    tow_op_release(op);
    return number;
}

/* Returns the mean time of one way. */
static double ping(tow_peer *peer, double seconds)
{
    double start = now();
    for (uint64_t trips = 1;; trips++) {
        send_number(peer, trips);
        if (receive_number(peer) != trips)
            fail("the echo differs from what was sent");
        double elapsed = now() - start;
        if (elapsed >= seconds)
            return elapsed / (double)trips / 2;
    }
}

static void run_connector(tow_node *node, const char *address, double seconds)
{
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.flags = TOW_RETRY;
    tow_op *connect = NULL;
    check(tow_node_connect(node, address, &options, &connect));
    wait_for(connect);
    tow_peer *peer = tow_op_peer(connect);
    ping(peer, WARM_UP_SECONDS);
    printf("{\"seconds\": %.6e}\n", ping(peer, seconds));
    send_number(peer, LAST);
    tow_op_release(connect);
}

static void run_listener(tow_node *node, const char *address)
{
    tow_listener *listener = NULL;
    tow_op *accept = NULL;
    check(tow_node_listen(node, address, &listener));
    check(tow_node_accept(node, NULL, &accept));
    wait_for(accept);
    tow_peer *peer = tow_op_peer(accept);
    for (uint64_t number = receive_number(peer); number != LAST; number = receive_number(peer))
        send_number(peer, number);
    tow_op_release(accept);
    tow_listener_release(listener);
}

int main(int argc, char **argv)
{
    bool listens = argc == 3 && strcmp(argv[1], "listen") == 0;
    double seconds = argc == 4 && strcmp(argv[1], "connect") == 0 ? strtod(argv[3], NULL) : 0;
    if (!listens && !(seconds > 0))
        fail("give `listen ADDRESS`, or `connect ADDRESS SECONDS`");

    tow_node *node = NULL;
    check(tow_node_create(NULL, &node));
    if (listens)
        run_listener(node, argv[2]);
    else
        run_connector(node, argv[2], seconds);
    tow_node_destroy(node);
    return EXIT_SUCCESS;
}
