/* Recursive halving: log2(n) steps, in each of which a rank sends half of its remaining shares to
 * the rank across one edge of the cube, and combines the other half. */
#include "collective/algorithm/algorithms.h"

void tow_halving_reduce_scatter(tow_plan *plan, const tow_team *team, const char *data,
                                const tow_shares *work)
{
    tow_cube cube = tow_cube_of(team);
    tow_shares ours = tow_shares_at(work, (char *)data);
    tow_run whole = tow_whole(work);
    if (!cube.active) {
        tow_exchange_contribute(plan, cube.mate, tow_whole(&ours), TOW_SEGMENT);
        tow_exchange_copying(plan, -1, whole, cube.mate, tow_share(work, team->index));
        return;
    }
    char *scratch = tow_exchange_scratch(plan, work->size);
    if (!scratch)
        return;
    if (cube.mate >= 0) {
        tow_exchange_combining(plan,
                               &(tow_exchange){-1, cube.mate, whole, whole, data, false, scratch});
        ours = *work;
    }
    for (int edge = cube.corners / 2; edge; edge /= 2) {
        int other = tow_team_rank(team, tow_cube_first(&cube, cube.corner ^ edge));
        tow_exchange_combining(
            plan,
            &(tow_exchange){other, other, tow_cube_shares(&cube, &ours, cube.corner ^ edge, edge),
                            tow_cube_shares(&cube, work, cube.corner, edge),
                            tow_cube_shares(&cube, &ours, cube.corner, edge).data,
                            cube.corner & edge, scratch});
        ours = *work;
    }
    tow_plan_copy(plan, whole, ours.data);
    if (cube.mate >= 0)
        tow_exchange_copying(plan, cube.mate, tow_share(work, team->index + 1), -1, whole);
}
