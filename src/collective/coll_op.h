/* Collectives in progress.
 *
 * Each tag has a queue of collectives, numbered in the order of their calls. The one at the front
 * gets a plan (plan.h), which the group's poller runs.
 *
 * All that a collective sends bears its stamp: a hash of its tag, its number and its signature. So
 * ranks that disagree never take each other's data. They stall instead, and only then is there a
 * check (stall_check.c). */
#ifndef TOW_COLLECTIVE_COLL_OP_H
#define TOW_COLLECTIVE_COLL_OP_H

#include "collective/plan.h"
#include "collective/state.h"

typedef enum tow_coll_kind {
    TOW_ALLREDUCE,
    TOW_REDUCE,
    TOW_REDUCE_SCATTER,
    TOW_BROADCAST,
    TOW_ALLGATHER,
    TOW_GATHER,
    TOW_SCATTER,
    TOW_ALL_TO_ALL,
    TOW_BARRIER,
    TOW_SPLIT,
    TOW_FORMING,
    TOW_COLL_KINDS,
} tow_coll_kind;

/* What all ranks must agree on. What only two of them know is checked as their data moves. */
typedef struct tow_signature {
    uint8_t kind, type, how, algorithm;
    int32_t root;
    uint64_t count;  /* Elements. */
    uint64_t counts; /* A hash of uneven shares; otherwise 0. */
    uint64_t label;  /* A hash of it; 0 without one. */
} tow_signature;

/* To explain a mismatch, a group keeps this many bytes of a label, and this many ended calls. */
enum { TOW_LABEL_SHOWN = 100, TOW_HISTORY = 256 };

typedef struct tow_tag_queue {
    tow_keyed keyed; /* By tag. */
    tow_list link;   /* Among the group's busy or idle ones. */
    tow_list colls;
    uint64_t started;
    uint64_t failed; /* The number of the first that failed, or UINT64_MAX. */
} tow_tag_queue;

struct tow_coll_op {
    tow_op op;
    tow_list link;
    tow_group *group;
    tow_tag_queue *tag_queue;
    tow_plan *plan; /* Once it runs. */
    uint64_t number;
    tow_signature signature;
    char *label; /* Or NULL. It passes to the group's history. */
    tow_shares data, out;
    size_t *starts;                        /* The memory of the `starts` of both. */
    struct tow_host_staging *host_staging; /* If either is in GPU memory. */
};

_Static_assert(sizeof(tow_coll_op) <= TOW_OP_SIZE, "a collective fits an op");

typedef struct tow_history_entry {
    uint64_t tag, number;
    tow_signature signature;
    char *label;
} tow_history_entry;

typedef struct tow_colls {
    tow_tag_queue first; /* Of tag 0. */
    tow_list busy, idle; /* The queues that have collectives, and the rest. */
    tow_index by_tag;
    const tow_kernels *kernels;
    tow_peer_info peer_info; /* Whom each collective's op waits for. */
    tow_plan *spare;         /* The last plan, for reuse. */
    size_t bulky;            /* Large messages that the plans wait for. */
    uint64_t finished, finished_bytes;
    tow_history_entry history[TOW_HISTORY]; /* A ring, indexed by `finished`. */
} tow_colls;

void tow_colls_init(tow_group *group);
/* Every collective has ended. Takes no lock. */
void tow_colls_free(tow_group *group);

/* Queues a collective, or returns NULL. The caller fills in the buffers before the group next
 * advances. */
tow_coll_op *tow_coll_begin(tow_group *group, uint64_t tag, const tow_signature *signature,
                            const tow_op_settings *settings);
tow_tag_queue *tow_tag_queue_find(tow_group *group, uint64_t tag);
unsigned tow_tag_queue_advance(tow_group *group, tow_tag_queue *tag_queue);
const char *tow_coll_kind_name(unsigned kind);

static inline tow_coll_op *tow_tag_queue_front(const tow_tag_queue *tag_queue)
{
    return TOW_CONTAINER_OF(tag_queue->colls.next, tow_coll_op, link);
}

/* The collectives with lower numbers have ended. */
static inline uint64_t tow_tag_queue_ended(const tow_tag_queue *tag_queue)
{
    return tow_list_empty(&tag_queue->colls) ? tag_queue->started
                                             : tow_tag_queue_front(tag_queue)->number;
}

static inline uint64_t tow_coll_tag(const tow_coll_op *coll)
{
    return coll->tag_queue->keyed.key;
}

#endif
