/* What a group says of itself: its counters and its pending collectives. */
#include "collective/coll_op.h"
#include "collective/conn.h"
#include "peer/conn_manager.h"

static void describe(const tow_coll_op *coll, tow_pending *pending)
{
    const tow_op *op = &coll->op;
    int awaited = coll->plan ? tow_plan_awaits(coll->plan) : -1;
    *pending = (tow_pending){.kind = op->kind->name,
                             .tag = op->tag,
                             .mask = op->mask,
                             .size = op->size,
                             .age = tow_op_age(op)};
    if (awaited >= 0)
        tow_format(pending->peer, sizeof pending->peer, "rank %d", awaited);
}

static size_t list_pending(const tow_group *group, tow_pending *pending, size_t capacity)
{
    size_t count = 0;
    TOW_LIST_EACH (busy, &group->colls->busy) {
        TOW_LIST_EACH (entry, &TOW_CONTAINER_OF(busy, tow_tag_queue, link)->colls) {
            if (count < capacity)
                describe(TOW_CONTAINER_OF(entry, tow_coll_op, link), &pending[count]);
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

/* The first that has finished is the forming. */
static uint64_t count_collectives(const tow_group *group)
{
    return group->colls->finished ? group->colls->finished - 1 : 0;
}

void tow_groups_visit(tow_conn_manager *cm, void (*visit)(const tow_group_summary *, void *),
                      void *context)
{
    TOW_LIST_EACH (entry, &cm->acceptors) {
        const tow_group *group = tow_group_of_acceptor(TOW_CONTAINER_OF(entry, tow_acceptor, link));
        if (!group)
            continue;
        bool in_store = !group->size && !group->id;
        visit(&(tow_group_summary){.name = group->name,
                                   .rank = group->rank,
                                   .size = group->size,
                                   .awaited_joiner = in_store ? group->awaited_joiner : -1,
                                   .ranks_gone = group->gone,
                                   .collectives = count_collectives(group),
                                   .broken = group->error != TOW_OK},
              context);
    }
}

size_t tow_group_stats(tow_group *group, tow_counter *counters, size_t capacity)
{
    if (tow_engine_enter(group->engine) != TOW_OK)
        return 0;
    const tow_colls *colls = group->colls;
    const tow_counter all[] = {
        {"collectives", count_collectives(group)},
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
