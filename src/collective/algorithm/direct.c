/* Each share goes straight to its rank, as one message. So only those two need to know its size. */
#include "collective/algorithm/algorithms.h"

/* How many ranks an all_to_all deals with at a time. */
enum { WINDOW = 16 };

void tow_direct_gather(tow_plan *plan, const tow_team *team, tow_run data, const tow_shares *out,
                       int root)
{
    if (team->index != root) {
        tow_exchange_copying(plan, tow_team_rank(team, root), data, -1, data);
        return;
    }
    for (int other = 0; other < team->size; other++)
        if (other != root)
            tow_plan_recv(plan, tow_team_rank(team, other), tow_share(out, other));
    tow_plan_copy(plan, tow_share(out, root), data.data);
    tow_plan_await_all(plan);
}

void tow_direct_scatter(tow_plan *plan, const tow_team *team, const tow_shares *data, tow_run out,
                        int root)
{
    if (team->index != root) {
        tow_exchange_copying(plan, -1, out, tow_team_rank(team, root), out);
        return;
    }
    for (int other = 0; other < team->size; other++)
        if (other != root)
            tow_plan_send(plan, tow_team_rank(team, other), tow_share(data, other));
    tow_plan_copy(plan, out, tow_share(data, root).data);
    tow_plan_await_all(plan);
}

void tow_direct_all_to_all(tow_plan *plan, const tow_team *team, const tow_shares *data,
                           const tow_shares *out)
{
    int size = team->size, index = team->index;
    size_t receiving[WINDOW] = {0};
    for (int distance = 1; distance < size; distance++) {
        int to = (index + distance) % size, from = (index + size - distance) % size;
        if (distance > WINDOW)
            tow_plan_await(plan, receiving[distance % WINDOW]);
        tow_plan_send(plan, tow_team_rank(team, to), tow_share(data, to));
        receiving[distance % WINDOW] =
            tow_plan_recv(plan, tow_team_rank(team, from), tow_share(out, from));
    }
    tow_plan_copy(plan, tow_share(out, index), tow_share(data, index).data);
    tow_plan_await_all(plan);
}
