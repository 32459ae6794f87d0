/* With any one failed allocation or system call, each call and op succeeds or gives an error, in
 * good time and with no wrong byte. Since nothing else fails, trying again must work. */
#include "faults.h"
#include "nodes.h"

#include <stdio.h>

enum { MEDIUM = 300000, HUGE = 4 << 20 };

static char source[HUGE], destination[MEDIUM + 1];
static tow_node *caller, *callee;

static void excuse(tow_status status, const char *text)
{
    bool apt = status == TOW_NO_MEMORY || status == TOW_SYSTEM || status == TOW_LIMIT_EXCEEDED ||
               status == TOW_CONNECT_ERROR || status == TOW_PEER_LOST;
    if (!faults_struck() || !apt || !*text)
        FAIL("no fault accounts for %s (\"%s\")", tow_status_name(status), text);
}

#define INSIST(call)                                                                               \
    do {                                                                                           \
        tow_status first_ = (call);                                                                \
        if (first_ != TOW_OK) {                                                                    \
            excuse(first_, tow_last_error());                                                      \
            CHECK_OK(call);                                                                        \
        }                                                                                          \
    } while (0)

static tow_status outcome(tow_op *op)
{
    tow_status status = tow_op_wait(op);
    if (status != TOW_OK)
        excuse(status, tow_op_error(op));
    return status;
}

static bool succeeds(tow_op *op)
{
    tow_status status = outcome(op);
    tow_op_release(op);
    return status == TOW_OK;
}

static void ignore_record(tow_log_level level, const char *text, void *context)
{
    (void)level, (void)text, (void)context;
}

/* No heartbeat comes to the rescue of an op that hangs. */
static void make_nodes(void)
{
    tow_node_options options = node_options();
    options.peer_timeout = 1000;
    options.token = "sesame";
    tow_log_set_handler(TOW_LOG_DEBUG, ignore_record, NULL);
    INSIST(tow_node_create(&options, &caller));
    INSIST(tow_node_create(&options, &callee));
}

static void destroy_nodes(void)
{
    tow_node_destroy(caller);
    tow_node_destroy(callee);
}

/* The callee's end is known by a message, since a failed attempt may have left it another. */
static bool introduce(tow_op *connect, uint64_t attempt, tow_peer **near, tow_peer **far)
{
    tow_op *op;
    tow_message hello;
    *near = outcome(connect) == TOW_OK ? tow_peer_retain(tow_op_peer(connect)) : NULL;
    *far = NULL;
    tow_op_release(connect);
    if (!*near)
        return false;
    INSIST(tow_peer_send(*near, NULL, 0, attempt, NULL, &op));
    if (!succeeds(op))
        return false;
    INSIST(tow_peer_flush(*near, NULL, &op));
    if (!succeeds(op))
        return false;
    CHECK(tow_node_probe(callee, attempt, TOW_EXACT_TAG, 0, &hello));
    *far = hello.peer;
    INSIST(tow_node_accept(callee, NULL, &op));
    CHECK(succeeds(op));
    return true;
}

static bool close_both(tow_peer *near, tow_peer *far)
{
    tow_op *close, *closed;
    INSIST(tow_peer_closed(far, NULL, &closed));
    INSIST(tow_peer_close(near, NULL, &close));
    CHECK(succeeds(closed));
    return succeeds(close);
}

/* Connects to `target`, or else to the callee's address, and has `use` succeed on the peers. */
static void connect_and(const char *target, bool (*use)(tow_peer *near, tow_peer *far))
{
    const void *address = NULL;
    size_t size = 0;
    if (!target)
        INSIST(tow_node_address(callee, &address, &size));
    bool done = false;
    for (uint64_t attempt = 100; !done; attempt++) {
        tow_op *connect;
        tow_peer *near, *far;
        CHECK(attempt < 102);
        INSIST(target ? tow_node_connect(caller, target, NULL, &connect)
                      : tow_node_connect_address(caller, address, size, NULL, &connect));
        done = introduce(connect, attempt, &near, &far) && use(near, far);
        tow_peer_release(near);
        tow_peer_release(far);
    }
}

static void listen_connect_and_close(void)
{
    char target[64];
    tow_listener *listener;
    faults_begin();
    make_nodes();
    INSIST(tow_node_listen(callee, NULL, &listener));
    snprintf(target, sizeof target, FAULTS_HOST ":%u", tow_listener_port(listener));
    connect_and(target, close_both);
    tow_listener_release(listener);
    destroy_nodes();
}

LINK_TEST(creating_listening_connecting_and_closing_survive_each_fault)
{
    faults_try_each(listen_connect_and_close);
    CHECK(faults_of("malloc") && faults_of("pthread_create") && faults_of("accept4"));
}

static bool leave_open(tow_peer *near, tow_peer *far)
{
    return near && far;
}

static void connect_by_address(void)
{
    make_nodes();
    faults_begin();
    connect_and(NULL, leave_open);
    destroy_nodes();
}

