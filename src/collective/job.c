/* Jobs, and the tracks on which they wait for their turn. */
#include "collective/state.h"

static void stop(tow_op *op)
{
    const tow_job *job = (tow_job *)op;
    char blame[160];
    if (op->stopping == TOW_CANCELLED) {
        tow_job_alarm(job, TOW_CANCELLED, "rank %d cancelled its %s", job->group->rank,
                      op->kind->name);
        return;
    }
    tow_inquiry_blame(job, blame, sizeof blame);
    tow_job_alarm(job, TOW_TIMEOUT,
                  "the %s did not end within %g s on rank %d%s. Check that every rank does its "
                  "part, or allow more time",
                  op->kind->name, tow_to_seconds(op->timeout), job->group->rank, blame);
}

static void dispose(tow_op *op)
{
    tow_job *job = (tow_job *)op;
    if (job->starts)
        free(job->starts);
    if (job->label)
        free(job->label);
    if (job->mirror)
        tow_mirror_free(job->mirror);
    tow_group_unref(job->group);
}

#define KIND(text) {.name = (text), .stop = stop, .dispose = dispose}
static const tow_op_kind kinds[TOW_JOB_KINDS] = {
    KIND("allreduce"), KIND("reduce"), KIND("reduce_scatter"), KIND("broadcast"),
    KIND("allgather"), KIND("gather"), KIND("scatter"),        KIND("all_to_all"),
    KIND("barrier"),   KIND("split"),  KIND("forming")};

const char *tow_job_kind_name(unsigned kind)
{
    return kind < TOW_JOB_KINDS ? kinds[kind].name : "?";
}

void tow_track_init(tow_group *group, tow_track *track, uint64_t tag)
{
    track->started = 0;
    track->failed = UINT64_MAX;
    tow_list_init(&track->jobs);
    tow_list_append(&group->idle, &track->link);
    tow_index_add(&group->tracks, &track->keyed, group, tag, 0);
}

tow_track *tow_track_find(tow_group *group, uint64_t tag)
{
    if (!tag)
        return &group->first;
    tow_keyed *found = tow_index_find(&group->tracks, group, tag);
    return found ? TOW_OWNER(found, tow_track, keyed) : NULL;
}

static tow_track *find_or_make(tow_group *group, uint64_t tag)
{
    tow_track *track = tow_track_find(group, tag);
    if (track)
        return track;
    track = malloc(sizeof *track);
    if (track)
        tow_track_init(group, track, tag);
    return track;
}

tow_job *tow_job_begin(tow_group *group, uint64_t tag, const tow_signature *signature,
                       const tow_op_settings *settings)
{
    tow_track *track = tag ? find_or_make(group, tag) : &group->first;
    tow_job *job =
        track ? (tow_job *)tow_op_begin(group->engine, &kinds[signature->kind], settings) : NULL;
    if (!job)
        return NULL;
    job->op.party = &group->party;
    job->op.tag = tag;
    job->op.mask = TOW_EXACT_TAG;
    job->group = group;
    job->track = track;
    job->plan = NULL;
    job->number = track->started++;
    job->signature = *signature;
    job->label = NULL;
    job->starts = NULL;
    job->mirror = NULL;
    group->references++;
    if (tow_list_empty(&track->jobs))
        tow_list_move(&group->busy, &track->link);
    tow_list_append(&track->jobs, &job->link);
    tow_poller_warm(group->engine, &group->poller);
    tow_group_keep_ticking(group);
    return job;
}

/* Returns the op, for the caller to end. */
static tow_op *retire(tow_job *job)
{
    tow_track *track = job->track;
    if (job->plan)
        tow_plan_retire(job->plan);
    tow_list_remove(&job->link);
    if (tow_list_empty(&track->jobs))
        tow_list_move(&job->group->idle, &track->link);
    else
        job->group->stirred = true;
    return &job->op;
}

static bool doomed(const tow_job *job)
{
    const tow_group *group = job->group;
    return group->fate && job->number >= tow_notice_spares(&group->notice, tow_job_tag(job));
}

TOW_APART static unsigned abandon(tow_group *group, tow_track *track)
{
    unsigned found = TOW_IDLE;
    TOW_LIST_EACH (entry, &track->jobs) {
        tow_job *job = TOW_OWNER(entry, tow_job, link);
        if (!doomed(job))
            continue;
        if (job->plan)
            tow_plan_halt(job->plan);
        if (job->plan && job->plan->pending)
            continue;
        track->failed = TOW_MIN(track->failed, job->number);
        if (job->op.stopping && job->op.stopping != group->fate)
            tow_op_stopped(retire(job));
        else
            tow_group_fail(group, retire(job));
        found = TOW_WORKED;
    }
    return found;
}

static void remember(tow_job *job)
{
    tow_memento *oldest = &job->group->history[job->group->finished++ % TOW_HISTORY];
    if (oldest->label)
        free(oldest->label);
    *oldest = (tow_memento){tow_job_tag(job), job->number, job->signature, job->label};
    job->label = NULL;
}

static unsigned run(tow_job *job)
{
    tow_group *group = job->group;
    unsigned found = TOW_IDLE;
    if (!job->plan) {
        if (job->mirror && !tow_mirror_copy(job, false, &found))
            return found;
        job->plan = tow_plan_new(job);
        if (job->plan)
            tow_choose(job->plan, job);
        if (!job->plan || job->plan->starved) {
            tow_job_alarm(job, TOW_NO_MEMORY, "rank %d ran out of memory", group->rank);
            return TOW_WORKED;
        }
    }
    found = tow_plan_advance(job->plan);
    if (!tow_plan_done(job->plan) || (job->mirror && !tow_mirror_copy(job, true, &found)))
        return found;
    remember(job);
    tow_op_finish(retire(job), TOW_OK);
    return TOW_WORKED;
}

unsigned tow_track_advance(tow_group *group, tow_track *track)
{
    tow_job *front = tow_track_front(track);
    unsigned found = doomed(front) ? TOW_IDLE : run(front);
    return group->fate ? found | abandon(group, track) : found;
}
