/* Failures. A collective that fails revokes the group, as in ULFM: that breaks it on every rank.
 *
 * A revoke spares the earlier collectives of its tag, and those of other tags that had ended on the
 * rank where it began, since a slower rank may still be in them, or even in the forming. A further
 * revoke can only spare less. A rank that goes is no failure until a collective needs it: it may
 * have done its part. */
#ifndef TOW_COLLECTIVE_REVOKE_H
#define TOW_COLLECTIVE_REVOKE_H

#include "collective/state.h"

typedef struct tow_coll_op tow_coll_op;
typedef struct tow_conn tow_conn;

enum { TOW_SPARED_TAG_QUEUES = 16 };

typedef struct tow_spared {
    uint64_t tag, below; /* The collectives with lower numbers go on. */
} tow_spared;

/* What a revoke tells. A tag that it does not list has nothing spared. */
typedef struct tow_revoke_info {
    tow_spared spared[TOW_SPARED_TAG_QUEUES];
    char cause[TOW_CAUSE_MAX];
} tow_revoke_info;

typedef struct tow_revocation {
    tow_revoke_info info;
    bool reported; /* The program knows that the group is broken. */
} tow_revocation;

/* Revokes the group, from the collective `number` of `tag` on. */
void tow_revoke(tow_group *group, uint64_t tag, uint64_t number, tow_status status,
                const char *format, ...) TOW_PRINTF(5);
#define tow_coll_revoke(coll, ...)                                                                 \
    tow_revoke((coll)->group, tow_coll_tag(coll), (coll)->number, __VA_ARGS__)
/* How many collectives of a tag go on. */
uint64_t tow_revoke_info_spares(const tow_revoke_info *revoke_info, uint64_t tag);
/* Revokes it from `coll` on, since that needs a rank that has gone. */
void tow_revoke_for_member(const tow_coll_op *coll, int rank);
void tow_revoke_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload, size_t size);
void tow_revoke_on_loss(tow_conn *conn, const tow_frame *frame, const char *text, size_t size);
/* Tells a new connection what has happened so far. */
void tow_revoke_catch_up(const tow_conn *conn);
/* Ends an op with the group's error. */
void tow_group_fail(tow_group *group, tow_op *op);

/* Marks a rank as gone, unless it is. TOW_LOST spreads to all ranks. */
void tow_member_goes(tow_group *group, int rank, tow_member_state state, const char *why);
/* The same, for the reason that the peer of its connection gives. */
void tow_member_goes_with(tow_group *group, int rank, const tow_peer *peer);
/* Whether the rank has left that connection, or was lost on it. If so, it is marked as gone. */
bool tow_member_gone_from(tow_group *group, int rank, tow_traffic_class traffic_class);
/* Describes how a rank has gone, and returns the status for the ops that need it. */
tow_status tow_member_explain(const tow_group *group, int rank, char cause[TOW_CAUSE_MAX]);

#endif
