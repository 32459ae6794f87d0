/* Regions through the C API, with buffers that are freed as soon as they may be. */
#include "nodes.h"

#include <signal.h>
#include <string.h>

enum { SIZE = 10 << 20, BLOCK = 8 << 10, BLOCKS = SIZE / BLOCK };

static tow_region *expose(tow_node *node, void *memory, size_t size)
{
    tow_buffer buffer = tow_host_buffer(memory, size);
    tow_region *region;
    CHECK_OK(tow_node_expose(node, "kv", &buffer, 1, true, &region));
    return region;
}

static tow_remote *look_up(tow_peer *peer)
{
    tow_op_options options = {sizeof options, 20, TOW_WAIT, 0};
    tow_op *op;
    CHECK_OK(tow_peer_region(peer, "kv", &options, &op));
    AWAIT(op, TOW_OK);
    tow_remote *remote = tow_remote_retain(tow_op_remote(op));
    tow_op_release(op);
    return remote;
}

static tow_op *start(bool reads, tow_remote *remote, void *data, size_t size,
                     const tow_access_options *access)
{
    tow_buffer buffer = tow_host_buffer(data, size);
    tow_op *op;
    CHECK_OK((reads ? tow_remote_read : tow_remote_write)(remote, &buffer, 1, access, NULL, &op));
    return op;
}

static void close_region(tow_region *region)
{
    tow_op *op;
    CHECK_OK(tow_region_close(region, NULL, &op));
    FINISH(op, TOW_OK);
    tow_region_release(region);
}

LINK_TEST(scattered_blocks_are_written_announced_and_read_back)
{
    static tow_block blocks[BLOCKS];
    for (uint64_t i = 0; i < BLOCKS; i++)
        blocks[i] = (tow_block){i * BLOCK, (BLOCKS - 1 - i) * BLOCK, BLOCK};
    tow_access_options access = {sizeof access, 0, blocks, BLOCKS, "done", 4, 7};
    side reader, owner;
    void *memory, *data = make_pattern(SIZE, 1), *back = malloc(SIZE);
    CHECK_OK(tow_allocate(SIZE, &memory));
    open_sides(&reader, &owner);
    tow_region *region = expose(owner.node, memory, SIZE);
    tow_remote *remote = look_up(reader.peer);
    CHECK_TEXT(tow_remote_name(remote), "kv");
    CHECK_EQUAL(tow_remote_size(remote), SIZE);
    tow_op *write = start(false, remote, data, SIZE, &access);
    FINISH(start_recv(owner.peer, NULL, 0, 7), TOW_OK);
    CHECK(has_pattern((char *)memory + SIZE - BLOCK, BLOCK, 1));
    FINISH(write, TOW_OK);
    free(data);
    FINISH(start(true, remote, back, SIZE, &access), TOW_OK);
    CHECK(has_pattern(back, SIZE, 1));
    free(back);
    close_region(region);
    tow_deallocate(memory);
    close_side(reader);
    close_side(owner);
    tow_remote_release(remote);
}

LINK_TEST(atomics_give_the_old_value_and_bad_blocks_are_refused)
{
    uint64_t word = 5;
    side reader, owner;
    tow_op *op;
    open_sides(&reader, &owner);
    tow_region_release(expose(owner.node, &word, sizeof word));
    tow_remote *remote = look_up(reader.peer);
    CHECK_OK(tow_remote_fetch_add(remote, 0, 2, NULL, &op));
    AWAIT(op, TOW_OK);
    CHECK_EQUAL(tow_op_old_value(op), 5);
    tow_op_release(op);
    CHECK_OK(tow_remote_compare_swap(remote, 0, 7, 9, NULL, &op));
    FINISH(op, TOW_OK);
    FINISH(start(false, remote, "too many bytes", 14, NULL), TOW_OUT_OF_BOUNDS);
    tow_remote_release(remote);
    close_side(reader);
    close_side(owner);
    CHECK_EQUAL(word, 9);
}

enum { MEMBERS = 40, MEMBER_SIZE = SIZE / MEMBERS };

static tow_remote *expose_members(side owner, side reader, tow_region **regions, void **memories)
{
    tow_remote *remotes[MEMBERS], *all;
    for (int i = 0; i < MEMBERS; i++) {
        char name[] = {(char)('A' + i), 0};
        tow_buffer buffer = tow_host_buffer(memories[i] = malloc(MEMBER_SIZE), MEMBER_SIZE);
        tow_op *op;
        CHECK_OK(tow_node_expose(owner.node, name, &buffer, 1, true, &regions[i]));
        CHECK_OK(tow_peer_region(reader.peer, name, NULL, &op));
        AWAIT(op, TOW_OK);
        remotes[i] = tow_remote_retain(tow_op_remote(op));
        tow_op_release(op);
    }
    CHECK_FAILS(tow_remote_concat(remotes, 0, &all), TOW_INVALID);
    CHECK_OK(tow_remote_concat(remotes, MEMBERS, &all));
    for (int i = 0; i < MEMBERS; i++)
        tow_remote_release(remotes[i]);
    return all;
}

