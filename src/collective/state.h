/* What the files of this folder share.
 *
 * A group has connections of its own, its connections, which it opens when it first needs them. A
 * collective is a collective. When it reaches the front of its tag's tag queue, it gets a plan,
 * which the group's poller carries out.
 *
 * All that a collective sends bears its stamp: a hash of its tag, its number on the tag queue and
 * its signature. So ranks that disagree never take each other's data, but stall, and checking costs
 * nothing until then. A stalled collective asks the rank that it waits for (stall_check.c).
 *
 * The failure of a collective is a revoke, which spreads along the connections and breaks the
 * group. It spares the earlier collectives of that tag queue, and those of other tag queues that
 * its rank has finished: a slower rank may still be in them, or even in the forming. A further
 * revoke can only spare less. A rank that goes is no failure until a collective needs it: it may
 * have done its part.
 *
 * Events only take notes and schedule the group. Collectives start, advance and end in
 * tow_group_advance(). */
#ifndef TOW_COLLECTIVE_STATE_H
#define TOW_COLLECTIVE_STATE_H

#include "collective/group.h"
#include "collective/plan.h"
#include "peer/connect_once.h"

enum {
    TOW_FRAME_ASK = TOW_GROUP_FRAMES, /* tag, id: a collective; size: ranks gone; signature */
    TOW_FRAME_ANSWER,                 /* tag, id: the collective; size: a status; channel: a rank */
    TOW_FRAME_GROUP_REVOKE,           /* size: a status; a tow_revoke_info */
    TOW_FRAME_LOST,                   /* id: a rank; size: 1 if it fell silent; the cause */
    TOW_FRAME_JOIN,                   /* The sender has called shrink. */
    TOW_FRAME_SURVIVORS,              /* id, tag: the tow_absentees; a bit for each rank */
    TOW_FRAME_AGREE,        /* channel: 1 for the shrink, or tag, id: a split's collective */
    TOW_FRAME_REPLY,        /* The same; size: 1 if the split fails */
    TOW_FRAME_GOES_ON,      /* The sender closes the group, but may be in its child. */
    TOW_FRAME_MEMBER_STATE, /* Answers a probe. size: 1 if present; id: a generation */
};

/* Sends and receives have connections of their own, so that a flood of them cannot stall
 * collectives. These are the tag spaces too. */
typedef enum tow_traffic_class {
    TOW_COLL_TRAFFIC,
    TOW_P2P_TRAFFIC,
    TOW_TRAFFIC_CLASSES
} tow_traffic_class;

typedef struct tow_rank_info {
    uint64_t nonce, process, host;
    bool shares_memory;
    const void *address;
    size_t address_size;
} tow_rank_info;

/* The ranks that met in a store. Every group that descends from theirs refers to it. */
typedef struct tow_address_table {
    size_t references;
    void *bytes;
    tow_rank_info rank_infos[];
} tow_address_table;

typedef struct tow_conn {
    tow_list link;
    tow_group *group;
    int rank;
    tow_traffic_class traffic_class;
    tow_connect_once once; /* Its peer is never replaced. */
    bool excused;          /* A close does not report what its rank may lack. */
} tow_conn;

typedef enum tow_member_state { TOW_HERE, TOW_LEFT, TOW_LOST, TOW_UNREACHABLE } tow_member_state;

/* What a rank that has gone means for a quorum. */
typedef enum tow_vote {
    TOW_VOTE_UNKNOWN,
    TOW_VOTE_VOID,   /* It has exited or closed. */
    TOW_VOTE_COUNTS, /* It may be alive. */
    TOW_VOTE_AHEAD,  /* It is in a later group that has formed. */
} tow_vote;

/* Ranks that count for a quorum, and are not among the survivors. */
typedef struct tow_absentees {
    uint32_t count;
    uint32_t lower_ranks; /* How many survivors come before the first of them. */
} tow_absentees;

typedef struct tow_group_member {
    const tow_rank_info *rank_info;
    tow_conn *conns[TOW_TRAFFIC_CLASSES];
    char *why; /* It has gone; may be NULL. */
    tow_member_state state;
    int host;              /* Its place among the leaders. */
    int origin;            /* Its rank in the parent group. */
    bool joined, answered; /* In a shrink. */
    bool asked, replied;   /* In the agreement for this group. */
    bool silent, goes_on;  /* How it has gone. */
    bool reported;         /* A send or a receive has failed because it has. */
    bool probing;
    uint8_t probes;
    tow_vote vote;
} tow_group_member;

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

