/* Finding out why a collective has stalled. On every tick it asks the rank that it waits for, which
 * compares their signatures and answers with its own status. A rank that is itself stalled names
 * the rank that it blames, so the blame travels back along a chain of waits, one hop a tick. */
#include "collective/stall_check.h"

#include "collective/coll_op.h"
#include "collective/conn.h"
#include "collective/revoke.h"

/* A short stall is not worth a new connection. */
enum { STALLS_BEFORE_CONNECTING = 3, TEXT = 180 };

/* The status of a collective on a rank, as TOW_FRAME_STALL_STATUS gives it. */
enum {
    NO_ANSWER,
    NOT_STARTED,
    TOO_LATE, /* It had not started when another rank had gone. */
    RUNNING,
    FORGOTTEN, /* It ended so long ago that it has left the history. */
};

/* The payload of TOW_FRAME_STALL_QUERY: what the asking rank has called. */
typedef struct question {
    tow_signature signature;
    char label[TOW_LABEL_SHOWN + 1];
} question;

static question question_of(const tow_signature *signature, const char *label)
{
    question made = {*signature, ""};
    if (label)
        memcpy(made.label, label, strlen(label));
    return made;
}

static void ask(tow_coll_op *coll)
{
    tow_group *group = coll->group;
    tow_plan *plan = coll->plan;
    int rank = plan ? tow_plan_awaits(plan) : -1;
    if (rank < 0)
        return;
    if (plan->moves != plan->moves_at_tick) {
        plan->moves_at_tick = plan->moves;
        plan->stalls = plan->finished_answers = 0;
        plan->culprit = rank;
        plan->status = NO_ANSWER;
    }
    plan->stalls++;
    tow_frame frame = {.stall_query = {TOW_FRAME_STALL_QUERY, .number = coll->number,
                                       .tag = tow_coll_tag(coll),
                                       .ranks_gone = (uint64_t)group->gone}};
    question ours = question_of(&coll->signature, coll->label);
    if (tow_conn_peer(group, rank, TOW_COLL_TRAFFIC))
        tow_conn_say(group->members[rank].conns[TOW_COLL_TRAFFIC], &frame, &ours,
                     sizeof ours.signature + strlen(ours.label));
    else if (plan->stalls >= STALLS_BEFORE_CONNECTING)
        tow_conn_open(group, rank, TOW_COLL_TRAFFIC);
}

bool tow_stall_check_tick(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->colls->busy)
        ask(tow_tag_queue_front(TOW_CONTAINER_OF(entry, tow_tag_queue, link)));
    return !tow_list_empty(&group->colls->busy);
}

static void describe(const question *asked, char text[TEXT])
{
    static const char *const algorithms[] = {"", ", algorithm ring", ", algorithm doubling",
                                             ", algorithm halving"};
    const tow_signature *call = &asked->signature;
    unsigned kind = call->kind;
    char count[32] = "", how[32] = "", root[32] = "";
    if (kind >= TOW_BARRIER) {
        tow_format(text, TEXT, "%s(%s)", tow_coll_kind_name(kind), asked->label);
        return;
    }
    if (kind <= TOW_ALLGATHER)
        tow_format(count, sizeof count, "%llu x ", (unsigned long long)call->count);
    if (kind <= TOW_REDUCE_SCATTER)
        tow_format(how, sizeof how, ", op %s", tow_operator_name(call->how));
    if (kind == TOW_REDUCE || kind == TOW_BROADCAST || kind == TOW_GATHER || kind == TOW_SCATTER)
        tow_format(root, sizeof root, ", root %d", call->root);
    tow_format(text, TEXT, "%s(%s%s%s%s%s%s%s%s)", tow_coll_kind_name(kind), count,
               tow_type_name(call->type), call->label ? " as " : "", asked->label, how, root,
               algorithms[call->algorithm % TOW_COUNT(algorithms)],
               call->counts ? ", uneven counts" : "");
}

static void disagree(const tow_conn *conn, const tow_frame *frame, const question *ours,
                     const question *theirs)
{
    tow_group *group = conn->group;
    bool we_lead = group->rank < conn->rank;
    char first[TEXT], second[TEXT];
    describe(we_lead ? ours : theirs, first);
    describe(we_lead ? theirs : ours, second);
    const char *unseen = ours->signature.label == theirs->signature.label
                             ? " with other counts"
                             : " with another type or label";
    tow_revoke(group, frame->stall_query.tag, frame->stall_query.number, TOW_MISMATCH,
               "rank %d called %s, but rank %d called %s%s. Make the same calls on every rank, in "
               "the same order",
               TOW_MIN(group->rank, conn->rank), first, TOW_MAX(group->rank, conn->rank), second,
               strcmp(first, second) ? "" : unseen);
}

static tow_coll_op *find_coll(const tow_tag_queue *tag_queue, uint64_t number)
{
    TOW_LIST_EACH (entry, &tag_queue->colls)
        if (TOW_CONTAINER_OF(entry, tow_coll_op, link)->number == number)
            return TOW_CONTAINER_OF(entry, tow_coll_op, link);
    return NULL;
}

