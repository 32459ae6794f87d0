/* The ways to learn that an op has ended, and to end it early. */
#include "nodes.h"

#include <poll.h>
#include <signal.h>
#include <sys/time.h>
#include <time.h>

enum { ROUNDS = 20 };

static char buffer[LARGE], other_buffer[LARGE];

static size_t size_in(unsigned round)
{
    return round % 5 ? SMALL : LARGE;
}

static void answer_each_round(side there)
{
    for (unsigned round = 0; round < ROUNDS; round++) {
        fill(buffer, size_in(round), round);
        FINISH(start_recv(there.peer, NULL, 0, round), TOW_OK);
        FINISH(start_send(there.peer, buffer, size_in(round), round), TOW_OK);
    }
}

/* `step` is first called while the op cannot end, and then until it has. */
static void receive_by(tow_status (*step)(tow_op *op))
{
    pid_t child;
    side here = open_remote(answer_each_round, &child);
    for (unsigned round = 0; round < ROUNDS; round++) {
        tow_op *recv = start_recv(here.peer, buffer, sizeof buffer, round);
        CHECK_EQUAL(step(recv), TOW_PENDING);
        CHECK(!tow_op_message(recv) && !tow_op_peer(recv) && !*tow_op_error(recv));
        tow_op_release(start_send(here.peer, "", 0, round));
        while (step(recv) == TOW_PENDING)
            continue;
        CHECK(has_pattern(buffer, size_in(round), round));
        FINISH(recv, TOW_OK);
    }
    close_side(here);
    test_join(child);
}

static tow_status wait_briefly(tow_op *op)
{
    return tow_op_wait_for(op, 0.001);
}

static tow_status spin_briefly(tow_op *op)
{
    return tow_op_spin(op, 0.001);
}

static tow_status only_look(tow_op *op)
{
    poll(NULL, 0, 1);
    return tow_op_status(op);
}

LINK_TEST(short_waits_end_an_op)
{
    receive_by(wait_briefly);
}

LINK_TEST(polling_ends_an_op)
{
    receive_by(tow_op_poll);
}

LINK_TEST(spinning_ends_an_op)
{
    receive_by(spin_briefly);
}

LINK_TEST(an_op_ends_though_the_program_never_drives)
{
    receive_by(only_look);
}

typedef struct loop {
    tow_queue *queue;
    tow_peer *peer;
    unsigned round;
} loop;

static void on_answer(tow_op *op, void *context);

static void ask(loop *state)
{
    tow_op *recv = start_recv(state->peer, NULL, 0, state->round);
    CHECK_OK(tow_op_on_done(recv, state->queue, on_answer, state));
    tow_op_release(recv);
    tow_op_release(start_send(state->peer, "", 0, state->round));
}

static void on_answer(tow_op *op, void *context)
{
    loop *state = context;
    CHECK_EQUAL(tow_op_status(op), TOW_OK);
    CHECK(has_pattern(tow_op_data(op), size_in(state->round), state->round));
    if (++state->round < ROUNDS)
        ask(state);
}

static bool readable(const tow_queue *queue, int timeout_ms)
{
    return poll(&(struct pollfd){tow_queue_fd(queue), POLLIN, 0}, 1, timeout_ms) == 1;
}

LINK_TEST(an_event_loop_needs_only_the_descriptor_of_a_queue)
{
    pid_t child;
    side here = open_remote(answer_each_round, &child);
    loop state = {.peer = here.peer};
    CHECK_OK(tow_queue_create(&state.queue));
    ask(&state);
    while (state.round < ROUNDS) {
        CHECK(readable(state.queue, -1));
        CHECK_EQUAL(tow_queue_run(state.queue), 1);
    }
    CHECK(!readable(state.queue, 0));
    tow_queue_destroy(state.queue);
    close_side(here);
    test_join(child);
}

static char calls[8];

static void note_call(tow_op *op, void *letter)
{
    CHECK(tow_op_status(op) != TOW_PENDING);
    strncat(calls, letter, 1);
}

