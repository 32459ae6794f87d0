/* The ranks of the old group agree on who has survived (agree.h), with no help from the store. The
 * leader lists the ranks that have joined, and counts the absentees (quorum.h).
 *
 * The agreement lasts as long as the old group: other ranks may start it before this one does, and
 * may need the decision after this one's op has ended.
 *
 * When a connection breaks between living ranks, there can be two decisions. The new group's epoch
 * is therefore a hash of the survivors, and only ranks with the same epoch connect. */
#include "collective/shrink.h"

#include "collective/agree.h"
#include "collective/coll_op.h"
#include "collective/conn.h"
#include "collective/create.h"
#include "collective/probe.h"
#include "collective/quorum.h"
#include "collective/revoke.h"

typedef struct decision {
    tow_absentees absentees;
    uint8_t survivors[]; /* A bit for each rank. */
} decision;

static size_t bitmap_size(const tow_group *group)
{
    return ((size_t)group->size + 7) / 8;
}

static bool survives(const decision *agreed, int rank)
{
    return agreed->survivors[rank / 8] >> rank % 8 & 1;
}

static bool decide(void *owner, void *bytes)
{
    const tow_group *group = owner;
    decision *made = bytes;
    if (!tow_quorum_count(group->shrink->quorum, &made->absentees))
        return false;
    for (int rank = 0; rank < group->size; rank++)
        if (tow_agreement_present(group->shrink->agreement, rank))
            made->survivors[rank / 8] |= (uint8_t)(1 << rank % 8);
    return true;
}

static uint32_t epoch_of(const tow_group *group, const decision *agreed)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < bitmap_size(group); i++)
        hash = tow_mix(hash, agreed->survivors[i]);
    return (uint32_t)hash | 1;
}

static void form_child(tow_create_op *create_op, const decision *agreed)
{
    const tow_group *group = create_op->parent;
    uint32_t epoch = epoch_of(group, agreed), expected = create_op->child->conns->epoch;
    /* A rank that had its decision sooner may have connected to the child already, and given it an
     * epoch. If that was another decision's, the child is replaced by a fresh one. */
    if (expected && expected != epoch && !tow_create_op_start_over(create_op))
        return;
    tow_group *child = create_op->child;
    tow_lineage_inherit(child->lineage, group->lineage);
    child->lineage->absentees = agreed->absentees;
    child->conns->epoch = epoch;
    int own = 0, size = 0;
    for (int rank = 0; rank < group->size; rank++) {
        own = rank == group->rank ? size : own;
        if (survives(agreed, rank))
            tow_create_op_enrol(create_op, size++, rank);
    }
    tow_create_op_set_ranks(create_op, own, size);
}

/* Returns the op, which no longer waits for the decision. */
static tow_create_op *take_op(tow_shrink *shrink)
{
    tow_create_op *create_op = shrink->op;
    tow_quorum_free(shrink->quorum);
    shrink->op = NULL;
    shrink->quorum = NULL;
    return create_op;
}

static void on_decided(void *owner, const void *bytes)
{
    tow_group *group = owner;
    const decision *agreed = bytes;
    bool needs_quorum = group->shrink->quorum->needed;
    tow_create_op *create_op = take_op(group->shrink);
    group->shrink->decided = agreed != NULL;
    int survivors = 0;
    for (int rank = 0; agreed && rank < group->size; rank++)
        survivors += survives(agreed, rank);
    bool included = agreed && survives(agreed, group->rank);
    if (included && (!needs_quorum || tow_has_quorum(&agreed->absentees, survivors))) {
        form_child(create_op, agreed);
        return;
    }
    tow_op *op = tow_create_op_abandon(create_op);
    if (!agreed)
        tow_group_fail(group, op);
    else if (included)
        tow_quorum_fail(group, &agreed->absentees, survivors, op);
    else
        tow_op_fail(op, TOW_PEER_LOST,
                    "the shrink failed: the others have taken rank %d for lost, and go on without "
                    "it. If it had only paused, raise peer_timeout",
                    group->rank);
}

