#include "collective/quorum.h"

#include "collective/agree.h"
#include "collective/probe.h"

/* Survivors that have a quorum whatever the probes find still wait this long for them. A rank with
 * no answer counts as an absentee, and would count again if the new group failed to form. */
#define GRACE (100 * TOW_MS)

/* More absentees than any survivors can match. */
enum { OUTVOTED = TOW_RANKS_MAX };

tow_quorum *tow_quorum_new(tow_group *group, const tow_agreement *agreement, bool needed)
{
    tow_quorum *quorum = calloc(1, sizeof *quorum + (size_t)group->size * sizeof(tow_probe));
    if (quorum)
        *quorum = (tow_quorum){.group = group, .agreement = agreement, .needed = needed};
    return quorum;
}

void tow_quorum_free(tow_quorum *quorum)
{
    for (int rank = 0; quorum && rank < quorum->group->size; rank++)
        tow_probe_stop(&quorum->probes[rank]);
    free(quorum);
}

static bool host_is_silent(const tow_group *group, uint64_t host)
{
    for (int rank = 0; rank < group->size; rank++)
        if (group->members[rank].silent && group->members[rank].rank_info->host == host)
            return true;
    return false;
}

/* Returns TOW_VOTE_UNKNOWN if only a probe can tell. A firewall can refuse a connect just as a host
 * does after an exit. So there is no probe for a rank that fell silent, or that could not be
 * reached on the host of one that did. */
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

/* Counts a rank whose vote is unknown as an absentee. Unless `probed` is set, it ignores what the
 * probes have found. `seen` says that an absentee comes before the current rank. */
static tow_absentees count_absentees(const tow_quorum *quorum, bool probed, int *survivors)
{
    const tow_group *group = quorum->group;
    const tow_absentees *inherited = &group->lineage->absentees;
    tow_absentees found = {inherited->count, 0};
    bool seen = false;
    *survivors = 0;
    for (int rank = 0; rank < group->size; rank++) {
        const tow_group_member *member = &group->members[rank];
        seen |= inherited->count && (uint32_t)rank >= inherited->lower_ranks;
        if (tow_agreement_present(quorum->agreement, rank)) {
            ++*survivors;
            found.lower_ranks += !seen;
            continue;
        }
        tow_vote vote = probed ? quorum->probes[rank].vote : vote_without_probe(group, member);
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

/* Returns whether every vote is known. */
static bool collect_votes(tow_quorum *quorum, bool retry)
{
    tow_group *group = quorum->group;
    bool known = true;
    for (int rank = 0; rank < group->size; rank++) {
        tow_probe *probe = &quorum->probes[rank];
        if (tow_agreement_present(quorum->agreement, rank) || probe->vote)
            continue;
        if (retry && tow_probe_ended(probe))
            tow_probe_stop(probe);
        probe->vote = vote_without_probe(group, &group->members[rank]);
        if (!probe->vote)
            tow_probe_start(probe, group, rank);
        known &= probe->vote != TOW_VOTE_UNKNOWN;
    }
    return known;
}

/* If the quorum depends on any probe, this waits for all of them, since a single TOW_VOTE_AHEAD
 * denies it. */
bool tow_quorum_count(tow_quorum *quorum, tow_absentees *absentees)
{
    uint64_t now = tow_now();
    if (!quorum->counting_since)
        quorum->counting_since = now;
    bool retry = now - quorum->retried_at >= TOW_GROUP_TICK;
    if (retry)
        quorum->retried_at = now;
    bool known = collect_votes(quorum, retry);
    int survivors;
    tow_absentees at_most = count_absentees(quorum, false, &survivors);
    bool must_wait = quorum->needed && !tow_has_quorum(&at_most, survivors);
    if (!known && (must_wait || now - quorum->counting_since < GRACE))
        return false;
    *absentees = count_absentees(quorum, true, &survivors);
    return true;
}

int tow_quorum_awaits(const tow_quorum *quorum)
{
    for (int rank = 0; rank < quorum->group->size; rank++)
        if (quorum->probes[rank].connect && !quorum->probes[rank].vote)
            return rank;
    return -1;
}

void tow_quorum_fail(const tow_group *group, const tow_absentees *absentees, int survivors,
                     tow_op *op)
{
    uint32_t count = absentees->count;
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
