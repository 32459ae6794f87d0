/* Finding out whether a rank that has gone from a group can still be part of another.
 *
 * A connection that ends proves nothing: the rank may have dropped us, and gone on. So a probe
 * connects to its node. If nobody is there, it has exited. Otherwise the node answers whether it
 * has a group of the same lineage that has not been shrunk, and the latest generation that has
 * formed there. */
#ifndef TOW_COLLECTIVE_PROBE_H
#define TOW_COLLECTIVE_PROBE_H

#include "collective/state.h"

/* A vote says what a rank that is left out of a shrink means for the quorum. The leader works it
 * out, and no rank casts one. */
typedef enum tow_vote {
    TOW_VOTE_UNKNOWN,
    TOW_VOTE_VOID,   /* It has exited or closed, or its own shrink has failed. */
    TOW_VOTE_COUNTS, /* It may be alive. */
    TOW_VOTE_AHEAD,  /* It is in a later group that has formed. */
} tow_vote;

/* Ranks that count for a quorum, and are not among the survivors. */
typedef struct tow_absentees {
    uint32_t count;
    uint32_t lower_ranks; /* How many survivors come before the first of them. */
} tow_absentees;

/* A lineage is a group that was formed or split off, and all that shrinks have made of it. This is
 * one group's place in its lineage. */
typedef struct tow_lineage {
    tow_list link; /* Among the node's, while the group is open. */
    uint64_t id, nonce;
    uint64_t generation;        /* How many shrinks have led to the group. */
    uint64_t formed_generation; /* That of the latest group which has formed on this rank. */
    bool shrunk;                /* shrink() has been called, so the child answers for this rank. */
    tow_absentees absentees;    /* Of the shrink that made the group, until that has formed. */
} tow_lineage;

/* It starts as zeros. */
typedef struct tow_probe {
    tow_vote vote;
    unsigned attempts;
    tow_group *group;
    tow_op *connect; /* While an attempt is under way. */
    tow_watch watch;
    tow_list link;
} tow_probe;

/* Starts a new lineage, for which the node answers probes. Returns false if memory ran out. */
bool tow_lineage_init(tow_group *group);
void tow_lineage_inherit(tow_lineage *child, const tow_lineage *parent);
void tow_lineage_formed(tow_lineage *lineage);
void tow_lineage_leave(tow_lineage *lineage);

/* Starts an attempt to learn the rank's `vote`, unless one is under way. */
void tow_probe_start(tow_probe *probe, tow_group *group, int rank);
/* Whether the attempt has ended, with or without a vote. */
bool tow_probe_ended(const tow_probe *probe);
void tow_probe_stop(tow_probe *probe);
void tow_probe_on_answer(tow_peer *peer, const tow_frame *frame);
void tow_probes_free(tow_conn_manager *cm);

#endif
