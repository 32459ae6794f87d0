/* Ops that stand for others, and for work of the program. */
#include "nodes.h"

static tow_op *start_promise(tow_node *node, const tow_op_options *options)
{
    tow_op *promise;
    CHECK_OK(tow_node_promise(node, options, &promise));
    return promise;
}

LINK_TEST(a_promise_ends_with_the_message_and_the_data_of_its_target)
{
    static char sent[SMALL];
    side here, there;
    open_sides(&here, &there);
    tow_op *promise = start_promise(here.node, NULL), *recv = start_recv(here.peer, NULL, 0, 7);
    CHECK_OK(tow_op_resolve(promise, recv));
    CHECK_FAILS(tow_op_resolve(promise, recv), TOW_INVALID);
    tow_op_release(recv);
    CHECK_EQUAL(tow_op_poll(promise), TOW_PENDING);
    fill(sent, sizeof sent, 1);
    FINISH(start_send(there.peer, sent, sizeof sent, 7), TOW_OK);
    AWAIT(promise, TOW_OK);
    CHECK_EQUAL(tow_op_message(promise)->size, sizeof sent);
    CHECK(has_pattern(tow_op_data(promise), sizeof sent, 1));
    tow_op_release(promise);
    close_side(here);
    close_side(there);
}

TEST(stopping_a_promise_cancels_its_target_and_refuses_a_later_one)
{
    tow_node *node = make_node(), *other = make_node();
    tow_op *accept, *foreign;
    CHECK_OK(tow_node_accept(node, NULL, &accept));
    CHECK_OK(tow_node_accept(other, NULL, &foreign));
    tow_op *expired = start_promise(node, within(0)), *promise = start_promise(node, NULL);
    AWAIT(expired, TOW_TIMEOUT);
    CHECK_FAILS(tow_op_resolve(expired, accept), TOW_INVALID);
    CHECK_FAILS(tow_op_resolve(promise, foreign), TOW_INVALID);
    CHECK_FAILS(tow_op_resolve(promise, promise), TOW_INVALID);
    CHECK_FAILS(tow_op_resolve(accept, promise), TOW_INVALID);
    CHECK_OK(tow_op_resolve(promise, accept));
    tow_op_cancel(promise);
    FINISH(promise, TOW_CANCELLED);
    FINISH(accept, TOW_CANCELLED);
    tow_op_release(expired);
    tow_op_release(foreign);
    tow_node_destroy(node);
    tow_node_destroy(other);
}

TEST(a_custom_op_ends_only_when_it_is_completed_also_after_a_timeout_or_a_close)
{
    tow_node *node = make_node();
    tow_op *late, *late_stopping, *failed, *failed_stopping, *done, *done_stopping;
    CHECK_OK(tow_node_custom_op(node, "sorting", within(0), &late, &late_stopping));
    CHECK_OK(tow_node_custom_op(node, "sorting", NULL, &failed, &failed_stopping));
    CHECK_OK(tow_node_custom_op(node, "sorting", NULL, &done, &done_stopping));
    FINISH(late_stopping, TOW_OK);
    CHECK_EQUAL(tow_op_poll(late), TOW_PENDING);
    CHECK_OK(tow_op_complete(late, TOW_CANCELLED, NULL));
    CHECK_MENTIONS(tow_op_error(late), "the sorting did not end");
    FINISH(late, TOW_TIMEOUT);
    CHECK_FAILS(tow_op_complete(failed_stopping, TOW_OK, NULL), TOW_INVALID);
    CHECK_OK(tow_op_complete(failed, TOW_MISMATCH, "100% wrong"));
    CHECK_FAILS(tow_op_complete(failed, TOW_OK, NULL), TOW_INVALID);
    CHECK_TEXT(tow_op_error(failed), "100% wrong");
    FINISH(failed, TOW_MISMATCH);
    FINISH(failed_stopping, TOW_OK);
    tow_node_destroy(node);
    CHECK_EQUAL(tow_op_status(done_stopping), TOW_PENDING);
    CHECK_OK(tow_op_complete(done, TOW_OK, NULL));
    FINISH(done, TOW_OK);
    FINISH(done_stopping, TOW_OK);
}
