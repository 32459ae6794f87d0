/* Reductions in shared memory. Operands are combined in the order of the local ranks, straight out
 * of their buffers. */
#include "collective/algorithm/algorithms.h"
#include "collective/coll_op.h"
#include "collective/shm.h"
#include "core/copy.h"

enum {
    BLOCK = 2 << 10,         /* A sum of this size stays in the first-level cache. */
    TOGETHER_MAX = 16 << 10, /* Up to this many bytes from others, one round beats two. */
    PAST_CACHE = 16 << 20    /* A result of this size would not stay in the cache anyway. */
};

static bool takes(const tow_shm_step *step, int local_rank)
{
    return step->to == TOW_EVERY_LOCAL_RANK || step->to == local_rank;
}

/* Whether the result is written past the cache. In place, its cache lines have just been read. */
static bool passes_cache(const tow_shm_step *step)
{
    return step->out.size >= PAST_CACHE && step->out.data != step->data.data;
}

static void put_result(const tow_shm_step *step, char *to, const char *from, size_t size)
{
    if (passes_cache(step))
        tow_copy_past_cache(to, from, size);
    else
        tow_copy_bytes(to, from, size);
}

/* One round: each rank publishes all its data, and each receiver combines everything for itself. */
static bool reduce_together(tow_plan *plan, const tow_shm_step *step, size_t round)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    size_t size = step->data.size;
    if (!round) {
        tow_copy_bytes(tow_shm_buffer_bytes(tow_coll_shm_ours(shm), size), step->data.data, size);
        return true;
    }
    const char *sum = tow_shm_buffer_bytes(tow_coll_shm_theirs(shm, 0), size);
    for (int local_rank = 1; size && local_rank < shm->size && takes(step, shm->local_rank);
         local_rank++) {
        tow_combine(&plan->arithmetic, step->out.data, sum,
                    tow_shm_buffer_bytes(tow_coll_shm_theirs(shm, local_rank), size), size);
        sum = step->out.data;
    }
    return false;
}

static char *our_slot_on(const tow_coll_shm *shm, int local_rank)
{
    return tow_coll_shm_theirs(shm, local_rank)->bytes +
           (size_t)shm->local_rank * tow_coll_shm_slot(shm);
}

/* Combines `own` with what the other ranks have put in this rank's slots. The result goes to `out`,
 * unless that is NULL, and replaces the operand of each rank that fetches it. */
static void combine_slots(tow_plan *plan, const tow_shm_step *step, tow_run own, char *out)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    int first = !shm->local_rank; /* The first other rank, whose slot holds the running sum. */
    for (size_t at = 0; at < own.size; at += BLOCK) {
        size_t size = TOW_MIN(BLOCK, own.size - at);
        char *sum = our_slot_on(shm, first) + at;
        const char *so_far = first ? own.data + at : sum;
        for (int local_rank = 1; local_rank < shm->size; local_rank++, so_far = sum)
            tow_combine(&plan->arithmetic, sum, so_far,
                        (local_rank == shm->local_rank ? own.data : our_slot_on(shm, local_rank)) +
                            at,
                        size);
        for (int local_rank = first + 1; step->out.parts > 1 && local_rank < shm->size;
             local_rank++)
            if (local_rank != shm->local_rank && takes(step, local_rank))
                tow_copy_bytes(our_slot_on(shm, local_rank) + at, sum, size);
        if (out)
            put_result(step, out + at, sum, size);
    }
}

/* Copies a slot to `fetched`, and refills it from `given` while it is in the cache. */
static void refill(const tow_shm_step *step, char *slot, tow_run fetched, tow_run given)
{
    for (size_t i = 0; i * BLOCK < TOW_MAX(fetched.size, given.size); i++) {
        tow_run to = tow_piece_of(fetched, i, BLOCK), from = tow_piece_of(given, i, BLOCK);
        put_result(step, to.data, slot + i * BLOCK, to.size);
        tow_copy_bytes(slot + i * BLOCK, from.data, from.size);
    }
}

/* Each rank combines one share, a slot's worth in each round. Piece k of a share is published in
 * round k and combined in round k + 1. If `out` is whole, the sum takes the place of that piece,
 * and is fetched in round k + 2. So a cache line passes between two cores twice, and carries data
 * both ways. Sums in cache lines of their own take up to 2.5 times as long. */
static bool reduce_in_shares(tow_plan *plan, const tow_shm_step *step, size_t round)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    size_t slot = tow_coll_shm_slot(shm), pieces = 1;
    bool whole = step->out.parts > 1, taking = takes(step, shm->local_rank);
    for (int local_rank = 0; local_rank < shm->size; local_rank++) {
        tow_run share = tow_share(&step->data, local_rank), fetched = {share.data, 0};
        pieces = TOW_MAX(pieces, tow_pieces_in(share.size, slot));
        if (round >= 2 && whole && taking)
            fetched = tow_piece_of(tow_share(&step->out, local_rank), round - 2, slot);
        if (local_rank != shm->local_rank)
            refill(step, tow_coll_shm_ours(shm)->bytes + (size_t)local_rank * slot, fetched,
                   tow_piece_of(share, round, slot));
    }
    if (round >= 1) {
        tow_run out = tow_share(&step->out, whole ? shm->local_rank : 0);
        combine_slots(plan, step,
                      tow_piece_of(tow_share(&step->data, shm->local_rank), round - 1, slot),
                      taking ? tow_piece_of(out, round - 1, slot).data : NULL);
    }
    if (passes_cache(step))
        tow_copy_fence();
    return round < pieces + whole;
}

void tow_coll_shm_reduce(tow_plan *plan, tow_run data, char *out, int to)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    tow_shares shares = {data.data, data.size, NULL, (uint32_t)tow_type_size(plan->arithmetic.type),
                         shm->size};
    bool small = data.size * (size_t)(shm->size - 1) <= TOGETHER_MAX;
    tow_plan_shm_step(plan, &(tow_shm_step){small ? reduce_together : reduce_in_shares, shares,
                                            tow_shares_at(&shares, out ? out : data.data),
                                            TOW_EVERY_LOCAL_RANK, to});
}

void tow_coll_shm_reduce_scatter(tow_plan *plan, const tow_shares *data, tow_run out)
{
    tow_plan_shm_step(plan, &(tow_shm_step){reduce_in_shares, *data, tow_one_share(out),
                                            TOW_EVERY_LOCAL_RANK, TOW_EVERY_LOCAL_RANK});
}
