/* Groups through the C API, with a thread for each rank, and the kernels against each other. */
#include "collective/coll_op.h"
#include "core/float_mode.h"
#include "nodes.h"

#include <pthread.h>

#if defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
#elif defined(__aarch64__)
#define FLUSH_DENORMALS 0x1080000
#endif

enum { RANKS = 5, KERNEL_BYTES = 4096 };

static void fill_with_edges(char *bytes, size_t unit)
{
    /* The top 16 bits of zeros, denormals, ones, the largest, infinities and NaNs, in each type. */
    static const uint16_t tops[] = {0,      0x8000, 0x0001, 0x03ff, 0x0400, 0x3c00, 0x3f80, 0x7bff,
                                    0x7c00, 0xfc00, 0x7e01, 0x7f7f, 0x7f80, 0xff80, 0x7ff0, 0xffff};
    for (size_t at = 0; at < KERNEL_BYTES; at += unit) {
        bool edge = unit > 1 && test_random(2);
        for (size_t i = 0; i < unit; i++)
            bytes[at + i] = (char)(edge ? 0 : test_random(256));
        if (edge)
            memcpy(bytes + at + unit - 2, &tops[test_random(COUNT(tops))], 2);
    }
}

static void average(const tow_arithmetic *how, char *a, const char *b, size_t size, int divisor)
{
    static char wide[2][4 * KERNEL_BYTES];
    tow_arithmetic sum = {how->kernels, tow_wide_type(how->type), TOW_SUM};
    tow_widen(how, wide[0], a, size);
    tow_widen(how, wide[1], b, size);
    tow_combine(&sum, wide[0], wide[0], wide[1],
                size / tow_type_size(how->type) * tow_wide_size(how->type));
    tow_narrow(how, a, wide[0], size, divisor);
    if (how->type >= TOW_FLOAT32)
        tow_divide(how, a, size, divisor);
}

static void compare_with_scalar(const tow_kernels *kernels, tow_type type, tow_operator how)
{
    static char a[KERNEL_BYTES], b[KERNEL_BYTES + 1], expected[KERNEL_BYTES], out[KERNEL_BYTES + 3];
    size_t unit = tow_type_size(type), size = KERNEL_BYTES - unit * test_random(70);
    tow_arithmetic scalar = {&tow_scalar_kernels, type, how}, vector = {kernels, type, how};
    fill_with_edges(a, unit);
    fill_with_edges(b + 1, unit);
    memcpy(expected, a, sizeof a);
    memcpy(out + 3, a, sizeof a);
    if (how == TOW_AVERAGE) {
        int divisor = (int)test_random(4096) + 2;
        average(&scalar, expected, b + 1, size, divisor);
        average(&vector, out + 3, b + 1, size, divisor);
    } else {
        tow_combine(&scalar, expected, a, b + 1, size);
        tow_combine(&vector, out + 3, out + 3, b + 1, size);
    }
    if (memcmp(out + 3, expected, sizeof expected) != 0)
        FAIL("%s differs in the %s of %s", kernels->name, tow_operator_name(how),
             tow_type_name(type));
}

TEST(vector_kernels_give_the_bits_of_the_scalar_ones)
{
    const tow_kernels *sets[TOW_KERNEL_SETS];
    size_t count = tow_kernels_list(sets);
    CHECK(count > 1);
    for (size_t set = 1; set < count; set++)
        for (tow_type type = 0; type <= TOW_FLOAT64; type++)
            for (tow_operator how = 0; how <= TOW_BIT_XOR; how++)
                for (int round = 0; round < 4 && tow_operator_check(type, how) == TOW_OK; round++)
                    compare_with_scalar(sets[set], type, how);
}

TEST(every_set_of_kernels_finds_one_large_value_at_any_place)
{
    const tow_kernels *sets[TOW_KERNEL_SETS];
    for (size_t set = tow_kernels_list(sets); set--;) {
        for (size_t at = 0; at <= 37; at++) {
            float floats[38] = {[5] = 0x1.fp110F};
            double doubles[38] = {[5] = -0x1.fp1006};
            floats[at] = at % 2 ? 0x1p111F : -0x1p111F;
            doubles[at] = at % 2 ? 0x1p1007 : -0x1p1007;
            tow_arithmetic single = {sets[set], TOW_FLOAT32, TOW_AVERAGE};
            tow_arithmetic twice = {sets[set], TOW_FLOAT64, TOW_AVERAGE};
            CHECK(tow_has_large(&single, (char *)floats, 37 * sizeof *floats) == (at < 37));
            CHECK(tow_has_large(&twice, (char *)doubles, 37 * sizeof *doubles) == (at < 37));
        }
    }
}

