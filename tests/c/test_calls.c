/* Calls: their answers, their order, their limits, and what ends them. */
#include "nodes.h"

static const size_t both_sizes[] = {SMALL, LARGE};

static tow_op *start_call(tow_peer *peer, uint64_t tag, const void *data, size_t size)
{
    tow_op *op;
    tow_buffer buffer = tow_host_buffer(data, size);
    CHECK_OK(tow_peer_call(peer, "work", tag, &buffer, 1, NULL, &op));
    return op;
}

static tow_op *start_tell(tow_peer *peer, const void *data, size_t size)
{
    tow_op *op;
    tow_buffer buffer = tow_host_buffer(data, size);
    CHECK_OK(tow_peer_tell(peer, "work", 0, &buffer, 1, NULL, &op));
    return op;
}

static tow_op *start_take(tow_node *node, double seconds)
{
    tow_op *op;
    CHECK_OK(tow_node_take_call(node, "work", within(seconds), &op));
    return op;
}

static tow_op *take(tow_node *node)
{
    tow_op *op = start_take(node, TOW_FOREVER);
    AWAIT(op, TOW_OK);
    return op;
}

static tow_op *start_reply(tow_op *call, const void *data, size_t size)
{
    tow_op *op;
    tow_buffer buffer = tow_host_buffer(data, size);
    CHECK_OK(tow_call_reply(call, &buffer, 1, &op));
    return op;
}

static void echo_one(tow_op *call)
{
    FINISH(start_reply(call, tow_op_data(call), tow_op_message(call)->size), TOW_OK);
    tow_op_release(call);
}

static void open_serving(side *caller, side *callee)
{
    open_sides(caller, callee);
    CHECK_OK(tow_node_serve(callee->node, "work"));
}

static void echo_until_empty(side there)
{
    CHECK_OK(tow_node_serve(there.node, "work"));
    FINISH(start_send(there.peer, NULL, 0, 0), TOW_OK);
    for (bool last = false; !last;) {
        tow_op *call = take(there.node);
        CHECK(tow_op_peer(call) == there.peer);
        last = !tow_op_message(call)->size;
        echo_one(call);
    }
}

static side open_echo(pid_t *child)
{
    side here = open_remote(echo_until_empty, child);
    FINISH(start_recv(here.peer, NULL, 0, 0), TOW_OK);
    return here;
}

LINK_TEST(calls_of_every_size_come_back_whole_from_another_process)
{
    static const size_t sizes[] = {1, 32768, 32769, LARGE, 25, (5 << 20) + 1, 0};
    tow_op *calls[COUNT(sizes)];
    void *requests[COUNT(sizes)];
    pid_t child;
    side here = open_echo(&child);
    for (unsigned i = 0; i < COUNT(sizes); i++)
        calls[i] = start_call(here.peer, 0, requests[i] = make_pattern(sizes[i], i), sizes[i]);
    for (unsigned i = 0; i < COUNT(sizes); i++) {
        AWAIT(calls[i], TOW_OK);
        free(requests[i]);
        CHECK_EQUAL(tow_op_message(calls[i])->size, sizes[i]);
        CHECK(has_pattern(tow_op_data(calls[i]), sizes[i], i));
        tow_op_release(calls[i]);
    }
    close_side(here);
    test_join(child);
}

LINK_TEST(a_call_to_a_frozen_peer_lets_go_of_its_buffer_when_it_is_cancelled)
{
    pid_t child;
    side here = open_echo(&child);
    freeze(child);
    for (size_t i = 0; i < COUNT(both_sizes); i++) {
        void *request = make_pattern(both_sizes[i], 1);
        tow_op *call = start_call(here.peer, i, request, both_sizes[i]);
        tow_op_cancel(call);
        CHECK_EQUAL(tow_op_status(call), TOW_CANCELLED);
        tow_op_release(call);
        free(request);
    }
    tow_op *call = start_call(here.peer, 0, "x", 1);
    murder(child);
    FINISH(call, TOW_PEER_LOST);
    close_side(here);
}

