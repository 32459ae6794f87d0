/* Large transfers that several threads move outside the lock. Each buffer is freed as soon as its
 * op has ended, so the sanitizers see any later touch. */
#include "node/node.h"
#include "nodes.h"

#include <errno.h>
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

enum { THREADS = 3, ROUNDS = 6, SIZE = (3 << 20) + 5, PIECES = 1000 };

static side here, there;

/* As many as a large machine has, whatever this one has. */
static void allow_io_threads(tow_node *node)
{
    tow_engine_lock(&node->engine);
    node->engine.io.thread_limit = TOW_IO_THREADS_MAX;
    tow_engine_unlock(&node->engine);
}

static unsigned count_io_threads(tow_node *node)
{
    tow_engine_lock(&node->engine);
    unsigned count = node->engine.io.thread_count;
    tow_engine_unlock(&node->engine);
    return count;
}

/* QEMU's user mode lacks the system call. All bytes then pass through the ring, under the lock. */
static bool has_single_copy(void)
{
    return process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) == 0 || errno != ENOSYS;
}

static void open_both(void)
{
    open_sides(&here, &there);
    allow_io_threads(here.node);
    allow_io_threads(there.node);
}

static void in_threads(void *(*run)(void *number))
{
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, run, (void *)i) == 0);
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static tow_remote *remote;
static const void *expected;

static tow_op *start_read(void *into)
{
    tow_buffer buffer = tow_host_buffer(into, SIZE);
    tow_op *op;
    CHECK_OK(tow_remote_read(remote, &buffer, 1, NULL, NULL, &op));
    return op;
}

static void *move_both_ways_and_read(void *number)
{
    enum { OUT = 0, IN = 1, READS = 4, OPS = 2 + READS };
    uint64_t tag = (uintptr_t)number;
    for (unsigned round = 0; round < ROUNDS; round++) {
        void *into[OPS], *from = memcpy(malloc(SIZE), expected, SIZE);
        tow_op *ops[OPS];
        for (size_t i = 0; i < OPS; i++)
            into[i] = calloc(1, SIZE);
        ops[OUT] = start_recv(there.peer, into[OUT], SIZE, tag);
        ops[IN] = start_recv(here.peer, into[IN], SIZE, tag);
        tow_op *sends[] = {start_send(here.peer, from, SIZE, tag),
                           start_send(there.peer, from, SIZE, tag)};
        for (size_t i = IN + 1; i < OPS; i++)
            ops[i] = start_read(into[i]);
        FINISH(sends[round % 2], TOW_OK);
        tow_op_cancel(ops[OPS - 1]);
        FINISH(sends[!(round % 2)], TOW_OK);
        free(from);
        for (size_t i = OPS; i--;) {
            tow_status status = tow_op_wait(ops[i]);
            CHECK(status == TOW_OK ? !memcmp(into[i], expected, SIZE)
                                   : status == TOW_CANCELLED && i == OPS - 1);
            free(into[i]);
            tow_op_release(ops[i]);
        }
        test_renew_deadline();
    }
    return NULL;
}

LINK_TEST(io_threads_and_waiting_threads_move_messages_and_reads_at_once)
{
    void *memory = make_pattern(SIZE, 1);
    tow_buffer buffer = tow_host_buffer(memory, SIZE);
    tow_region *region;
    tow_op *op;
    expected = memory;
    open_both();
    CHECK_OK(tow_node_expose(there.node, "kv", &buffer, 1, false, &region));
    CHECK_OK(tow_peer_region(here.peer, "kv", NULL, &op));
    AWAIT(op, TOW_OK);
    remote = tow_op_remote(op);
    in_threads(move_both_ways_and_read);
    /* One socket has at most two requests at a time, which the waiting threads may take. */
    CHECK(count_io_threads(here.node) > 0 || strcmp(test_link, "shm") != 0 || !has_single_copy());
    tow_op_release(op);
    close_side(here);
    close_side(there);
    tow_region_release(region);
    free(memory);
}

/* One buffer many times over, which takes far longer to move than a cancel waits. */
static tow_op *start_endless(bool sends, void *memory, uint64_t tag, double timeout)
{
    tow_op_options options = {.size = sizeof options, .timeout = timeout};
    tow_buffer parts[PIECES];
    tow_op *op;
    for (size_t i = 0; i < PIECES; i++)
        parts[i] = tow_host_buffer(memory, 8 * (size_t)SIZE);
    CHECK_OK(sends ? tow_peer_send(here.peer, parts, PIECES, tag, &options, &op)
                   : tow_peer_recv(there.peer, parts, PIECES, tag, TOW_EXACT_TAG, &options, &op));
    return op;
}

/* The receiver abandons the message and pulls it again, and then the sender abandons it. */
static void *abandon_at_both_ends(void *number)
{
    uint64_t tag = (uintptr_t)number;
    void *from = calloc(8, SIZE), *first = malloc(8 * (size_t)SIZE);
    void *second = malloc(8 * (size_t)SIZE);
    tow_op *send = start_endless(true, from, tag, TOW_FOREVER);
    tow_op *abandoned = start_endless(false, first, tag, 0.02);
    tow_op *recv = start_endless(false, second, tag, TOW_FOREVER);
    FINISH(abandoned, TOW_TIMEOUT);
    free(first);
    tow_op_cancel(send);
    FINISH(send, TOW_CANCELLED);
    free(from);
    CHECK_EQUAL(tow_op_status(recv), TOW_PENDING);
    tow_op_cancel(recv);
    FINISH(recv, TOW_CANCELLED);
    free(second);
    return NULL;
}

LINK_TEST(transfers_that_other_threads_are_moving_are_abandoned_at_either_end)
{
    tow_message message;
    open_both();
    in_threads(abandon_at_both_ends);
    FINISH(start_flush(here.peer), TOW_OK);
    CHECK(!tow_peer_probe(there.peer, 0, TOW_ANY_TAG, 0, &message));
    CHECK_EQUAL(counter_of(there.node, "messages_received"), 0);
    close_side(here);
    close_side(there);
}
