/* The collectives that only move data, on a stage. Piece k is put out in turn k and fetched in turn
 * k + 1. A seat may know no sizes but its own, so each shows its own, and all go on for as long as
 * the largest needs. */
#include "collective/algorithm/algorithms.h"
#include "collective/stage.h"
#include "core/copy.h"

static bool gives(const tow_act *act, int seat)
{
    return act->from == TOW_EVERY_SEAT || act->from == seat;
}

static size_t size_on(tow_stage_desk *desk)
{
    return atomic_load_explicit(&desk->size, memory_order_relaxed);
}

static bool goes_on(const tow_stage *stage, size_t turn, size_t length)
{
    for (int seat = 0; turn && seat < stage->size; seat++)
        if (size_on(tow_stage_theirs(stage, seat)) > turn * length)
            return true;
    return !turn;
}

/* Where the data of a seat goes. False, after an alarm, if it does not have that size. */
static bool find_place(tow_plan *plan, const tow_act *act, int seat, size_t given, tow_run *place)
{
    *place = tow_share(&act->out, act->out.parts > 1 ? seat : 0);
    if (given != place->size)
        tow_plan_misfit(plan, plan->job->group->stage->ranks[seat], given, place->size);
    return given == place->size;
}

/* A seat's own part never goes by a desk. */
static void keep(tow_run piece, const tow_act *act, int seat, size_t turn, size_t length)
{
    tow_run place = tow_share(&act->out, act->out.parts > 1 ? seat : 0);
    char *to = tow_piece_of(place, turn, length).data;
    if (to != piece.data)
        tow_copy_bytes(to, piece.data, piece.size);
}

static bool gather(tow_plan *plan, const tow_act *act, size_t turn)
{
    const tow_stage *stage = plan->job->group->stage;
    bool takes = act->to == TOW_EVERY_SEAT || act->to == stage->seat;
    for (int seat = 0; turn && takes && seat < stage->size; seat++) {
        tow_stage_desk *desk = tow_stage_theirs(stage, seat);
        tow_run place;
        if (seat == stage->seat || !gives(act, seat))
            continue;
        if (!find_place(plan, act, seat, size_on(desk), &place))
            return false;
        tow_run piece = tow_piece_of(place, turn - 1, TOW_DESK_BYTES);
        tow_copy_bytes(piece.data, tow_desk_bytes(desk, place.size), piece.size);
    }
    if (!goes_on(stage, turn, TOW_DESK_BYTES))
        return false;
    tow_stage_desk *desk = tow_stage_ours(stage);
    tow_run data = {act->data.data, gives(act, stage->seat) ? act->data.size : 0};
    tow_run piece = tow_piece_of(data, turn, TOW_DESK_BYTES);
    atomic_store_explicit(&desk->size, data.size, memory_order_relaxed);
    if (act->to != stage->seat)
        tow_copy_bytes(tow_desk_bytes(desk, data.size), piece.data, piece.size);
    if (takes)
        keep(piece, act, stage->seat, turn, TOW_DESK_BYTES);
    return true;
}

static bool scatter(tow_plan *plan, const tow_act *act, size_t turn)
{
    const tow_stage *stage = plan->job->group->stage;
    size_t slot = tow_stage_slot(stage), longest = 0;
    for (int seat = 0; turn && seat < stage->size; seat++) {
        tow_stage_desk *desk = tow_stage_theirs(stage, seat);
        tow_run place;
        if (seat == stage->seat || !gives(act, seat))
            continue;
        size_t given = atomic_load_explicit(&desk->sizes[stage->seat], memory_order_relaxed);
        if (!find_place(plan, act, seat, given, &place))
            return false;
        tow_run piece = tow_piece_of(place, turn - 1, slot);
        tow_copy_bytes(piece.data, desk->bytes + (size_t)stage->seat * slot, piece.size);
    }
    if (!goes_on(stage, turn, slot))
        return false;
    tow_stage_desk *desk = tow_stage_ours(stage);
    for (int seat = 0; gives(act, stage->seat) && seat < stage->size; seat++) {
        tow_run share = tow_share(&act->data, seat), piece = tow_piece_of(share, turn, slot);
        longest = TOW_MAX(longest, share.size);
        atomic_store_explicit(&desk->sizes[seat], share.size, memory_order_relaxed);
        if (seat == stage->seat)
            keep(piece, act, seat, turn, slot);
        else
            tow_copy_bytes(desk->bytes + (size_t)seat * slot, piece.data, piece.size);
    }
    atomic_store_explicit(&desk->size, longest, memory_order_relaxed);
    return true;
}

void tow_staged_gather(tow_plan *plan, tow_run data, const tow_shares *out, int from, int to)
{
    tow_plan_act(plan, &(tow_act){gather, tow_one_share(data), *out, from, to});
}

void tow_staged_scatter(tow_plan *plan, const tow_shares *data, const tow_shares *out, int from)
{
    tow_plan_act(plan, &(tow_act){scatter, *data, *out, from, TOW_EVERY_SEAT});
}