LINK_TEST(a_cancel_reaches_the_taker_and_the_late_reply_is_dropped)
{
    side a, b;
    open_serving(&a, &b);
    void *data = make_pattern(LARGE, 1);
    for (size_t i = 0; i < COUNT(both_sizes); i++) {
        tow_op *call = start_call(a.peer, 0, data, both_sizes[i]), *taken = take(b.node), *watch;
        CHECK_OK(tow_call_abandoned(taken, &watch));
        CHECK_EQUAL(tow_op_status(watch), TOW_PENDING);
        tow_op_cancel(call);
        FINISH(call, TOW_CANCELLED);
        FINISH(watch, TOW_OK);
        call = start_call(a.peer, 0, "mine", 5);
        echo_one(taken);
        echo_one(take(b.node));
        AWAIT(call, TOW_OK);
        CHECK_TEXT((char *)tow_op_data(call), "mine");
        tow_op_release(call);
    }
    free(data);
    close_side(a);
    close_side(b);
}

TEST(a_call_is_answered_exactly_once)
{
    side a, b;
    tow_op *op;
    open_serving(&a, &b);
    tow_op *call = start_call(a.peer, 0, NULL, 0), *taken = take(b.node), *watch;
    CHECK_OK(tow_call_abandoned(taken, &watch));
    CHECK_FAILS(tow_call_abandoned(taken, &op), TOW_INVALID);
    CHECK_FAILS(tow_call_refuse(call, "not a take"), TOW_INVALID);
    CHECK_OK(tow_call_refuse(taken, "no\nway"));
    CHECK_FAILS(tow_call_reply(taken, NULL, 0, &op), TOW_INVALID);
    FINISH(watch, TOW_CLOSED);
    tow_op_release(taken);
    AWAIT(call, TOW_REMOTE_ERROR);
    CHECK_MENTIONS(tow_op_error(call), "no?way");
    CHECK(!tow_op_data(call));
    tow_op_release(call);

    call = start_call(a.peer, 0, NULL, 0);
    tow_op_release(take(b.node));
    AWAIT(call, TOW_REMOTE_ERROR);
    CHECK_MENTIONS(tow_op_error(call), "without an answer");
    tow_op_release(call);
    close_side(a);
    close_side(b);
}

TEST(stopping_to_serve_ends_what_waits_but_not_what_was_taken)
{
    side a, b;
    open_serving(&a, &b);
    CHECK_FAILS(tow_node_serve(b.node, "work"), TOW_INVALID);
    CHECK_FAILS(tow_node_serve(b.node, NULL), TOW_INVALID);
    tow_op *first = start_call(a.peer, 0, NULL, 0), *second = start_call(a.peer, 0, NULL, 0);
    FINISH(start_flush(a.peer), TOW_OK);
    tow_op *taken = take(b.node);
    tow_node_stop_serving(b.node, "work");
    FINISH(second, TOW_NOT_FOUND);
    FINISH(start_take(b.node, TOW_FOREVER), TOW_CLOSED);
    echo_one(taken);
    FINISH(first, TOW_OK);
    CHECK_OK(tow_node_serve(b.node, "work"));
    tow_op *pending = start_take(b.node, TOW_FOREVER);
    close_side(b);
    FINISH(pending, TOW_CLOSED);
    close_side(a);
}

static void check_nothing_came(side caller, side callee)
{
    FINISH(start_flush(caller.peer), TOW_OK);
    FINISH(start_take(callee.node, 0), TOW_TIMEOUT);
}

