/* Agreeing on who has survived, with no help from the store.
 *
 * The coordinator is the lowest rank that has not gone. Every other rank reports to it: that it
 * joins, or the list of survivors, if an earlier coordinator gave it one before going. The
 * coordinator takes such a list over. Otherwise it waits until each rank has reported or gone,
 * calling them all to find out, counts the absentees (quorum.c), and makes the list. A rank takes
 * no list from one that it knows to have gone, since it may have reported to the next already.
 *
 * When a connection breaks between two living ranks, they disagree on who has gone. So whoever has
 * the list gives it to all that report, and to those that it takes for gone, who may be waiting for
 * its report. There can even be two lists. Calls to the new group therefore bear a hash of the
 * list, and only ranks that share it meet. */
#include "collective/state.h"

static size_t list_size(const tow_group *group)
{
    return ((size_t)group->size + 7) / 8;
}

static bool survives(const tow_group *group, int rank)
{
    return group->survivors[rank / 8] >> rank % 8 & 1;
}

static int count_survivors(const tow_group *group)
{
    int count = 0;
    for (int rank = 0; rank < group->size; rank++)
        count += survives(group, rank);
    return count;
}

static int find_coordinator(const tow_group *group)
{
    int rank = 0;
    while (rank < group->rank && group->members[rank].state)
        rank++;
    return rank;
}

/* Returns false if the connection is not open yet. */
static bool report(tow_group *group, int rank)
{
    tow_frame frame = {.kind = group->listed ? TOW_FRAME_SURVIVORS : TOW_FRAME_JOIN,
                       .id = group->left_out.count,
                       .tag = group->left_out.lower_ranks};
    tow_conn_open(group, rank, TOW_COLL_TRAFFIC);
    if (!tow_conn_peer(group, rank, TOW_COLL_TRAFFIC))
        return false;
    tow_conn_say(group->members[rank].conns[TOW_COLL_TRAFFIC], &frame, group->survivors,
                 group->listed ? list_size(group) : 0);
    return true;
}

static bool awaited(const tow_group *group, int rank)
{
    return rank != group->rank && !group->members[rank].joined && !group->members[rank].state;
}

static void decide(tow_group *group)
{
    bool complete = true;
    for (int rank = 0; rank < group->size; rank++) {
        if (awaited(group, rank)) {
            tow_conn_open(group, rank, TOW_COLL_TRAFFIC);
            complete = false;
        }
    }
    group->listed = complete && tow_quorum_count(group, group->shrink->needs_quorum);
    for (int rank = 0; group->listed && rank < group->size; rank++)
        if (rank == group->rank || !group->members[rank].state)
            group->survivors[rank / 8] |= (uint8_t)(1 << rank % 8);
}

static void answer(tow_group *group)
{
    for (int rank = 0; rank < group->size; rank++) {
        tow_group_member *member = &group->members[rank];
        if ((member->joined || member->state) && !member->answered)
            member->answered = report(group, rank);
    }
}

static uint32_t hash_list(const tow_group *group)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < list_size(group); i++)
        hash = tow_mix(hash, group->survivors[i]);
    return (uint32_t)hash | 1;
}

/* The child answers probes for this rank from now on. */
static void join_lineage(tow_group *child, const tow_group *parent)
{
    child->lineage = parent->lineage;
    child->generation = parent->generation + 1;
    child->formed_generation = parent->formed_generation;
}

/* Others may be forming the child, and must not wait for as long as the op is kept. */
static void refuse(const tow_group *group, tow_group_create_op *create_op)
{
    tow_group_leave(create_op->child, false);
    if (survives(group, group->rank))
        tow_quorum_fail(group, count_survivors(group), &create_op->op);
    else
        tow_op_fail(&create_op->op, TOW_PEER_LOST,
                    "the shrink failed: the others have taken rank %d for lost, and go on without "
                    "it. If it had only paused, raise peer_timeout",
                    group->rank);
}

