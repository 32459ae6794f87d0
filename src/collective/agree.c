#include "collective/agree.h"

#include "collective/conn.h"
#include "peer/conn_manager.h"

/* While its leader does not answer, a rank doubles the number of ranks that it connects to this
 * many times in peer_timeout. That is enough to reach TOW_RANKS_MAX. */
enum { DOUBLINGS = 16 };

/* What this rank knows of another, and has sent to it. */
typedef struct participant {
    bool included, joined, abstained;
    bool asked; /* We have sent JOIN. */
    bool told;  /* It needs no DECISION or ABSTAIN from us. */
} participant;

struct tow_agreement {
    tow_list link;
    tow_group *group;
    tow_agreement_id id;
    const tow_agreement_methods *methods;
    void *owner;
    bool started, decided, finished;
    uint64_t unconnected_since; /* Since when it has had no connection to a leader, or 0. */
    participant *ranks;
    size_t size;
    uint64_t decision[];
};

tow_agreement *tow_agreement_new(tow_group *group, tow_agreement_id id, size_t size,
                                 const tow_agreement_methods *methods, void *owner)
{
    tow_agreement *agreement =
        calloc(1, sizeof *agreement + size + (size_t)group->size * sizeof(participant));
    if (!agreement)
        return NULL;
    *agreement =
        (tow_agreement){.group = group, .id = id, .methods = methods, .owner = owner, .size = size};
    agreement->ranks = (participant *)((char *)agreement->decision + size);
    tow_list_append(&group->agreements->list, &agreement->link);
    return agreement;
}

void tow_agreement_include(tow_agreement *agreement, int rank)
{
    agreement->ranks[rank].included = true;
}

bool tow_agreement_present(const tow_agreement *agreement, int rank)
{
    const participant *other = &agreement->ranks[rank];
    const tow_group *group = agreement->group;
    return rank == group->rank ||
           (other->included && !other->abstained && !group->members[rank].state);
}

int tow_agreement_leader(const tow_agreement *agreement)
{
    int rank = 0;
    while (rank < agreement->group->rank && !tow_agreement_present(agreement, rank))
        rank++;
    return rank;
}

static bool has_yet_to_join(const tow_agreement *agreement, int rank)
{
    return rank != agreement->group->rank && tow_agreement_present(agreement, rank) &&
           !agreement->ranks[rank].joined;
}

int tow_agreement_awaits(const tow_agreement *agreement)
{
    int leader = tow_agreement_leader(agreement);
    if (leader != agreement->group->rank)
        return leader;
    for (int rank = leader; rank < agreement->group->size; rank++)
        if (has_yet_to_join(agreement, rank))
            return rank;
    return -1;
}

/* Returns false if the connection has not opened yet. */
static bool say(const tow_group *group, int rank, uint32_t kind, const tow_agreement_id *id,
                const void *payload, size_t size)
{
    if (!tow_conn_peer(group, rank, TOW_COLL_TRAFFIC))
        return false;
    tow_frame frame = {
        .agreement = {kind, .subject = id->kind, .number = id->number, .tag = id->tag}};
    tow_conn_say(group->members[rank].conns[TOW_COLL_TRAFFIC], &frame, payload, size);
    return true;
}

static void ask(tow_agreement *agreement, int rank)
{
    participant *other = &agreement->ranks[rank];
    if (other->asked)
        return;
    tow_conn_open(agreement->group, rank, TOW_COLL_TRAFFIC);
    other->asked = say(agreement->group, rank, TOW_FRAME_JOIN, &agreement->id, NULL, 0);
}

/* Connects to the ranks that would lead next, so that silent ones time out side by side and not in
 * turn. Their number grows slowly, so a leader that answers costs no further connection. */
static void connect_to_successors(tow_agreement *agreement, int leader)
{
    tow_group *group = agreement->group;
    if (tow_conn_peer(group, leader, TOW_COLL_TRAFFIC)) {
        agreement->unconnected_since = 0;
        return;
    }
    uint64_t now = tow_now(), period = group->mailbox->cm->config->peer_timeout / DOUBLINGS;
    if (!agreement->unconnected_since)
        agreement->unconnected_since = now;
    int left = (1 << TOW_MIN((now - agreement->unconnected_since) / period, DOUBLINGS)) - 1;
    for (int rank = leader + 1; left && rank < group->rank; rank++) {
        if (!tow_agreement_present(agreement, rank))
            continue;
        if (tow_conn_peer(group, rank, TOW_COLL_TRAFFIC))
            return;
        tow_conn_open(group, rank, TOW_COLL_TRAFFIC);
        left--;
    }
}

