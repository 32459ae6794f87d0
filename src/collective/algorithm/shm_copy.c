/* The collectives that only move data, on a stage. Piece k is put out in turn k and fetched in turn
 * k + 1. A seat may know no sizes but its own, so each shows its own, and all go on for as long as
 * the largest needs. */
#include "collective/algorithm/algorithms.h"
#include "collective/shm.h"
#include "core/copy.h"

static bool gives(const tow_shm_step *shm_step, int local_rank)
{
    return shm_step->from == TOW_EVERY_LOCAL_RANK || shm_step->from == local_rank;
}

static size_t size_on(tow_shm_buffer *shm_buffer)
{
    return atomic_load_explicit(&shm_buffer->size, memory_order_relaxed);
}

static bool goes_on(const tow_coll_shm *shm, size_t turn, size_t length)
{
    for (int local_rank = 0; turn && local_rank < shm->size; local_rank++)
        if (size_on(tow_coll_shm_theirs(shm, local_rank)) > turn * length)
            return true;
    return !turn;
}

/* Where the data of a seat goes. False, after an alarm, if it does not have that size. */
static bool find_place(tow_plan *plan, const tow_shm_step *shm_step, int local_rank, size_t given,
                       tow_run *place)
{
    *place = tow_share(&shm_step->out, shm_step->out.parts > 1 ? local_rank : 0);
    if (given != place->size)
        tow_plan_misfit(plan, plan->coll->group->shm->ranks[local_rank], given, place->size);
    return given == place->size;
}

/* A seat's own part never goes by a desk. */
static void keep(tow_run piece, const tow_shm_step *shm_step, int local_rank, size_t turn,
                 size_t length)
{
    tow_run place = tow_share(&shm_step->out, shm_step->out.parts > 1 ? local_rank : 0);
    char *to = tow_piece_of(place, turn, length).data;
    if (to != piece.data)
        tow_copy_bytes(to, piece.data, piece.size);
}

static bool gather(tow_plan *plan, const tow_shm_step *shm_step, size_t turn)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    bool takes = shm_step->to == TOW_EVERY_LOCAL_RANK || shm_step->to == shm->local_rank;
    for (int local_rank = 0; turn && takes && local_rank < shm->size; local_rank++) {
        tow_shm_buffer *shm_buffer = tow_coll_shm_theirs(shm, local_rank);
        tow_run place;
        if (local_rank == shm->local_rank || !gives(shm_step, local_rank))
            continue;
        if (!find_place(plan, shm_step, local_rank, size_on(shm_buffer), &place))
            return false;
        tow_run piece = tow_piece_of(place, turn - 1, TOW_SHM_BUFFER_BYTES);
        tow_copy_bytes(piece.data, tow_shm_buffer_bytes(shm_buffer, place.size), piece.size);
    }
    if (!goes_on(shm, turn, TOW_SHM_BUFFER_BYTES))
        return false;
    tow_shm_buffer *shm_buffer = tow_coll_shm_ours(shm);
    tow_run data = {shm_step->data.data,
                    gives(shm_step, shm->local_rank) ? shm_step->data.size : 0};
    tow_run piece = tow_piece_of(data, turn, TOW_SHM_BUFFER_BYTES);
    atomic_store_explicit(&shm_buffer->size, data.size, memory_order_relaxed);
    if (shm_step->to != shm->local_rank)
        tow_copy_bytes(tow_shm_buffer_bytes(shm_buffer, data.size), piece.data, piece.size);
    if (takes)
        keep(piece, shm_step, shm->local_rank, turn, TOW_SHM_BUFFER_BYTES);
    return true;
}

static bool scatter(tow_plan *plan, const tow_shm_step *shm_step, size_t turn)
{
    const tow_coll_shm *shm = plan->coll->group->shm;
    size_t slot = tow_coll_shm_slot(shm), longest = 0;
    for (int local_rank = 0; turn && local_rank < shm->size; local_rank++) {
        tow_shm_buffer *shm_buffer = tow_coll_shm_theirs(shm, local_rank);
        tow_run place;
        if (local_rank == shm->local_rank || !gives(shm_step, local_rank))
            continue;
        size_t given =
            atomic_load_explicit(&shm_buffer->sizes[shm->local_rank], memory_order_relaxed);
        if (!find_place(plan, shm_step, local_rank, given, &place))
            return false;
        tow_run piece = tow_piece_of(place, turn - 1, slot);
        tow_copy_bytes(piece.data, shm_buffer->bytes + (size_t)shm->local_rank * slot, piece.size);
    }
    if (!goes_on(shm, turn, slot))
        return false;
    tow_shm_buffer *shm_buffer = tow_coll_shm_ours(shm);
    for (int local_rank = 0; gives(shm_step, shm->local_rank) && local_rank < shm->size;
         local_rank++) {
        tow_run share = tow_share(&shm_step->data, local_rank),
                piece = tow_piece_of(share, turn, slot);
        longest = TOW_MAX(longest, share.size);
        atomic_store_explicit(&shm_buffer->sizes[local_rank], share.size, memory_order_relaxed);
        if (local_rank == shm->local_rank)
            keep(piece, shm_step, local_rank, turn, slot);
        else
            tow_copy_bytes(shm_buffer->bytes + (size_t)local_rank * slot, piece.data, piece.size);
    }
    atomic_store_explicit(&shm_buffer->size, longest, memory_order_relaxed);
    return true;
}

void tow_staged_gather(tow_plan *plan, tow_run data, const tow_shares *out, int from, int to)
{
    tow_plan_shm_step(plan, &(tow_shm_step){gather, tow_one_share(data), *out, from, to});
}

void tow_staged_scatter(tow_plan *plan, const tow_shares *data, const tow_shares *out, int from)
{
    tow_plan_shm_step(plan, &(tow_shm_step){scatter, *data, *out, from, TOW_EVERY_LOCAL_RANK});
}