LINK_TEST(connecting_by_address_and_destroying_survive_each_fault)
{
    faults_try_each(connect_by_address);
    CHECK(faults_of(strcmp(test_link, "shm") ? "getifaddrs" : "memfd_create"));
}

static bool move_allocated(tow_peer *near, tow_peer *far, size_t size)
{
    tow_buffer from = tow_host_buffer(source, size);
    tow_op *send, *flush, *recv;
    INSIST(tow_peer_send(near, &from, 1, 1, NULL, &send));
    INSIST(tow_node_flush(caller, NULL, &flush));
    succeeds(flush);
    INSIST(tow_peer_recv(far, NULL, 0, 1, TOW_EXACT_TAG, NULL, &recv));
    if (outcome(recv) == TOW_NO_MEMORY) {
        tow_op_release(recv);
        CHECK_OK(tow_peer_recv(far, NULL, 0, 1, TOW_EXACT_TAG, NULL, &recv));
    }
    if (outcome(recv) == TOW_OK)
        CHECK(tow_op_message(recv)->size == size && !memcmp(tow_op_data(recv), source, size));
    bool sent = succeeds(send);
    return succeeds(recv) && sent;
}

static void count_call(tow_op *op, void *count)
{
    (void)op;
    ++*(int *)count;
}

/* In two pieces on each side, with a gather, a callback and a put back on the way. */
static bool move_scattered(tow_peer *near, tow_peer *far)
{
    enum { CUT = MEDIUM / 3 };
    tow_buffer from[] = {tow_host_buffer(source, CUT),
                         tow_host_buffer(source + CUT + 1, MEDIUM - CUT)};
    tow_buffer into[] = {tow_host_buffer(destination, CUT),
                         tow_host_buffer(destination + CUT + 1, MEDIUM - CUT)};
    tow_op *ops[2], *both;
    tow_queue *queue;
    int calls = 0;
    memset(destination, 0, sizeof destination);
    destination[CUT] = source[CUT];
    INSIST(tow_queue_create(&queue));
    INSIST(tow_peer_recv(far, into, 2, 2, TOW_EXACT_TAG, NULL, &ops[0]));
    INSIST(tow_peer_send(near, from, 2, 2, NULL, &ops[1]));
    INSIST(tow_op_on_done(ops[0], queue, count_call, &calls));
    INSIST(tow_op_gather(ops, 2, NULL, &both));
    bool moved = succeeds(both);
    if (moved) {
        CHECK(!memcmp(destination, source, sizeof destination));
        INSIST(tow_op_put_back(ops[0]));
    }
    tow_op_release(ops[0]);
    tow_op_release(ops[1]);
    CHECK(tow_queue_run(queue) == 1 && calls == 1);
    tow_queue_destroy(queue);
    return moved;
}

/* More than the link and the peer's credit take at once, under many tags. */
static bool move_burst(tow_peer *near, tow_peer *far)
{
    enum { MESSAGES = 12, SIZE = 30000, FIRST_TAG = 10 };
    tow_op *sends[MESSAGES], *recv;
    tow_buffer into = tow_host_buffer(destination, SIZE);
    bool moved = true;
    for (size_t i = 0; i < MESSAGES; i++) {
        tow_buffer from = tow_host_buffer(source + i, SIZE);
        INSIST(tow_peer_send(near, &from, 1, FIRST_TAG + i, NULL, &sends[i]));
    }
    for (size_t i = 0; i < MESSAGES; i++)
        moved &= succeeds(sends[i]);
    for (size_t i = 0; i < MESSAGES && moved; i++) {
        INSIST(tow_peer_recv(far, &into, 1, FIRST_TAG + i, TOW_EXACT_TAG, NULL, &recv));
        moved = succeeds(recv);
        CHECK(!moved || !memcmp(destination, source + i, SIZE));
    }
    return moved;
}

static bool move_messages(tow_peer *near, tow_peer *far)
{
    faults_begin();
    /* The huge message is slow under sanitizers, so it goes only while a fault can still hit it. */
    return move_allocated(near, far, SMALL) && move_scattered(near, far) && move_burst(near, far) &&
           (faults_struck() || move_allocated(near, far, HUGE));
}

static void connect_and_move(void)
{
    make_nodes();
    connect_and(NULL, move_messages);
    destroy_nodes();
}

LINK_TEST(sending_and_receiving_survive_each_fault)
{
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(i % 251);
    faults_try_each(connect_and_move);
    CHECK(faults_of("posix_memalign") && faults_of("reallocarray"));
}

static bool access_all(tow_remote *remote, const char *memory)
{
    enum { HALF = MEDIUM / 2 };
    const tow_block blocks[] = {{0, HALF, HALF}, {HALF, 0, HALF}};
    tow_access_options access = {sizeof access, 0, blocks, COUNT(blocks), "", 0, 1};
    tow_buffer from = tow_host_buffer(source, MEDIUM), into = tow_host_buffer(destination, MEDIUM);
    tow_op *op;
    INSIST(tow_remote_write(remote, &from, 1, &access, NULL, &op));
    if (!succeeds(op))
        return false;
    CHECK(!memcmp(memory, source + HALF, HALF));
    memset(destination, 0, MEDIUM);
    INSIST(tow_remote_read(remote, &into, 1, &access, NULL, &op));
    if (!succeeds(op))
        return false;
    CHECK(!memcmp(destination, source, MEDIUM));
    INSIST(tow_remote_fetch_add(remote, 0, 1, NULL, &op));
    return succeeds(op);
}

