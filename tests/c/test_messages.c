/* What arrives, where, and in which order. */
#include "nodes.h"

static const size_t both_sizes[] = {SMALL, LARGE};
static char buffer[LARGE];

static void echo(side there)
{
    for (;;) {
        tow_op *recv;
        CHECK_OK(tow_peer_recv(there.peer, NULL, 0, 0, TOW_ANY_TAG, NULL, &recv));
        if (tow_op_wait(recv) != TOW_OK) {
            FINISH(recv, TOW_PEER_CLOSED);
            return;
        }
        const tow_message *message = tow_op_message(recv);
        FINISH(start_send(there.peer, tow_op_data(recv), message->size, message->tag), TOW_OK);
        tow_op_release(recv);
    }
}

LINK_TEST(messages_of_unknown_size_come_back_whole_from_another_process)
{
    static const size_t sizes[] = {0, 1, 24, 25, 32768, 32769, 131072, LARGE, (5 << 20) + 1};
    pid_t child;
    side here = open_remote(echo, &child);
    for (unsigned i = 0; i < COUNT(sizes); i++) {
        void *data = make_pattern(sizes[i], i);
        FINISH(start_send(here.peer, data, sizes[i], UINT64_MAX - i), TOW_OK);
        free(data);
        tow_op *recv = start_recv(here.peer, NULL, 0, UINT64_MAX - i);
        AWAIT(recv, TOW_OK);
        CHECK(tow_op_message(recv)->peer == here.peer && tow_op_peer(recv) == here.peer);
        CHECK_EQUAL(tow_op_message(recv)->size, sizes[i]);
        CHECK(has_pattern(tow_op_data(recv), sizes[i], i));
        tow_op_release(recv);
    }
    CHECK_EQUAL(counter_of(here.node, "messages_received"), COUNT(sizes));
    close_side(here);
    test_join(child);
}

/* Cuts `size` bytes into pieces of `step`, each with a gap behind it and every third with an empty
 * piece in front. */
static tow_buffer *scatter(char *memory, size_t size, size_t step, size_t *count)
{
    tow_buffer *parts = calloc(2 * (size / step + 1), sizeof *parts);
    CHECK(parts);
    *count = 0;
    for (size_t at = 0; at < size; at += step) {
        *count += at / step % 3 == 0;
        parts[(*count)++] =
            tow_host_buffer(memory + at + at / step, size - at < step ? size - at : step);
    }
    return parts;
}

static void echo_scattered(tow_peer *peer, size_t size, size_t send_step, size_t recv_step)
{
    char *flat = make_pattern(size, 1), *from = calloc(2, size), *into = calloc(2, size);
    size_t sent_count, received_count;
    tow_buffer *sent = scatter(from, size, send_step, &sent_count);
    tow_buffer *received = scatter(into, size, recv_step, &received_count);
    for (size_t i = 0, at = 0; i < sent_count; at += sent[i++].size)
        if (sent[i].size)
            memcpy(sent[i].data, flat + at, sent[i].size);
    tow_op *send, *recv;
    CHECK_OK(tow_peer_recv(peer, received, received_count, 1, TOW_EXACT_TAG, NULL, &recv));
    CHECK_OK(tow_peer_send(peer, sent, sent_count, 1, NULL, &send));
    free(sent); /* The array is read during the call. */
    FINISH(send, TOW_OK);
    FINISH(recv, TOW_OK);
    for (size_t i = 0, at = 0; i < received_count; at += received[i++].size) {
        const char *piece = received[i].data;
        CHECK(!piece || (!memcmp(piece, flat + at, received[i].size) && !piece[received[i].size]));
    }
    free(received);
    free(into);
    free(from);
    free(flat);
}

LINK_TEST(scattered_buffers_need_not_be_cut_alike)
{
    pid_t child;
    side here = open_remote(echo, &child);
    echo_scattered(here.peer, SMALL, 7, 64);
    echo_scattered(here.peer, LARGE, 100, 300000);
    echo_scattered(here.peer, LARGE, 300000, 100);
    echo_scattered(here.peer, LARGE, 4099, 5003);
    close_side(here);
    test_join(child);
}

static uint64_t tag_matching(tow_node *node, uint64_t tag, uint64_t mask)
{
    tow_op *recv;
    CHECK_OK(tow_node_recv(node, NULL, 0, tag, mask, NULL, &recv));
    AWAIT(recv, TOW_OK);
    uint64_t found = tow_op_message(recv)->tag;
    tow_op_release(recv);
    return found;
}

