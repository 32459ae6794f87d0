/* GPU memory through the C API, on the stand-in driver, with buffers that are freed as soon as they
 * may be. */
#include "node/node.h"
#include "nodes.h"
#include "peer/backlog.h"

#include <semaphore.h>

int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuMemAlloc_v2(void **address, size_t size);
int cuMemFree_v2(void *address);
int cuMemcpyAsync(void *to, const void *from, size_t size, void *stream);
int cuStreamSynchronize(void *stream);
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument);

enum { SIZE = (9 << 20) + 5, PIECES = 100 };

static void use_stand_in(void)
{
    void *context;
    setenv("TOWLINE_CUDA_LIBRARY", "libstand_in_driver.so", 1);
    CHECK(!cuDevicePrimaryCtxRetain(&context, 1) && !cuCtxPushCurrent_v2(context));
}

static void copy(void *to, const void *from, size_t size)
{
    CHECK(!cuMemcpyAsync(to, from, size, NULL) && !cuStreamSynchronize(NULL));
}

static tow_buffer on_gpu(size_t size, unsigned seed)
{
    tow_buffer buffer = {.size = size, .memory = TOW_MEMORY_CUDA};
    void *pattern = make_pattern(size, seed);
    CHECK(!cuMemAlloc_v2(&buffer.data, size));
    copy(buffer.data, pattern, size);
    CHECK(tow_cuda_owns(buffer.data) && !tow_cuda_owns(pattern));
    CHECK_OK(tow_cuda_locate(&buffer, 1));
    CHECK_EQUAL(buffer.device, 1);
    free(pattern);
    return buffer;
}

static void check_and_free(tow_buffer buffer, unsigned seed)
{
    void *bytes = malloc(buffer.size);
    copy(bytes, buffer.data, buffer.size);
    CHECK(has_pattern(bytes, buffer.size, seed) && !cuMemFree_v2(buffer.data));
    free(bytes);
}

static void pass_gate(void *gate)
{
    sem_wait(gate);
}

LINK_TEST(message_follows_the_events_of_both_buffers)
{
    side a, b;
    sem_t gate;
    use_stand_in();
    open_sides(&a, &b);
    sem_init(&gate, 0, 0);
    for (size_t size = SMALL; size <= SIZE; size += SIZE - SMALL) {
        tow_buffer result = on_gpu(size, 1), from = on_gpu(size, 2), into = on_gpu(size, 3);
        tow_buffer pieces[PIECES];
        tow_op *send, *recv;
        CHECK(!cuLaunchHostFunc(NULL, pass_gate, &gate));
        CHECK(!cuMemcpyAsync(from.data, result.data, size, NULL));
        CHECK_OK(tow_cuda_mark(1, NULL, &from.ready));
        for (size_t i = 0; i < PIECES; i++) {
            size_t start = size * i / PIECES;
            pieces[i] = (tow_buffer){(char *)into.data + start, size * (i + 1) / PIECES - start,
                                     TOW_MEMORY_CUDA, 1, i % 2 ? from.ready : NULL};
        }
        CHECK_OK(tow_peer_recv(b.peer, pieces, PIECES, 0, 0, NULL, &recv));
        CHECK_OK(tow_peer_send(a.peer, &from, 1, 0, NULL, &send));
        CHECK_FAILS(tow_op_wait_for(send, 0.01), TOW_PENDING);
        sem_post(&gate);
        FINISH(send, TOW_OK);
        FINISH(recv, TOW_OK);
        tow_cuda_unmark(1, from.ready);
        check_and_free(result, 1);
        check_and_free(from, 1);
        check_and_free(into, 1);
    }
    close_side(a);
    close_side(b);
}

/* What `from` has sent before has then arrived. */
static void pass_a_message(side from, side to)
{
    tow_op *recv = start_recv(to.peer, NULL, 0, 1);
    FINISH(start_send(from.peer, "", 0, 1), TOW_OK);
    FINISH(recv, TOW_OK);
}

/* As an offer, it could end while the GPU thread still fetched its bytes. */
LINK_TEST(small_message_stays_eager_though_its_peer_lowers_the_limit)
{
    side a, b;
    sem_t gate;
    tow_op *send;
    char bytes[SMALL];
    use_stand_in();
    open_sides(&a, &b);
    pass_a_message(b, a);
    sem_init(&gate, 0, 0);
    tow_buffer from = on_gpu(SMALL, 1);
    CHECK(!cuLaunchHostFunc(NULL, pass_gate, &gate));
    CHECK_OK(tow_cuda_mark(1, NULL, &from.ready));
    CHECK_OK(tow_peer_send(a.peer, &from, 1, 0, NULL, &send));
    tow_engine_lock(&b.node->engine);
    tow_peer_signal(b.peer, &(tow_frame){.credit = {TOW_FRAME_CREDIT, .eager_max = 0}}, NULL, 0);
    tow_engine_unlock(&b.node->engine);
    pass_a_message(b, a);
    CHECK_EQUAL(counter_of(a.node, "queued_sends"), 1);
    sem_post(&gate);
    FINISH(send, TOW_OK);
    FINISH(start_recv(b.peer, bytes, SMALL, 0), TOW_OK);
    CHECK(has_pattern(bytes, SMALL, 1));
    tow_cuda_unmark(1, from.ready);
    check_and_free(from, 1);
    close_side(a);
    close_side(b);
}

