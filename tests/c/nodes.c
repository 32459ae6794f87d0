#include "nodes.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

const tow_op_options aborting = {
    .size = sizeof aborting, .timeout = TOW_FOREVER, .flags = TOW_ABORT};

tow_node_options node_options(void)
{
    tow_node_options options = TOW_NODE_OPTIONS_INIT;
    options.transports = test_link;
    options.interfaces = "lo";
    return options;
}

tow_node *make_node(void)
{
    tow_node_options options = node_options();
    tow_node *node = NULL;
    CHECK_OK(tow_node_create(&options, &node));
    return node;
}

const tow_op_options *within(double seconds)
{
    static _Thread_local tow_op_options options = TOW_OP_OPTIONS_INIT;
    options.timeout = seconds;
    return &options;
}

tow_peer *peer_of(tow_op *op)
{
    AWAIT(op, TOW_OK);
    tow_peer *peer = tow_peer_retain(tow_op_peer(op));
    tow_op_release(op);
    const tow_transport *transports;
    CHECK(tow_peer_transports(peer, &transports) > 0);
    CHECK_TEXT(transports->name, test_link);
    return peer;
}

static side call(const char *address)
{
    tow_node *node = make_node();
    tow_op *op;
    CHECK_OK(tow_node_connect(node, address, NULL, &op));
    return (side){node, peer_of(op)};
}

static side accept_on(tow_node *node)
{
    tow_op *op;
    CHECK_OK(tow_node_accept(node, NULL, &op));
    return (side){node, peer_of(op)};
}

void open_sides(side *caller, side *callee)
{
    tow_node *node = make_node();
    tow_listener *listener;
    CHECK_OK(tow_node_listen(node, NULL, &listener));
    *caller = call(tow_listener_address(listener));
    *callee = accept_on(node);
    tow_listener_release(listener);
}

void close_side(side one)
{
    tow_peer_release(one.peer);
    tow_node_destroy(one.node);
}

static void (*remote_run)(side there);
static int address_pipe[2];

static void be_remote(void)
{
    char address[128] = "";
    CHECK(read(address_pipe[0], address, sizeof address - 1) > 0);
    side there = call(address);
    remote_run(there);
    close_side(there);
}

side open_remote(void (*run)(side there), pid_t *child)
{
    CHECK(pipe(address_pipe) == 0);
    remote_run = run;
    *child = test_fork(be_remote);
    tow_node *node = make_node();
    tow_listener *listener;
    CHECK_OK(tow_node_listen(node, NULL, &listener));
    const char *address = tow_listener_address(listener);
    CHECK(write(address_pipe[1], address, strlen(address)) > 0);
    close(address_pipe[0]);
    close(address_pipe[1]);
    tow_listener_release(listener);
    return accept_on(node);
}

void freeze(pid_t child)
{
    int status;
    CHECK(kill(child, SIGSTOP) == 0);
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
}

void murder(pid_t child)
{
    int status;
    CHECK(kill(child, SIGKILL) == 0);
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
}

tow_op *start_send(tow_peer *peer, const void *data, size_t size, uint64_t tag)
{
    tow_buffer buffer = tow_host_buffer(data, size);
    tow_op *op = NULL;
    CHECK_OK(tow_peer_send(peer, &buffer, 1, tag, NULL, &op));
    return op;
}

tow_op *start_recv(tow_peer *peer, void *data, size_t size, uint64_t tag)
{
    tow_buffer buffer = tow_host_buffer(data, size);
    tow_op *op = NULL;
    CHECK_OK(tow_peer_recv(peer, data ? &buffer : NULL, 1, tag, TOW_EXACT_TAG, NULL, &op));
    return op;
}

tow_op *start_flush(tow_peer *peer)
{
    tow_op *op = NULL;
    CHECK_OK(tow_peer_flush(peer, NULL, &op));
    return op;
}

tow_op *start_close(tow_peer *peer)
{
    tow_op *op = NULL;
    CHECK_OK(tow_peer_close(peer, NULL, &op));
    return op;
}

uint64_t counter_of(tow_node *node, const char *name)
{
    tow_counter counters[64];
    size_t count = tow_node_stats(node, counters, COUNT(counters));
    for (size_t i = 0; i < count && i < COUNT(counters); i++)
        if (!strcmp(counters[i].name, name))
            return counters[i].value;
    FAIL("there is no counter %s", name);
}

/* Sanitizers would spend most of their time here, on memory that is the test's own. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static void
generate(uint8_t *bytes, size_t size, unsigned seed)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(((uint32_t)i + seed * 7919) * 2654435761U >> 24);
}

void *make_pattern(size_t size, unsigned seed)
{
    void *data = malloc(size ? size : 1);
    CHECK(data);
    generate(data, size, seed);
    return data;
}

void fill(void *data, size_t size, unsigned seed)
{
    void *pattern = make_pattern(size, seed);
    memcpy(data, pattern, size);
    free(pattern);
}

bool has_pattern(const void *data, size_t size, unsigned seed)
{
    void *pattern = make_pattern(size, seed);
    bool equal = !memcmp(data, pattern, size);
    free(pattern);
    return equal;
}

void check_status(const char *file, int line, tow_status actual, tow_status expected)
{
    if (actual != expected)
        test_fail(file, line, "the call gave %s, not %s (last error: %s)", tow_status_name(actual),
                  tow_status_name(expected), tow_last_error());
}

void check_wait(const char *file, int line, tow_op *op, tow_status expected, bool release)
{
    tow_status actual = tow_op_wait_for(op, 20);
    if (actual != expected || !*tow_op_error(op) != (actual == TOW_OK))
        test_fail(file, line, "the op gave %s (\"%s\"), and %s was expected",
                  tow_status_name(actual), tow_op_error(op), tow_status_name(expected));
    if (release)
        tow_op_release(op);
}
