/* Reductions on a stage. Operands are combined in the order of the seats, straight off the desks.
 */
#include "collective/algorithm/algorithms.h"
#include "collective/stage.h"
#include "core/copy.h"

enum {
    BLOCK = 8 << 10,        /* A sum of this size stays in the first-level cache. */
    TOGETHER_MAX = 16 << 10 /* Bytes from other seats that one round beats two for. */
};

static bool takes(const tow_stage *stage, const tow_act *act)
{
    return act->to == TOW_EVERY_SEAT || act->to == stage->seat;
}

/* One round: each seat shows all its data, and each taker combines everything for itself. */
static bool reduce_together(tow_plan *plan, const tow_act *act, size_t turn)
{
    const tow_stage *stage = plan->job->group->stage;
    size_t size = act->data.size;
    if (!turn) {
        tow_copy_bytes(tow_desk_bytes(tow_stage_ours(stage), size), act->data.data, size);
        return true;
    }
    const char *sum = tow_desk_bytes(tow_stage_theirs(stage, 0), size);
    for (int seat = 1; size && seat < stage->size && takes(stage, act); seat++) {
        tow_combine(&plan->arithmetic, act->out.data, sum,
                    tow_desk_bytes(tow_stage_theirs(stage, seat), size), size);
        sum = act->out.data;
    }
    return false;
}

/* Combines what the seats have put in our slot with `own`, into `sum` and then into `copy`. */
static void combine_slot(tow_plan *plan, tow_run own, char *sum, char *copy)
{
    const tow_stage *stage = plan->job->group->stage;
    size_t slot = (size_t)stage->seat * tow_stage_slot(stage);
    for (size_t at = 0; at < own.size; at += BLOCK) {
        size_t size = TOW_MIN(BLOCK, own.size - at);
        const char *first = NULL;
        for (int seat = 0; seat < stage->size; seat++) {
            const char *operand = seat == stage->seat
                                      ? own.data + at
                                      : tow_stage_theirs(stage, seat)->bytes + slot + at;
            if (first)
                tow_combine(&plan->arithmetic, sum + at, first, operand, size);
            first = first ? sum + at : operand;
        }
        if (copy)
            tow_copy_bytes(copy + at, sum + at, size);
    }
}

/* Each seat combines one share, a slot's worth in each round. Piece k of a share is put out for its
 * seat in turn k and combined in turn k + 1. If `out` is whole, the sum stays in that seat's own
 * slot, for the takers to fetch in turn k + 2. */
static bool reduce_in_shares(tow_plan *plan, const tow_act *act, size_t turn)
{
    const tow_stage *stage = plan->job->group->stage;
    size_t slot = tow_stage_slot(stage), pieces = 1;
    bool whole = act->out.parts > 1, taking = !whole || takes(stage, act);
    char *desk = tow_stage_ours(stage)->bytes;
    for (int seat = 0; seat < stage->size; seat++) {
        tow_run share = tow_share(&act->data, seat);
        char *theirs = tow_stage_theirs(stage, seat)->bytes + (size_t)seat * slot;
        pieces = TOW_MAX(pieces, tow_pieces_in(share.size, slot));
        if (seat == stage->seat)
            continue;
        tow_run given = tow_piece_of(share, turn, slot);
        tow_copy_bytes(desk + (size_t)seat * slot, given.data, given.size);
        if (turn >= 2 && whole && taking) {
            tow_run sum = tow_piece_of(tow_share(&act->out, seat), turn - 2, slot);
            tow_copy_bytes(sum.data, theirs, sum.size);
        }
    }
    if (turn >= 1) {
        tow_run out = tow_share(&act->out, whole ? stage->seat : 0);
        combine_slot(plan, tow_piece_of(tow_share(&act->data, stage->seat), turn - 1, slot),
                     desk + (size_t)stage->seat * slot,
                     taking ? tow_piece_of(out, turn - 1, slot).data : NULL);
    }
    return turn < pieces + whole;
}

void tow_staged_reduce(tow_plan *plan, tow_run data, char *out, int to)
{
    const tow_stage *stage = plan->job->group->stage;
    tow_shares shares = {data.data, data.size, NULL, (uint32_t)tow_type_size(plan->arithmetic.type),
                         stage->size};
    bool small = data.size * (size_t)(stage->size - 1) <= TOGETHER_MAX;
    tow_plan_act(plan,
                 &(tow_act){small ? reduce_together : reduce_in_shares, shares,
                            tow_shares_at(&shares, out ? out : data.data), TOW_EVERY_SEAT, to});
}

void tow_staged_reduce_scatter(tow_plan *plan, const tow_shares *data, tow_run out)
{
    tow_plan_act(plan, &(tow_act){reduce_in_shares, *data, tow_one_share(out), TOW_EVERY_SEAT,
                                  TOW_EVERY_SEAT});
}
