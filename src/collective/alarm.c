/* Bad news: a job has failed, or a rank is lost. Each rank passes on what is new to it. The lines
 * that formed the group join all ranks, in a number of hops that grows with the logarithm. */
#include "collective/state.h"

#include <stdarg.h>
#include <stdio.h>

static void tell_fate(const tow_line *line)
{
    const tow_group *group = line->group;
    tow_frame frame = {TOW_FRAME_ALARM, 0, group->spared_below, group->spared_tag, group->fate};
    tow_line_say(line, &frame, group->cause, strlen(group->cause));
}

static void tell_loss(const tow_line *line, int rank)
{
    const char *why = line->group->members[rank].why;
    tow_line_say(line, &(tow_frame){.kind = TOW_FRAME_LOST, .id = (uint64_t)rank}, why,
                 why ? strlen(why) : 0);
}

void tow_alarm_brief(const tow_line *line)
{
    const tow_group *group = line->group;
    for (int rank = 0; group->gone && rank < group->capacity; rank++)
        if (group->members[rank].presence == TOW_LOST)
            tell_loss(line, rank);
    if (group->fate)
        tell_fate(line);
}

void tow_alarm(tow_group *group, uint64_t tag, uint64_t number, tow_status status,
               const char *format, ...)
{
    tow_group_note(group);
    if (!group->fate) {
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(group->cause, sizeof group->cause, format, arguments);
        va_end(arguments);
        group->fate = status;
        group->spared_tag = tag;
    } else if (tag != group->spared_tag && group->spared_below) {
        number = 0;
    } else if (number >= group->spared_below) {
        return;
    }
    group->spared_below = number;
    TOW_LIST_EACH (entry, &group->lines)
        tell_fate(TOW_OWNER(entry, tow_line, link));
}

void tow_member_goes(tow_group *group, int rank, tow_presence presence, const char *why)
{
    tow_member *member = &group->members[rank];
    if (member->presence || group->closed)
        return;
    member->presence = presence;
    member->why = strndup(why, TOW_CAUSE_MAX);
    group->gone++;
    tow_group_note(group);
    tow_group_keep_ticking(group);
    if (presence == TOW_LOST)
        TOW_LIST_EACH (entry, &group->lines)
            tell_loss(TOW_OWNER(entry, tow_line, link), rank);
}

tow_status tow_member_explain(const tow_group *group, int rank, char cause[TOW_CAUSE_MAX])
{
    const tow_member *member = &group->members[rank];
    const char *why = member->why ? member->why : "the reason was lost";
    if (member->presence == TOW_LEFT) {
        tow_format(cause, TOW_CAUSE_MAX, "rank %d has left the group", rank);
        return TOW_PEER_CLOSED;
    }
    if (member->presence == TOW_LOST)
        tow_format(cause, TOW_CAUSE_MAX, "rank %d is lost: %s", rank, why);
    else
        tow_format(cause, TOW_CAUSE_MAX, "rank %d has gone, or is out of reach of rank %d (%s)",
                   rank, group->rank, why);
    bool met = group->formed || group->id;
    return member->presence == TOW_LOST || met ? TOW_PEER_LOST : TOW_CONNECT_ERROR;
}

void tow_alarm_for_member(const tow_job *job, int rank)
{
    char cause[TOW_CAUSE_MAX];
    tow_status status = tow_member_explain(job->group, rank, cause);
    tow_job_alarm(job, status, "%s", cause);
}

void tow_alarm_on_frame(tow_line *line, const tow_frame *frame, const char *text, size_t size)
{
    tow_group *group = line->group;
    char cause[TOW_CAUSE_MAX] = "";
    memcpy(cause, text, TOW_MIN(size, sizeof cause - 1));
    tow_scrub(cause);
    int ranks = group->size ? group->size : group->capacity;
    if (frame->kind == TOW_FRAME_ALARM && frame->size > TOW_INVALID &&
        frame->size <= TOW_UNSUPPORTED)
        tow_alarm(group, frame->tag, frame->id, (tow_status)frame->size, "%s", cause);
    else if (frame->kind == TOW_FRAME_ALARM || frame->id >= (uint64_t)ranks)
        tow_peer_lose(line->peer, "it sent news that makes no sense");
    else if (!group->size || frame->id != (uint64_t)group->rank)
        tow_member_goes(group, (int)frame->id, TOW_LOST, cause);
}

void tow_group_fail(const tow_group *group, tow_op *op)
{
    bool mendable = group->formed && !group->closed;
    tow_op_fail(op, group->fate, "the %s%s failed: %s%s", op->kind->name,
                group->formed ? "" : " of the group", group->cause,
                mendable ? ". This group is broken; shrink() makes a new one" : "");
}
