/* Sends and receives 8-byte messages within one thread, for instructions.py to count.
 *
 *     instructions MESSAGES
 *
 * What lies between the two calls of getppid() is counted. */
#include <stdio.h>
#include <stdlib.h>
#include <towline/towline.h>
#include <unistd.h>

static void require(bool holds, const char *why)
{
    if (holds)
        return;
    (void)fprintf(stderr, "instructions: %s\n", why);
    _Exit(EXIT_FAILURE);
}

static void check(tow_status status)
{
    if (status != TOW_OK)
        require(false, tow_last_error());
}

static void wait_for(tow_op *op)
{
    if (tow_op_wait(op) != TOW_OK)
        require(false, tow_op_error(op));
}

static void exchange(tow_peer *sender, tow_peer *receiver, uint64_t messages)
{
    for (uint64_t sent = 1; sent <= messages; sent++) {
        uint64_t received = 0;
        tow_buffer from = tow_host_buffer(&sent, sizeof sent);
        tow_buffer into = tow_host_buffer(&received, sizeof received);
        tow_op *send = NULL;
        tow_op *recv = NULL;
        check(tow_peer_recv(receiver, &into, 1, 0, TOW_EXACT_TAG, NULL, &recv));
        check(tow_peer_send(sender, &from, 1, 0, NULL, &send));
        wait_for(send);
        wait_for(recv);
        tow_op_release(send);
        tow_op_release(recv);
        require(received == sent, "a message differs from what was sent");
    }
}

int main(int argc, char **argv)
{
    require(argc == 2, "give the number of messages");
    uint64_t messages = strtoull(argv[1], NULL, 10);

    tow_node *node = NULL;
    tow_listener *listener = NULL;
    tow_op *connect = NULL;
    tow_op *accept = NULL;
    check(tow_node_create(NULL, &node));
    check(tow_node_listen(node, "127.0.0.1:0", &listener));
    check(tow_node_connect(node, tow_listener_address(listener), NULL, &connect));
    check(tow_node_accept(node, NULL, &accept));
    wait_for(connect);
    wait_for(accept);

    for (int round = 0; round < 2; round++) { /* The first warms up. */
        exchange(tow_op_peer(connect), tow_op_peer(accept), messages);
        getppid();
    }

    tow_op_release(accept);
    tow_op_release(connect);
    tow_listener_release(listener);
    tow_node_destroy(node);
    return EXIT_SUCCESS;
}