/* So many bytes of a label are kept, to explain a mismatch. */
enum { TOW_LABEL_SHOWN = 100 };

/* Where a rank stands with a collective. */
typedef enum tow_coll_status {
    TOW_SILENT,
    TOW_ABSENT,
    TOW_TOO_LATE, /* Absent still, after another rank had gone. */
    TOW_BUSY,
    TOW_FINISHED, /* So long ago that it has forgotten the signature. */
} tow_coll_status;

typedef struct tow_tag_queue {
    tow_keyed keyed; /* By tag. */
    tow_list link;   /* Among the group's busy or idle ones. */
    tow_list colls;
    uint64_t started;
    uint64_t failed; /* The first collective that did, or UINT64_MAX. */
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
    size_t *starts;                        /* Holds those of both. */
    struct tow_host_staging *host_staging; /* If either is in GPU memory. */
};

_Static_assert(sizeof(tow_coll_op) <= TOW_OP_SIZE, "a job fits an op");

enum { TOW_HISTORY = 256, TOW_CAUSE_MAX = 480, TOW_SPARED_TAG_QUEUES = 16 };

typedef struct tow_spared {
    uint64_t tag, below; /* The collectives with lower numbers go on. */
} tow_spared;

/* What a revoke tells. A tag that it does not list has nothing spared. */
typedef struct tow_revoke_info {
    tow_spared spared[TOW_SPARED_TAG_QUEUES];
    char cause[TOW_CAUSE_MAX];
} tow_revoke_info;

typedef struct tow_history_entry {
    uint64_t tag, number;
    tow_signature signature;
    char *label;
} tow_history_entry;

struct tow_group {
    tow_engine *engine;
    tow_mailbox *mailbox;
    size_t references; /* The program's, and those of its ops. */
    int rank, size;    /* `size` is 0 until it is given its ranks, though others may call before. */
    uint64_t id, nonce, timeout;
    uint32_t
        epoch; /* After a shrink, a hash of the list. Until given its ranks, its first caller's. */
    const tow_kernels *kernels;
    tow_poller poller;
    tow_peer_info peer_info;
    bool scheduled; /* There may be work. */
    bool news;      /* Of connections, members or the error. */
    size_t bulky;   /* Large messages that its plans wait for. */

    tow_tag_queue first; /* Of tag 0. */
    tow_list busy, idle;
    tow_index tag_queues;
    tow_plan *spare;
    tow_timer tick;

    int capacity, gone;
    tow_group_member *members;
    tow_address_table *address_table;
    tow_list conns;
    tow_acceptor acceptor;
    tow_any_source_queues any_source;
    tow_list p2p, unposted; /* Sends and receives: under way, and waiting for their connection. */

    /* Ranks on one host share a segment. Without segments, every rank is a leader. */
    struct tow_coll_shm *shm;
    tow_team leaders,
        column;        /* The first rank of each host; those in our local rank, if all match. */
    uint8_t shm_works; /* While forming: whether all has gone well so far. */
    bool formed;

    tow_status error;
    tow_revoke_info revoke_info;
    bool reported; /* The program knows that the group is broken. */

    tow_list create_ops; /* Those whose child is given its ranks. */
    struct tow_group_create_op *shrink;
    bool shrunk;
    bool listed;     /* `survivors` is settled. */
    int coordinator; /* Whom we last told. */

    /* A lineage is a group that was formed or split off, and all that shrinks have made of it. */
    tow_list link; /* Among the node's groups, while it is open. */
    uint64_t lineage;
    uint64_t generation,
        formed_generation;   /* Shrinks before it, and before the last that formed. */
    tow_absentees absentees; /* Of the shrink that made it, unless it has formed. */
    tow_absentees left_out;  /* Of its own, once `listed`. */
    uint64_t counting_since;

    bool closed;
    tow_list close_ops;
    tow_task last_step;

    uint64_t finished;
    tow_history_entry history[TOW_HISTORY];
    uint8_t survivors[]; /* A bit for each rank. */
};

