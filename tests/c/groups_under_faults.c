/* With any one failed allocation or system call, each op of a group ends in good time, with the
 * right bytes or with an error. Nothing is leaked, and nothing waits for a timeout. */
#include "faults.h"
#include "nodes.h"

#include <pthread.h>

enum { RANKS = 3, SHARE = 5000, TOTAL = RANKS * SHARE };

typedef struct participant {
    pthread_t thread;
    tow_node *node;
    tow_group *group;
    int rank;
    int32_t data[TOTAL], out[TOTAL];
} participant;

static participant participants[RANKS];
static tow_store *store;

static bool failed(tow_status status, const char *text)
{
    if (status != TOW_OK && (!faults_struck() || status == TOW_TIMEOUT || !*text))
        FAIL("no fault accounts for %s (\"%s\")", tow_status_name(status), text);
    return status != TOW_OK;
}

/* A call that fails has started nothing, so the ranks stay in step if it is made again. */
#define INSIST(call)                                                                               \
    do {                                                                                           \
        tow_status first_ = (call);                                                                \
        if (failed(first_, tow_last_error()))                                                      \
            CHECK_OK(call);                                                                        \
    } while (0)

#define EACH(one) for (participant *one = participants; one < participants + RANKS; one++) // NOLINT

static bool succeeds(tow_op *op)
{
    tow_status status = tow_op_wait(op);
    return !failed(status, tow_op_error(op));
}

static bool all_succeed(tow_op *ops[RANKS])
{
    bool all = true;
    for (int rank = 0; rank < RANKS; rank++) {
        all &= succeeds(ops[rank]);
        tow_op_release(ops[rank]);
    }
    return all;
}

static void ignore_record(tow_log_level level, const char *text, void *context)
{
    (void)level, (void)text, (void)context;
}

/* Others cannot notice a rank that fails before it is in the store, so the store is closed. */
static void *arrive(void *argument)
{
    participant *self = argument;
    self->group = NULL;
    tow_status status = tow_group_create(self->node, store, self->rank, RANKS, NULL, &self->group);
    if (failed(status, tow_last_error()))
        tow_store_close(store);
    return NULL;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier)
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static bool form(bool under_faults)
{
    tow_node_options options = node_options();
    options.peer_timeout = 1000;
    tow_log_set_handler(TOW_LOG_DEBUG, ignore_record, NULL);
    CHECK_OK(tow_store_open("memory://", NULL, &store));
    EACH(one)
    {
        one->rank = (int)(one - participants);
        CHECK_OK(tow_node_create(&options, &one->node));
        CHECK_OK(tow_node_address(one->node, &(const void *){NULL}, &(size_t){0}));
    }
    if (under_faults)
        faults_begin();
    EACH(one)
    CHECK_EQUAL(__real_pthread_create(&one->thread, NULL, arrive, one), 0);
    bool formed = true;
    EACH(one)
    {
        pthread_join(one->thread, NULL);
        formed &= one->group != NULL;
    }
    tow_store_release(store);
    return formed;
}

static void release_all(void)
{
    EACH(one)
    tow_group_release(one->group);
    EACH(one)
    tow_node_destroy(one->node);
}

static tow_buffer part(int32_t *numbers, size_t count)
{
    return tow_host_buffer(numbers, count * sizeof *numbers);
}

/* In place, but shifted by one element, which takes a copy. */
static bool sum(uint64_t tag)
{
    tow_collective_options options = TOW_COLLECTIVE_OPTIONS_INIT;
    tow_op *ops[RANKS];
    options.tag = tag;
    EACH(one)
    {
        for (int32_t i = 0; i < TOTAL; i++)
            one->data[i] = i + one->rank;
        INSIST(tow_group_allreduce(one->group, part(one->data + 1, TOTAL - 1),
                                   part(one->data, TOTAL - 1), TOW_INT32, TOW_SUM, &options,
                                   &ops[one->rank]));
    }
    bool all = true;
    EACH(one)
    {
        bool done = succeeds(ops[one->rank]);
        CHECK(!done || (one->data[0] == 6 && one->data[TOTAL - 2] == RANKS * TOTAL));
        tow_op_release(ops[one->rank]);
        all &= done;
    }
    return all;
}

