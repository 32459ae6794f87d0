/* The collective that forms a group. It finds out which ranks share a host, and sets up their
 * shared memory. If that fails on one host, every host does without, so that all ranks choose the
 * same algorithms. */
#include "collective/hosts.h"

#include "collective/algorithm/algorithms.h"
#include "collective/coll_op.h"
#include "collective/shm.h"

typedef struct placement {
    uint64_t host;
    bool apart; /* Its node does not allow shared memory. */
    int rank;
} placement;

static int compare_placements(const void *left, const void *right)
{
    const placement *a = left, *b = right;
    if (a->apart != b->apart)
        return a->apart - b->apart;
    if (a->host != b->host && !a->apart)
        return a->host < b->host ? -1 : 1;
    return a->rank - b->rank;
}

/* How many of the sorted placements, from `first` on, share one segment. */
static int count_local_ranks(const placement *placements, int size, int first)
{
    int count = 1;
    while (first + count < size && count < TOW_LOCAL_RANKS_MAX &&
           !placements[first + count].apart &&
           placements[first + count].host == placements[first].host)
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

/* Hosts are numbered in the order of their first ranks, since their ids differ from run to run. */
static void list_leaders(tow_group *group, const placement *placements, int *leaders)
{
    int hosts = 0;
    for (int first = 0; first < group->size;
         first += count_local_ranks(placements, group->size, first))
        leaders[hosts++] = placements[first].rank;
    qsort(leaders, (size_t)hosts, sizeof *leaders, compare_ranks);
    group->hosts->leaders = (tow_team){.size = hosts, .ranks = leaders, .substitute = -1};
    for (int first = 0, count; first < group->size; first += count) {
        count = count_local_ranks(placements, group->size, first);
        for (int local_rank = 0; local_rank < count; local_rank++)
            group->members[placements[first + local_rank].rank].host =
                place_in(&group->hosts->leaders, placements[first].rank);
    }
    group->hosts->leaders.index = group->members[group->rank].host;
}

/* If every host has `local_ranks` ranks, those with the same local rank form the team `column`. */
static void list_column(tow_group *group, const placement *placements, int *column, int local_rank,
                        int local_ranks)
{
    group->hosts->column =
        (tow_team){.index = group->hosts->leaders.index, .ranks = column, .substitute = -1};
    for (int first = 0; first < group->size; first += local_ranks) {
        if (count_local_ranks(placements, group->size, first) != local_ranks)
            return;
        column[group->members[placements[first].rank].host] = placements[first + local_rank].rank;
    }
    group->hosts->column.size = group->hosts->leaders.size;
}

static bool open_local_shm(tow_group *group, const placement *placements, int *column)
{
    int ranks_here[TOW_LOCAL_RANKS_MAX], local_ranks = 0, local_rank = 0;
    for (int rank = 0; rank < group->size; rank++) {
        local_rank = rank == group->rank ? local_ranks : local_rank;
        if (group->members[rank].host == group->hosts->leaders.index)
            ranks_here[local_ranks++] = rank;
    }
    list_column(group, placements, column, local_rank, local_ranks);
    return local_ranks < 2 || tow_coll_shm_open(group, ranks_here, local_ranks);
}

/* Returns false if memory ran out. */
static bool map_hosts(tow_group *group)
{
    size_t size = (size_t)group->size;
    placement *placements = malloc(size * sizeof *placements);
    int *leaders = malloc(size * sizeof *leaders), *column = malloc(size * sizeof *column);
    bool enough = placements && leaders && column;
    if (enough) {
        for (int rank = 0; rank < group->size; rank++) {
            const tow_rank_info *rank_info = group->members[rank].rank_info;
            placements[rank] = (placement){rank_info->host, !rank_info->shares_memory, rank};
        }
        qsort(placements, size, sizeof *placements, compare_placements);
        list_leaders(group, placements, leaders);
        group->hosts->shm_works = open_local_shm(group, placements, column);
    } else {
        free(column);
        free(leaders);
    }
    free(placements);
    return enough;
}

static void export_segment(tow_group *group)
{
    group->hosts->shm_works =
        group->hosts->shm_works && (!group->shm || tow_coll_shm_export(group->shm));
}

static void import_segment(tow_group *group)
{
    group->hosts->shm_works =
        group->hosts->shm_works && (!group->shm || tow_coll_shm_import(group->shm));
}

static void finish_forming(tow_group *group)
{
    group->formed = true;
    if (group->hosts->shm_works)
        return;
    tow_log(group->engine, TOW_LOG_WARNING,
            "a rank could not set up the group's shared memory, so collectives use messages, which "
            "is slower. Check `ulimit -n` and `ulimit -v`");
    tow_coll_shm_close(group);
    group->hosts->leaders.size = group->size;
}

TOW_NOINLINE void tow_hosts_plan(tow_plan *plan)
{
    tow_group *group = plan->coll->group;
    const tow_team all = {.size = group->size, .index = group->rank};
    tow_run flag = {(char *)&group->hosts->shm_works, 1};
    plan->out_of_memory |= !map_hosts(group);
    tow_doubling_allreduce(plan, &all, flag.data, flag);
    if (group->hosts->leaders.size < group->size) {
        tow_plan_call(plan, export_segment);
        tow_doubling_allreduce(plan, &all, flag.data, flag);
        tow_plan_call(plan, import_segment);
        tow_doubling_allreduce(plan, &all, flag.data, flag);
    }
    tow_plan_call(plan, finish_forming);
}

void tow_hosts_free(tow_hosts *hosts)
{
    free((void *)hosts->leaders.ranks);
    free((void *)hosts->column.ranks);
}