#ifdef FLUSH_DENORMALS
TEST(a_thread_that_flushes_denormals_gets_the_same_bits)
{
    uint32_t smallest[16], sum[16];
    unsigned flushing = TOW_GET_MODE() | FLUSH_DENORMALS;
    for (size_t i = 0; i < COUNT(smallest); i++)
        smallest[i] = 1;
    TOW_SET_MODE(flushing);
    tow_combine(&(tow_arithmetic){tow_kernels_best(), TOW_FLOAT32, TOW_SUM}, (char *)sum,
                (char *)smallest, (char *)smallest, sizeof sum);
    CHECK_EQUAL(sum[0], 2);
    CHECK_EQUAL(TOW_GET_MODE(), flushing);
}
#endif

typedef struct participant {
    pthread_t thread;
    tow_store *store;
    tow_node *node;
    int rank;
    void (*run)(tow_group *group, int rank, tow_node *node);
} participant;

static void *take_part(void *argument)
{
    participant *self = argument;
    tow_group *group;
    CHECK_OK(tow_group_create(self->node, self->store, self->rank, RANKS, NULL, &group));
    self->run(group, self->rank, self->node);
    tow_group_release(group);
    return NULL;
}

static void on_each_rank(void (*run)(tow_group *group, int rank, tow_node *node))
{
    participant participants[RANKS];
    tow_store *store;
    CHECK_OK(tow_store_open("memory://", NULL, &store));
    for (int rank = 0; rank < RANKS; rank++) {
        participants[rank] =
            (participant){.store = store, .node = make_node(), .rank = rank, .run = run};
        CHECK_EQUAL(
            pthread_create(&participants[rank].thread, NULL, take_part, &participants[rank]), 0);
    }
    for (int rank = 0; rank < RANKS; rank++)
        pthread_join(participants[rank].thread, NULL);
    for (int rank = 0; rank < RANKS; rank++)
        tow_node_destroy(participants[rank].node);
    tow_store_release(store);
}

/* Calls a function that starts an op, given all arguments but the last, and waits for that. */
#define EXPECT(status, function, ...)                                                              \
    do {                                                                                           \
        tow_op *op_;                                                                               \
        CHECK_OK(function(__VA_ARGS__, &op_));                                                     \
        FINISH(op_, status);                                                                       \
    } while (0)
#define RUN(...) EXPECT(TOW_OK, __VA_ARGS__)

/* Element i is first + step * i. Each is an allocation of its own, for the sanitizer to guard. */
static tow_buffer series(size_t count, int64_t first, int64_t step)
{
    int64_t *numbers = malloc(count * sizeof *numbers + !count);
    CHECK(numbers);
    for (size_t i = 0; i < count; i++)
        numbers[i] = first + step * (int64_t)i;
    return tow_host_buffer(numbers, count * sizeof *numbers);
}

static void check_series(tow_buffer buffer, int64_t first, int64_t step)
{
    for (size_t i = 0; i < buffer.size / sizeof first; i++)
        CHECK_EQUAL(((int64_t *)buffer.data)[i], first + step * (int64_t)i);
    memset(buffer.data, 0, buffer.size);
}