TEST(calls_beyond_the_limits_wait_in_the_caller)
{
    enum { LANES = 5, EACH = TOW_CALLS_IN_FLIGHT + 1, ALL = LANES * EACH };
    static tow_op *calls[ALL], *taken[ALL];
    side a, b;
    open_serving(&a, &b);
    for (size_t i = 0; i < EACH; i++)
        calls[i] = start_call(a.peer, 0, NULL, 0);
    size_t count = 0;
    while (count < TOW_CALLS_IN_FLIGHT)
        taken[count++] = take(b.node);
    check_nothing_came(a, b);
    for (size_t i = EACH; i < ALL; i++)
        calls[i] = start_call(a.peer, i / EACH, NULL, 0);
    while (count < (size_t)4 * TOW_CALLS_IN_FLIGHT)
        taken[count++] = take(b.node);
    check_nothing_came(a, b);
    for (size_t i = 0; i < ALL; i++)
        echo_one(i < count ? taken[i] : take(b.node));
    for (size_t i = 0; i < ALL; i++)
        FINISH(calls[i], TOW_OK);
    close_side(a);
    close_side(b);
}

LINK_TEST(what_was_told_outlasts_its_caller_and_calls_do_not)
{
    side a, b;
    tow_op *watch;
    open_serving(&a, &b);
    tow_op *running = start_call(a.peer, 0, NULL, 0), *taken = take(b.node);
    tow_op *waiting = start_call(a.peer, 0, NULL, 0);
    for (unsigned i = 0; i < COUNT(both_sizes); i++) {
        void *data = make_pattern(both_sizes[i], i);
        FINISH(start_tell(a.peer, data, both_sizes[i]), TOW_OK);
        free(data);
    }
    FINISH(start_close(a.peer), TOW_OK);
    FINISH(running, TOW_CLOSED);
    FINISH(waiting, TOW_CLOSED);
    CHECK_OK(tow_call_abandoned(taken, &watch));
    FINISH(watch, TOW_OK);
    echo_one(taken);
    for (unsigned i = 0; i < COUNT(both_sizes); i++) {
        taken = take(b.node);
        CHECK(has_pattern(tow_op_data(taken), both_sizes[i], i));
        echo_one(taken);
    }
    FINISH(start_take(b.node, 0), TOW_TIMEOUT);
    close_side(a);
    close_side(b);
}

LINK_TEST(replies_that_were_given_outlast_a_close)
{
    enum { CALLS = 40, SIZE = 30000 };
    tow_op *calls[CALLS], *replies[CALLS];
    side a, b;
    open_serving(&a, &b);
    void *data = make_pattern(LARGE, 1);
    for (size_t i = 0; i < CALLS; i++)
        calls[i] = start_call(a.peer, 0, NULL, 0);
    tow_op *unanswered = start_call(a.peer, 0, NULL, 0);
    for (size_t i = 0; i < CALLS; i++) {
        tow_op *taken = take(b.node);
        replies[i] = start_reply(taken, data, i % 8 == 7 ? LARGE : SIZE);
        tow_op_release(taken);
    }
    FINISH(start_close(b.peer), TOW_OK);
    for (size_t i = 0; i < CALLS; i++) {
        FINISH(replies[i], TOW_OK);
        AWAIT(calls[i], TOW_OK);
        CHECK(has_pattern(tow_op_data(calls[i]), i % 8 == 7 ? LARGE : SIZE, 1));
        tow_op_release(calls[i]);
    }
    FINISH(unanswered, TOW_PEER_CLOSED);
    free(data);
    close_side(a);
    close_side(b);
}

LINK_TEST(without_a_token_only_shared_memory_earns_trust)
{
    side a, b;
    tow_op *check;
    setenv("XDG_CONFIG_HOME", "/dev/null", 1);
    setenv("TOWLINE_ALLOW_ANYONE", "1", 1);
    open_sides(&a, &b);
    bool local = !strcmp(test_link, "shm");
    CHECK(tow_peer_trusted(a.peer) == local && tow_peer_trusted(b.peer) == local);
    CHECK_OK(tow_peer_check_trust(a.peer, &check));
    FINISH(check, local ? TOW_OK : TOW_AUTH_ERROR);
    close_side(a);
    close_side(b);
}
