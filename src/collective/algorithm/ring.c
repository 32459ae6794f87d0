/* The ring: n - 1 steps, in each of which every rank passes one share to the next. It moves the
 * fewest bytes for any n, and needs two connections. */
#include "collective/algorithm/algorithms.h"

static int behind(const tow_team *team, int steps)
{
    return (team->index + team->size - steps % team->size) % team->size;
}

/* Share i sets out from rank i + 1, and is complete when it reaches rank i. */
void tow_ring_reduce_scatter(tow_plan *plan, const tow_team *team, const tow_shares *data,
                             char *work, tow_run out)
{
    int next = tow_team_rank(team, behind(team, team->size - 1));
    int previous = tow_team_rank(team, behind(team, 1));
    size_t longest = 0;
    for (int i = 0; i < team->size; i++)
        longest = TOW_MAX(longest, tow_share(data, i).size);
    char *scratch = tow_exchange_scratch(plan, longest);
    char *sums = work ? work : tow_plan_scratch(plan, TOW_MIN(team->size - 2, 2) * longest);
    if (!scratch || !sums)
        return;
    tow_run sent = tow_share(data, behind(team, 1));
    for (int step = 2; step <= team->size; step++) {
        tow_run own = tow_share(data, behind(team, step)), sum = out;
        if (step < team->size)
            sum = (tow_run){sums + (work ? (size_t)(own.data - data->data) : step % 2 * longest),
                            own.size};
        tow_exchange_combining(plan,
                               &(tow_exchange){next, previous, sent, sum, own.data, true, scratch});
        sent = sum;
    }
}

void tow_ring_allgather(tow_plan *plan, const tow_team *team, const char *data,
                        const tow_shares *out)
{
    int next = tow_team_rank(team, behind(team, team->size - 1));
    int previous = tow_team_rank(team, behind(team, 1));
    tow_plan_copy(plan, tow_share(out, team->index), data);
    for (int step = 1; step < team->size; step++) {
        tow_plan_send(plan, next, tow_share(out, behind(team, step - 1)));
        tow_plan_await(plan, tow_plan_recv(plan, previous, tow_share(out, behind(team, step))));
    }
    tow_plan_await_all(plan);
}
