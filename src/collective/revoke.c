/* Spreading failures: that a collective has failed, which revokes the group, or that a rank is
 * lost. Each rank passes what is new to it on to all its connections. The connections that formed
 * the group reach every rank in O(log n) hops. */
#include "collective/revoke.h"

#include "collective/coll_op.h"
#include "collective/conn.h"
#include "peer/conn_manager.h"

#include <stdarg.h>
#include <stdio.h>

static void send_revoke(const tow_conn *conn)
{
    const tow_group *group = conn->group;
    tow_conn_say(conn,
                 &(tow_frame){.group_revoke = {TOW_FRAME_GROUP_REVOKE, .status = group->error}},
                 &group->revocation->info, sizeof group->revocation->info);
}

static void send_loss(const tow_conn *conn, int rank)
{
    const tow_group_member *member = &conn->group->members[rank];
    tow_frame frame = {.lost = {TOW_FRAME_LOST, .rank = (uint64_t)rank, .silent = member->silent}};
    tow_conn_say(conn, &frame, member->why, member->why ? strlen(member->why) : 0);
}

void tow_revoke_catch_up(const tow_conn *conn)
{
    const tow_group *group = conn->group;
    for (int rank = 0; group->gone && rank < group->capacity; rank++)
        if (group->members[rank].state == TOW_LOST)
            send_loss(conn, rank);
    if (group->error)
        send_revoke(conn);
}

uint64_t tow_revoke_info_spares(const tow_revoke_info *revoke_info, uint64_t tag)
{
    for (size_t i = 0; i < TOW_SPARED_TAG_QUEUES; i++)
        if (revoke_info->spared[i].tag == tag)
            return revoke_info->spared[i].below;
    return 0;
}

static void apply_revoke(tow_group *group, tow_status status, const tow_revoke_info *revoke_info)
{
    bool fresh = !group->error;
    if (fresh) {
        group->error = status;
        group->revocation->info = *revoke_info;
    }
    for (size_t i = 0; i < TOW_SPARED_TAG_QUEUES; i++) {
        uint64_t *below = &group->revocation->info.spared[i].below;
        uint64_t theirs =
            tow_revoke_info_spares(revoke_info, group->revocation->info.spared[i].tag);
        fresh |= theirs < *below;
        *below = TOW_MIN(*below, theirs);
    }
    tow_group_note(group);
    if (fresh)
        TOW_LIST_EACH (entry, &group->conns->list)
            send_revoke(TOW_CONTAINER_OF(entry, tow_conn, link));
}

/* Adds to the first `count` entries of `revoke_info->spared` the collectives that have ended on
 * each of `tag_queues`, the most recently used first. It skips tag 0 and `tag`. Returns the new
 * count. */
static size_t spare_finished(tow_revoke_info *revoke_info, size_t count, const tow_list *tag_queues,
                             uint64_t tag)
{
    for (tow_list *entry = tag_queues->prev; entry != tag_queues && count < TOW_SPARED_TAG_QUEUES;
         entry = entry->prev) {
        const tow_tag_queue *tag_queue = TOW_CONTAINER_OF(entry, tow_tag_queue, link);
        if (tag_queue->keyed.key && tag_queue->keyed.key != tag)
            revoke_info->spared[count++] =
                (tow_spared){tag_queue->keyed.key, tow_tag_queue_ended(tag_queue)};
    }
    return count;
}

void tow_revoke(tow_group *group, uint64_t tag, uint64_t number, tow_status status,
                const char *format, ...)
{
    tow_revoke_info revoke_info = {
        {{0, tag ? tow_tag_queue_ended(&group->colls->first) : number}, {tag, number}}, ""};
    size_t count = spare_finished(&revoke_info, tag ? 2 : 1, &group->colls->busy, tag);
    spare_finished(&revoke_info, count, &group->colls->idle, tag);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(revoke_info.cause, sizeof revoke_info.cause, format, arguments);
    va_end(arguments);
    apply_revoke(group, status, &revoke_info);
}