static inline uint64_t tow_mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * UINT64_C(0xbf58476d1ce4e5b9) + UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 31) * UINT64_C(0x94d049bb133111eb);
    return hash ^ hash >> 29;
}

/* The key of a member's acceptor. */
static inline uint64_t tow_group_acceptor_key(const tow_group *group, uint64_t nonce)
{
    return tow_mix(nonce, group->id) | 1;
}

static inline void tow_group_schedule(tow_group *group)
{
    group->scheduled = true;
    if (group->references)
        tow_poller_disarm(group->engine, &group->poller);
}

static inline void tow_group_note(tow_group *group)
{
    group->news = true;
    tow_group_schedule(group);
}

static inline tow_peer *tow_conn_peer(const tow_group *group, int rank,
                                      tow_traffic_class traffic_class)
{
    const tow_conn *conn = group->members[rank].conns[traffic_class];
    return conn ? conn->once.peer : NULL;
}

/* group.c. A new group takes calls from up to `capacity` ranks. NULL if memory ran out. */
tow_group *tow_group_new(tow_mailbox *mailbox, uint64_t id, uint64_t nonce, int capacity,
                         uint64_t timeout);
/* Once its members have their rank infos. Returns the collective that forms it, or NULL. */
tow_op *tow_group_set_ranks(tow_group *group, tow_address_table *address_table, int rank, int size,
                            uint64_t timeout);
void tow_group_unref(tow_group *group);
void tow_group_leave(tow_group *group, bool abort);
unsigned tow_group_advance(tow_group *group);

/* request.c. Like tow_op_enter(). `*asked` gets the options, or their defaults. */
tow_status tow_group_enter(tow_group *group, const tow_collective_options *options,
                           tow_collective_options *asked, tow_op_settings *settings);

/* host_staging.c. A host staging is made by the first of at most two adds, which give the host
 * memory to work on. A copy returns true once all is fetched, or stored; until then the collective
 * is run again. */
typedef struct tow_host_staging tow_host_staging;
tow_status tow_host_staging_add(tow_host_staging **host_staging, const tow_buffer *buffer,
                                bool written, char **bytes);
bool tow_host_staging_copy(tow_coll_op *coll, bool storing, unsigned *found);
void tow_host_staging_free(tow_host_staging *host_staging);

/* coll_op.c. The caller fills in the buffers before the group next advances. */
tow_coll_op *tow_coll_begin(tow_group *group, uint64_t tag, const tow_signature *signature,
                            const tow_op_settings *settings);
tow_tag_queue *tow_tag_queue_find(tow_group *group, uint64_t tag);
void tow_tag_queue_init(tow_group *group, tow_tag_queue *tag_queue, uint64_t tag);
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

/* choice.c */
void tow_choose(tow_plan *plan, const tow_coll_op *coll);
/* Adds a collective on other buffers than the collective's, with the plan's arithmetic. */
void tow_choose_algorithm(tow_plan *plan, tow_coll_kind kind, const tow_shares *data,
                          const tow_shares *out);

/* average.c. `data` is the collective's, or a copy of it. */
void tow_average_plan(tow_plan *plan, tow_run data);

/* hosts.c */
void tow_hosts_plan(tow_plan *plan);

/* conn.c. Starts to open a connection, unless it is open or opening, or the rank has gone. */
void tow_conn_open(tow_group *group, int rank, tow_traffic_class traffic_class);
/* Whether the connection is not open, and never will be. */
bool tow_conn_hopeless(const tow_group *group, int rank, tow_traffic_class traffic_class);
void tow_conn_say(const tow_conn *conn, const tow_frame *frame, const void *payload, size_t size);
void tow_conns_open(tow_group *group);
void tow_conns_tick(tow_group *group);
void tow_conns_close(tow_group *group, bool abort);
void tow_conns_free(tow_group *group);

/* revoke.c. Breaks the group from that collective on. */
void tow_revoke(tow_group *group, uint64_t tag, uint64_t number, tow_status status,
                const char *format, ...) TOW_PRINTF(5);
#define tow_coll_revoke(coll, ...)                                                                 \
    tow_revoke((coll)->group, tow_coll_tag(coll), (coll)->number, __VA_ARGS__)
