/* Several threads on one node. */
#include "nodes.h"

#include <poll.h>
#include <pthread.h>

enum { THREADS = 4, ROUNDS = 40, MEDIUM = 100000 };

static side here;

static void in_threads(void *(*run)(void *number), void (*meanwhile)(void))
{
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run, (void *)i) == 0);
    if (meanwhile)
        meanwhile();
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void *echo_one_tag(void *number)
{
    for (int round = 0; round < ROUNDS; round++) {
        tow_op *recv = start_recv(here.peer, NULL, 0, (uintptr_t)number);
        AWAIT(recv, TOW_OK);
        const tow_message *message = tow_op_message(recv);
        FINISH(start_send(here.peer, tow_op_data(recv), message->size, message->tag), TOW_OK);
        tow_op_release(recv);
    }
    return NULL;
}

static void echo_in_threads(side there)
{
    here = there;
    in_threads(echo_one_tag, NULL);
}

static void set_flag(tow_op *op, void *flag)
{
    (void)op;
    *(bool *)flag = true;
}

static void await_through_queue(tow_op *op)
{
    tow_queue *queue;
    bool ended = false;
    CHECK_OK(tow_queue_create(&queue));
    CHECK_OK(tow_op_on_done(op, queue, set_flag, &ended));
    CHECK(poll(&(struct pollfd){tow_queue_fd(queue), POLLIN, 0}, 1, -1) == 1);
    CHECK(tow_queue_run(queue) == 1 && ended);
    tow_queue_destroy(queue);
}

/* The threads wait in different ways, and change them from round to round. */
static void *converse(void *number)
{
    unsigned tag = (unsigned)(uintptr_t)number;
    for (unsigned round = 0; round < ROUNDS; round++) {
        size_t size = round % 4 ? SMALL : MEDIUM;
        void *from = make_pattern(size, round + 100 * tag), *into = make_pattern(size, 9999);
        tow_op *both, *ops[] = {start_recv(here.peer, into, size, tag),
                                start_send(here.peer, from, size, tag)};
        CHECK_OK(tow_op_gather(ops, COUNT(ops), NULL, &both));
        tow_op_release(ops[0]);
        tow_op_release(ops[1]);
        if ((round + tag) % 3 == 0)
            await_through_queue(both);
        else if ((round + tag) % 3 == 1 && tow_op_poll(both) == TOW_PENDING)
            tow_op_spin(both, 0.001);
        CHECK(counter_of(here.node, "messages_received") >= round);
        FINISH(both, TOW_OK);
        CHECK(!memcmp(from, into, size));
        free(from);
        free(into);
    }
    return NULL;
}

LINK_TEST(threads_that_share_a_peer_each_get_their_own_messages)
{
    pid_t child;
    here = open_remote(echo_in_threads, &child);
    in_threads(converse, NULL);
    CHECK_EQUAL(counter_of(here.node, "messages_received"), THREADS * ROUNDS);
    close_side(here);
    test_join(child);
}

static tow_op *shared_op;
static pthread_barrier_t gathered;

static void *wait_for_shared_op(void *number)
{
    (void)number;
    pthread_barrier_wait(&gathered);
    CHECK_EQUAL(tow_op_wait(shared_op), TOW_CANCELLED);
    return NULL;
}

static void cancel_shared_op(void)
{
    pthread_barrier_wait(&gathered);
    CHECK_EQUAL(tow_op_wait_for(shared_op, 0.001), TOW_PENDING);
    tow_op_cancel(shared_op);
}

TEST(a_cancel_wakes_every_thread_that_waits_for_the_op)
{
    tow_node *node = make_node();
    pthread_barrier_init(&gathered, NULL, THREADS + 1);
    for (int round = 0; round < 10; round++) {
        CHECK_OK(tow_node_accept(node, NULL, &shared_op));
        in_threads(wait_for_shared_op, cancel_shared_op);
        tow_op_release(shared_op);
    }
    tow_node_destroy(node);
}

static side other;

/* Has a large message travel between two nodes, or cancels it on its way, until one has closed. */
static void *move_until_closed(void *number)
{
    uint64_t tag = (uintptr_t)number;
    for (unsigned round = 0;; round++) {
        void *from = make_pattern(MEDIUM, round), *into = make_pattern(MEDIUM, round + 1);
        tow_op *send = start_send(here.peer, from, MEDIUM, tag);
        tow_op *recv = start_recv(other.peer, into, MEDIUM, tag);
        if (round % 2)
            tow_op_cancel(send);
        tow_status sent = tow_op_wait(send);
        free(from);
        if (sent != TOW_OK)
            tow_op_cancel(recv);
        tow_status received = tow_op_wait(recv);
        CHECK_EQUAL(received == TOW_OK, sent == TOW_OK);
        CHECK(received != TOW_OK || has_pattern(into, MEDIUM, round));
        free(into);
        tow_op_release(send);
        tow_op_release(recv);
        if (round == 10)
            pthread_barrier_wait(&gathered);
        if (sent == TOW_CLOSED)
            return NULL;
        CHECK(sent == TOW_OK || sent == TOW_CANCELLED);
    }
}

static void close_node(void)
{
    tow_op *close;
    pthread_barrier_wait(&gathered);
    CHECK_OK(tow_node_close(here.node, NULL, &close));
    FINISH(close, TOW_OK);
}

LINK_TEST(both_ends_agree_on_each_message_while_threads_cancel_and_close)
{
    open_sides(&here, &other);
    pthread_barrier_init(&gathered, NULL, THREADS + 1);
    in_threads(move_until_closed, close_node);
    close_side(here);
    close_side(other);
}
