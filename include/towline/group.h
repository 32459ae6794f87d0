/* Groups of ranks, and their collectives.
 *
 * Every rank starts the same collectives in the same order, tag by tag. Those of one tag run one
 * after another; those of different tags run side by side. Every rank gets the same bits, and so
 * does every run that has the same ranks on the same hosts.
 *
 * A buffer holds whole elements of `type`, at any alignment, and is borrowed until the op has
 * ended. `data` and `out` may overlap. An array of counts is read during the call, and has one
 * number of elements for each rank, in order; NULL gives every rank an equal share.
 *
 * A collective may end with TOW_MISMATCH, TOW_PEER_LOST, TOW_PEER_CLOSED, TOW_TIMEOUT,
 * TOW_CANCELLED, TOW_CLOSED, or a failure to connect. Its output is then undefined, and the group
 * is broken on every rank: pending and later ops end in the same way. tow_group_shrink() makes a
 * group that works. */
#ifndef TOWLINE_GROUP_H
#define TOWLINE_GROUP_H

#include <towline/node.h>
#include <towline/store.h>

#define TOW_RANKS_MAX 65536
#define TOW_ANY_RANK (-1)

typedef struct tow_group tow_group;

/* X(code, name, bytes) */
#define TOW_TYPE_TABLE(X)                                                                          \
    X(TOW_BOOL, "bool", 1)                                                                         \
    X(TOW_INT8, "int8", 1)                                                                         \
    X(TOW_UINT8, "uint8", 1)                                                                       \
    X(TOW_INT16, "int16", 2)                                                                       \
    X(TOW_UINT16, "uint16", 2)                                                                     \
    X(TOW_INT32, "int32", 4)                                                                       \
    X(TOW_UINT32, "uint32", 4)                                                                     \
    X(TOW_INT64, "int64", 8)                                                                       \
    X(TOW_UINT64, "uint64", 8)                                                                     \
    X(TOW_FLOAT16, "float16", 2)                                                                   \
    X(TOW_BFLOAT16, "bfloat16", 2)                                                                 \
    X(TOW_FLOAT32, "float32", 4)                                                                   \
    X(TOW_FLOAT64, "float64", 8)

typedef enum tow_type {
#define TOW_TYPE_CODE(code, name, bytes) code,
    TOW_TYPE_TABLE(TOW_TYPE_CODE)
#undef TOW_TYPE_CODE
} tow_type;

/* Integers wrap around. Floats are rounded to their type after each step, and a NaN wins in a
 * minimum or maximum. An average never overflows: that of integers is exact and rounded down, and
 * 16-bit floats are summed as float32. For bool, a sum is "or" and a product "and". Bit operators
 * on floats and the average of bool are TOW_INVALID. */
typedef enum tow_operator {
    TOW_SUM,
    TOW_PRODUCT,
    TOW_MINIMUM,
    TOW_MAXIMUM,
    TOW_AVERAGE,
    TOW_BIT_AND,
    TOW_BIT_OR,
    TOW_BIT_XOR,
} tow_operator;

/* How an allreduce runs. All but the first use messages alone, also on one host. */
typedef enum tow_algorithm {
    TOW_AUTO,
    TOW_RING,     /* Reduce-scatter and allgather around a ring. */
    TOW_DOUBLING, /* Recursive doubling: the whole buffer in every step. */
    TOW_HALVING,  /* Reduce-scatter by halving, and allgather by doubling. */
} tow_algorithm;

typedef struct tow_group_options {
    size_t size;
    const char *name; /* Tells groups on one store apart. 1 to 256 bytes; NULL is "default". */
    double timeout;   /* Seconds for forming, and the default of every op; 0 is 300. */
} tow_group_options;

#define TOW_GROUP_OPTIONS_INIT {sizeof(tow_group_options), NULL, 0}

typedef struct tow_collective_options {
    size_t size;
    double timeout; /* Seconds from the call, or TOW_FOREVER. The default is the group's. */
    uint64_t tag;
    tow_algorithm algorithm;
    /* What else the ranks must agree on, such as a shape, or the real type of elements that are
     * moved as TOW_UINT8. Ranks with different texts get TOW_MISMATCH. It is read during the call.
     * NULL is "". Sends, receives, splits and shrinks ignore it. */
    const char *label;
    bool no_quorum; /* For a shrink: see there. */
} tow_collective_options;

#define TOW_COLLECTIVE_OPTIONS_INIT                                                                \
    {sizeof(tow_collective_options), TOW_DEFAULT_TIMEOUT, 0, TOW_AUTO, NULL, false}

/* Blocks until all `size` ranks have called it, on the same store and with the same name. It uses
 * the store only during the call, heeds tow_store_set_interrupt(), and makes the node reachable as
 * tow_node_address() does. The group's connections are hidden from the node's program.
 * Fails like the store's calls, like tow_node_address(), or like a collective. */
TOW_API tow_status tow_group_create(tow_node *node, tow_store *store, int rank, int size,
                                    const tow_group_options *options, tow_group **group);

/* This process's place among those that a launcher has started. */
typedef struct tow_launch {
    int rank, size;
    bool one_host; /* All ranks are on this host, so a node on the interface "lo" will do. */
} tow_launch;

/* Reads it from the variables of `towline run`, torchrun, mpirun or srun. Fails with TOW_INVALID.
 */
TOW_API tow_status tow_launch_read(tow_launch *launch);

/* tow_group_create() for those ranks, and for none of another job or TOWLINE_JOB. With `store`
 * NULL, they meet at TOWLINE_STORE, in mpirun's directory, or at a store that rank 0 serves
 * meanwhile at MASTER_ADDR and MASTER_PORT. torchrun keeps that port for itself, so it needs a
 * store or TOWLINE_STORE; else that is TOW_UNSUPPORTED.
 */