/* How many collectives of a tag go on. */
uint64_t tow_revoke_info_spares(const tow_revoke_info *revoke_info, uint64_t tag);
void tow_revoke_for_member(const tow_coll_op *coll, int rank);
void tow_revoke_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload, size_t size);
void tow_revoke_on_loss(tow_conn *conn, const tow_frame *frame, const char *text, size_t size);
/* Tells a new connection what has happened so far. */
void tow_revoke_catch_up(const tow_conn *conn);
/* Ends an op with the group's error. */
void tow_group_fail(tow_group *group, tow_op *op);
void tow_member_goes(tow_group *group, int rank, tow_member_state state, const char *why);
/* The same, for the reason that the peer of its connection gives. */
void tow_member_goes_with(tow_group *group, int rank, const tow_peer *peer);
/* Whether the rank has left that connection, or was lost on it. If so, it goes. */
bool tow_member_gone_from(tow_group *group, int rank, tow_traffic_class traffic_class);
tow_status tow_member_explain(const tow_group *group, int rank, char cause[TOW_CAUSE_MAX]);

/* stall_check.c */
void tow_group_keep_ticking(tow_group *group);
void tow_stall_check_on_ask(tow_conn *conn, const tow_frame *frame, const void *payload,
                            size_t size);
void tow_stall_check_on_answer(tow_conn *conn, const tow_frame *frame);
void tow_stall_check_blame(const tow_coll_op *coll, char *text, size_t capacity);

/* p2p.c */
void tow_p2p_progress(tow_group *group);
/* Returns whether the next tick has to look again. */
bool tow_p2p_tick(tow_group *group);

/* probe.c. A new group registers, so that its node answers for it. False if memory ran out. */
bool tow_probes_register(tow_group *group, tow_conn_manager *cm);
void tow_probes_free(tow_conn_manager *cm);
/* Sets out to learn the rank's vote, unless a probe is there already. */
void tow_probe_start(tow_group *group, int rank);
void tow_probe_on_answer(tow_peer *peer, const tow_frame *frame);
/* Drops the group's probes that have ended, so that they may start again, or all. */
void tow_probes_drop(tow_group *group, bool all);

/* quorum.c. The coordinator's part: sets `left_out`, or returns false while it waits for probes. */
bool tow_quorum_count(tow_group *group, bool needed);
bool tow_has_quorum(const tow_absentees *absentees, int survivors);
void tow_quorum_fail(const tow_group *group, int survivors, tow_op *op);

/* create.c, shrink.c and agree.c. A create op is an op that makes a group. */
typedef struct tow_group_create_op {
    tow_op op;
    tow_group *parent, *child;
    tow_op *inner; /* A collective of either. */
    tow_watch watch;
    struct tow_split_entry *split_entries; /* A split's. */
    uint64_t tag, number;                  /* Of the collective that gathers them. */
    tow_list link;                         /* Among the parent's create ops. */
    bool agreeing, settled, needs_quorum;
    bool missed; /* A member of the child did not get the split entries. */
} tow_group_create_op;

_Static_assert(sizeof(tow_group_create_op) <= TOW_OP_SIZE, "a founding fits an op");

tow_group_create_op *tow_create_op_begin(tow_group *parent, bool splits, uint64_t id,
                                         const tow_op_settings *settings);
/* Replaces a child that is not given its ranks yet. Returns false if that failed, and the op with
 * it. */
bool tow_create_op_start_over(tow_group_create_op *create_op);
/* Makes the parent's rank `origin` the child's rank `rank`. */
void tow_create_op_enrol(tow_group_create_op *create_op, int rank, int origin);
/* All are enrolled. */
void tow_create_op_set_ranks(tow_group_create_op *create_op, int rank, int size);
void tow_create_op_hand_out(tow_group_create_op *create_op);
void tow_shrink_progress(tow_group *group);
void tow_shrink_stop(tow_group_create_op *create_op);
void tow_shrink_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload, size_t size);
void tow_agree_begin(tow_group_create_op *create_op);
/* Returns whether the next tick has to look again. */
bool tow_agree_progress(tow_group *group, bool ticked);
void tow_agree_stop(tow_group_create_op *create_op);
void tow_agree_on_question(const tow_conn *conn, const tow_frame *frame);
void tow_agree_on_reply(const tow_conn *conn, const tow_frame *frame);

#endif
