/* An average is a sum that cannot overflow, divided at the end.
 *
 * The elements are converted to a wider form (kernel.h) and summed in that by the usual algorithms,
 * in rounds that bound the working memory. That doubles the bytes which travel. So with long
 * buffers of float32 or float64, the ranks first tell each other whether they have a value that is
 * large enough to matter. If none has, they sum the elements as they are. */
#include "collective/algorithm/algorithms.h"
#include "collective/choice.h"
#include "collective/coll_op.h"

enum {
    ROUND_BYTES = 4 << 20, /* In the wide form. */
    UNCHECKED_MAX = 4 << 10
};

/* The elements of each share that one round takes. Only a reduce_scatter has several shares. */
static size_t round_count(const tow_coll_op *coll)
{
    return ROUND_BYTES / tow_wide_size(coll->signature.type) / (size_t)coll->data.parts;
}

static size_t widened(const tow_coll_op *coll, size_t size)
{
    return size / coll->data.unit * tow_wide_size(coll->signature.type);
}

static void plan_round(tow_plan *plan)
{
    const tow_coll_op *coll = plan->coll;
    tow_average *average = &plan->average;
    tow_shares data = tow_shares_at(&coll->data, average->data);
    size_t length = round_count(coll) * data.unit, round = average->rounds++;
    size_t room = TOW_MIN(widened(coll, data.size), ROUND_BYTES) / sizeof(size_t) + 1;
    size_t *scratch =
        (void *)tow_plan_scratch(plan, (room + (size_t)data.parts + 1) * sizeof *scratch);
    if (!scratch)
        return;
    size_t *starts = scratch + room;
    plan->arithmetic.type = tow_wide_type(coll->signature.type);
    plan->arithmetic.how = TOW_SUM;
    tow_shares sums = {(char *)scratch, 0, starts, (uint32_t)tow_type_size(plan->arithmetic.type),
                       data.parts};
    bool more = false;
    starts[0] = 0;
    for (int i = 0; i < data.parts; i++) {
        tow_run share = tow_share(&data, i), piece = tow_piece_of(share, round, length);
        tow_plan_convert(plan, TOW_STEP_WIDEN, piece, sums.data + sums.size);
        starts[i + 1] = sums.size += widened(coll, piece.size);
        more |= share.size > (round + 1) * length;
    }
    tow_shares own = tow_one_share(tow_share(&sums, data.parts > 1 ? coll->group->rank : 0));
    tow_choose_algorithm(plan, coll->signature.kind, &sums, &own);
    tow_plan_convert(plan, TOW_STEP_NARROW, tow_piece_of(tow_whole(&coll->out), round, length),
                     own.data);
    if (more)
        tow_plan_continue(plan, plan_round);
}

static void plan_after_check(tow_plan *plan)
{
    const tow_coll_op *coll = plan->coll;
    if (plan->average.large) {
        plan_round(plan);
        return;
    }
    tow_shares data = tow_shares_at(&coll->data, plan->average.data);
    plan->arithmetic.type = coll->signature.type;
    plan->arithmetic.how = TOW_SUM;
    tow_choose_algorithm(plan, coll->signature.kind, &data, &coll->out);
    tow_plan_convert(plan, TOW_STEP_DIVIDE, tow_whole(&coll->out), NULL);
}

TOW_NOINLINE void tow_average_plan(tow_plan *plan, tow_run data)
{
    plan->average = (tow_average){.data = data.data};
    plan->kept_scratches = plan->scratches;
    if (plan->arithmetic.type < TOW_FLOAT32 || data.size <= UNCHECKED_MAX) {
        plan_round(plan);
        return;
    }
    tow_shares large = tow_one_share((tow_run){&plan->average.large, 1});
    plan->arithmetic.type = TOW_UINT8;
    plan->arithmetic.how = TOW_MAXIMUM;
    tow_plan_convert(plan, TOW_STEP_CHECK, data, NULL);
    tow_choose_algorithm(plan, TOW_ALLREDUCE, &large, &large);
    tow_plan_continue(plan, plan_after_check);
}
