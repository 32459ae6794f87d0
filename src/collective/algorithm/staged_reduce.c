/* Reductions on a stage. Operands are combined in the order of the seats, straight off the desks.
 */
#include "collective/algorithm/algorithms.h"
#include "collective/stage.h"
#include "core/copy.h"

enum {
    BLOCK = 2 << 10,         /* A sum of this size stays in the first-level cache. */
    TOGETHER_MAX = 16 << 10, /* Bytes from other seats that one round beats two for. */
    PAST_CACHE = 16 << 20    /* A result of this size would not stay in the cache anyway. */
};

static bool takes(const tow_act *act, int seat)
{
    return act->to == TOW_EVERY_SEAT || act->to == seat;
}

/* In place, the lines of the result have just been read. */
static bool passes_cache(const tow_act *act)
{
    return act->out.size >= PAST_CACHE && act->out.data != act->data.data;
}

static void put_result(const tow_act *act, char *to, const char *from, size_t size)
{
    if (passes_cache(act))
        tow_copy_past_cache(to, from, size);
    else
        tow_copy_bytes(to, from, size);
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
    for (int seat = 1; size && seat < stage->size && takes(act, stage->seat); seat++) {
        tow_combine(&plan->arithmetic, act->out.data, sum,
                    tow_desk_bytes(tow_stage_theirs(stage, seat), size), size);
        sum = act->out.data;
    }
    return false;
}

static char *our_slot_on(const tow_stage *stage, int seat)
{
    return tow_stage_theirs(stage, seat)->bytes + (size_t)stage->seat * tow_stage_slot(stage);
}

/* Combines `own` with what the seats have put in our slot, into `out` unless that is NULL, and over
 * the operands of the seats that fetch it. */
static void combine_slots(tow_plan *plan, const tow_act *act, tow_run own, char *out)
{
    const tow_stage *stage = plan->job->group->stage;
    int first = !stage->seat; /* Its operand is used up by the first step, and makes room. */
    for (size_t at = 0; at < own.size; at += BLOCK) {
        size_t size = TOW_MIN(BLOCK, own.size - at);
        char *sum = our_slot_on(stage, first) + at;
        const char *so_far = first ? own.data + at : sum;
        for (int seat = 1; seat < stage->size; seat++, so_far = sum)
            tow_combine(&plan->arithmetic, sum, so_far,
                        (seat == stage->seat ? own.data : our_slot_on(stage, seat)) + at, size);
        for (int seat = first + 1; act->out.parts > 1 && seat < stage->size; seat++)
            if (seat != stage->seat && takes(act, seat))
                tow_copy_bytes(our_slot_on(stage, seat) + at, sum, size);
        if (out)
            put_result(act, out + at, sum, size);
    }
}

/* Empties a slot into `fetched`, and fills it with `given` while its lines are at hand. */
static void refill(const tow_act *act, char *slot, tow_run fetched, tow_run given)
{
    for (size_t i = 0; i * BLOCK < TOW_MAX(fetched.size, given.size); i++) {
        tow_run to = tow_piece_of(fetched, i, BLOCK), from = tow_piece_of(given, i, BLOCK);
        put_result(act, to.data, slot + i * BLOCK, to.size);
        tow_copy_bytes(slot + i * BLOCK, from.data, from.size);
    }
}

/* Each seat combines one share, a slot's worth in each round. Piece k of a share is put out for its
 * seat in turn k and combined in turn k + 1. If `out` is whole, the sum takes the place of that
 * piece, and is fetched in turn k + 2. So a cache line passes between two cores twice, and carries
 * data both ways; with sums in lines of their own, it took up to 2.5 times as long. */
static bool reduce_in_shares(tow_plan *plan, const tow_act *act, size_t turn)
{
    const tow_stage *stage = plan->job->group->stage;
    size_t slot = tow_stage_slot(stage), pieces = 1;
    bool whole = act->out.parts > 1, taking = takes(act, stage->seat);
    for (int seat = 0; seat < stage->size; seat++) {
        tow_run share = tow_share(&act->data, seat), fetched = {share.data, 0};
        pieces = TOW_MAX(pieces, tow_pieces_in(share.size, slot));
        if (turn >= 2 && whole && taking)
            fetched = tow_piece_of(tow_share(&act->out, seat), turn - 2, slot);
        if (seat != stage->seat)
            refill(act, tow_stage_ours(stage)->bytes + (size_t)seat * slot, fetched,
                   tow_piece_of(share, turn, slot));
    }
    if (turn >= 1) {
        tow_run out = tow_share(&act->out, whole ? stage->seat : 0);
        combine_slots(plan, act, tow_piece_of(tow_share(&act->data, stage->seat), turn - 1, slot),
                      taking ? tow_piece_of(out, turn - 1, slot).data : NULL);
    }
    if (passes_cache(act))
        tow_copy_settle();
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