static void check_collectives(tow_group *group, size_t share, uint64_t tag)
{
    const int rank = tow_group_rank(group), root = 3;
    const int64_t sum = RANKS * (RANKS - 1) / 2;
    tow_collective_options options = TOW_COLLECTIVE_OPTIONS_INIT;
    size_t counts[RANKS], ours[RANKS], total = 0;
    int64_t start = 0;
    options.tag = tag;
    for (int other = 0; other < RANKS; other++) {
        start = other == rank ? (int64_t)total : start;
        total += counts[other] = share * (size_t)other / 2;
        ours[other] = share * (size_t)rank / 2;
    }
    tow_buffer data = series(total, rank, 1), out = series(total, 0, 0);
    tow_buffer own = series(counts[rank], start, 1), part = series(counts[rank], 0, 0);
    for (options.algorithm = TOW_HALVING;; options.algorithm--) {
        RUN(tow_group_allreduce, group, data, out, TOW_INT64, TOW_SUM, &options);
        check_series(out, sum, RANKS);
        if (options.algorithm == TOW_AUTO)
            break;
    }
    RUN(tow_group_reduce, group, data, out, TOW_INT64, TOW_AVERAGE, root, &options);
    check_series(out, rank == root ? sum / RANKS : 0, rank == root);
    RUN(tow_group_reduce_scatter, group, data, part, TOW_INT64, TOW_MAXIMUM, counts, &options);
    check_series(part, RANKS - 1 + start, 1);
    RUN(tow_group_allgather, group, own, out, TOW_INT64, counts, &options);
    check_series(out, 0, 1);
    RUN(tow_group_gather, group, own, out, TOW_INT64, root, counts, &options);
    check_series(out, 0, rank == root);
    RUN(tow_group_scatter, group, data, part, TOW_INT64, root, counts, &options);
    check_series(part, root + start, 1);
    tow_buffer parts = series(RANKS * counts[rank], 0, 0);
    RUN(tow_group_all_to_all, group, data, parts, TOW_INT64, counts, ours, &options);
    for (int other = 0; other < RANKS; other++)
        check_series(tow_host_buffer((char *)parts.data + (size_t)other * part.size, part.size),
                     other + start, 1);
    RUN(tow_group_broadcast, group, data, TOW_INT64, root, &options);
    check_series(data, root, 1);
    RUN(tow_group_barrier, group, &options);
    void *buffers[] = {data.data, out.data, own.data, part.data, parts.data};
    for (size_t i = 0; i < COUNT(buffers); i++)
        free(buffers[i]);
}

static void run_collectives(tow_group *group, int rank, tow_node *node)
{
    (void)node;
    CHECK_EQUAL(tow_group_rank(group), rank);
    check_collectives(group, 0, 0);
    check_collectives(group, 3, 0);
    check_collectives(group, 3, 1);
    check_collectives(group, 28001, 0);
}

LINK_TEST(every_collective_works_with_uneven_counts)
{
    on_each_rank(run_collectives);
}

static _Thread_local tow_node *own_node;
static atomic_int calls_from_kernels;

/* It would deadlock under the node's lock. It leaves the sum to the scalar kernel. */
static size_t call_the_node(char *out, const char *a, const char *b, size_t size) // NOLINT
{
    (void)out, (void)a, (void)b, (void)size;
    if (own_node && tow_node_stats(own_node, NULL, 0))
        calls_from_kernels++;
    return 0;
}

static void sum_with_a_kernel_that_locks(tow_group *group, int rank, tow_node *node)
{
    static const tow_kernels kernels = {.combine[TOW_UINT64][TOW_SUM] = call_the_node};
    tow_engine_lock(group->engine);
    group->colls->kernels = &kernels;
    tow_engine_unlock(group->engine);
    own_node = node;
    tow_buffer data = series((size_t)RANKS << 15, rank, 1); /* Each share has 256 KiB. */
    RUN(tow_group_allreduce, group, data, data, TOW_INT64, TOW_SUM, NULL);
    check_series(data, RANKS * (RANKS - 1) / 2, RANKS);
    free(data.data);
}

LINK_TEST(large_reductions_run_outside_the_nodes_lock)
{
    on_each_rank(sum_with_a_kernel_that_locks);
    CHECK(calls_from_kernels > 0);
}

static tow_group *group_of(tow_op *op)
{
    AWAIT(op, TOW_OK);
    tow_group *group = tow_op_group(op) ? tow_group_retain(tow_op_group(op)) : NULL;
    tow_op_release(op);
    return group;
}

static int64_t count_ranks(tow_group *group)
{
    int64_t count = 1;
    tow_buffer buffer = tow_host_buffer(&count, sizeof count);
    RUN(tow_group_allreduce, group, buffer, buffer, TOW_INT64, TOW_SUM, NULL);
    return count;
}

