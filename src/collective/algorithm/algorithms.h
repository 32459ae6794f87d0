/* Each of these adds a collective among a team to a plan, and awaits all that it starts. An input
 * may be where its own part of the output is; otherwise they do not overlap. */
#ifndef TOW_COLLECTIVE_ALGORITHMS_H
#define TOW_COLLECTIVE_ALGORITHMS_H

#include "collective/plan.h"

/* Long messages go in segments, so that one is combined or passed on while the next one moves. */
enum { TOW_SEGMENT = 1 << 20 };

/* exchange.c: the building block of the other algorithms. A rank of -1 leaves out that
 * direction. */
typedef struct tow_exchange {
    int to, from;
    tow_run sent, out;
    /* For combining: our operand, whether it is the second, and tow_exchange_scratch(). */
    const char *own;
    bool own_last;
    char *scratch;
} tow_exchange;

/* For exchanges that receive at most `size` bytes. NULL if memory ran out. */
char *tow_exchange_scratch(tow_plan *plan, size_t size);
void tow_exchange_copying(tow_plan *plan, int to, tow_run sent, int from, tow_run out);
/* `sent` may be `out`. */
void tow_exchange_combining(tow_plan *plan, const tow_exchange *exchange);
/* Only sends, in segments of `length`, to a rank that combines. */
void tow_exchange_contribute(tow_plan *plan, int to, tow_run sent, size_t length);

/* A team as a hypercube. If its size is no power of two, the first ranks pair up at one corner
 * each, and only the lower of a pair is `active`. */
typedef struct tow_cube {
    int corners, pairs;
    int corner; /* Ours. */
    int mate;   /* The rank that shares it, or -1. */
    bool active;
} tow_cube;

static inline tow_cube tow_cube_of(const tow_team *team)
{
    int corners = 1 << (31 - __builtin_clz((unsigned)team->size));
    int pairs = team->size - corners, index = team->index;
    if (index >= 2 * pairs)
        return (tow_cube){corners, pairs, index - pairs, -1, true};
    return (tow_cube){corners, pairs, index / 2, tow_team_rank(team, index ^ 1), index % 2 == 0};
}

/* The team's number for the first rank at a corner. */
static inline int tow_cube_first(const tow_cube *cube, int corner)
{
    return corner + TOW_MIN(corner, cube->pairs);
}

/* The shares of the `count` corners around `corner`. `count` is a power of two. */
static inline tow_run tow_cube_shares(const tow_cube *cube, const tow_shares *shares, int corner,
                                      int count)
{
    int first = corner & -count;
    return tow_shares_between(shares, tow_cube_first(cube, first),
                              tow_cube_first(cube, first + count));
}

void tow_doubling_allreduce(tow_plan *plan, const tow_team *team, const char *data, tow_run out);
void tow_doubling_allgather(tow_plan *plan, const tow_team *team, const char *data,
                            const tow_shares *out);

/* Leaves each rank's share of the result in `work`, and overwrites the rest of `work`. */
void tow_halving_reduce_scatter(tow_plan *plan, const tow_team *team, const char *data,
                                const tow_shares *work);

/* `work` is as long as `data`, and is overwritten. If it is NULL, scratch memory is used. */
void tow_ring_reduce_scatter(tow_plan *plan, const tow_team *team, const tow_shares *data,
                             char *work, tow_run out);
void tow_ring_allgather(tow_plan *plan, const tow_team *team, const char *data,
                        const tow_shares *out);

void tow_tree_broadcast(tow_plan *plan, const tow_team *team, tow_run data, int root);
/* Only the root has an `out`. */
void tow_tree_reduce(tow_plan *plan, const tow_team *team, tow_run data, char *out, int root);

void tow_direct_gather(tow_plan *plan, const tow_team *team, tow_run data, const tow_shares *out,
                       int root);
void tow_direct_scatter(tow_plan *plan, const tow_team *team, const tow_shares *data, tow_run out,
                        int root);
void tow_direct_all_to_all(tow_plan *plan, const tow_team *team, const tow_shares *data,
                           const tow_shares *out);

/* choice.c: whichever of the above suits, unless `algorithm` says. */
void tow_choose_allreduce(tow_plan *plan, const tow_team *team, const char *data, tow_run out,
                          tow_algorithm algorithm);

/* These are for the whole group. */
void tow_two_level_allreduce(tow_plan *plan, tow_run data, char *out);
void tow_two_level_reduce(tow_plan *plan, tow_run data, char *out, int root);
void tow_two_level_broadcast(tow_plan *plan, tow_run data, int root);

/* The rest run among the local ranks, in shared memory. TOW_EVERY_LOCAL_RANK stands for all. */
enum { TOW_EVERY_LOCAL_RANK = -1 };

/* Only `to` has an `out`. */
void tow_coll_shm_reduce(tow_plan *plan, tow_run data, char *out, int to);
void tow_coll_shm_reduce_scatter(tow_plan *plan, const tow_shares *data, tow_run out);

/* `from` gives all of `data` to `to`. If `from` is one rank, `out` has one share. */
void tow_coll_shm_gather(tow_plan *plan, tow_run data, const tow_shares *out, int from, int to);
/* `from` gives each local rank its share of `data`. */
void tow_coll_shm_scatter(tow_plan *plan, const tow_shares *data, const tow_shares *out, int from);

static inline tow_shares tow_one_share(tow_run run)
{
    return (tow_shares){run.data, run.size, NULL, 1, 1};
}

#endif