TEST(callbacks_run_once_in_order_of_ending_and_never_after_a_destroy)
{
    tow_node *nodes[] = {make_node(), make_node()};
    tow_op *first, *second, *never;
    tow_queue *queue;
    CHECK_OK(tow_queue_create(&queue));
    CHECK_OK(tow_node_accept(nodes[0], NULL, &second));
    CHECK_OK(tow_node_accept(nodes[1], NULL, &first));
    CHECK_OK(tow_node_accept(nodes[1], NULL, &never));
    CHECK_OK(tow_op_on_done(second, queue, note_call, "b"));
    CHECK_OK(tow_op_on_done(second, queue, note_call, "c"));
    CHECK_OK(tow_op_on_done(first, queue, note_call, "a"));
    CHECK_OK(tow_op_on_done(never, queue, note_call, "!"));
    CHECK(!readable(queue, 0) && !tow_queue_run(queue));
    tow_op_cancel(first);
    tow_op_cancel(second);
    CHECK_OK(tow_op_on_done(first, queue, note_call, "d"));
    CHECK(readable(queue, 0) && !*calls);
    CHECK_EQUAL(tow_queue_run(queue), 4);
    CHECK(!readable(queue, 0) && !tow_queue_run(queue));
    CHECK_OK(tow_op_on_done(first, queue, note_call, "?"));
    tow_queue_destroy(queue);
    tow_node_destroy(nodes[0]);
    tow_node_destroy(nodes[1]);
    CHECK_TEXT(calls, "abcd");
    FINISH(first, TOW_CANCELLED);
    FINISH(second, TOW_CANCELLED);
    FINISH(never, TOW_CLOSED);
}

static void do_nothing(int number)
{
    (void)number;
}

TEST(a_signal_handler_cuts_a_wait_short)
{
    tow_node *node = make_node();
    tow_op *accept;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    const struct timespec period = {.tv_nsec = 5000000};
    CHECK_OK(tow_node_accept(node, NULL, &accept));
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL) == 0);
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL) == 0);
    CHECK_EQUAL(tow_op_wait_for(accept, TOW_FOREVER), TOW_PENDING);
    timer_delete(timer);
    tow_node_destroy(node);
    FINISH(accept, TOW_CLOSED);
}

LINK_TEST(a_receive_that_is_cancelled_or_times_out_takes_no_message)
{
    side a, b;
    open_sides(&a, &b);
    tow_buffer into = tow_host_buffer(buffer, SMALL);
    tow_op *late, *cancelled = start_recv(b.peer, buffer, SMALL, 7);
    CHECK_OK(tow_peer_recv(b.peer, &into, 1, 7, TOW_EXACT_TAG, within(0.01), &late));
    tow_op_cancel(cancelled);
    FINISH(cancelled, TOW_CANCELLED);
    AWAIT(late, TOW_TIMEOUT);
    CHECK_MENTIONS(tow_op_error(late), "tag 7");
    tow_op_cancel(late);
    FINISH(late, TOW_TIMEOUT);
    FINISH(start_send(a.peer, "kept", 5, 7), TOW_OK);
    FINISH(start_recv(b.peer, other_buffer, SMALL, 7), TOW_OK);
    CHECK_TEXT(other_buffer, "kept");
    CHECK_TEXT(buffer, "");
    close_side(a);
    close_side(b);
}

LINK_TEST(a_send_that_is_cancelled_or_times_out_is_never_received)
{
    side a, b;
    open_sides(&a, &b);
    tow_buffer from = tow_host_buffer(buffer, LARGE);
    tow_op *late, *cancelled = start_send(a.peer, buffer, LARGE, 7);
    CHECK_OK(tow_peer_send(a.peer, &from, 1, 7, within(0.01), &late));
    FINISH(start_flush(a.peer), TOW_OK);
    tow_op_cancel(cancelled);
    FINISH(cancelled, TOW_CANCELLED);
    FINISH(late, TOW_TIMEOUT);
    FINISH(start_send(a.peer, "next", 5, 7), TOW_OK);
    FINISH(start_recv(b.peer, other_buffer, LARGE, 7), TOW_OK);
    CHECK_TEXT(other_buffer, "next");
    close_side(a);
    close_side(b);
}