static void split_and_write(tow_group *group, int rank, tow_node *node)
{
    (void)node;
    tow_op *op, *sent;
    CHECK_OK(tow_group_split(group, rank ? rank % 2 : -1, -rank, NULL, &op));
    tow_group *pair = group_of(op);
    CHECK_EQUAL(pair != NULL, rank != 0);
    if (!pair)
        return;
    CHECK_EQUAL(tow_group_rank(pair), rank < 3);
    CHECK_EQUAL(count_ranks(pair), 2);
    int other = !tow_group_rank(pair), heard = 0;
    tow_buffer ours = tow_host_buffer(&rank, sizeof rank);
    tow_buffer theirs = tow_host_buffer(&heard, sizeof heard);
    CHECK_OK(tow_group_send(pair, &ours, 1, other, NULL, &sent));
    CHECK_OK(tow_group_recv(pair, &theirs, 1, TOW_ANY_RANK, NULL, &op));
    tow_group_release(pair);
    AWAIT(op, TOW_OK);
    CHECK_EQUAL(tow_op_rank(op), other);
    CHECK_EQUAL(heard, rank < 3 ? rank + 2 : rank - 2);
    tow_op_release(op);
    FINISH(sent, TOW_OK);
}

LINK_TEST(a_split_group_lasts_as_long_as_its_ops)
{
    on_each_rank(split_and_write);
}

static void disagree_die_and_shrink(tow_group *group, int rank, tow_node *node)
{
    tow_op *op;
    tow_buffer data = series(rank == 2 ? 100 : 200000, 0, 0);
    EXPECT(TOW_MISMATCH, tow_group_allreduce, group, data, data, TOW_INT64, TOW_SUM, NULL);
    free(data.data);
    CHECK_OK(tow_group_shrink(group, NULL, &op));
    tow_group *second = group_of(op);
    CHECK_FAILS(tow_group_shrink(group, NULL, &op), TOW_INVALID);
    data = series(200000, 0, 0);
    if (rank == 0) {
        CHECK_OK(tow_group_allreduce(second, data, data, TOW_INT64, TOW_SUM, NULL, &op));
        RUN(tow_node_close, node, &aborting);
        CHECK(tow_op_status(op) != TOW_PENDING);
        tow_op_release(op);
    } else {
        tow_status status = TOW_OK;
        for (; status == TOW_OK; tow_op_release(op)) {
            CHECK_OK(tow_group_allreduce(second, data, data, TOW_INT64, TOW_SUM, NULL, &op));
            status = tow_op_wait(op);
        }
        CHECK(status == TOW_PEER_LOST || status == TOW_PEER_CLOSED);
        CHECK_OK(tow_group_shrink(second, NULL, &op));
        tow_group *third = group_of(op);
        CHECK_EQUAL(tow_group_rank(third), rank - 1);
        CHECK_EQUAL(count_ranks(third), RANKS - 1);
        RUN(tow_group_close, third, NULL);
        tow_group_release(third);
    }
    free(data.data);
    tow_group_release(second);
}

LINK_TEST(survivors_shrink_after_a_mismatch_and_after_a_death)
{
    on_each_rank(disagree_die_and_shrink);
}

TEST(a_group_outlives_its_node_and_refuses_bad_arguments)
{
    tow_node *node = make_node();
    tow_store *store;
    tow_group *group;
    tow_op *op;
    tow_group_options brief = TOW_GROUP_OPTIONS_INIT;
    char bytes[6];
    tow_buffer buffer = tow_host_buffer(bytes, sizeof bytes);
    brief.timeout = 0.01;
    CHECK_OK(tow_store_open("memory://", NULL, &store));
    CHECK_FAILS(tow_group_create(node, store, 0, 3, &brief, &group), TOW_TIMEOUT);
    CHECK_MENTIONS(tow_last_error(), "rank 1, rank 2 did not arrive");
    CHECK_OK(tow_group_create(node, store, 0, 1, NULL, &group));
    CHECK_FAILS(tow_group_broadcast(group, buffer, TOW_INT32, 0, NULL, &op), TOW_INVALID);
    CHECK_MENTIONS(tow_last_error(), "whole elements of int32");
    // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
    CHECK_FAILS(tow_group_broadcast(group, buffer, (tow_type)99, 0, NULL, &op), TOW_INVALID);
    CHECK_FAILS(tow_group_broadcast(group, tow_host_buffer(NULL, 1), TOW_INT8, 0, NULL, &op),
                TOW_INVALID);
    CHECK_FAILS(tow_group_barrier(group, &(tow_collective_options){0}, &op), TOW_INVALID);
    tow_node_destroy(node);
    tow_store_release(store);
    EXPECT(TOW_CLOSED, tow_group_barrier, group, NULL);
    EXPECT(TOW_CLOSED, tow_group_split, group, 0, 0, NULL);
    EXPECT(TOW_CLOSED, tow_group_shrink, group, NULL);
    RUN(tow_group_close, group, NULL);
    tow_group_release(group);
}