static void form_and_sum(void)
{
    if (form(true))
        sum(0);
    release_all();
}

TEST(forming_survives_each_fault)
{
    faults_try_each(form_and_sum);
    CHECK(faults_of("calloc") && faults_of("memfd_create") && faults_of("bind"));
}

static bool exchange(void)
{
    static const size_t counts[] = {SHARE, SHARE, SHARE};
    tow_collective_options options = TOW_COLLECTIVE_OPTIONS_INIT;
    tow_op *ops[RANKS];
    options.tag = 2;
    EACH(one)
    {
        for (int32_t i = 0; i < TOTAL; i++)
            one->data[i] = one->rank;
        INSIST(tow_group_all_to_all(one->group, part(one->data, TOTAL), part(one->out, TOTAL),
                                    TOW_INT32, counts, counts, &options, &ops[one->rank]));
    }
    if (!all_succeed(ops))
        return false;
    EACH(one)
    for (int32_t i = 0; i < TOTAL; i++)
        CHECK_EQUAL(one->out[i], i / SHARE);
    return true;
}

/* A send that has failed leaves its receive waiting, since it breaks nothing. */
static void send_to_rank_0(void)
{
    int32_t word = 7, heard = 0;
    tow_buffer from = part(&word, 1), into = part(&heard, 1);
    tow_op *send, *recv;
    INSIST(tow_group_recv(participants[0].group, &into, 1, TOW_ANY_RANK, NULL, &recv));
    INSIST(tow_group_send(participants[1].group, &from, 1, 0, NULL, &send));
    if (!succeeds(send))
        tow_op_cancel(recv);
    CHECK(!succeeds(recv) || (heard == word && tow_op_rank(recv) == 1));
    tow_op_release(send);
    tow_op_release(recv);
}

static void run_collectives(void)
{
    CHECK(form(false));
    faults_begin();
    if (sum(0) && sum(1) && exchange())
        send_to_rank_0();
    release_all();
}

TEST(collectives_survive_each_fault)
{
    faults_try_each(run_collectives);
    CHECK(faults_of("aligned_alloc") && faults_of("malloc"));
}

/* A rank whose op has failed leaves, as its program would, and the others then fail too. */
static bool move_on(tow_op *ops[RANKS])
{
    bool whole = true;
    for (int left = RANKS, turns = 0; left; turns++) {
        participant *one = &participants[turns % RANKS];
        tow_op *op = ops[one->rank], *closing;
        if (!op || tow_op_wait_for(op, 0.001) == TOW_PENDING)
            continue;
        INSIST(tow_group_close(one->group, NULL, &closing));
        tow_op_release(closing);
        tow_group_release(one->group);
        one->group = succeeds(op) ? tow_group_retain(tow_op_group(op)) : NULL;
        whole &= one->group && tow_group_size(one->group) == RANKS;
        tow_op_release(op);
        ops[one->rank] = NULL;
        left--;
    }
    CHECK(whole || faults_struck());
    return whole;
}

static void split_and_shrink(void)
{
    tow_op *ops[RANKS];
    CHECK(form(false));
    faults_begin();
    EACH(one)
    INSIST(tow_group_split(one->group, 0, 0, NULL, &ops[one->rank]));
    if (move_on(ops)) {
        EACH(one)
        INSIST(tow_group_shrink(one->group, NULL, &ops[one->rank]));
        if (move_on(ops))
            sum(0);
    }
    release_all();
}

TEST(split_and_shrink_survive_each_fault)
{
    faults_try_each(split_and_shrink);
    CHECK(faults_of("calloc") && faults_of("malloc"));
}
