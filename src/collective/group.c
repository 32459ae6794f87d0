/* A group's life, and its poller. */
#include "collective/stage.h"

typedef struct closer {
    tow_listed_op listed;
    tow_group *group;
} closer;

static bool lacks_messages(const tow_line *line)
{
    const tow_peer *peer = line->peer;
    return peer && !line->excused && peer->verdict != TOW_CLOSED &&
           (peer->loss.unacknowledged || peer->loss.interrupted);
}

static void end_closer(tow_group *group, tow_op *op)
{
    const tow_line *lacking = NULL;
    TOW_LIST_EACH (entry, &group->lines) {
        const tow_line *line = TOW_OWNER(entry, tow_line, link);
        if (!lacks_messages(line))
            continue;
        lacking = line;
        tow_loss_tell(line->peer, op);
    }
    if (!lacking)
        tow_op_finish(op, TOW_OK);
    else if (lacking->peer->verdict == TOW_TIMEOUT)
        tow_op_fail(
            op, TOW_TIMEOUT,
            "the group is closed, but rank %d may lack the last messages: nothing moved for "
            "peer_timeout. If such pauses are normal, raise that",
            lacking->rank);
    else
        tow_op_fail(op, TOW_PEER_LOST,
                    "the group is closed, but rank %d is lost, and may lack the last messages: %s",
                    lacking->rank, lacking->peer->why);
}

static void end_closers(tow_group *group)
{
    if (!tow_list_empty(&group->busy) || !tow_list_empty(&group->mail))
        return;
    TOW_LIST_EACH (entry, &group->lines) {
        const tow_line *line = TOW_OWNER(entry, tow_line, link);
        if (line->peer && line->peer->state != TOW_PEER_GONE)
            return;
    }
    tow_stage_close(group);
    tow_plan_free(group->spare);
    group->spare = NULL;
    for (tow_op *op; (op = tow_listed_pop(&group->closers));)
        end_closer(group, op);
}

unsigned tow_group_advance(tow_group *group)
{
    unsigned found = TOW_IDLE;
    group->stirred = false;
    if (group->news) {
        group->news = false;
        tow_lines_review(group, false);
        tow_mail_review(group);
        tow_shrink_review(group);
        tow_canvass_review(group, false);
    }
    TOW_LIST_EACH (entry, &group->busy)
        found |= tow_track_advance(group, TOW_OWNER(entry, tow_track, link));
    if (group->closed)
        end_closers(group);
    return found;
}

static unsigned poll_group(tow_poller *poller)
{
    tow_group *group = TOW_OWNER(poller, tow_group, poller);
    tow_stage *stage = group->stage;
    bool waiting = stage && stage->waiting;
    /* The other rank of a large message is likely to be copying, for longer than a usual spin. */
    if (!group->stirred && !(waiting && tow_stage_arrived(stage)))
        return (waiting ? stage->outlook : TOW_IDLE) | (group->bulky ? TOW_EXPECTING : TOW_IDLE);
    poller->used = true;
    return tow_group_advance(group);
}

static bool cool(tow_poller *poller)
{
    tow_group *group = TOW_OWNER(poller, tow_group, poller);
    return !group->stirred && (!group->stage || tow_stage_doze(group->stage));
}

static void warm(tow_poller *poller)
{
    tow_group *group = TOW_OWNER(poller, tow_group, poller);
    if (group->stage)
        tow_stage_rise(group->stage);
}

tow_group *tow_group_new(tow_mailbox *mailbox, uint64_t id, uint64_t nonce, int capacity,
                         uint64_t timeout)
{
    tow_group *group = calloc(1, sizeof *group + ((size_t)capacity + 7) / 8);
    tow_fellow *members = calloc((size_t)capacity, sizeof *members);
    if (!group || !members || !tow_probes_register(group, &mailbox->roster)) {
        free(members);
        free(group);
        return NULL;
    }
    group->engine = mailbox->roster.engine;
    group->mailbox = mailbox;
    group->references = 1;
    group->id = group->lineage = id;
    group->nonce = nonce;
    group->timeout = timeout;
    group->kernels = tow_kernels_best();
    group->poller = (tow_poller){.poll = poll_group, .cool = cool, .warm = warm};
    group->party = (tow_party){.poller = &group->poller, .name = "the group"};
    group->capacity = capacity;
    group->members = members;
    group->coordinator = -1;
    tow_list *lists[] = {&group->busy,     &group->idle,    &group->lines,    &group->mail,
                         &group->unposted, &group->closers, &group->foundings};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    tow_index_init(&group->tracks);
    tow_track_init(group, &group->first, 0);
    tow_commons_init(&group->commons);
    tow_engine_retain(group->engine);
    tow_lines_open(group);
    return group;
}