static void seek_decision(tow_agreement *agreement)
{
    const tow_group *group = agreement->group;
    int leader = tow_agreement_leader(agreement);
    if (leader != group->rank) {
        ask(agreement, leader);
        connect_to_successors(agreement, leader);
        return;
    }
    bool all_joined = true;
    for (int rank = leader; rank < group->size; rank++) {
        if (has_yet_to_join(agreement, rank)) {
            ask(agreement, rank);
            all_joined = false;
        }
    }
    bool (*decide)(void *, void *) = agreement->methods->decide;
    agreement->decided = all_joined && (!decide || decide(agreement->owner, agreement->decision));
}

static void answer(tow_agreement *agreement, int rank)
{
    const tow_group *group = agreement->group;
    participant *other = &agreement->ranks[rank];
    bool gone = other->included && group->members[rank].state;
    if (other->told)
        return;
    if (agreement->decided && (other->joined || other->asked || gone))
        other->told = say(group, rank, TOW_FRAME_DECISION, &agreement->id, agreement->decision,
                          agreement->size);
    else if (other->joined && rank < group->rank && !tow_agreement_present(agreement, rank))
        other->told = say(group, rank, TOW_FRAME_ABSTAIN, &agreement->id, NULL, 0);
}

/* Returns whether it has called `finished`. */
static bool progress(tow_agreement *agreement)
{
    const tow_group *group = agreement->group;
    if (!agreement->started)
        return false;
    if (!group->closed && !agreement->decided)
        seek_decision(agreement);
    for (int rank = 0; !group->closed && rank < group->size; rank++)
        answer(agreement, rank);
    if (agreement->finished || !(agreement->decided || group->closed))
        return false;
    agreement->finished = true;
    agreement->methods->finished(agreement->owner, group->closed ? NULL : agreement->decision);
    return true;
}

void tow_agreement_start(tow_agreement *agreement)
{
    TOW_ASSERT(!agreement->started && agreement->ranks[agreement->group->rank].included);
    tow_group *group = agreement->group;
    agreement->started = true;
    tow_group_keep_ticking(group);
    if (group->closed)
        progress(agreement);
    else
        tow_group_note(group);
}

void tow_agreements_progress(tow_group *group)
{
    tow_list *list = &group->agreements->list;
    /* A `finished` may end any agreement, so the walk starts over after one. */
    for (tow_list *entry = list->next; entry != list;)
        entry = progress(TOW_CONTAINER_OF(entry, tow_agreement, link)) ? list->next : entry->next;
}

bool tow_agreements_tick(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->agreements->list) {
        const tow_agreement *agreement = TOW_CONTAINER_OF(entry, tow_agreement, link);
        if (agreement->started && !agreement->finished) {
            tow_group_note(group);
            return true;
        }
    }
    return false;
}

static void answer_after_end(tow_group *group, int rank, const tow_agreement_id *id)
{
    const uint8_t *decision = group->agreements->recall(group, id);
    say(group, rank, decision ? TOW_FRAME_DECISION : TOW_FRAME_ABSTAIN, id, decision,
        decision != NULL);
}

void tow_agreement_end(tow_agreement *agreement)
{
    if (!agreement)
        return;
    for (int rank = 0; rank < agreement->group->size; rank++) {
        const participant *other = &agreement->ranks[rank];
        if ((other->joined || other->asked) && !other->told)
            answer_after_end(agreement->group, rank, &agreement->id);
    }
    tow_list_remove(&agreement->link);
    free(agreement);
}

static tow_agreement *find(const tow_group *group, const tow_agreement_id *id)
{
    TOW_LIST_EACH (entry, &group->agreements->list) {
        tow_agreement *each = TOW_CONTAINER_OF(entry, tow_agreement, link);
        if (each->id.kind == id->kind && each->id.tag == id->tag && each->id.number == id->number)
            return each;
    }
    return NULL;
}

static void on_decision(tow_agreement *agreement, tow_conn *conn, const void *payload, size_t size)
{
    if (size != agreement->size) {
        tow_peer_lose(conn->once.peer, "it sent a malformed decision");
        return;
    }
    agreement->ranks[conn->rank].told = true;
    if (!agreement->decided && tow_agreement_present(agreement, conn->rank)) {
        memcpy(agreement->decision, payload, size);
        agreement->decided = true;
    }
}

void tow_agreements_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload,
                             size_t size)
{
    tow_group *group = conn->group;
    tow_agreement_id id = {frame->agreement.subject, frame->agreement.tag, frame->agreement.number};
    tow_agreement *agreement = conn->rank < group->size ? find(group, &id) : NULL;
    if (!agreement) {
        if (frame->kind == TOW_FRAME_JOIN)
            answer_after_end(group, conn->rank, &id);
        return;
    }
    if (frame->kind == TOW_FRAME_JOIN)
        agreement->ranks[conn->rank].joined = true;
    else if (frame->kind == TOW_FRAME_ABSTAIN)
        agreement->ranks[conn->rank].abstained = true;
    else
        on_decision(agreement, conn, payload, size);
    tow_group_note(group);
}