TOW_API tow_status tow_group_from_env(tow_node *node, tow_store *store,
                                      const tow_group_options *options, tow_group **group);

TOW_API int tow_group_rank(const tow_group *group);
TOW_API int tow_group_size(const tow_group *group);

/* Combines every rank's `data` into every rank's `out`, which is as long. */
TOW_API tow_status tow_group_allreduce(tow_group *group, tow_buffer data, tow_buffer out,
                                       tow_type type, tow_operator how,
                                       const tow_collective_options *options, tow_op **op);

/* The same, into the `out` of `root` alone. The other ranks' is ignored. */
TOW_API tow_status tow_group_reduce(tow_group *group, tow_buffer data, tow_buffer out,
                                    tow_type type, tow_operator how, int root,
                                    const tow_collective_options *options, tow_op **op);

/* Combines every rank's `data`, and gives each rank its share of the result. */
TOW_API tow_status tow_group_reduce_scatter(tow_group *group, tow_buffer data, tow_buffer out,
                                            tow_type type, tow_operator how, const size_t *counts,
                                            const tow_collective_options *options, tow_op **op);

/* Copies the `data` of `root` over every other rank's. */
TOW_API tow_status tow_group_broadcast(tow_group *group, tow_buffer data, tow_type type, int root,
                                       const tow_collective_options *options, tow_op **op);

/* Puts every rank's `data` end to end in every rank's `out`. */
TOW_API tow_status tow_group_allgather(tow_group *group, tow_buffer data, tow_buffer out,
                                       tow_type type, const size_t *counts,
                                       const tow_collective_options *options, tow_op **op);

/* The same, in the `out` of `root` alone. The other ranks' `out` and `counts` are ignored. */
TOW_API tow_status tow_group_gather(tow_group *group, tow_buffer data, tow_buffer out,
                                    tow_type type, int root, const size_t *counts,
                                    const tow_collective_options *options, tow_op **op);

/* Gives each rank its share of the `data` of `root`. The others' `data` and `counts` are ignored.
 */
TOW_API tow_status tow_group_scatter(tow_group *group, tow_buffer data, tow_buffer out,
                                     tow_type type, int root, const size_t *counts,
                                     const tow_collective_options *options, tow_op **op);

/* Share j of rank i's `data` becomes share i of rank j's `out`. */
TOW_API tow_status tow_group_all_to_all(tow_group *group, tow_buffer data, tow_buffer out,
                                        tow_type type, const size_t *send_counts,
                                        const size_t *recv_counts,
                                        const tow_collective_options *options, tow_op **op);

/* Ends once every rank has started it. */
TOW_API tow_status tow_group_barrier(tow_group *group, const tow_collective_options *options,
                                     tow_op **op);

/* Messages between two different ranks, as in message.h, matched by their exact tag. They have no
 * part in the order of collectives, and their failures do not break the group. A receive from
 * TOW_ANY_RANK fails once any rank is lost. tow_op_rank() gives the sender. */
TOW_API tow_status tow_group_send(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                                  const tow_collective_options *options, tow_op **op);
TOW_API tow_status tow_group_recv(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                                  const tow_collective_options *options, tow_op **op);

/* A collective that makes a group of the ranks with each color, ordered by `key` and then by their
 * rank here. tow_op_group() gives this rank's, or NULL if its color is negative. */
TOW_API tow_status tow_group_split(tow_group *group, int64_t color, int64_t key,
                                   const tow_collective_options *options, tow_op **op);

/* Breaks the group, if it is not broken yet, and makes one of the ranks that have not died or
 * closed it, in their order. All of those must call it, once. tow_op_group() gives the new one.
 *
 * Of the ranks that are not known to have exited or closed, the survivors must be more than half,
 * or half with the lowest rank. Otherwise it ends with TOW_PEER_LOST, so that a partition leaves at
 * most one group. With `no_quorum`, any number of survivors goes on. */
TOW_API tow_status tow_group_shrink(tow_group *group, const tow_collective_options *options,
                                    tow_op **op);

/* Of a split or shrink that ended with TOW_OK; otherwise NULL. Borrowed from the op: keep it with
 * tow_group_retain(). */
TOW_API tow_group *tow_op_group(const tow_op *op);

/* The sender, for a group's receive that ended with TOW_OK; otherwise TOW_ANY_RANK. */
TOW_API int tow_op_rank(const tow_op *op);

/* Returns the number of counters, and stores up to `capacity` of them. */
TOW_API size_t tow_group_stats(tow_group *group, tow_counter *counters, size_t capacity);

/* Returns the number of pending collectives, and describes up to `capacity` of them, those of each
 * tag in their order. `peer` is the rank that one waits for, as in "rank 3", or empty. */
TOW_API size_t tow_group_pending(tow_group *group, tow_pending *pending, size_t capacity);

/* Leaves the group, and closes its connections as tow_peer_close() does; takes TOW_ABORT. Pending
 * ops end with TOW_CLOSED. Other ranks still finish the collectives that have ended here. Groups
 * that were made from it stay. May be called again. It ends with TOW_PEER_LOST or TOW_TIMEOUT if a
 * rank may lack what this one sent it, unless an op has told that the rank is gone. */
TOW_API tow_status tow_group_close(tow_group *group, const tow_op_options *options, tow_op **op);

/* After the last release, it closes as soon as its ops have ended. */
TOW_API tow_group *tow_group_retain(tow_group *group);
TOW_API void tow_group_release(tow_group *group);

#endif