void tow_member_goes(tow_group *group, int rank, tow_member_state state, const char *why)
{
    TOW_ASSERT(state != TOW_HERE && rank < group->capacity);
    tow_group_member *member = &group->members[rank];
    if (member->state || group->closed)
        return;
    member->state = state;
    member->why = strdup(why);
    group->gone++;
    tow_group_note(group);
    tow_group_keep_ticking(group);
    if (state == TOW_LOST)
        TOW_LIST_EACH (entry, &group->conns->list)
            send_loss(TOW_CONTAINER_OF(entry, tow_conn, link), rank);
}

void tow_member_goes_with(tow_group *group, int rank, const tow_peer *peer)
{
    bool lost = peer->error == TOW_PEER_LOST;
    group->members[rank].silent |= lost && tow_peer_fell_silent(peer);
    tow_member_goes(group, rank, lost ? TOW_LOST : TOW_LEFT, peer->why);
}

bool tow_member_gone_from(tow_group *group, int rank, tow_traffic_class traffic_class)
{
    const tow_peer *peer = tow_conn_peer(group, rank, traffic_class);
    bool gone = peer && (peer->error == TOW_PEER_LOST || peer->error == TOW_PEER_CLOSED);
    if (gone)
        tow_member_goes_with(group, rank, peer);
    return gone;
}

tow_status tow_member_explain(const tow_group *group, int rank, char cause[TOW_CAUSE_MAX])
{
    const tow_group_member *member = &group->members[rank];
    const char *why = member->why ? member->why : "the reason was lost";
    if (member->state == TOW_LEFT) {
        tow_format(cause, TOW_CAUSE_MAX, "rank %d has left the group", rank);
        return TOW_PEER_CLOSED;
    }
    if (member->state == TOW_LOST || member->silent)
        tow_format(cause, TOW_CAUSE_MAX, "rank %d is lost: %s", rank, why);
    else
        tow_format(cause, TOW_CAUSE_MAX, "rank %d has gone, or is out of reach of rank %d (%s)",
                   rank, group->rank, why);
    bool met = group->formed || group->id;
    return member->state == TOW_LOST || met ? TOW_PEER_LOST : TOW_CONNECT_ERROR;
}

TOW_NOINLINE void tow_revoke_for_member(const tow_coll_op *coll, int rank)
{
    char cause[TOW_CAUSE_MAX];
    tow_status status = tow_member_explain(coll->group, rank, cause);
    tow_coll_revoke(coll, status, "%s", cause);
}

void tow_revoke_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload, size_t size)
{
    tow_revoke_info revoke_info;
    if (size != sizeof revoke_info || frame->group_revoke.status <= TOW_INVALID ||
        frame->group_revoke.status > TOW_UNSUPPORTED) {
        tow_peer_lose(conn->once.peer, "it sent a malformed revoke");
        return;
    }
    memcpy(&revoke_info, payload, size);
    revoke_info.cause[sizeof revoke_info.cause - 1] = '\0';
    tow_scrub(revoke_info.cause);
    apply_revoke(conn->group, (tow_status)frame->group_revoke.status, &revoke_info);
}

/* A rank that was frozen or cut off has lost all the others, so a report from a rank that is itself
 * lost is ignored. */
void tow_revoke_on_loss(tow_conn *conn, const tow_frame *frame, const char *text, size_t size)
{
    tow_group *group = conn->group;
    char cause[TOW_CAUSE_MAX] = "";
    memcpy(cause, text, TOW_MIN(size, sizeof cause - 1));
    tow_scrub(cause);
    bool us = group->size && frame->lost.rank == (uint64_t)group->rank;
    if (frame->lost.rank >= (uint64_t)(group->size ? group->size : group->capacity)) {
        tow_peer_lose(conn->once.peer, "it sent news of a rank that there is not");
    } else if (!us && group->members[conn->rank].state != TOW_LOST) {
        group->members[frame->lost.rank].silent |= frame->lost.silent != 0;
        tow_member_goes(group, (int)frame->lost.rank, TOW_LOST, cause);
    }
}

void tow_group_fail(tow_group *group, tow_op *op)
{
    TOW_ASSERT(group->error);
    bool mendable = group->formed && !group->closed;
    group->revocation->reported |= mendable;
    tow_op_fail(op, group->error, "the %s%s failed: %s%s", op->kind->name,
                group->formed ? "" : " of the group", group->revocation->info.cause,
                mendable ? ". This group is broken; shrink() makes a new one" : "");
}