LINK_TEST(a_gather_ends_after_all_its_ops_on_any_node)
{
    side a, b;
    open_sides(&a, &b);
    fill(buffer, LARGE, 1);
    tow_op *all,
        *ops[] = {start_send(a.peer, buffer, LARGE, 1), start_send(a.peer, "", 0, 2),
                  start_recv(b.peer, other_buffer, LARGE, 1), start_recv(a.peer, NULL, 0, 3)};
    CHECK_OK(tow_op_gather(ops, COUNT(ops), NULL, &all));
    for (size_t i = 0; i + 1 < COUNT(ops); i++)
        FINISH(ops[i], TOW_OK);
    CHECK_EQUAL(tow_op_poll(all), TOW_PENDING);
    FINISH(start_send(b.peer, "", 0, 3), TOW_OK);
    FINISH(all, TOW_OK);
    CHECK_EQUAL(tow_op_status(ops[3]), TOW_OK);
    CHECK(has_pattern(other_buffer, LARGE, 1));
    tow_op_release(ops[3]);
    CHECK_OK(tow_op_gather(NULL, 0, NULL, &all));
    FINISH(all, TOW_OK);
    close_side(a);
    close_side(b);
}

LINK_TEST(the_first_op_to_end_is_named_and_the_others_run_on)
{
    side a, b;
    open_sides(&a, &b);
    for (size_t winner = 0; winner < 3; winner++) {
        tow_peer *senders[] = {b.peer, a.peer, b.peer};
        tow_op *first, *again,
            *ops[] = {start_recv(a.peer, NULL, 0, 0), start_recv(b.peer, NULL, 0, 1),
                      start_recv(a.peer, NULL, 0, 2)};
        CHECK_OK(tow_op_first(ops, COUNT(ops), within(0.001), &first));
        FINISH(first, TOW_TIMEOUT);
        CHECK_OK(tow_op_first(ops, COUNT(ops), NULL, &first));
        FINISH(start_send(senders[winner], "", 0, winner), TOW_OK);
        CHECK_OK(tow_op_wait(first));
        CHECK_OK(tow_op_first(ops, COUNT(ops), NULL, &again));
        CHECK_EQUAL(tow_op_first_index(first), winner);
        CHECK_EQUAL(tow_op_first_index(again), winner);
        FINISH(first, TOW_OK);
        FINISH(again, TOW_OK);
        for (size_t i = 0; i < COUNT(ops); i++) {
            CHECK_EQUAL(tow_op_status(ops[i]), i == winner ? TOW_OK : TOW_PENDING);
            tow_op_cancel(ops[i]);
            FINISH(ops[i], i == winner ? TOW_OK : TOW_CANCELLED);
        }
    }
    tow_op *none;
    CHECK_FAILS(tow_op_first(NULL, 0, NULL, &none), TOW_INVALID);
    close_side(a);
    close_side(b);
}

LINK_TEST(a_gather_that_fails_has_cancelled_the_rest)
{
    static const tow_status ends[] = {TOW_CANCELLED, TOW_TIMEOUT, TOW_TRUNCATED};
    side a, b;
    open_sides(&a, &b);
    for (size_t i = 0; i < COUNT(ends); i++) {
        tow_op *all, *ops[] = {start_recv(a.peer, NULL, 0, 1), start_send(a.peer, buffer, LARGE, 2),
                               start_recv(b.peer, other_buffer, 1, 3)};
        CHECK_OK(
            tow_op_gather(ops, COUNT(ops), ends[i] == TOW_TIMEOUT ? within(0.01) : NULL, &all));
        if (ends[i] == TOW_CANCELLED)
            tow_op_cancel(all);
        if (ends[i] == TOW_TRUNCATED)
            FINISH(start_send(a.peer, "long", 4, 3), TOW_OK);
        FINISH(all, ends[i]);
        for (size_t j = 0; j < COUNT(ops); j++) {
            bool culprit = j == 2 && ends[i] == TOW_TRUNCATED;
            CHECK_EQUAL(tow_op_status(ops[j]), culprit ? TOW_TRUNCATED : TOW_CANCELLED);
            tow_op_release(ops[j]);
        }
    }
    close_side(a);
    close_side(b);
}

TEST(a_node_lists_what_it_waits_for)
{
    side a, b;
    tow_pending pending[2];
    open_sides(&a, &b);
    tow_op *send = start_send(a.peer, buffer, LARGE, 5), *recv = start_recv(a.peer, NULL, 0, 6);
    CHECK_EQUAL(tow_node_pending(a.node, pending, 1), 2);
    CHECK_TEXT(pending->kind, "send");
    CHECK_TEXT(pending->peer, tow_peer_name(a.peer));
    CHECK(pending->tag == 5 && pending->size == LARGE && pending->age >= 0);
    close_side(a);
    FINISH(send, TOW_CLOSED);
    FINISH(recv, TOW_CLOSED);
    close_side(b);
}
