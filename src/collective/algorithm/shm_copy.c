/* The collectives that only move data, in shared memory. Piece k is written in round k and read in
 * round k + 1. A rank may know no sizes but its own, so each publishes its own, and all go on for
 * as many rounds as the largest needs. */
#include "collective/algorithm/algorithms.h"
#include "collective/coll_op.h"
#include "collective/shm.h"
#include "core/copy.h"

static bool gives(const tow_shm_step *step, int local_rank)
{
    return step->from == TOW_EVERY_LOCAL_RANK || step->from == local_rank;
}

static size_t size_on(tow_shm_buffer *buffer)
{
    return atomic_load_explicit(&buffer->size, memory_order_relaxed);
}

static bool has_more_rounds(const tow_coll_shm *shm, size_t round, size_t length)
{
    for (int local_rank = 0; round && local_rank < shm->size; local_rank++)
        if (size_on(tow_coll_shm_theirs(shm, local_rank)) > round * length)
            return true;
    return !round;
}

/* Finds where a local rank's data goes. If `given` is not the size of that place, it records the
 * mismatch and returns false. */
static bool find_place(tow_plan *plan, const tow_shm_step *step, int local_rank, size_t given,
                       tow_run *place)
{
    *place = tow_share(&step->out, step->out.parts > 1 ? local_rank : 0);
    if (given != place->size)
        plan->mismatch =
            (tow_mismatch){plan->coll->group->shm->ranks[local_rank], given, place->size};
    return given == place->size;
}

/* A rank copies its own part directly, and not through shared memory. */
static void copy_own(tow_run piece, const tow_shm_step *step, int local_rank, size_t round,
                     size_t length)
{
    tow_run place = tow_share(&step->out, step->out.parts > 1 ? local_rank : 0);
    char *to = tow_piece_of(place, round, length).data;
    if (to != piece.data)
        tow_copy_bytes(to, piece.data, piece.size);
}

static bool gather(tow_plan *plan, const tow_shm_step *step, size_t round)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    bool takes = step->to == TOW_EVERY_LOCAL_RANK || step->to == shm->local_rank;
    for (int local_rank = 0; round && takes && local_rank < shm->size; local_rank++) {
        tow_shm_buffer *buffer = tow_coll_shm_theirs(shm, local_rank);
        tow_run place;
        if (local_rank == shm->local_rank || !gives(step, local_rank))
            continue;
        if (!find_place(plan, step, local_rank, size_on(buffer), &place))
            return false;
        tow_run piece = tow_piece_of(place, round - 1, TOW_SHM_BUFFER_BYTES);
        tow_copy_bytes(piece.data, tow_shm_buffer_bytes(buffer, place.size), piece.size);
    }
    if (!has_more_rounds(shm, round, TOW_SHM_BUFFER_BYTES))
        return false;
    tow_shm_buffer *buffer = tow_coll_shm_ours(shm);
    tow_run data = {step->data.data, gives(step, shm->local_rank) ? step->data.size : 0};
    tow_run piece = tow_piece_of(data, round, TOW_SHM_BUFFER_BYTES);
    atomic_store_explicit(&buffer->size, data.size, memory_order_relaxed);
    if (step->to != shm->local_rank)
        tow_copy_bytes(tow_shm_buffer_bytes(buffer, data.size), piece.data, piece.size);
    if (takes)
        copy_own(piece, step, shm->local_rank, round, TOW_SHM_BUFFER_BYTES);
    return true;
}

static bool scatter(tow_plan *plan, const tow_shm_step *step, size_t round)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    size_t slot = tow_coll_shm_slot(shm), longest = 0;
    for (int local_rank = 0; round && local_rank < shm->size; local_rank++) {
        tow_shm_buffer *buffer = tow_coll_shm_theirs(shm, local_rank);
        tow_run place;
        if (local_rank == shm->local_rank || !gives(step, local_rank))
            continue;
        size_t given = atomic_load_explicit(&buffer->sizes[shm->local_rank], memory_order_relaxed);
        if (!find_place(plan, step, local_rank, given, &place))
            return false;
        tow_run piece = tow_piece_of(place, round - 1, slot);
        tow_copy_bytes(piece.data, buffer->bytes + (size_t)shm->local_rank * slot, piece.size);
    }
    if (!has_more_rounds(shm, round, slot))
        return false;
    tow_shm_buffer *buffer = tow_coll_shm_ours(shm);
    for (int local_rank = 0; gives(step, shm->local_rank) && local_rank < shm->size; local_rank++) {
        tow_run share = tow_share(&step->data, local_rank),
                piece = tow_piece_of(share, round, slot);
        longest = TOW_MAX(longest, share.size);
        atomic_store_explicit(&buffer->sizes[local_rank], share.size, memory_order_relaxed);
        if (local_rank == shm->local_rank)
            copy_own(piece, step, local_rank, round, slot);
        else
            tow_copy_bytes(buffer->bytes + (size_t)local_rank * slot, piece.data, piece.size);
    }
    atomic_store_explicit(&buffer->size, longest, memory_order_relaxed);
    return true;
}

void tow_coll_shm_gather(tow_plan *plan, tow_run data, const tow_shares *out, int from, int to)
{
    tow_plan_shm_step(plan, &(tow_shm_step){gather, tow_one_share(data), *out, from, to});
}

void tow_coll_shm_scatter(tow_plan *plan, const tow_shares *data, const tow_shares *out, int from)
{
    tow_plan_shm_step(plan, &(tow_shm_step){scatter, *data, *out, from, TOW_EVERY_LOCAL_RANK});
}
