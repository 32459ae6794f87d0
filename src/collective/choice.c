/* Picks the algorithm for a collective. Every rank must pick the same, so this looks only at what
 * they all know: the signature, the tag, and which ranks share a host. */
#include "collective/choice.h"

#include "collective/algorithm/algorithms.h"
#include "collective/coll_op.h"
#include "collective/hosts.h"
#include "collective/shm.h"

enum {
    DOUBLING_MAX = 32 << 10, /* Up to here the steps cost more than the bytes. */
    RING_SHARE_MIN = 64 << 10,
    FEW = 4
};

/* Shared memory serves only tag 0, since all local ranks must use it in the same order. */
typedef enum route { BY_MESSAGES, ON_ONE_SHM, IN_TWO_LEVELS } route;

typedef struct choice {
    tow_plan *plan;
    tow_team team;
    route route;
    tow_shares data, out;
    int root;
} choice;

/* Among a power of two of ranks, halving and doubling move as few bytes as the ring, in fewer
 * steps. */
static bool suits_ring(const tow_team *team, size_t size)
{
    return (team->size & (team->size - 1)) && size / (size_t)team->size >= RING_SHARE_MIN;
}

TOW_NOINLINE void tow_choose_allreduce(tow_plan *plan, const tow_team *team, const char *data,
                                       tow_run out, tow_algorithm algorithm)
{
    tow_shares sums = {out.data, out.size, NULL, (uint32_t)tow_type_size(plan->arithmetic.type),
                       team->size};
    tow_shares ours = tow_shares_at(&sums, (char *)data);
    tow_run own = tow_share(&sums, team->index);
    /* Two ranks send as much either way, and halving saves them only half of the arithmetic. */
    if (algorithm == TOW_AUTO && out.size <= (team->size == 2 ? TOW_SEGMENT : DOUBLING_MAX))
        algorithm = TOW_DOUBLING;
    if (algorithm == TOW_AUTO)
        algorithm = suits_ring(team, out.size) ? TOW_RING : TOW_HALVING;
    if (algorithm == TOW_DOUBLING) {
        tow_doubling_allreduce(plan, team, data, out);
    } else if (algorithm == TOW_RING) {
        tow_ring_reduce_scatter(plan, team, &ours, out.data, own);
        tow_ring_allgather(plan, team, own.data, &sums);
    } else {
        tow_halving_reduce_scatter(plan, team, data, &sums);
        tow_doubling_allgather(plan, team, own.data, &sums);
    }
}

static void allreduce(const choice *c)
{
    tow_run data = tow_whole(&c->data), out = tow_whole(&c->out);
    if (c->route == ON_ONE_SHM)
        tow_coll_shm_reduce(c->plan, data, out.data, TOW_EVERY_LOCAL_RANK);
    else if (c->route == IN_TWO_LEVELS)
        tow_two_level_allreduce(c->plan, data, out.data);
    else
        tow_choose_allreduce(c->plan, &c->team, data.data, out, c->plan->coll->signature.algorithm);
}

static void reduce(const choice *c)
{
    tow_run data = tow_whole(&c->data);
    char *out = c->team.index == c->root ? c->out.data : NULL;
    if (c->route == ON_ONE_SHM)
        tow_coll_shm_reduce(c->plan, data, out, c->root);
    else if (c->route == IN_TWO_LEVELS)
        tow_two_level_reduce(c->plan, data, out, c->root);
    else
        tow_tree_reduce(c->plan, &c->team, data, out, c->root);
}

static void reduce_scatter(const choice *c)
{
    tow_run out = tow_whole(&c->out);
    if (c->route == ON_ONE_SHM) {
        tow_coll_shm_reduce_scatter(c->plan, &c->data, out);
    } else if (c->team.size < 4 || c->data.size / (size_t)c->team.size >= RING_SHARE_MIN) {
        tow_ring_reduce_scatter(c->plan, &c->team, &c->data, NULL, out);
    } else {
        tow_shares work = tow_shares_at(&c->data, tow_plan_scratch(c->plan, c->data.size));
        if (!work.data)
            return;
        tow_halving_reduce_scatter(c->plan, &c->team, c->data.data, &work);
        tow_plan_copy(c->plan, out, tow_share(&work, c->team.index).data);
    }
}