/* An odd round puts the message back, and an even one takes its tail. */
LINK_TEST(message_with_a_gpu_tail_is_whole_however_it_arrives)
{
    enum { HEAD = 1000 };
    const tow_op_options options = {sizeof options, TOW_DEFAULT_TIMEOUT, TOW_GPU_TAIL, 0};
    side a, b;
    use_stand_in();
    open_sides(&a, &b);
    char *expected = make_pattern(SIZE, 1);
    tow_buffer parts[] = {tow_host_buffer(expected, HEAD), {0}};
    CHECK_OK(tow_cuda_allocate(1, SIZE - HEAD, 0, &parts[1]));
    CHECK_OK(tow_cuda_copy(parts[1], expected + HEAD, true));
    for (int round = 0; round < 4; round++) {
        tow_op *sent, *received;
        CHECK_OK(tow_peer_send(a.peer, parts, 2, 0, NULL, &sent));
        CHECK_OK(tow_peer_recv(b.peer, NULL, 0, 0, TOW_ANY_TAG, &options, &received));
        AWAIT(received, TOW_OK);
        FINISH(sent, TOW_OK);
        if (round % 2) {
            CHECK_OK(tow_op_put_back(received));
            tow_op_release(received);
            CHECK_OK(tow_peer_recv(b.peer, NULL, 0, 0, TOW_ANY_TAG, NULL, &received));
            AWAIT(received, TOW_OK);
        }
        tow_buffer tail = tow_op_take_gpu_tail(received);
        CHECK(tail.size == (round % 2 || !counter_of(b.node, "gpu_ipc_bytes") ? 0 : SIZE - HEAD));
        CHECK(!tow_op_take_gpu_tail(received).size);
        CHECK_OK(tow_cuda_copy(tail, (char *)tow_op_data(received) + SIZE - tail.size, false));
        CHECK(!memcmp(tow_op_data(received), expected, SIZE));
        tow_cuda_free(tail);
        tow_op_release(received);
    }
    tow_cuda_free(parts[1]);
    free(expected);
    close_side(a);
    close_side(b);
}

static tow_buffer anywhere(void)
{
    return test_random(3) ? on_gpu(SIZE, 1) : tow_host_buffer(make_pattern(SIZE, 1), SIZE);
}

static void release(tow_buffer buffer)
{
    if (buffer.memory == TOW_MEMORY_CUDA)
        CHECK(!cuMemFree_v2(buffer.data));
    else
        free(buffer.data);
}

static void finish_anyhow(tow_op *op)
{
    tow_op_wait(op);
    tow_op_release(op);
}

LINK_TEST(access_that_is_cut_short_lets_go_of_both_buffers)
{
    use_stand_in();
    for (int round = 0; round < 6; round++) {
        side user, owner;
        tow_buffer pool = anywhere(), local = anywhere();
        tow_region *region;
        tow_op *lookup, *access, *closing;
        open_sides(&user, &owner);
        CHECK_OK(tow_node_expose(owner.node, "kv", &pool, 1, true, &region));
        CHECK_OK(tow_peer_region(user.peer, "kv", NULL, &lookup));
        AWAIT(lookup, TOW_OK);
        CHECK_OK((round % 2 ? tow_remote_write : tow_remote_read)(tow_op_remote(lookup), &local, 1,
                                                                  NULL, NULL, &access));
        while (!counter_of(user.node, "gpu_staged_bytes") &&
               !counter_of(owner.node, "gpu_staged_bytes") && tow_op_poll(access) == TOW_PENDING)
            continue;
        if (round / 2 == 1)
            tow_op_cancel(access);
        if (round / 2 == 2) {
            CHECK_OK(tow_peer_close(user.peer, &aborting, &closing));
            finish_anyhow(closing);
        }
        CHECK_OK(tow_region_close(region, NULL, &closing));
        FINISH(closing, TOW_OK);
        release(pool);
        finish_anyhow(access);
        release(local);
        tow_op_release(lookup);
        tow_region_release(region);
        close_side(user);
        close_side(owner);
    }
}