LINK_TEST(concatenation_is_written_and_read_whole_until_its_regions_close)
{
    tow_access_options notifying = {sizeof notifying, .notify = "", .tag = 7};
    side reader, owner;
    tow_region *regions[MEMBERS];
    void *memories[MEMBERS], *data = make_pattern(SIZE, 1), *back = malloc(SIZE);
    open_sides(&reader, &owner);
    tow_remote *all = expose_members(owner, reader, regions, memories);
    CHECK_TEXT(tow_remote_name(all), "A");
    CHECK_EQUAL(tow_remote_size(all), SIZE);
    FINISH(start(false, all, data, SIZE, &notifying), TOW_OK);
    FINISH(start_recv(owner.peer, NULL, 0, 7), TOW_OK);
    CHECK(!memcmp(memories[MEMBERS - 1], (char *)data + SIZE - MEMBER_SIZE, MEMBER_SIZE));
    FINISH(start(true, all, back, SIZE, NULL), TOW_OK);
    CHECK(has_pattern(back, SIZE, 1));

    tow_op *cancelled = start(true, all, back, SIZE, NULL);
    tow_op_cancel(cancelled);
    tow_status status = tow_op_wait(cancelled);
    CHECK(status == TOW_CANCELLED || status == TOW_OK);
    tow_op_release(cancelled);
    free(back);

    tow_op *overtaken = start(false, all, data, SIZE, NULL);
    for (int i = MEMBERS; i--;) {
        close_region(regions[i]);
        free(memories[i]);
    }
    status = tow_op_wait(overtaken);
    CHECK(status == TOW_NOT_FOUND || status == TOW_OK);
    tow_op_release(overtaken);
    FINISH(start(true, all, data, SIZE, NULL), TOW_NOT_FOUND);
    free(data);
    close_side(reader);
    close_side(owner);
    tow_remote_release(all);
}

/* The owner's own thread copies, and only the link orders that before our look. */
LINK_TEST(owner_has_the_bytes_once_a_write_has_ended)
{
    uint64_t word = 0;
    side writer, owner;
    setenv("TOWLINE_SINGLE_COPY", "off", 1);
    open_sides(&writer, &owner);
    tow_region *region = expose(owner.node, &word, sizeof word);
    tow_remote *remote = look_up(writer.peer);
    for (uint64_t value = 1; value <= 200; value++) {
        FINISH(start(false, remote, &value, sizeof value, NULL), TOW_OK);
        CHECK_EQUAL(word, value);
    }
    tow_remote_release(remote);
    close_region(region);
    close_side(writer);
    close_side(owner);
}

enum { ROUNDS = 10 };

/* The write and the read do not overlap, since two threads of the owner may serve them at once. */
static void hammer(side there)
{
    tow_access_options second_half = {sizeof second_half, .offset = SIZE / 2};
    char *data = make_pattern(SIZE, 1), *into = malloc(SIZE);
    for (int round = 0; round < ROUNDS; round++) {
        tow_remote *remote = look_up(there.peer);
        tow_access_options access = {sizeof access, .notify = "", .tag = (uint64_t)round};
        for (tow_status status = TOW_OK; status == TOW_OK;) {
            tow_op *ops[] = {start(false, remote, data, SIZE / 2, &access),
                             start(true, remote, into, SIZE / 2, &second_half)};
            tow_op_wait(ops[0]);
            status = tow_op_wait(ops[1]);
            CHECK(status == TOW_OK || status == TOW_NOT_FOUND);
            tow_op_release(ops[0]);
            tow_op_release(ops[1]);
        }
        tow_remote_release(remote);
    }
    free(data);
    free(into);
}

LINK_TEST(memory_can_be_freed_once_closed_under_a_frozen_writer)
{
    pid_t child;
    side owner = open_remote(hammer, &child);
    for (int round = 0; round < ROUNDS; round++) {
        void *memory = malloc(SIZE);
        tow_region *region = expose(owner.node, memory, SIZE);
        FINISH(start_recv(owner.peer, NULL, 0, (uint64_t)round), TOW_OK);
        tow_op *pause = start_recv(owner.peer, NULL, 0, ROUNDS);
        tow_op_wait_for(pause, (double)test_random(5000) * 1e-6);
        tow_op_cancel(pause);
        FINISH(pause, TOW_CANCELLED);
        freeze(child);
        close_region(region);
        free(memory);
        kill(child, SIGCONT);
        test_renew_deadline();
    }
    test_join(child);
    close_side(owner);
}