LINK_TEST(a_receive_takes_the_oldest_message_that_its_mask_lets_through)
{
    static const uint64_t tags[] = {0x11, 0x21, 0x22, 0x12, 0x31};
    side a, b;
    open_sides(&a, &b);
    for (size_t i = 0; i < COUNT(tags); i++)
        FINISH(start_send(a.peer, "", 0, tags[i]), TOW_OK);
    FINISH(start_flush(a.peer), TOW_OK);
    CHECK_EQUAL(tag_matching(b.node, 0x12, TOW_EXACT_TAG), 0x12);
    CHECK_EQUAL(tag_matching(b.node, 0x2f, 0xf0), 0x21);
    CHECK_EQUAL(tag_matching(b.node, 0x99, TOW_ANY_TAG), 0x11);
    CHECK_EQUAL(tag_matching(b.node, 0x01, 0x0f), 0x31);
    CHECK_EQUAL(tag_matching(b.node, 0, TOW_ANY_TAG), 0x22);
    close_side(a);
    close_side(b);
}

LINK_TEST(a_message_goes_to_the_oldest_receive_of_any_kind)
{
    side a, b;
    open_sides(&a, &b);
    tow_op *other = start_recv(b.peer, NULL, 0, 6), *recvs[4];
    CHECK_OK(tow_node_recv(b.node, NULL, 0, 1, 1, NULL, &recvs[0]));
    CHECK_OK(tow_peer_recv(b.peer, NULL, 0, 7, TOW_EXACT_TAG, NULL, &recvs[1]));
    CHECK_OK(tow_peer_recv(b.peer, NULL, 0, 0, TOW_ANY_TAG, NULL, &recvs[2]));
    CHECK_OK(tow_node_recv(b.node, NULL, 0, 7, TOW_EXACT_TAG, NULL, &recvs[3]));
    for (size_t i = 0; i < COUNT(recvs); i++) {
        FINISH(start_send(a.peer, buffer, both_sizes[i % 2] - i, 7), TOW_OK);
        AWAIT(recvs[i], TOW_OK);
        CHECK_EQUAL(tow_op_message(recvs[i])->size, both_sizes[i % 2] - i);
        tow_op_release(recvs[i]);
    }
    CHECK_EQUAL(tow_op_status(other), TOW_PENDING);
    close_side(b);
    FINISH(other, TOW_CLOSED);
    close_side(a);
}

LINK_TEST(a_truncated_message_stays_queued_and_writes_nothing)
{
    side a, b;
    open_sides(&a, &b);
    for (size_t i = 0; i < COUNT(both_sizes); i++) {
        size_t size = both_sizes[i];
        void *data = make_pattern(size, 1);
        fill(buffer, size, 2);
        tow_op *recv = start_recv(b.peer, buffer, size - 1, 7);
        tow_op *send = start_send(a.peer, data, size, 7);
        AWAIT(recv, TOW_TRUNCATED);
        CHECK_EQUAL(tow_op_message(recv)->size, size);
        CHECK_MENTIONS(tow_op_error(recv), "larger buffer");
        CHECK(has_pattern(buffer, size, 2));
        tow_op_release(recv);
        FINISH(start_recv(b.peer, buffer, size, 7), TOW_OK);
        CHECK(has_pattern(buffer, size, 1));
        FINISH(send, TOW_OK);
        free(data);
    }
    close_side(a);
    close_side(b);
}

LINK_TEST(a_receive_may_discard_a_message_that_is_too_long)
{
    side a, b;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    tow_buffer into = tow_host_buffer(buffer, 1);
    options.flags = TOW_DISCARD;
    open_sides(&a, &b);
    for (size_t i = 0; i < COUNT(both_sizes); i++) {
        tow_op *recv;
        CHECK_OK(tow_peer_recv(b.peer, &into, 1, 7, TOW_EXACT_TAG, &options, &recv));
        FINISH(start_send(a.peer, buffer + 1, both_sizes[i] - 1, 7), TOW_OK);
        FINISH(recv, TOW_TRUNCATED);
        CHECK_EQUAL(counter_of(b.node, "unexpected_messages"), 0);
    }
    close_side(a);
    close_side(b);
}

LINK_TEST(a_message_matches_only_in_its_tag_space)
{
    side a, b;
    tow_op *op, *any;
    tow_message message;
    tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.space = TOW_SPACES - 1;
    open_sides(&a, &b);
    CHECK_OK(tow_node_recv(b.node, NULL, 0, 0, TOW_ANY_TAG, NULL, &any));
    CHECK_OK(tow_peer_send(a.peer, NULL, 0, 7, &options, &op));
    FINISH(op, TOW_OK);
    FINISH(start_flush(a.peer), TOW_OK);
    CHECK(tow_node_probe(b.node, 7, TOW_EXACT_TAG, options.space, &message));
    tow_peer_release(message.peer);
    CHECK_OK(tow_peer_recv(b.peer, NULL, 0, 7, TOW_EXACT_TAG, &options, &op));
    FINISH(op, TOW_OK);
    options.space++;
    CHECK_FAILS(tow_peer_send(a.peer, NULL, 0, 7, &options, &op), TOW_INVALID);
    close_side(a);
    close_side(b);
    FINISH(any, TOW_CLOSED);
}