bool tow_shrink_init(tow_group *group)
{
    static const tow_agreement_methods methods = {decide, on_decided};
    tow_agreement *agreement =
        tow_agreement_new(group, (tow_agreement_id){.kind = TOW_AGREE_SURVIVORS},
                          sizeof(decision) + bitmap_size(group), &methods, group);
    for (int rank = 0; agreement && rank < group->size; rank++)
        tow_agreement_include(agreement, rank);
    group->shrink->agreement = agreement;
    return agreement;
}

void tow_shrink_free(tow_group *group)
{
    tow_agreement_end(group->shrink->agreement);
    group->shrink->agreement = NULL;
}

int tow_shrink_awaits(const tow_group *group)
{
    int awaited = tow_agreement_awaits(group->shrink->agreement);
    return awaited >= 0 ? awaited : tow_quorum_awaits(group->shrink->quorum);
}

void tow_shrink_stop(tow_group *group)
{
    tow_shrink *shrink = group->shrink;
    bool leads = tow_agreement_leader(shrink->agreement) == group->rank;
    int awaited = tow_agreement_awaits(shrink->agreement),
        probed = tow_quorum_awaits(shrink->quorum);
    tow_op *op = tow_create_op_abandon(take_op(shrink));
    tow_shrink_free(group);
    if (op->stopping == TOW_TIMEOUT && awaited >= 0)
        tow_op_fail(op, TOW_TIMEOUT,
                    "the shrink did not end within %g s: it waits for rank %d%s. Every rank that "
                    "is alive must call shrink(), or close the group",
                    tow_to_seconds(op->timeout), awaited, leads ? "" : ", which waits for all");
    else if (op->stopping == TOW_TIMEOUT && probed >= 0)
        tow_op_fail(op, TOW_TIMEOUT,
                    "the shrink did not end within %g s: its quorum depends on whether rank %d has "
                    "exited. Allow more time than peer_timeout",
                    tow_to_seconds(op->timeout), probed);
    else
        tow_op_stopped(op);
}

static tow_op *begin(tow_group *group, bool needs_quorum, const tow_op_settings *settings)
{
    tow_shrink *shrink = group->shrink;
    tow_quorum *quorum = tow_quorum_new(group, shrink->agreement, needs_quorum);
    tow_create_op *create_op =
        quorum ? tow_create_op_begin(group, (tow_agreement_id){.kind = TOW_AGREE_SHRINK_CHILD},
                                     settings)
               : NULL;
    if (!create_op) {
        tow_quorum_free(quorum);
        return NULL;
    }
    /* An earlier revoke may have spared collectives that this rank now never starts. */
    tow_revoke(group, 0, group->colls->first.started, group->gone ? TOW_PEER_LOST : TOW_CANCELLED,
               "rank %d has called shrink()", group->rank);
    tow_lineage_inherit(create_op->child->lineage, group->lineage);
    group->lineage->shrunk = group->revocation->reported = true;
    shrink->op = create_op;
    shrink->quorum = quorum;
    tow_agreement_start(shrink->agreement);
    tow_group_advance(group);
    return &create_op->op;
}

tow_status tow_group_shrink(tow_group *group, const tow_collective_options *options, tow_op **op)
{
    tow_collective_options asked;
    tow_op_settings settings;
    tow_status status = tow_group_enter(group, options, &asked, &settings);
    if (status != TOW_OK)
        return status;
    if (group->lineage->shrunk) {
        tow_engine_unlock(group->engine);
        return tow_fail(TOW_INVALID, "shrink() has been called on this group already: use the "
                                     "group that it gave, or form a new one if it failed");
    }
    return tow_op_leave(group->engine, begin(group, !asked.no_quorum, &settings), op);
}
