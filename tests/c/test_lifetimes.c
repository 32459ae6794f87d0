/* How connections begin and end, and how long objects last. */
#include "nodes.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

static char buffer[LARGE];

LINK_TEST(an_address_connects_without_a_listener_and_an_accept_can_be_put_back)
{
    tow_node *callee = make_node(), *caller = make_node();
    const void *address;
    size_t size;
    tow_op *op;
    CHECK_OK(tow_node_address(callee, &address, &size));
    CHECK_OK(tow_node_connect_address(caller, address, size, NULL, &op));
    side a = {caller, peer_of(op)};
    CHECK_OK(tow_node_accept(callee, NULL, &op));
    AWAIT(op, TOW_OK);
    CHECK_OK(tow_op_put_back(op));
    tow_op_release(op);
    CHECK_OK(tow_node_accept(callee, NULL, &op));
    side b = {callee, peer_of(op)};
    CHECK(!tow_peer_listener(b.peer) && !tow_peer_remote_address(b.peer));
    FINISH(start_send(a.peer, "hello", 6, 1), TOW_OK);
    FINISH(start_recv(b.peer, buffer, 6, 1), TOW_OK);
    CHECK_TEXT(buffer, "hello");
    close_side(a);
    close_side(b);
}

LINK_TEST(a_connect_that_is_put_back_closes_its_peer_in_good_order)
{
    tow_node *callee = make_node(), *caller = make_node();
    const void *address;
    size_t size;
    tow_op *connect, *accept;
    CHECK_OK(tow_node_address(callee, &address, &size));
    CHECK_OK(tow_node_connect_address(caller, address, size, NULL, &connect));
    AWAIT(connect, TOW_OK);
    CHECK_OK(tow_op_put_back(connect));
    CHECK_FAILS(tow_op_put_back(connect), TOW_INVALID);
    tow_op_release(connect);
    CHECK_EQUAL(tow_node_peers(caller, NULL, 0), 0);
    CHECK_OK(tow_node_accept(callee, NULL, &accept));
    side b = {callee, peer_of(accept)};
    FINISH(start_recv(b.peer, buffer, 1, 0), TOW_PEER_CLOSED);
    close_side(b);
    tow_node_destroy(caller);
}

LINK_TEST(only_the_right_token_is_let_in)
{
    static const char *const tokens[] = {"sesame", "barley", NULL, "sesame"};
    tow_node *nodes[COUNT(tokens)];
    tow_listener *listener;
    for (size_t i = 0; i < COUNT(tokens); i++) {
        tow_node_options options = node_options();
        options.token = tokens[i];
        CHECK_OK(tow_node_create(&options, &nodes[i]));
    }
    CHECK_OK(tow_node_listen(nodes[0], NULL, &listener));
    for (size_t i = 1; i < COUNT(tokens); i++) {
        tow_op *op;
        CHECK_OK(tow_node_connect(nodes[i], tow_listener_address(listener), NULL, &op));
        FINISH(op, i == 3 ? TOW_OK : TOW_AUTH_ERROR);
    }
    CHECK_EQUAL(tow_node_peers(nodes[0], NULL, 0), 1);
    tow_listener_release(listener);
    for (size_t i = 0; i < COUNT(tokens); i++)
        tow_node_destroy(nodes[i]);
}

static void send_and_leave(side there)
{
    for (uint64_t i = 0; i < 100; i++)
        FINISH(start_send(there.peer, &i, sizeof i, 7), TOW_OK);
    tow_op *unmatched = start_send(there.peer, buffer, LARGE, 8);
    FINISH(start_close(there.peer), TOW_OK);
    FINISH(unmatched, TOW_CLOSED);
    FINISH(start_send(there.peer, "", 0, 7), TOW_CLOSED);
    FINISH(start_close(there.peer), TOW_OK);
}

LINK_TEST(what_was_sent_before_a_close_outlasts_the_sender)
{
    pid_t child;
    tow_op *gone;
    side here = open_remote(send_and_leave, &child);
    CHECK_OK(tow_peer_closed(here.peer, NULL, &gone));
    FINISH(gone, TOW_OK);
    test_join(child);
    CHECK(!tow_peer_alive(here.peer));
    for (uint64_t i = 0, number = 0; i < 100; i++) {
        FINISH(start_recv(here.peer, &number, sizeof number, 7), TOW_OK);
        CHECK_EQUAL(number, i);
    }
    FINISH(start_recv(here.peer, NULL, 0, 8), TOW_PEER_CLOSED);
    FINISH(start_send(here.peer, "", 0, 7), TOW_PEER_CLOSED);
    close_side(here);
}