static void complete(tow_group *group, tow_group_create_op *create_op)
{
    int own = 0, size = 0;
    if (!survives(group, group->rank) ||
        (create_op->needs_quorum && !tow_has_quorum(&group->left_out, count_survivors(group)))) {
        refuse(group, create_op);
        return;
    }
    uint32_t epoch = hash_list(group), expected = create_op->child->epoch;
    if (expected && expected != epoch && !tow_create_op_start_over(create_op))
        return;
    tow_group *child = create_op->child;
    join_lineage(child, group);
    child->epoch = epoch;
    child->absentees = group->left_out;
    for (int rank = 0; rank < group->size; rank++) {
        own = rank == group->rank ? size : own;
        if (survives(group, rank))
            tow_create_op_enrol(create_op, size++, rank);
    }
    tow_create_op_set_ranks(create_op, own, size);
}

void tow_shrink_progress(tow_group *group)
{
    tow_group_create_op *create_op = group->shrink;
    if (group->closed && create_op) {
        group->shrink = NULL;
        tow_group_fail(group, &create_op->op);
    }
    if (group->closed || !(create_op || (group->shrunk && group->listed)))
        return;
    int coordinator = find_coordinator(group);
    if (coordinator == group->rank && !group->listed)
        decide(group);
    if (coordinator != group->rank && coordinator != group->coordinator &&
        report(group, coordinator))
        group->coordinator = coordinator;
    if (group->listed)
        answer(group);
    if (create_op && group->listed) {
        group->shrink = NULL;
        tow_probes_drop(group, true);
        complete(group, create_op);
    }
}

void tow_shrink_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload, size_t size)
{
    tow_group *group = conn->group;
    tow_group_member *member = &group->members[conn->rank];
    bool lists = frame->kind == TOW_FRAME_SURVIVORS;
    if (lists && (!group->size || size != list_size(group))) {
        tow_peer_lose(conn->once.peer, "it sent a malformed list of ranks");
        return;
    }
    member->joined = true;
    member->answered = lists;
    if (lists && !group->listed && !member->state) {
        memcpy(group->survivors, payload, size);
        group->left_out = (tow_absentees){(uint32_t)frame->id, (uint32_t)frame->tag};
        group->listed = true;
    }
    tow_group_note(group);
}

void tow_shrink_stop(tow_group_create_op *create_op)
{
    tow_group *group = create_op->parent;
    tow_op *op = &create_op->op;
    int rank = find_coordinator(group);
    bool ours = rank == group->rank;
    group->shrink = NULL;
    while (ours && rank < group->size - 1 && !awaited(group, rank) &&
           (!group->members[rank].probing || group->members[rank].vote))
        rank++;
    bool probing = ours && group->members[rank].probing;
    tow_probes_drop(group, true);
    if (op->stopping == TOW_CANCELLED)
        tow_op_stopped(op);
    else if (probing)
        tow_op_fail(op, TOW_TIMEOUT,
                    "the shrink did not end within %g s: its quorum depends on whether rank %d has "
                    "exited. Allow more time than peer_timeout",
                    tow_to_seconds(op->timeout), rank);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the shrink did not end within %g s: it waits for rank %d%s. Every rank that "
                    "is alive must call shrink(), or close the group",
                    tow_to_seconds(op->timeout), rank, ours ? "" : ", which waits for all");
}

tow_status tow_group_shrink(tow_group *group, const tow_collective_options *options, tow_op **op)
{
    tow_collective_options asked;
    tow_op_settings settings;
    tow_status status = tow_group_enter(group, options, &asked, &settings);
    if (status != TOW_OK)
        return status;
    if (group->shrunk) {
        tow_engine_unlock(group->engine);
        return tow_fail(TOW_INVALID, "shrink() has been called on this group already: use the "
                                     "group that it gave, or form a new one if it failed");
    }
    tow_group_create_op *create_op = tow_create_op_begin(group, false, 0, &settings);
    if (create_op) {
        /* Also after another revoke, which may have spared collectives that this rank now never
         * starts. */
        tow_revoke(group, 0, group->first.started, group->gone ? TOW_PEER_LOST : TOW_CANCELLED,
                   "rank %d has called shrink()", group->rank);
        create_op->needs_quorum = !asked.no_quorum;
        join_lineage(create_op->child, group);
        group->shrink = create_op;
        group->shrunk = group->reported = true;
        tow_group_keep_ticking(group);
        tow_group_note(group);
        tow_group_advance(group);
    }
    return tow_op_leave(group->engine, create_op ? &create_op->op : NULL, op);
}
