/* Recursive doubling: log2(n) steps, in each of which a rank swaps all that it has with the rank
 * across one edge of the cube. */
#include "collective/algorithm/algorithms.h"

/* Both ends of an edge combine the same operands in the same order, and so get the same bits. */
void tow_doubling_allreduce(tow_plan *plan, const tow_team *team, const char *data, tow_run out)
{
    tow_cube cube = tow_cube_of(team);
    tow_run ours = {(char *)data, out.size};
    if (!cube.active) {
        tow_exchange_contribute(plan, cube.mate, ours, TOW_SEGMENT);
        tow_exchange_copying(plan, -1, out, cube.mate, out);
        return;
    }
    char *scratch = tow_exchange_scratch(plan, out.size);
    if (!scratch)
        return;
    if (cube.mate >= 0) {
        tow_exchange_combining(plan,
                               &(tow_exchange){-1, cube.mate, ours, out, data, false, scratch});
        ours = out;
    }
    for (int edge = 1; edge < cube.corners; edge *= 2) {
        int other = tow_team_rank(team, tow_cube_first(&cube, cube.corner ^ edge));
        tow_exchange_combining(
            plan, &(tow_exchange){other, other, ours, out, ours.data, cube.corner & edge, scratch});
        ours = out;
    }
    tow_plan_copy(plan, out, ours.data);
    tow_exchange_copying(plan, cube.mate, out, -1, out);
}

void tow_doubling_allgather(tow_plan *plan, const tow_team *team, const char *data,
                            const tow_shares *out)
{
    tow_cube cube = tow_cube_of(team);
    tow_run whole = tow_whole(out), place = tow_share(out, team->index);
    tow_run own = {(char *)data, place.size};
    if (!cube.active) {
        tow_exchange_copying(plan, cube.mate, own, -1, whole);
        tow_exchange_copying(plan, -1, whole, cube.mate, whole);
        return;
    }
    int edge = 1;
    /* Our own share is put in place while the first messages are under way. */
    if (cube.mate >= 0) {
        tow_plan_recv(plan, cube.mate, tow_share(out, team->index + 1));
    } else {
        int other = tow_team_rank(team, tow_cube_first(&cube, cube.corner ^ edge));
        tow_plan_send(plan, other, own);
        tow_plan_recv(plan, other, tow_cube_shares(&cube, out, cube.corner ^ edge, edge));
        edge *= 2;
    }
    tow_plan_copy(plan, place, data);
    tow_plan_await_all(plan);
    for (; edge < cube.corners; edge *= 2) {
        int other = tow_team_rank(team, tow_cube_first(&cube, cube.corner ^ edge));
        tow_exchange_copying(plan, other, tow_cube_shares(&cube, out, cube.corner, edge), other,
                             tow_cube_shares(&cube, out, cube.corner ^ edge, edge));
    }
    tow_exchange_copying(plan, cube.mate, whole, -1, whole);
}
