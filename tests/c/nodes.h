/* Nodes on loopback and on `test_link`, and ops that are expected to start. */
#ifndef TESTS_NODES_H
#define TESTS_NODES_H

#include "check.h"

#include <stdlib.h>
#include <towline/towline.h>

/* Sizes that go in one frame, and by rendezvous. */
enum { SMALL = 1000, LARGE = (1 << 20) + 3 };

typedef struct side {
    tow_node *node;
    tow_peer *peer;
} side;

tow_node_options node_options(void);
tow_node *make_node(void);
const tow_op_options *within(double seconds);
extern const tow_op_options aborting;

/* Connects two nodes of this process. */
void open_sides(side *caller, side *callee);
void close_side(side one);

/* Starts a second process, which connects and calls `run`. See test_fork(). */
side open_remote(void (*run)(side there), pid_t *child);

/* Stops that process, and returns once it has stopped. */
void freeze(pid_t child);
void murder(pid_t child);

tow_op *start_send(tow_peer *peer, const void *data, size_t size, uint64_t tag);
/* Without `data`, towline allocates. */
tow_op *start_recv(tow_peer *peer, void *data, size_t size, uint64_t tag);
tow_op *start_flush(tow_peer *peer);
tow_op *start_close(tow_peer *peer);

/* Waits for a connect or an accept, and releases it. */
tow_peer *peer_of(tow_op *op);

uint64_t counter_of(tow_node *node, const char *name);

/* Bytes that depend on their place and on `seed`. */
void fill(void *data, size_t size, unsigned seed);
void *make_pattern(size_t size, unsigned seed);
bool has_pattern(const void *data, size_t size, unsigned seed);

void check_status(const char *file, int line, tow_status actual, tow_status expected);
void check_wait(const char *file, int line, tow_op *op, tow_status expected, bool release);

#define CHECK_FAILS(call, status) check_status(__FILE__, __LINE__, call, status)
#define CHECK_OK(call) CHECK_FAILS(call, TOW_OK)

/* Both wait for an op and check how it ended. The second releases it too. */
#define AWAIT(op, status) check_wait(__FILE__, __LINE__, op, status, false)
#define FINISH(op, status) check_wait(__FILE__, __LINE__, op, status, true)

#endif