LINK_TEST(closing_a_node_ends_its_ops_and_refuses_new_ones)
{
    side a, b;
    tow_op *op, *ops[4];
    tow_listener *listener;
    open_sides(&a, &b);
    ops[0] = start_recv(b.peer, NULL, 0, 1);
    ops[1] = start_send(b.peer, buffer, LARGE, 2);
    CHECK_OK(tow_node_recv(b.node, NULL, 0, 0, TOW_ANY_TAG, NULL, &ops[2]));
    CHECK_OK(tow_node_accept(b.node, NULL, &ops[3]));
    for (int twice = 0; twice < 2; twice++) {
        CHECK_OK(tow_node_close(b.node, NULL, &op));
        FINISH(op, TOW_OK);
    }
    for (size_t i = 0; i < COUNT(ops); i++) {
        CHECK_EQUAL(tow_op_status(ops[i]), TOW_CLOSED);
        tow_op_release(ops[i]);
    }
    CHECK_FAILS(tow_node_listen(b.node, NULL, &listener), TOW_CLOSED);
    CHECK_OK(tow_node_accept(b.node, NULL, &op));
    FINISH(op, TOW_CLOSED);
    FINISH(start_recv(a.peer, NULL, 0, 2), TOW_PEER_CLOSED);
    close_side(a);
    close_side(b);
}

static void stay(side there)
{
    FINISH(start_send(there.peer, "", 0, 0), TOW_OK);
    for (;;)
        pause();
}

static side open_frozen(pid_t *child)
{
    side here = open_remote(stay, child);
    FINISH(start_recv(here.peer, NULL, 0, 0), TOW_OK);
    freeze(*child);
    return here;
}

LINK_TEST(a_killed_peer_fails_its_own_ops_and_no_others)
{
    pid_t child;
    side here = open_frozen(&child);
    tow_op *from_anyone, *ops[] = {start_send(here.peer, buffer, LARGE, 1),
                                   start_recv(here.peer, NULL, 0, 1), start_flush(here.peer)};
    CHECK_OK(tow_node_recv(here.node, NULL, 0, 0, TOW_ANY_TAG, NULL, &from_anyone));
    murder(child);
    for (size_t i = 0; i < COUNT(ops); i++) {
        AWAIT(ops[i], TOW_PEER_LOST);
        CHECK_MENTIONS(tow_op_error(ops[i]), tow_peer_name(here.peer));
        tow_op_release(ops[i]);
    }
    FINISH(start_send(here.peer, "", 0, 1), TOW_PEER_LOST);
    CHECK_EQUAL(tow_op_poll(from_anyone), TOW_PENDING);
    close_side(here);
    FINISH(from_anyone, TOW_CLOSED);
}

LINK_TEST(a_cancel_and_an_abort_do_not_wait_for_a_frozen_peer)
{
    pid_t child;
    side here = open_frozen(&child);
    tow_op *close, *send = start_send(here.peer, buffer, LARGE, 1), *flush = start_flush(here.peer);
    tow_op_cancel(send);
    FINISH(send, TOW_CANCELLED);
    CHECK_OK(tow_peer_close(here.peer, &aborting, &close));
    CHECK_EQUAL(tow_op_wait_for(close, 5), TOW_OK);
    tow_op_release(close);
    FINISH(flush, TOW_CLOSED);
    close_side(here);
    murder(child);
}

typedef struct record {
    tow_log_level level;
    char text[1024];
} record;

static record records[8];
static _Atomic size_t record_count;
static sem_t recorded;
static tow_node *_Atomic logged_node;

static void keep_record(tow_log_level level, const char *text, void *context)
{
    record *entry = (record *)context + record_count++;
    CHECK(entry < records + COUNT(records));
    entry->level = level;
    snprintf(entry->text, sizeof entry->text, "%s", text);
    tow_node_pending(logged_node, NULL, 0); /* Would deadlock under the node's lock. */
    sem_post(&recorded);
}

LINK_TEST(the_log_handler_hears_what_reaches_its_level)
{
    pid_t child;
    tow_listener *listeners[3];
    side here = open_frozen(&child);
    logged_node = here.node;
    sem_init(&recorded, 0, 0);
    tow_log_set_handler(TOW_LOG_WARNING, keep_record, records);
    CHECK_OK(tow_node_listen(here.node, NULL, &listeners[0]));
    murder(child);
    sem_wait(&recorded);
    CHECK_EQUAL(records[0].level, TOW_LOG_WARNING);
    CHECK_MENTIONS(records[0].text, tow_peer_name(here.peer));

    tow_log_set_handler(TOW_LOG_INFO, keep_record, records);
    CHECK_OK(tow_node_listen(here.node, NULL, &listeners[1]));
    sem_wait(&recorded);
    CHECK_EQUAL(records[1].level, TOW_LOG_INFO);
    CHECK_MENTIONS(records[1].text, tow_listener_address(listeners[1]));

    tow_log_set_handler(TOW_LOG_DEBUG, NULL, NULL);
    CHECK_OK(tow_node_listen(here.node, NULL, &listeners[2]));
    close_side(here);
    CHECK_EQUAL(record_count, 2);
    for (size_t i = 0; i < COUNT(listeners); i++)
        tow_listener_release(listeners[i]);
}