static void broadcast(const choice *c)
{
    tow_run data = tow_whole(&c->data);
    if (c->route == ON_ONE_SHM)
        tow_coll_shm_gather(c->plan, data, &c->out, c->root, TOW_EVERY_LOCAL_RANK);
    else if (c->route == IN_TWO_LEVELS)
        tow_two_level_broadcast(c->plan, data, c->root);
    else
        tow_tree_broadcast(c->plan, &c->team, data, c->root);
}

static void allgather(const choice *c)
{
    if (c->route == ON_ONE_SHM)
        tow_coll_shm_gather(c->plan, tow_whole(&c->data), &c->out, TOW_EVERY_LOCAL_RANK,
                            TOW_EVERY_LOCAL_RANK);
    else if (suits_ring(&c->team, c->out.size))
        tow_ring_allgather(c->plan, &c->team, c->data.data, &c->out);
    else
        tow_doubling_allgather(c->plan, &c->team, c->data.data, &c->out);
}

/* A message is copied once, and waits for no third rank, but it takes a connection to the root. */
static bool root_uses_shm(const choice *c)
{
    return c->route == ON_ONE_SHM && c->team.size > FEW;
}

static void gather(const choice *c)
{
    if (root_uses_shm(c))
        tow_coll_shm_gather(c->plan, tow_whole(&c->data), &c->out, TOW_EVERY_LOCAL_RANK, c->root);
    else
        tow_direct_gather(c->plan, &c->team, tow_whole(&c->data), &c->out, c->root);
}

static void scatter(const choice *c)
{
    if (root_uses_shm(c))
        tow_coll_shm_scatter(c->plan, &c->data, &c->out, c->root);
    else
        tow_direct_scatter(c->plan, &c->team, &c->data, tow_whole(&c->out), c->root);
}

static void all_to_all(const choice *c)
{
    if (c->route == ON_ONE_SHM)
        tow_coll_shm_scatter(c->plan, &c->data, &c->out, TOW_EVERY_LOCAL_RANK);
    else
        tow_direct_all_to_all(c->plan, &c->team, &c->data, &c->out);
}

/* Whether `data` and `out` overlap in a way that needs a copy. The algorithms allow only that a
 * rank's own part is at the same place in both. */
static bool needs_copy(const choice *c, tow_coll_kind kind)
{
    uintptr_t data = (uintptr_t)c->data.data, out = (uintptr_t)c->out.data;
    if (!c->data.size || !c->out.size || data + c->data.size <= out || out + c->out.size <= data)
        return false;
    data += tow_share_start(&c->data, c->data.parts > 1 ? c->team.index : 0);
    out += tow_share_start(&c->out, c->out.parts > 1 ? c->team.index : 0);
    return data != out || (kind == TOW_ALL_TO_ALL && c->team.size > 1);
}

static void (*const planners[])(const choice *) = {allreduce, reduce,   reduce_scatter, broadcast,
                                                   allgather, gather,   scatter,        all_to_all,
                                                   allreduce, allgather};

static choice choice_of(tow_plan *plan, const tow_shares *data, const tow_shares *out)
{
    const tow_coll_op *coll = plan->coll;
    const tow_group *group = coll->group;
    choice c = {plan,        {group->size, group->rank, NULL, -1, 0},
                BY_MESSAGES, *data,
                *out,        coll->signature.root};
    if (!tow_coll_tag(coll) && !coll->signature.algorithm &&
        group->hosts->leaders.size < group->size)
        c.route = group->hosts->leaders.size == 1 ? ON_ONE_SHM : IN_TWO_LEVELS;
    return c;
}

void tow_choose_algorithm(tow_plan *plan, tow_coll_kind kind, const tow_shares *data,
                          const tow_shares *out)
{
    choice c = choice_of(plan, data, out);
    planners[kind](&c);
}

void tow_choose(tow_plan *plan, const tow_coll_op *coll)
{
    const tow_group *group = coll->group;
    tow_coll_kind kind = coll->signature.kind;
    if (kind == TOW_FORMING) {
        tow_hosts_plan(plan);
        return;
    }
    choice c = choice_of(plan, &coll->data, &coll->out);
    if (needs_copy(&c, kind)) {
        c.data.data = tow_plan_scratch(plan, c.data.size);
        if (!c.data.data)
            return;
        tow_plan_copy(plan, tow_whole(&c.data), coll->data.data);
    }
    if (group->size == 1)
        tow_plan_copy(plan, tow_whole(&c.out), c.data.data);
    else if (coll->signature.how == TOW_AVERAGE)
        tow_average_plan(plan, tow_whole(&c.data));
    else
        planners[kind](&c);
}
