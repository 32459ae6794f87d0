/* Operations. Whatever can wait starts at once and gives an op, which ends exactly once.
 *
 * An op borrows its buffer until it has ended, also after a cancel or a release. From then on
 * nothing touches the buffer, neither this process nor the peer.
 *
 * Ops advance by themselves, on the node's background thread. A thread that waits, spins or polls
 * does that work in its place, which is faster. Up to four I/O threads, which start on demand, help
 * to move large transfers. */
#ifndef TOWLINE_OP_H
#define TOWLINE_OP_H

#include <math.h>
#include <towline/base.h>

#define TOW_FOREVER ((double)INFINITY)
#define TOW_DEFAULT_TIMEOUT (-1.0)
#define TOW_SPACES 8

enum {
    TOW_RETRY = 1 << 0,   /* Connecting: retry a refused port or unknown host until the timeout. */
    TOW_ABORT = 1 << 1,   /* Closing: do not wait for the peer. */
    TOW_DISCARD = 1 << 2, /* Receiving: drop a message that is too long, rather than keep it. */
    TOW_KEEP = 1 << 3,    /* Closing a peer, or flushing: messages stay receivable. See each. */
    TOW_WAIT = 1 << 4,    /* Looking a region up: wait until it is exposed. */
    TOW_AT_EXIT = 1 << 5, /* Closing a node: as tow_node_destroy() does. */
    TOW_IF_TRUSTED = 1 << 6, /* Receiving: match only the messages of peers that are trusted. */
    TOW_GPU_TAIL = 1 << 7,   /* Receiving with no buffer, or calling: see tow_op_take_gpu_tail(). */
};

typedef struct tow_op_options {
    size_t size;
    /* Seconds, after which the op is cancelled and ends with TOW_TIMEOUT. The default is 30 for
     * connecting, and otherwise TOW_FOREVER. */
    double timeout;
    uint64_t flags;
    uint64_t space; /* Sending and receiving: the tag space, below TOW_SPACES. See message.h. */
} tow_op_options;

#define TOW_OP_OPTIONS_INIT {sizeof(tow_op_options), TOW_DEFAULT_TIMEOUT, 0, 0}

/* TOW_PENDING, or how the op ended. Only reads; takes no lock. */
TOW_API tow_status tow_op_status(const tow_op *op);

/* The cause and the cure of an op that failed; otherwise "". */
TOW_API const char *tow_op_error(const tow_op *op);

/* Waits until the op has ended, and returns how. Several threads may wait for one op. */
TOW_API tow_status tow_op_wait(tow_op *op);

/* The same, but returns TOW_PENDING after `seconds`, or once a signal handler has interrupted its
 * sleep. The op goes on. */
TOW_API tow_status tow_op_wait_for(tow_op *op, double seconds);

/* Advances the op's node for as long as that is likely to pay, and for at most `seconds`, but never
 * sleeps. An event loop calls this before it falls back on tow_op_on_done(). */
TOW_API tow_status tow_op_spin(tow_op *op, double seconds);

/* Advances the op's node by one step, and returns the op's status. */
TOW_API tow_status tow_op_poll(tow_op *op);

/* Asks the op to end. It then ends with TOW_CANCELLED or with its result: a transfer that is
 * moving gets 0.1 s to finish, and is then abandoned. docs/limits.md lists the cases in which it
 * has to go on. A cancelled close goes on unwatched. */
TOW_API void tow_op_cancel(tow_op *op);

/* Makes one op that ends when all of `ops` have, which may belong to several nodes.
 *
 * When one of them fails, or `*op` is cancelled or times out, the rest are cancelled; `*op` ends
 * after them, with the first failure. The caller keeps its own references to `ops`. */
TOW_API tow_status tow_op_gather(tow_op *const *ops, size_t count, const tow_op_options *options,
                                 tow_op **op);

/* Makes one op that ends with TOW_OK when the first of `ops` has ended, however that has. Of those
 * that had ended before the call, the earliest in the array counts as the first.
 *
 * The others run on, also if `*op` is cancelled or times out. The caller keeps its own references
 * to `ops`, which may belong to several nodes. Fails with TOW_INVALID if there are none. */
TOW_API tow_status tow_op_first(tow_op *const *ops, size_t count, const tow_op_options *options,
                                tow_op **op);

/* Where in `ops` that first one is, once an op from tow_op_first() has ended with TOW_OK. */
TOW_API size_t tow_op_first_index(const tow_op *op);

/* Has `op`, from tow_node_promise(), end when and as `target` does, with its message and its data.
 * From now on a cancel or a timeout of `op` cancels `target`. The caller keeps its reference to
 * `target`, which must be an op of the same node and no promise itself.
 * Fails with TOW_INVALID, also if `op` has ended or was resolved already. `target` then runs on. */
TOW_API tow_status tow_op_resolve(tow_op *op, tow_op *target);

/* Ends an op from tow_node_custom_op() with `result`, and if that is a failure, with the text
 * `error`. After a timeout, TOW_CANCELLED becomes TOW_TIMEOUT.
 * Fails with TOW_INVALID, also if the op has ended. */
TOW_API tow_status tow_op_complete(tow_op *op, tow_status result, const char *error);

/* The peer that a connect or accept gave, or that a receive's message came from; otherwise NULL.
 * Borrowed from the op: keep it with tow_peer_retain(). */
TOW_API tow_peer *tow_op_peer(const tow_op *op);

/* Undoes an op that ended with TOW_OK, for a caller that was cancelled too late. A receive's
 * message or an accept's peer goes back to the front of its queue, and a connect's peer is closed.
 * The buffer must still hold the message, and is free again on return. The op is then fit only to
 * be released. Fails with TOW_INVALID (another kind of op, or a second call) or TOW_NO_MEMORY. */
TOW_API tow_status tow_op_put_back(tow_op *op);

/* Says that the program will not look at how the op ends, although the caller still holds it. An op
 * that fails with TOW_PEER_LOST otherwise counts as having told the program of that loss: see
 * tow_node_flush(). Bindings call this for an op that their user has dropped. */
TOW_API void tow_op_ignore(tow_op *op);

/* Drops the caller's reference. A pending op runs on, and still borrows its buffer. */
TOW_API void tow_op_release(tow_op *op);

#endif
