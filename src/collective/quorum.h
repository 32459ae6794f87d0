/* Whether the survivors of a shrink may go on. Of two disjoint sets of ranks, at most one may.
 *
 * The ranks that are left out, and are not known to have exited or closed, are the absentees. The
 * survivors must outnumber them, or match them and have the lowest rank. The agreement's leader
 * counts, and the count is part of its decision.
 *
 * The group that a shrink makes is the child. If it fails to form, it keeps the absentees, and they
 * count in its own shrink too: some of its members may have taken another decision, and be going on
 * with those absentees. */
#ifndef TOW_COLLECTIVE_QUORUM_H
#define TOW_COLLECTIVE_QUORUM_H

#include "collective/agree.h"
#include "collective/probe.h"

typedef struct tow_quorum {
    tow_group *group;
    const tow_agreement *agreement; /* The survivors are its present ranks. */
    bool needed;
    uint64_t counting_since, retried_at;
    tow_probe probes[]; /* By rank. */
} tow_quorum;

/* NULL if memory ran out. */
tow_quorum *tow_quorum_new(tow_group *group, const tow_agreement *agreement, bool needed);
void tow_quorum_free(tow_quorum *quorum);

/* Probes all ranks that are not present, side by side. Returns false while it waits for them. */
bool tow_quorum_count(tow_quorum *quorum, tow_absentees *absentees);
/* A rank whose probe is under way, or -1. */
int tow_quorum_awaits(const tow_quorum *quorum);

bool tow_has_quorum(const tow_absentees *absentees, int survivors);
void tow_quorum_fail(const tow_group *group, const tow_absentees *absentees, int survivors,
                     tow_op *op);

#endif
