/* For several hosts with several ranks: shared memory within a host, and messages between hosts, so
 * that no byte crosses the network once for each rank. */
#include "collective/algorithm/algorithms.h"
#include "collective/coll_op.h"
#include "collective/hosts.h"
#include "collective/shm.h"

/* From this size on, every local rank carries its own share across the network. */
enum { SHARED_FROM = 256 << 10 };

/* One rank from each host: the root on its host, and the first rank on every other. */
typedef struct delegates {
    tow_team team;
    int root;
    int local_rank; /* That of this host's delegate. */
    bool us;
} delegates;

static delegates choose_delegates(const tow_group *group, int root)
{
    delegates chosen = {group->hosts->leaders, group->members[root].host, 0, true};
    chosen.team.substitute = root;
    chosen.team.replaced = chosen.root;
    int ours = tow_team_rank(&chosen.team, chosen.team.index);
    while (group->shm && group->shm->ranks[chosen.local_rank] != ours)
        chosen.local_rank++;
    chosen.us = ours == group->rank;
    return chosen;
}

TOW_NOINLINE void tow_two_level_allreduce(tow_plan *plan, tow_run data, char *out)
{
    const tow_group *group = plan->coll->group;
    const tow_coll_shm *shm = group->shm;
    tow_run whole = {out, data.size};
    if (!shm) {
        tow_choose_allreduce(plan, &group->hosts->leaders, data.data, whole, TOW_AUTO);
    } else if (group->hosts->column.size && data.size >= SHARED_FROM) {
        tow_shares shares = {data.data, data.size, NULL,
                             (uint32_t)tow_type_size(plan->arithmetic.type), shm->size};
        tow_shares sums = tow_shares_at(&shares, out);
        tow_run ours = tow_share(&sums, shm->local_rank);
        tow_coll_shm_reduce_scatter(plan, &shares, ours);
        tow_choose_allreduce(plan, &group->hosts->column, ours.data, ours, TOW_AUTO);
        tow_coll_shm_gather(plan, ours, &sums, TOW_EVERY_LOCAL_RANK, TOW_EVERY_LOCAL_RANK);
    } else {
        tow_shares sums = tow_one_share(whole);
        tow_coll_shm_reduce(plan, data, out, 0);
        if (!shm->local_rank)
            tow_choose_allreduce(plan, &group->hosts->leaders, out, whole, TOW_AUTO);
        tow_coll_shm_gather(plan, whole, &sums, 0, TOW_EVERY_LOCAL_RANK);
    }
}

void tow_two_level_reduce(tow_plan *plan, tow_run data, char *out, int root)
{
    const tow_group *group = plan->coll->group;
    delegates chosen = choose_delegates(group, root);
    if (group->shm) {
        char *sum = !chosen.us ? NULL : out ? out : tow_plan_scratch(plan, data.size);
        tow_coll_shm_reduce(plan, data, sum, chosen.local_rank);
        data.data = sum;
    }
    if (chosen.us && data.data)
        tow_tree_reduce(plan, &chosen.team, data, out, chosen.root);
}

void tow_two_level_broadcast(tow_plan *plan, tow_run data, int root)
{
    const tow_group *group = plan->coll->group;
    delegates chosen = choose_delegates(group, root);
    tow_shares out = tow_one_share(data);
    if (chosen.us)
        tow_tree_broadcast(plan, &chosen.team, data, chosen.root);
    if (group->shm)
        tow_coll_shm_gather(plan, data, &out, chosen.local_rank, TOW_EVERY_LOCAL_RANK);
}
