/* Bad news: a job has failed, or a rank is lost. Each rank passes on what is new to it. The lines
 * that formed the group join all ranks, in a number of hops that grows with the logarithm. */
#include "collective/state.h"

#include <stdarg.h>
#include <stdio.h>

static void tell_fate(const tow_line *line)
{
    const tow_group *group = line->group;
    tow_line_say(line, &(tow_frame){.kind = TOW_FRAME_ALARM, .size = group->fate}, &group->notice,
                 sizeof group->notice);
}

static void tell_loss(const tow_line *line, int rank)
{
    const tow_fellow *member = &line->group->members[rank];
    tow_frame frame = {.kind = TOW_FRAME_LOST, .id = (uint64_t)rank, .size = member->silent};
    tow_line_say(line, &frame, member->why, member->why ? strlen(member->why) : 0);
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

uint64_t tow_notice_spares(const tow_notice *notice, uint64_t tag)
{
    for (size_t i = 0; i < TOW_SPARED_TRACKS; i++)
        if (notice->spared[i].tag == tag)
            return notice->spared[i].below;
    return 0;
}

static void heed(tow_group *group, tow_status status, const tow_notice *notice)
{
    bool fresh = !group->fate;
    if (fresh) {
        group->fate = status;
        group->notice = *notice;
    }
    for (size_t i = 0; i < TOW_SPARED_TRACKS; i++) {
        uint64_t *below = &group->notice.spared[i].below;
        uint64_t theirs = tow_notice_spares(notice, group->notice.spared[i].tag);
        fresh |= theirs < *below;
        *below = TOW_MIN(*below, theirs);
    }
    tow_group_note(group);
    if (fresh)
        TOW_LIST_EACH (entry, &group->lines)
            tell_fate(TOW_OWNER(entry, tow_line, link));
}

/* Lists tracks after the `count` that `notice` has, but not that of `tag`. The latest come first.
 */
static size_t spare_finished(tow_notice *notice, size_t count, const tow_list *tracks, uint64_t tag)
{
    for (tow_list *entry = tracks->prev; entry != tracks && count < TOW_SPARED_TRACKS;
         entry = entry->prev) {
        const tow_track *track = TOW_OWNER(entry, tow_track, link);
        if (track->keyed.key && track->keyed.key != tag)
            notice->spared[count++] = (tow_spared){track->keyed.key, tow_track_ended(track)};
    }
    return count;
}

void tow_alarm(tow_group *group, uint64_t tag, uint64_t number, tow_status status,
               const char *format, ...)
{
    tow_notice notice = {{{0, tag ? tow_track_ended(&group->first) : number}, {tag, number}}, ""};
    size_t count = spare_finished(&notice, tag ? 2 : 1, &group->busy, tag);
    spare_finished(&notice, count, &group->idle, tag);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(notice.cause, sizeof notice.cause, format, arguments);
    va_end(arguments);
    heed(group, status, &notice);
}

void tow_fellow_goes(tow_group *group, int rank, tow_presence presence, const char *why)
{
    tow_fellow *member = &group->members[rank];
    if (member->presence || group->closed)
        return;
    member->presence = presence;
    member->why = strdup(why);
    group->gone++;
    tow_group_note(group);
    tow_group_keep_ticking(group);
    if (presence == TOW_LOST)
        TOW_LIST_EACH (entry, &group->lines)
            tell_loss(TOW_OWNER(entry, tow_line, link), rank);
}

void tow_fellow_goes_with(tow_group *group, int rank, const tow_peer *peer)
{
    bool lost = peer->fate == TOW_PEER_LOST;
    group->members[rank].silent |= lost && peer->silence >= peer->roster->config->peer_timeout;
    tow_fellow_goes(group, rank, lost ? TOW_LOST : TOW_LEFT, peer->why);
}

bool tow_fellow_gone_from(tow_group *group, int rank, tow_lane lane)
{
    const tow_peer *peer = tow_line_peer(group, rank, lane);
    bool gone = peer && (peer->fate == TOW_PEER_LOST || peer->fate == TOW_PEER_CLOSED);
    if (gone)
        tow_fellow_goes_with(group, rank, peer);
    return gone;
}

tow_status tow_fellow_explain(const tow_group *group, int rank, char cause[TOW_CAUSE_MAX])
{
    const tow_fellow *member = &group->members[rank];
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

TOW_APART void tow_alarm_for_fellow(const tow_job *job, int rank)
{
    char cause[TOW_CAUSE_MAX];
    tow_status status = tow_fellow_explain(job->group, rank, cause);
    tow_job_alarm(job, status, "%s", cause);
}

void tow_alarm_on_frame(tow_line *line, const tow_frame *frame, const void *payload, size_t size)
{
    tow_notice notice;
    if (size != sizeof notice || frame->size <= TOW_INVALID || frame->size > TOW_UNSUPPORTED) {
        tow_peer_lose(line->peer, "it sent an alarm that makes no sense");
        return;
    }
    memcpy(&notice, payload, size);
    notice.cause[sizeof notice.cause - 1] = '\0';
    tow_scrub(notice.cause);
    heed(line->group, (tow_status)frame->size, &notice);
}

/* A rank that was frozen or cut off has lost all the others, so its word counts for nothing. */
void tow_alarm_on_loss(tow_line *line, const tow_frame *frame, const char *text, size_t size)
{
    tow_group *group = line->group;
    char cause[TOW_CAUSE_MAX] = "";
    memcpy(cause, text, TOW_MIN(size, sizeof cause - 1));
    tow_scrub(cause);
    bool us = group->size && frame->id == (uint64_t)group->rank;
    if (frame->id >= (uint64_t)(group->size ? group->size : group->capacity)) {
        tow_peer_lose(line->peer, "it sent news of a rank that there is not");
    } else if (!us && group->members[line->rank].presence != TOW_LOST) {
        group->members[frame->id].silent |= frame->size != 0;
        tow_fellow_goes(group, (int)frame->id, TOW_LOST, cause);
    }
}

void tow_group_fail(tow_group *group, tow_op *op)
{
    bool mendable = group->formed && !group->closed;
    group->reported |= mendable;
    tow_op_fail(op, group->fate, "the %s%s failed: %s%s", op->kind->name,
                group->formed ? "" : " of the group", group->notice.cause,
                mendable ? ". This group is broken; shrink() makes a new one" : "");
}