LINK_TEST(a_message_that_is_put_back_comes_before_later_ones)
{
    side a, b;
    open_sides(&a, &b);
    for (size_t i = 0; i < COUNT(both_sizes); i++) {
        size_t size = both_sizes[i];
        void *data = make_pattern(size, 1);
        tow_op *recv = start_recv(b.peer, buffer, size, 7);
        CHECK_FAILS(tow_op_put_back(recv), TOW_INVALID);
        tow_op *send = start_send(a.peer, data, size, 7);
        FINISH(start_send(a.peer, "later", 5, 7), TOW_OK);
        FINISH(start_flush(a.peer), TOW_OK);
        AWAIT(send, TOW_OK);
        AWAIT(recv, TOW_OK);
        CHECK_FAILS(tow_op_put_back(send), TOW_INVALID);
        CHECK_OK(tow_op_put_back(recv));
        CHECK_FAILS(tow_op_put_back(recv), TOW_INVALID);
        tow_op_release(send);
        tow_op_release(recv);
        memset(buffer, 0, size);
        FINISH(start_recv(b.peer, buffer, size, 7), TOW_OK);
        CHECK(has_pattern(buffer, size, 1));
        FINISH(start_recv(b.peer, buffer, 5, 7), TOW_OK);
        CHECK(!memcmp(buffer, "later", 5));
        free(data);
    }
    close_side(a);
    close_side(b);
}

LINK_TEST(after_a_flush_a_probe_finds_each_message_and_takes_none)
{
    side a, b;
    tow_message message;
    tow_op *flush;
    open_sides(&a, &b);
    CHECK(!tow_node_probe(b.node, 0, TOW_ANY_TAG, 0, &message));
    tow_op *sends[] = {start_send(a.peer, buffer, SMALL, 0), start_send(a.peer, buffer, LARGE, 1)};
    CHECK_OK(tow_node_flush(a.node, NULL, &flush));
    FINISH(flush, TOW_OK);
    CHECK_EQUAL(tow_op_status(sends[1]), TOW_PENDING);
    for (uint64_t tag = 0; tag < COUNT(sends); tag++) {
        CHECK(tow_peer_probe(b.peer, tag, TOW_EXACT_TAG, 0, &message));
        CHECK(message.peer == b.peer && message.tag == tag && message.size == both_sizes[tag]);
        tow_peer_release(message.peer);
        FINISH(start_recv(b.peer, NULL, 0, tag), TOW_OK);
        FINISH(sends[tag], TOW_OK);
        CHECK(!tow_peer_probe(b.peer, tag, TOW_EXACT_TAG, 0, &message));
    }
    close_side(a);
    close_side(b);
}

LINK_TEST(a_burst_larger_than_the_link_keeps_its_order)
{
    enum { MESSAGES = 600 };
    side a, b;
    open_sides(&a, &b);
    fill(buffer, sizeof buffer, 1);
    for (size_t i = 0; i < MESSAGES; i++)
        tow_op_release(start_send(a.peer, buffer + i, i * 61, 7));
    for (size_t i = 0; i < MESSAGES; i++) {
        tow_op *recv = start_recv(b.peer, NULL, 0, 7);
        AWAIT(recv, TOW_OK);
        CHECK_EQUAL(tow_op_message(recv)->size, i * 61);
        CHECK(!memcmp(tow_op_data(recv), buffer + i, i * 61));
        tow_op_release(recv);
    }
    close_side(a);
    close_side(b);
}

TEST(a_call_with_a_wrong_argument_starts_nothing)
{
    side a, b;
    open_sides(&a, &b);
    tow_op *op = NULL;
    tow_buffer good = tow_host_buffer("x", 1), nowhere = tow_host_buffer(NULL, 1), gpu = good;
    gpu.memory = TOW_MEMORY_CUDA;
    gpu.device = TOW_GPUS_MAX;
    CHECK_FAILS(tow_peer_send(a.peer, &nowhere, 1, 0, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_peer_send(a.peer, NULL, 1, 0, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_peer_send(a.peer, &good, TOW_MAX_PARTS + 1, 0, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_peer_recv(a.peer, &gpu, 1, 0, 0, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_peer_send(a.peer, &good, 1, 0, within(NAN), &op), TOW_INVALID);
    CHECK_FAILS(tow_peer_flush(a.peer, &(tow_op_options){0}, &op), TOW_INVALID);
    CHECK_MENTIONS(tow_last_error(), "TOW_OP_OPTIONS_INIT");
    CHECK_FAILS(tow_node_connect(a.node, "127.0.0.1", NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_node_connect_address(a.node, "junk", 4, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_op_gather(&op, 1, NULL, &op), TOW_INVALID);
    CHECK(!op);
    CHECK_EQUAL(tow_node_pending(a.node, NULL, 0), 0);
    CHECK_EQUAL(counter_of(a.node, "messages_sent"), 0);
    close_side(a);
    close_side(b);
}