static const tow_history_entry *find_in_history(const tow_group *group, uint64_t tag,
                                                uint64_t number)
{
    for (size_t i = 0; i < TOW_MIN(group->colls->finished, TOW_HISTORY); i++)
        if (group->colls->history[i].tag == tag && group->colls->history[i].number == number)
            return &group->colls->history[i];
    return NULL;
}

/* Whether the plan has not moved since it last asked, so that `culprit` and `status` still hold. */
static bool stalled(const tow_plan *plan)
{
    return plan && plan->stalls && plan->moves == plan->moves_at_tick;
}

void tow_stall_check_on_ask(tow_conn *conn, const tow_frame *frame, const void *payload,
                            size_t size)
{
    tow_group *group = conn->group;
    const tow_tag_queue *tag_queue = tow_tag_queue_find(group, frame->stall_query.tag);
    const tow_coll_op *coll = tag_queue ? find_coll(tag_queue, frame->stall_query.number) : NULL;
    const tow_history_entry *past =
        coll ? NULL : find_in_history(group, frame->stall_query.tag, frame->stall_query.number);
    const tow_signature *ours = coll ? &coll->signature : past ? &past->signature : NULL;
    if (ours && memcmp(ours, payload, sizeof *ours) != 0) {
        question own = question_of(ours, coll ? coll->label : past->label), theirs = {0};
        memcpy(&theirs, payload, TOW_MIN(size, sizeof *ours + TOW_LABEL_SHOWN));
        tow_scrub(theirs.label);
        disagree(conn, frame, &own, &theirs);
        return;
    }
    tow_frame answer = {.stall_status = {TOW_FRAME_STALL_STATUS, .culprit = (uint32_t)group->rank,
                                         .number = frame->stall_query.number,
                                         .tag = frame->stall_query.tag, .status = RUNNING}};
    const tow_plan *plan = coll ? tow_tag_queue_front(tag_queue)->plan : NULL;
    if (!tag_queue || frame->stall_query.number >= tag_queue->started) {
        answer.stall_status.status = frame->stall_query.ranks_gone ? TOO_LATE : NOT_STARTED;
    } else if (!coll && !ours && !group->error) {
        answer.stall_status.status = FORGOTTEN;
    } else if (stalled(plan) && plan->status != FORGOTTEN) {
        answer.stall_status.culprit = (uint32_t)plan->culprit;
        answer.stall_status.status = (uint64_t)plan->status;
    }
    tow_conn_say(conn, &answer, NULL, 0);
}

/* Whether no rank can finish this collective before all have started it. */
static bool needs_everyone(const tow_coll_op *coll)
{
    unsigned kind = coll->signature.kind;
    return kind != TOW_REDUCE && kind != TOW_BROADCAST && kind != TOW_GATHER && kind != TOW_SCATTER;
}

void tow_stall_check_on_answer(tow_conn *conn, const tow_frame *frame)
{
    tow_group *group = conn->group;
    const tow_tag_queue *tag_queue = tow_tag_queue_find(group, frame->stall_status.tag);
    tow_coll_op *coll = tag_queue ? find_coll(tag_queue, frame->stall_status.number) : NULL;
    if (!coll || !stalled(coll->plan) || tow_plan_awaits(coll->plan) != conn->rank ||
        frame->stall_status.status > FORGOTTEN ||
        frame->stall_status.culprit >= (uint32_t)group->size)
        return;
    tow_plan *plan = coll->plan;
    plan->culprit = (int)frame->stall_status.culprit;
    plan->status =
        frame->stall_status.status == TOO_LATE ? NOT_STARTED : (int)frame->stall_status.status;
    /* Whatever that rank sent for this collective came before its first such answer. If the plan is
     * still stalled at the second, none of it matched. */
    if (frame->stall_status.status == FORGOTTEN && plan->finished_answers++) {
        char ours[TEXT];
        question own = question_of(&coll->signature, coll->label);
        describe(&own, ours);
        tow_coll_revoke(coll, TOW_MISMATCH,
                        "rank %d called %s, where rank %d has long finished another call. Make the "
                        "same calls on every rank, in the same order",
                        group->rank, ours, conn->rank);
    }
    /* The awaited rank had not started when another rank went. So the one that went cannot have
     * finished its part, and waiting is of no use. */
    if (frame->stall_status.status == TOO_LATE && needs_everyone(coll))
        for (int rank = 0; rank < group->size; rank++)
            if (group->members[rank].state)
                tow_revoke_for_member(coll, rank);
}

bool tow_stall_check_blame(const tow_coll_op *coll, char *text, size_t capacity)
{
    const tow_plan *plan = tow_tag_queue_front(coll->tag_queue)->plan;
    int rank = plan ? tow_plan_awaits(plan) : -1;
    const char *which = "";
    if (stalled(plan)) {
        rank = plan->culprit;
        which = plan->status == NOT_STARTED ? ", which has not started it" : "";
    }
    *text = '\0';
    if (rank >= 0)
        tow_format(text, capacity, "rank %d%s", rank, which);
    return rank >= 0;
}
