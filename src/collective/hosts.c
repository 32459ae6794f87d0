/* The job that forms a group: it finds out which ranks share a host, and sets their stages up.
 * Either every host of several ranks gets its stage, or none keeps one, so all choose alike. */
#include "collective/algorithm/algorithms.h"
#include "collective/shm.h"

typedef struct resident {
    uint64_t host;
    bool apart; /* It shares memory with nobody. */
    int rank;
} resident;

static int compare_residents(const void *left, const void *right)
{
    const resident *a = left, *b = right;
    if (a->apart != b->apart)
        return a->apart - b->apart;
    if (a->host != b->host && !a->apart)
        return a->host < b->host ? -1 : 1;
    return a->rank - b->rank;
}

/* How many of the sorted residents from `first` on share its stage. */
static int count_mates(const resident *residents, int size, int first)
{
    int count = 1;
    while (first + count < size && count < TOW_LOCAL_RANKS_MAX && !residents[first + count].apart &&
           residents[first + count].host == residents[first].host)
        count++;
    return count;
}

static int compare_ranks(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static int place_in(const tow_team *team, int rank)
{
    const int *found = bsearch(&rank, team->ranks, (size_t)team->size, sizeof rank, compare_ranks);
    return (int)(found - team->ranks);
}

/* Hosts are in the order of their first ranks, since their ids differ from run to run. */
static void list_leaders(tow_group *group, const resident *residents, int *leaders)
{
    int hosts = 0;
    for (int first = 0; first < group->size; first += count_mates(residents, group->size, first))
        leaders[hosts++] = residents[first].rank;
    qsort(leaders, (size_t)hosts, sizeof *leaders, compare_ranks);
    group->leaders = (tow_team){.size = hosts, .ranks = leaders, .substitute = -1};
    for (int first = 0, count; first < group->size; first += count) {
        count = count_mates(residents, group->size, first);
        for (int local_rank = 0; local_rank < count; local_rank++)
            group->members[residents[first + local_rank].rank].host =
                place_in(&group->leaders, residents[first].rank);
    }
    group->leaders.index = group->members[group->rank].host;
}

/* If all hosts have `seats` ranks, those in the same seat form a team. */
static void list_column(tow_group *group, const resident *residents, int *column, int local_rank,
                        int local_ranks)
{
    group->column = (tow_team){.index = group->leaders.index, .ranks = column, .substitute = -1};
    for (int first = 0; first < group->size; first += local_ranks) {
        if (count_mates(residents, group->size, first) != local_ranks)
            return;
        column[group->members[residents[first].rank].host] = residents[first + local_rank].rank;
    }
    group->column.size = group->leaders.size;
}

static bool take_local_rank(tow_group *group, const resident *residents, int *column)
{
    int mates[TOW_LOCAL_RANKS_MAX], local_ranks = 0, local_rank = 0;
    for (int rank = 0; rank < group->size; rank++) {
        local_rank = rank == group->rank ? local_ranks : local_rank;
        if (group->members[rank].host == group->leaders.index)
            mates[local_ranks++] = rank;
    }
    list_column(group, residents, column, local_rank, local_ranks);
    return local_ranks < 2 || tow_coll_shm_open(group, mates, local_ranks);
}

/* Returns false if memory ran out. */
static bool survey(tow_group *group)
{
    size_t size = (size_t)group->size;
    resident *residents = malloc(size * sizeof *residents);
    int *leaders = malloc(size * sizeof *leaders), *column = malloc(size * sizeof *column);
    bool enough = residents && leaders && column;
    if (enough) {
        for (int rank = 0; rank < group->size; rank++) {
            const tow_rank_info *rank_info = group->members[rank].rank_info;
            residents[rank] = (resident){rank_info->host, !rank_info->shares_memory, rank};
        }
        qsort(residents, size, sizeof *residents, compare_residents);
        list_leaders(group, residents, leaders);
        group->staged = take_local_rank(group, residents, column);
    } else {
        free(column);
        free(leaders);
    }
    free(residents);
    return enough;
}

static void lend(tow_group *group)
{
    group->staged = group->staged && (!group->shm || tow_coll_shm_export(group->shm));
}

static void borrow(tow_group *group)
{
    group->staged = group->staged && (!group->shm || tow_coll_shm_import(group->shm));
}

static void settle(tow_group *group)
{
    group->formed = true;
    if (group->staged)
        return;
    tow_log(group->engine, TOW_LOG_WARNING,
            "a rank could not set up the group's shared memory, so collectives use messages, which "
            "is slower. Check `ulimit -n` and `ulimit -v`");
    tow_coll_shm_close(group);
    group->leaders.size = group->size;
}

TOW_NOINLINE void tow_hosts_plan(tow_plan *plan)
{
    tow_group *group = plan->coll->group;
    const tow_team all = {.size = group->size, .index = group->rank};
    tow_run flag = {(char *)&group->staged, 1};
    plan->starved |= !survey(group);
    tow_doubling_allreduce(plan, &all, flag.data, flag);
    if (group->leaders.size < group->size) {
        tow_plan_call(plan, lend);
        tow_doubling_allreduce(plan, &all, flag.data, flag);
        tow_plan_call(plan, borrow);
        tow_doubling_allreduce(plan, &all, flag.data, flag);
    }
    tow_plan_call(plan, settle);
}