/* Each half of the memory is a region of its own, and a block of access_all() lies in each. */
static bool use_concatenation(tow_peer *near, tow_peer *far)
{
    static char memory[MEDIUM] __attribute__((aligned(8)));
    static const char *const names[] = {"k", "v"};
    tow_region *regions[2];
    tow_op *lookups[2], *op;
    tow_remote *remotes[2], *both;
    (void)far;
    for (size_t i = 0; i < 2; i++) {
        tow_buffer half = tow_host_buffer(memory + i * (MEDIUM / 2), MEDIUM / 2);
        CHECK_OK(tow_node_expose(callee, names[i], &half, 1, true, &regions[i]));
        CHECK_OK(tow_peer_region(near, names[i], NULL, &lookups[i]));
        AWAIT(lookups[i], TOW_OK);
        remotes[i] = tow_op_remote(lookups[i]);
    }
    faults_begin();
    INSIST(tow_remote_concat(remotes, 2, &both));
    bool used = access_all(both, memory);
    tow_remote_release(both);
    for (size_t i = 0; i < 2; i++) {
        tow_op_release(lookups[i]);
        INSIST(tow_region_close(regions[i], NULL, &op));
        CHECK(succeeds(op));
        tow_region_release(regions[i]);
    }
    return used;
}

static bool use_region(tow_peer *near, tow_peer *far)
{
    tow_buffer memory = tow_host_buffer(NULL, MEDIUM);
    tow_region *region;
    tow_op *op;
    (void)far;
    faults_begin();
    INSIST(tow_allocate(MEDIUM, &memory.data));
    INSIST(tow_peer_region(near, "kv", &(tow_op_options){sizeof(tow_op_options), 20, TOW_WAIT, 0},
                           &op));
    INSIST(tow_node_expose(callee, "kv", &memory, 1, true, &region));
    bool used = outcome(op) == TOW_OK && access_all(tow_op_remote(op), memory.data);
    tow_op_release(op);
    INSIST(tow_region_close(region, NULL, &op));
    CHECK(succeeds(op));
    tow_region_release(region);
    tow_deallocate(memory.data);
    return used;
}

static void connect_and_use_region(void)
{
    make_nodes();
    connect_and(NULL, use_region);
    destroy_nodes();
}

LINK_TEST(exposing_and_accessing_survive_each_fault)
{
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(i % 251);
    faults_try_each(connect_and_use_region);
    CHECK(faults_of("memfd_create") && faults_of("malloc"));
}

static void connect_and_use_concatenation(void)
{
    make_nodes();
    connect_and(NULL, use_concatenation);
    destroy_nodes();
}

LINK_TEST(concatenating_and_accessing_survive_each_fault)
{
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(i % 251);
    faults_try_each(connect_and_use_concatenation);
    CHECK(faults_of("calloc") && faults_of("reallocarray"));
}

/* A call that fails before it is taken leaves its take to be cancelled. */
static bool call_once(tow_peer *near, size_t size)
{
    tow_buffer request[] = {tow_host_buffer(source, 1), tow_host_buffer(source + 2, size - 1)};
    tow_op *call, *take, *watch, *reply;
    INSIST(tow_node_take_call(callee, "echo", NULL, &take));
    INSIST(tow_peer_call(near, "echo", 0, request, 2, NULL, &call));
    while (tow_op_wait_for(take, 0.001) == TOW_PENDING)
        if (tow_op_status(call) != TOW_PENDING)
            tow_op_cancel(take);
    if (tow_op_status(take) == TOW_OK) {
        tow_buffer echo = tow_host_buffer(tow_op_data(take), size);
        INSIST(tow_call_abandoned(take, &watch));
        INSIST(tow_call_reply(take, &echo, 1, &reply));
        succeeds(reply);
        tow_op_release(watch);
    }
    tow_op_release(take);
    if (outcome(call) == TOW_OK)
        CHECK(!memcmp((char *)tow_op_data(call) + 1, source + 2, size - 1));
    return succeeds(call);
}

static bool make_calls(tow_peer *near, tow_peer *far)
{
    (void)far;
    faults_begin();
    INSIST(tow_node_serve(callee, "echo"));
    bool answered = call_once(near, SMALL) && call_once(near, MEDIUM);
    tow_node_stop_serving(callee, "echo");
    return answered;
}

static void connect_and_call(void)
{
    make_nodes();
    connect_and(NULL, make_calls);
    destroy_nodes();
}

LINK_TEST(serving_and_calling_survive_each_fault)
{
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(i % 251);
    faults_try_each(connect_and_call);
    CHECK(faults_of("malloc") && faults_of("calloc"));
}