tow_op *tow_group_seat(tow_group *group, tow_book *book, int rank, int size, uint64_t timeout)
{
    static const tow_signature forming = {TOW_FORMING, TOW_UINT8, TOW_MINIMUM, .root = 0};
    const tow_card *ours = group->members[rank].card;
    group->book = book;
    book->references++;
    group->rank = rank;
    group->size = size;
    for (int other = 0; other < size; other++)
        group->party.same_process |= other != rank &&
                                     group->members[other].card->host == ours->host &&
                                     group->members[other].card->process == ours->process;
    tow_job *job = tow_job_begin(group, 0, &forming, &(tow_op_settings){.timeout = timeout});
    if (!job)
        return NULL;
    job->data = job->out = (tow_shares){(char *)&group->staged, 1, NULL, 1, size};
    tow_group_stir(group);
    /* Nothing may be left to drive a node that has closed. */
    if (group->closed)
        tow_group_advance(group);
    return &job->op;
}

/* Nothing here waits for the poller, which a node that closes may never run again. */
void tow_group_leave(tow_group *group, bool abort)
{
    group->closed = group->news = true;
    group->fate = TOW_CLOSED;
    group->notice = (tow_notice){
        .cause = "the group or its node was closed on this rank. Wait for ops before closing"};
    tow_timer_stop(group->engine, &group->tick);
    tow_list_remove(&group->link);
    tow_probes_drop(group, true);
    tow_lines_close(group, abort);
    tow_group_advance(group);
}

static void free_group(tow_task *task)
{
    tow_group *group = TOW_OWNER(task, tow_group, last_step);
    tow_engine *engine = group->engine;
    tow_engine_lock(engine);
    tow_group_leave(group, false);
    tow_lines_free(group);
    tow_stage_close(group);
    tow_poller_remove(&group->poller);
    if (group->book && !--group->book->references) {
        free(group->book->bytes);
        free(group->book);
    }
    tow_engine_release(engine);
    tow_engine_unlock(engine);
    tow_list_remove(&group->first.link);
    TOW_LIST_EACH (entry, &group->idle)
        free(TOW_OWNER(entry, tow_track, link));
    tow_index_free(&group->tracks);
    tow_plan_free(group->spare);
    for (int rank = 0; rank < group->capacity; rank++)
        free(group->members[rank].why);
    free(group->members);
    for (size_t i = 0; i < TOW_HISTORY; i++)
        free(group->history[i].label);
    free((void *)group->leaders.ranks);
    free((void *)group->column.ranks);
    free(group);
}

void tow_group_unref(tow_group *group)
{
    if (!--group->references)
        tow_engine_defer(group->engine, &group->last_step, free_group);
}

static void dispose(tow_op *op)
{
    tow_group_unref(((closer *)op)->group);
}

tow_status tow_group_close(tow_group *group, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {.name = "close", .stop = tow_listed_stop, .dispose = dispose};
    tow_op_settings settings;
    tow_status status = tow_op_enter(group->engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = tow_op_begin(group->engine, &kind, &settings);
    if (started) {
        ((closer *)started)->group = group;
        group->references++;
        tow_listed_add(&group->closers, started);
        tow_group_leave(group, settings.flags & TOW_ABORT);
    }
    return tow_op_leave(group->engine, started, op);
}

int tow_group_rank(const tow_group *group)
{
    return group->rank;
}

int tow_group_size(const tow_group *group)
{
    return group->size;
}

tow_group *tow_group_retain(tow_group *group)
{
    if (tow_engine_inherited(group->engine))
        return group;
    tow_engine_lock(group->engine);
    group->references++;
    tow_engine_unlock(group->engine);
    return group;
}

void tow_group_release(tow_group *group)
{
    if (!group || tow_engine_inherited(group->engine))
        return;
    tow_engine *engine = group->engine;
    tow_engine_lock(engine);
    tow_group_unref(group);
    tow_engine_unlock(engine);
}
