/* Whether the survivors of a shrink may go on. Two sets of ranks that share none never both may.
 *
 * The ranks that are left out, and are not known to have exited or closed, are the absentees. The
 * survivors must outnumber them, or match them and have the lowest rank. The coordinator counts,
 * and its count travels with the list.
 *
 * A child that fails to form keeps the absentees, and they count in its own shrink too: some of its
 * members may have taken another list, and be going on with them. */
#include "collective/state.h"

/* How long survivors that have a quorum anyway wait for probes, whose answers a child may need. */
#define GRACE (100 * TOW_MS)

/* More absentees than any survivors can match. */
enum { OUTVOTED = TOW_RANKS_MAX };

static bool stays(const tow_group *group, int rank)
{
    return rank == group->rank || !group->members[rank].state;
}

static bool host_is_silent(const tow_group *group, uint64_t host)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].silent && group->members[rank].rank_info->host == host)
            return true;
    return false;
}

/* A firewall can refuse a call just as a host does after an exit. So there is no probe for a rank
 * that fell silent, or that could not be reached on the host of one that did. */
static tow_vote vote_without_probe(const tow_group *group, const tow_group_member *member)
{
    if (member->state == TOW_LEFT && !member->goes_on)
        return TOW_VOTE_VOID;
    uint64_t host = member->rank_info->host;
    bool remote = host != group->members[group->rank].rank_info->host;
    if (member->silent ||
        (member->state == TOW_UNREACHABLE && remote && host_is_silent(group, host)))
        return TOW_VOTE_COUNTS;
    return TOW_VOTE_UNKNOWN;
}

static tow_absentees count_absentees(const tow_group *group, bool probed, int *survivors)
{
    const tow_absentees *inherited = &group->absentees;
    tow_absentees found = {inherited->count, 0};
    bool seen = false;
    *survivors = 0;
    for (int rank = 0; rank < group->size; rank++) {
        const tow_group_member *member = &group->members[rank];
        seen |= inherited->count && (uint32_t)rank >= inherited->lower_ranks;
        if (stays(group, rank)) {
            ++*survivors;
            found.lower_ranks += !seen;
            continue;
        }
        tow_vote vote = probed ? member->vote : vote_without_probe(group, member);
        found.count = vote == TOW_VOTE_AHEAD ? OUTVOTED : found.count + (vote != TOW_VOTE_VOID);
        seen |= vote != TOW_VOTE_VOID;
    }
    return found;
}

bool tow_has_quorum(const tow_absentees *absentees, int survivors)
{
    uint32_t count = absentees->count;
    return (uint32_t)survivors > count || ((uint32_t)survivors == count && absentees->lower_ranks);
}

bool tow_quorum_count(tow_group *group, bool needed)
{
    bool known = true;
    int survivors;
    for (int rank = 0; rank < group->size; rank++) {
        tow_group_member *member = &group->members[rank];
        if (stays(group, rank) || member->vote)
            continue;
        member->vote = vote_without_probe(group, member);
        if (!member->vote)
            tow_probe_start(group, rank);
        known &= member->vote != TOW_VOTE_UNKNOWN;
    }
    if (!group->counting_since)
        group->counting_since = tow_now();
    tow_absentees at_most = count_absentees(group, false, &survivors);
    bool can_wait = needed && !tow_has_quorum(&at_most, survivors);
    if (!known && (can_wait || tow_now() - group->counting_since < GRACE))
        return false;
    group->left_out = count_absentees(group, true, &survivors);
    return true;
}

void tow_quorum_fail(const tow_group *group, int survivors, tow_op *op)
{
    uint32_t count = group->left_out.count;
    if (count >= OUTVOTED)
        tow_op_fail(op, TOW_PEER_LOST,
                    "the shrink has no quorum: other ranks have taken rank %d for lost, and go on "
                    "without it. If it had only paused, raise peer_timeout",
                    group->rank);
    else
        tow_op_fail(op, TOW_PEER_LOST,
                    "the shrink has no quorum: it reaches %d of the %u ranks that are not known to "
                    "have exited or closed%s, so the others may be going on. Restart these ranks, "
                    "or shrink without a quorum if two groups can do no harm",
                    survivors, (uint32_t)survivors + count,
                    (uint32_t)survivors == count ? ", and not the lowest" : "");
}
