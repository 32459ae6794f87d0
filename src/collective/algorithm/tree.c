/* Broadcast and reduce along a tree, a segment at a time. The tree is binomial; or a chain, when
 * there are so many segments that filling the chain costs less than feeding several children. */
#include "collective/algorithm/algorithms.h"

enum { CHILDREN_MAX = 16, AHEAD = 2 };

_Static_assert(1 << CHILDREN_MAX >= TOW_RANKS_MAX, "the root has a child for each bit");

typedef struct tree {
    int parent; /* -1 for the root. */
    int count;
    int children[CHILDREN_MAX]; /* From the smallest subtree to the largest. */
} tree;

static tree tree_of(const tow_team *team, int root, size_t segments)
{
    int size = team->size, place = (team->index - root + size) % size;
    size_t depth = 0;
    while (1 << depth < size)
        depth++;
    bool chain = (size_t)size + segments < segments * depth + 2;
    int up = chain ? 1 : place & -place, reach = chain ? 2 : place ? up : size;
    tree ours = {.parent = place ? tow_team_rank(team, (place - up + root) % size) : -1};
    for (int down = 1; down < reach && place + down < size; down *= 2)
        ours.children[ours.count++] = tow_team_rank(team, (place + down + root) % size);
    return ours;
}

/* Shorter segments cost more frames, and let a rank start sooner on what it has received. */
static size_t segment_for(size_t size)
{
    return size < 4 * (size_t)TOW_SEGMENT ? TOW_SEGMENT / 2 : TOW_SEGMENT;
}

void tow_tree_broadcast(tow_plan *plan, const tow_team *team, tow_run data, int root)
{
    size_t length = team->size > 2 ? segment_for(data.size) : TOW_SEGMENT;
    size_t segments = tow_pieces_in(data.size, length), receiving[AHEAD] = {0};
    tree ours = tree_of(team, root, segments);
    for (size_t next = 0; next < segments + AHEAD; next++) {
        if (next >= AHEAD && ours.parent >= 0)
            tow_plan_await(plan, receiving[next % AHEAD]);
        for (int child = ours.count; next >= AHEAD && child--;)
            tow_plan_send(plan, ours.children[child], tow_piece_of(data, next - AHEAD, length));
        if (next < segments && ours.parent >= 0)
            receiving[next % AHEAD] =
                tow_plan_recv(plan, ours.parent, tow_piece_of(data, next, length));
    }
    tow_plan_await_all(plan);
}

/* The parts that come in are numbered by segment, and then by child. */
static size_t fetch(tow_plan *plan, const tree *ours, tow_run data, char *recv_buffer, size_t part)
{
    size_t count = (size_t)ours->count;
    size_t size = tow_piece_of(data, part / count, segment_for(data.size)).size;
    return tow_plan_recv(plan, ours->children[part % count], (tow_run){recv_buffer, size});
}

void tow_tree_reduce(tow_plan *plan, const tow_team *team, tow_run data, char *out, int root)
{
    size_t length = TOW_MIN(data.size, segment_for(data.size));
    size_t segments = tow_pieces_in(data.size, length);
    tree ours = tree_of(team, root, segments);
    if (!ours.count) {
        tow_exchange_contribute(plan, ours.parent, data, length);
        return;
    }
    size_t count = (size_t)ours.count;
    size_t receiving[AHEAD] = {0}, sending[AHEAD] = {0};
    char *recv_buffers = tow_plan_scratch(plan, 2 * AHEAD * length);
    if (!recv_buffers)
        return;
    for (size_t part = 0; part < TOW_MIN(AHEAD, segments * count); part++)
        receiving[part] = fetch(plan, &ours, data, recv_buffers + part * length, part);
    for (size_t part = 0; part < segments * count; part++) {
        size_t segment = part / count;
        char *recv_buffer = recv_buffers + part % AHEAD * length;
        tow_run own = tow_piece_of(data, segment, length);
        tow_run sum = {ours.parent < 0 ? out + segment * length
                                       : recv_buffers + (AHEAD + segment % AHEAD) * length,
                       own.size};
        if (part % count == 0 && ours.parent >= 0 && segment >= AHEAD)
            tow_plan_await(plan, sending[segment % AHEAD]);
        tow_plan_await(plan, receiving[part % AHEAD]);
        tow_plan_combine(plan, sum, part % count ? sum.data : own.data, recv_buffer);
        if (part + AHEAD < segments * count)
            receiving[part % AHEAD] = fetch(plan, &ours, data, recv_buffer, part + AHEAD);
        if (part % count == count - 1 && ours.parent >= 0)
            sending[segment % AHEAD] = tow_plan_send(plan, ours.parent, sum);
    }
    tow_plan_await_all(plan);
}
