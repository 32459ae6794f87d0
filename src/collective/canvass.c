/* What a split or a shrink does if its child fails to form: it asks each of the child's members,
 * on the parent's lines, whether that one has the child too. A child that forms needs no such
 * proof, since forming takes every member.
 *
 * Without it, a death could part the living. A rank that is handed a broken child lets go of the
 * parent and shrinks the child, while another, which never heard the outcome, shrinks the parent.
 *
 * In a shrink, a rank replies once it has a list of survivors, or has given up. Until then the
 * asker stays, and can give it the list. In a split, a rank replies whether it got everyone's
 * wishes. If one did not, the child can have formed nowhere, and the split fails on all. */
#include "collective/state.h"

static tow_founding *founding_at(tow_list *entry)
{
    return TOW_OWNER(entry, tow_founding, link);
}

static bool awaited(const tow_founding *founding, int rank)
{
    const tow_fellow *member = &founding->child->members[rank];
    return rank != founding->child->rank && !member->replied &&
           !founding->parent->members[member->origin].presence;
}

/* Returns whether any reply is still due. */
static bool ask(tow_founding *founding, bool again)
{
    tow_group *group = founding->parent;
    tow_frame frame = {TOW_FRAME_CANVASS, !founding->wishes, founding->number, founding->tag, 0};
    bool due = false;
    for (int rank = 0; rank < founding->child->size; rank++) {
        tow_fellow *member = &founding->child->members[rank];
        if (!awaited(founding, rank))
            continue;
        due = true;
        tow_line_call(group, member->origin, TOW_JOB_LANE);
        if ((again || !member->asked) && tow_line_peer(group, member->origin, TOW_JOB_LANE)) {
            tow_line_say(group->members[member->origin].lines[TOW_JOB_LANE], &frame, NULL, 0);
            member->asked = true;
        }
    }
    return due;
}

void tow_canvass_begin(tow_founding *founding)
{
    tow_group *group = founding->parent;
    if (group->closed) {
        tow_founding_hand_out(founding);
        return;
    }
    tow_list_append(&group->canvasses, &founding->link);
    tow_group_keep_ticking(group);
    tow_group_note(group);
}

void tow_canvass_review(tow_group *group, bool ticked)
{
    for (tow_list *entry = group->canvasses.next; entry != &group->canvasses; entry = entry->next) {
        tow_founding *founding = founding_at(entry);
        if (!founding->missed && !group->closed && ask(founding, ticked))
            continue;
        tow_list_remove(entry);
        if (founding->missed)
            tow_founding_fail(founding);
        else
            tow_founding_hand_out(founding);
        entry = &group->canvasses; /* Its watchers may have stopped others. */
    }
}

void tow_canvass_stop(tow_founding *founding)
{
    tow_op *op = &founding->op;
    int rank = 0;
    while (rank < founding->child->size - 1 && !awaited(founding, rank))
        rank++;
    tow_list_remove(&founding->link);
    if (op->stopping == TOW_CANCELLED)
        tow_op_stopped(op);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the %s did not end within %g s: it waits for rank %d. Check that every rank "
                    "does its part, or allow more time",
                    op->kind->name, tow_to_seconds(op->timeout),
                    founding->child->members[rank].origin);
}

/* A rank that cannot tell yet is silent, and is asked again. */
void tow_canvass_on_question(const tow_line *line, const tow_frame *frame)
{
    tow_group *group = line->group;
    const tow_track *track = tow_track_find(group, frame->tag);
    bool shrinks = frame->channel;
    bool missed = !shrinks && track && frame->id >= track->failed;
    bool knows = shrinks ? group->listed || !group->shrink
                         : missed || (track && frame->id < tow_track_ended(track));
    if (knows)
        tow_line_say(line, &(tow_frame){TOW_FRAME_REPLY, shrinks, frame->id, frame->tag, missed},
                     NULL, 0);
}

void tow_canvass_on_reply(const tow_line *line, const tow_frame *frame)
{
    tow_group *group = line->group;
    TOW_LIST_EACH (entry, &group->canvasses) {
        tow_founding *founding = founding_at(entry);
        if (frame->channel != !founding->wishes || frame->tag != founding->tag ||
            frame->id != founding->number)
            continue;
        /* The alarm that made it miss came before. */
        founding->missed |= frame->size && group->fate;
        for (int rank = 0; rank < founding->child->size; rank++) {
            tow_fellow *member = &founding->child->members[rank];
            member->replied |= member->origin == line->rank;
        }
    }
    tow_group_note(group);
}
