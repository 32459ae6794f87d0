/* What a group says of itself: its counters and its pending collectives. */
#include "collective/coll_op.h"
#include "collective/conn.h"

static void describe(const tow_coll_op *coll, uint64_t now, tow_pending *pending)
{
    const tow_op *op = &coll->op;
    int awaited = coll->plan ? tow_plan_awaits(coll->plan) : -1;
    *pending = (tow_pending){.kind = op->kind->name,
                             .tag = op->tag,
                             .mask = op->mask,
                             .size = op->size,
                             .age = tow_to_seconds(now - op->began_at)};
    if (awaited >= 0)
        tow_format(pending->peer, sizeof pending->peer, "rank %d", awaited);
}

static size_t list_pending(const tow_group *group, tow_pending *pending, size_t capacity)
{
    size_t count = 0;
    uint64_t now = tow_clock(CLOCK_MONOTONIC_COARSE);
    TOW_LIST_EACH (busy, &group->colls->busy) {
        TOW_LIST_EACH (entry, &TOW_CONTAINER_OF(busy, tow_tag_queue, link)->colls) {
            if (count < capacity)
                describe(TOW_CONTAINER_OF(entry, tow_coll_op, link), now, &pending[count]);
            count++;
        }
    }
    return count;
}

size_t tow_group_pending(tow_group *group, tow_pending *pending, size_t capacity)
{
    if (tow_engine_enter(group->engine) != TOW_OK)
        return 0;
    size_t count = list_pending(group, pending, capacity);
    tow_engine_unlock(group->engine);
    return count;
}

static size_t count_connections(const tow_group *group)
{
    size_t count = 0;
    TOW_LIST_EACH (entry, &group->conns->list)
        count += tow_connect_once_live_peer(&TOW_CONTAINER_OF(entry, tow_conn, link)->once) != NULL;
    return count;
}

size_t tow_group_stats(tow_group *group, tow_counter *counters, size_t capacity)
{
    if (tow_engine_enter(group->engine) != TOW_OK)
        return 0;
    const tow_colls *colls = group->colls;
    const tow_counter all[] = {
        {"collectives", colls->finished ? colls->finished - 1 : 0}, /* The first is the forming. */
        {"collective_bytes", colls->finished_bytes},
        {"pending_collectives", list_pending(group, NULL, 0)},
        {"connections", count_connections(group)},
        {"ranks_gone", (uint64_t)group->gone},
        {"broken", group->error != TOW_OK},
    };
    tow_engine_unlock(group->engine);
    for (size_t i = 0; i < TOW_MIN(capacity, TOW_COUNT(all)); i++)
        counters[i] = all[i];
    return TOW_COUNT(all);
}