enum { NODE, LISTENER, PEER, RECEIVED, PENDING, QUEUE, OBJECTS };

static void never_called(tow_op *op, void *context)
{
    (void)op, (void)context;
    FAIL("a queue that nobody ran has called back");
}

static void release_in_order(tow_node *caller, const int *order)
{
    tow_node *node = make_node();
    tow_listener *listener;
    tow_queue *queue;
    tow_op *connect, *accept;
    CHECK_OK(tow_queue_create(&queue));
    CHECK_OK(tow_node_listen(node, NULL, &listener));
    CHECK_OK(tow_node_connect(caller, tow_listener_address(listener), NULL, &connect));
    CHECK_OK(tow_node_accept(node, NULL, &accept));
    tow_peer *peer = peer_of(accept), *far = peer_of(connect);
    tow_op *received = start_recv(peer, NULL, 0, 1), *pending = start_recv(peer, NULL, 0, 2);
    CHECK_OK(tow_op_on_done(pending, queue, never_called, NULL));
    FINISH(start_send(far, "kept", 5, 1), TOW_OK);
    AWAIT(received, TOW_OK);
    tow_peer_release(far);
    bool destroyed = false;
    for (int i = 0; i < OBJECTS; i++) {
        if (order[i] == NODE) {
            tow_node_destroy(node);
            destroyed = true;
        } else if (order[i] == LISTENER) {
            CHECK_TEXT(tow_listener_host(listener), "127.0.0.1");
            tow_listener_release(listener);
        } else if (order[i] == PEER) {
            CHECK_TEXT(tow_listener_address(tow_peer_listener(peer)), tow_peer_local_address(peer));
            FINISH(start_send(peer, "", 0, 3), destroyed ? TOW_CLOSED : TOW_OK);
            tow_peer_release(peer);
        } else if (order[i] == RECEIVED) {
            CHECK_TEXT((const char *)tow_op_data(received), "kept");
            CHECK_EQUAL(tow_peer_alive(tow_op_peer(received)), !destroyed);
            tow_op_release(received);
        } else if (order[i] == PENDING) {
            CHECK_EQUAL(tow_op_poll(pending), destroyed ? TOW_CLOSED : TOW_PENDING);
            tow_op_release(pending);
        } else {
            tow_queue_destroy(queue);
        }
    }
}

/* Every rotation of one order and of its reverse: each object goes first and last. */
LINK_TEST(objects_may_be_released_in_any_order)
{
    tow_node *caller = make_node();
    for (int round = 0; round < 2 * OBJECTS; round++) {
        int order[OBJECTS];
        for (int i = 0; i < OBJECTS; i++)
            order[i] = (round + (round < OBJECTS ? i : OBJECTS - i)) % OBJECTS;
        release_in_order(caller, order);
    }
    tow_node_destroy(caller);
    tow_node_destroy(NULL);
    tow_listener_release(NULL);
    tow_peer_release(NULL);
    tow_op_release(NULL);
    tow_queue_destroy(NULL);
}

TEST(without_a_log_handler_a_refused_caller_is_named_on_standard_error)
{
    int ends[2];
    char printed[1024] = "";
    tow_node *called, *caller;
    tow_listener *listener;
    tow_op *op;
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    options.token = "one";
    CHECK_OK(tow_node_create(&options, &called));
    options.token = "two";
    CHECK_OK(tow_node_create(&options, &caller));
    CHECK_OK(tow_node_listen(called, NULL, &listener));
    CHECK_EQUAL(pipe(ends), 0);
    int original = dup(STDERR_FILENO);
    if (original < 0)
        abort();
    dup2(ends[1], STDERR_FILENO);
    tow_status status = tow_node_connect(caller, tow_listener_address(listener), NULL, &op);
    ssize_t size = status == TOW_OK ? read(ends[0], printed, sizeof printed - 1) : 0;
    dup2(original, STDERR_FILENO);
    CHECK_EQUAL(size > 0, true);
    CHECK_MENTIONS(printed, "towline: refused a connection");
    CHECK_MENTIONS(printed, "TOWLINE_TOKEN");
    CHECK_EQUAL(tow_op_wait(op), TOW_AUTH_ERROR);
    tow_op_release(op);
    tow_listener_release(listener);
    tow_node_destroy(caller);
    tow_node_destroy(called);
    close(original);
    close(ends[0]);
    close(ends[1]);
}
