/* What all parts of a group share: its identity, its members and its poller. Each part keeps the
 * rest of its state in a struct of its own, which only its header defines.
 *
 * Frames, timers and the ends of messages only record what has happened, and schedule the group.
 * Collectives and agreements start, advance and end in tow_group_advance(). All of it runs under
 * the node's lock, but for the large steps of a plan (steps.c). */
#ifndef TOW_COLLECTIVE_STATE_H
#define TOW_COLLECTIVE_STATE_H

#include "collective/group.h"
#include "core/assert.h"

#define TOW_GROUP_TICK (50 * TOW_MS)

enum { TOW_CAUSE_MAX = 480 }; /* The size of a text that says why something failed. */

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

/* A rank in any state but TOW_HERE has gone, and never comes back. */
typedef enum tow_member_state {
    TOW_HERE,
    TOW_LEFT,        /* It has closed the group. */
    TOW_LOST,        /* A connection to it has broken, on this rank or on another. */
    TOW_UNREACHABLE, /* A connect of this rank to it has failed. */
} tow_member_state;

typedef struct tow_group_member {
    const tow_rank_info *rank_info;
    struct tow_conn *conns[TOW_TRAFFIC_CLASSES];
    char *why; /* Why it has gone; may be NULL. */
    tow_member_state state;
    int host;      /* The number of its host. */
    bool silent;   /* It was lost to peer_timeout, so it may be alive. */
    bool goes_on;  /* It has left, but may be in the group that a shrink made. */
    bool reported; /* A send or a receive has told the program that it has gone. */
} tow_group_member;

struct tow_group {
    tow_engine *engine;
    tow_mailbox *mailbox;
    size_t references; /* The program's, and those of its ops. */
    uint64_t id, nonce, timeout;
    tow_status error; /* TOW_OK until it is revoked or closed. */
    bool formed, closed;

    /* Other ranks may connect before tow_group_set_ranks(). Until then `size` is 0. */
    int rank, size;
    int capacity, gone; /* The length of `members`, and how many of them have gone. */
    tow_group_member *members;
    char name[64];      /* For reports; it may be cut short. */
    int awaited_joiner; /* Until then, the rank that the bootstrap waits for in the store. */

    tow_poller poller;
    bool scheduled; /* There may be work. */
    bool news;      /* A connection, a member, an agreement or `error` has changed. */

    struct tow_colls *colls;           /* coll_op.h */
    struct tow_conns *conns;           /* conn.h */
    struct tow_revocation *revocation; /* revoke.h */
    struct tow_hosts *hosts;           /* hosts.h */
    struct tow_coll_shm *shm;          /* shm.h; NULL if this rank shares no memory */
    struct tow_p2p *p2p;               /* p2p.h */
    struct tow_agreements *agreements; /* agree.h */
    struct tow_shrink *shrink;         /* shrink.h */
    struct tow_lineage *lineage;       /* probe.h */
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

/* Schedules the group after a change that more than its running collectives must see. */
static inline void tow_group_note(tow_group *group)
{
    group->news = true;
    tow_group_schedule(group);
}

/* group.c. A new group accepts connections from up to `capacity` ranks. NULL if memory ran out. */
tow_group *tow_group_new(tow_mailbox *mailbox, uint64_t id, uint64_t nonce, int capacity,
                         uint64_t timeout);
/* Call it once each member has its `rank_info`, from `address_table`. Returns the collective that
 * forms the group, or NULL if memory ran out. */
tow_op *tow_group_set_ranks(tow_group *group, tow_address_table *address_table, int rank, int size,
                            uint64_t timeout);
tow_address_table *tow_group_address_table(tow_group *group);
void tow_group_unref(tow_group *group);
void tow_group_leave(tow_group *group, bool abort);
unsigned tow_group_advance(tow_group *group);
/* Makes sure of one more tick. A tick is followed by another while any part waits for something. */
void tow_group_keep_ticking(tow_group *group);

/* request.c. Like tow_op_enter(). `*asked` gets the options, or their defaults. */
tow_status tow_group_enter(tow_group *group, const tow_collective_options *options,
                           tow_collective_options *asked, tow_op_settings *settings);

#endif
