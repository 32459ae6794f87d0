/* What a split or a shrink does if its child fails to form: the child's members agree, on the
 * parent's lines, whether all of them that live have it. A child that forms needs no such proof,
 * since forming takes every member.
 *
 * Without it, a death could part the living. A rank that is handed a broken child lets go of the
 * parent and shrinks the child, while another, which never heard the outcome, shrinks the parent.
 *
 * The leader is the member of lowest rank in the parent that has not gone. It asks all the others,
 * and they ask it for the verdict. A rank that cannot tell yet is silent, and is asked again.
 * In a shrink, a rank can tell once it has a list of survivors, or has given up: until then the
 * others stay, and can give it the list. In a split, it tells whether it missed the wishes. If one
 * did, the child can have formed nowhere, and the split fails on all.
 *
 * A rank hears only its own leader, and answers no other that it takes for living. So a new leader
 * learns of every failure that an earlier one gave out, and of no miss that one overlooked. */
#include "collective/state.h"

static tow_founding *founding_at(tow_list *entry)
{
    return TOW_OWNER(entry, tow_founding, link);
}

static tow_frame frame_for(const tow_founding *founding, uint32_t kind)
{
    return (tow_frame){kind, !founding->wishes, founding->number, founding->tag, founding->missed};
}

static tow_founding *find_founding(tow_group *group, const tow_frame *frame)
{
    TOW_LIST_EACH (entry, &group->foundings) {
        tow_frame ours = frame_for(founding_at(entry), frame->kind);
        if (frame->channel == ours.channel && frame->tag == ours.tag && frame->id == ours.id)
            return founding_at(entry);
    }
    return NULL;
}

static int find_leader(const tow_founding *founding)
{
    int leader = founding->parent->rank;
    for (int rank = 0; rank < founding->child->size; rank++) {
        int origin = founding->child->members[rank].origin;
        if (origin < leader && !founding->parent->members[origin].presence)
            leader = origin;
    }
    return leader;
}

static bool awaited(const tow_founding *founding, int leader, const tow_fellow *member)
{
    const tow_group *group = founding->parent;
    if (member->origin == group->rank || member->replied || group->members[member->origin].presence)
        return false;
    return leader == group->rank || leader == member->origin;
}

/* Returns false if the line is not open yet. */
static bool say(const tow_founding *founding, const tow_fellow *member, uint32_t kind)
{
    const tow_line *line = founding->parent->members[member->origin].lines[TOW_JOB_LANE];
    tow_frame frame = frame_for(founding, kind);
    if (line)
        tow_line_say(line, &frame, NULL, 0);
    return line && line->peer;
}

/* Returns whether there is a verdict. */
static bool ask(tow_founding *founding, bool again)
{
    tow_group *child = founding->child;
    int leader = find_leader(founding);
    bool due = false;
    for (int rank = 0; !founding->settled && rank < child->size; rank++) {
        tow_fellow *member = &child->members[rank];
        if (!awaited(founding, leader, member))
            continue;
        due = true;
        tow_line_call(founding->parent, member->origin, TOW_JOB_LANE);
        if (again || !member->asked)
            member->asked = say(founding, member, TOW_FRAME_CANVASS);
    }
    for (int rank = 0; !due && leader == founding->parent->rank && rank < child->size; rank++)
        say(founding, &child->members[rank], TOW_FRAME_REPLY);
    return !due;
}

static void conclude(tow_founding *founding)
{
    tow_list_remove(&founding->link);
    if (founding->missed) {
        tow_track *track = tow_track_find(founding->parent, founding->tag);
        track->failed = TOW_MIN(track->failed, founding->number);
    } else if (!founding->parent->closed) {
        tow_founding_hand_out(founding);
        return;
    }
    tow_group_leave(founding->child, false);
    tow_group_fail(founding->parent, &founding->op);
}

void tow_canvass_begin(tow_founding *founding)
{
    founding->canvassing = true;
    tow_group_keep_ticking(founding->parent);
    if (founding->parent->closed)
        conclude(founding);
    else
        tow_group_note(founding->parent);
}

bool tow_canvass_review(tow_group *group, bool ticked)
{
    bool waiting = false;
    for (tow_list *entry = group->foundings.next; entry != &group->foundings; entry = entry->next) {
        tow_founding *founding = founding_at(entry);
        if (founding->canvassing && (group->closed || ask(founding, ticked))) {
            conclude(founding);
            entry = &group->foundings; /* Its watchers may have stopped others. */
        } else {
            waiting |= founding->canvassing;
        }
    }
    return waiting;
}

void tow_canvass_stop(tow_founding *founding)
{
    tow_op *op = &founding->op;
    const tow_fellow *members = founding->child->members;
    int leader = find_leader(founding), rank = 0;
    while (rank < founding->child->size - 1 && !awaited(founding, leader, &members[rank]))
        rank++;
    tow_list_remove(&founding->link);
    tow_group_leave(founding->child, false);
    if (op->stopping == TOW_CANCELLED)
        tow_op_stopped(op);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the %s did not end within %g s: it waits for rank %d. Check that every rank "
                    "does its part, or allow more time",
                    op->kind->name, tow_to_seconds(op->timeout), members[rank].origin);
}

void tow_canvass_on_question(const tow_line *line, const tow_frame *frame)
{
    tow_group *group = line->group;
    const tow_founding *founding = find_founding(group, frame);
    const tow_track *track = tow_track_find(group, frame->tag);
    tow_frame reply = {TOW_FRAME_REPLY, frame->channel, frame->id, frame->tag, false};
    bool knows;
    if (founding) {
        /* One that we could not reach would otherwise wait for us, and others for it. */
        knows = founding->canvassing && !founding->settled &&
                (find_leader(founding) == line->rank || group->members[line->rank].presence);
    } else if (frame->channel) {
        knows = !group->shrink;
    } else {
        reply.size = track && frame->id >= track->failed;
        knows = reply.size || (track && frame->id < tow_track_ended(track));
    }
    if (knows)
        tow_line_say(line, &reply, NULL, 0);
}

void tow_canvass_on_reply(const tow_line *line, const tow_frame *frame)
{
    tow_group *group = line->group;
    tow_founding *founding = find_founding(group, frame);
    if (!founding || !founding->canvassing || founding->settled)
        return;
    int leader = find_leader(founding);
    for (int rank = 0; rank < founding->child->size; rank++) {
        tow_fellow *member = &founding->child->members[rank];
        if (member->origin != line->rank || !awaited(founding, leader, member))
            continue;
        member->replied = true;
        /* The alarm that made it miss came before. */
        founding->missed = frame->size && founding->wishes && group->fate;
        founding->settled = founding->missed || leader == line->rank;
    }
    tow_group_note(group);
}
