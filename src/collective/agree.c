/* What a split or a shrink does if its child fails to form: the child's members agree, on the
 * parent's connections, whether all of them that live have it. A child that forms needs no such
 * proof, since forming takes every member.
 *
 * Without it, a death could part the living. A rank that is handed a broken child lets go of the
 * parent and shrinks the child, while another, which never heard the outcome, shrinks the parent.
 *
 * The leader is the member of lowest rank in the parent that has not gone. It asks all the others,
 * and they ask it for the result. A rank that cannot tell yet is silent, and is asked again. In a
 * shrink, a rank can tell once it has a list of survivors, or has given up: until then the others
 * stay, and can give it the list. In a split, it tells whether it missed the split entries. If one
 * did, the child can have formed nowhere, and the split fails on all.
 *
 * A rank hears only its own leader, and answers no other that it takes for living. So a new leader
 * learns of every failure that an earlier one gave out, and of no miss that one overlooked. */
#include "collective/state.h"

static tow_group_create_op *create_op_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, tow_group_create_op, link);
}

static tow_frame frame_for(const tow_group_create_op *create_op, uint32_t kind)
{
    return (tow_frame){kind, !create_op->split_entries, create_op->number, create_op->tag,
                       create_op->missed};
}

static tow_group_create_op *find_create_op(tow_group *group, const tow_frame *frame)
{
    TOW_LIST_EACH (entry, &group->create_ops) {
        tow_frame ours = frame_for(create_op_at(entry), frame->kind);
        if (frame->arg == ours.arg && frame->tag == ours.tag && frame->id == ours.id)
            return create_op_at(entry);
    }
    return NULL;
}

static int find_leader(const tow_group_create_op *create_op)
{
    int leader = create_op->parent->rank;
    for (int rank = 0; rank < create_op->child->size; rank++) {
        int origin = create_op->child->members[rank].origin;
        if (origin < leader && !create_op->parent->members[origin].state)
            leader = origin;
    }
    return leader;
}

static bool awaited(const tow_group_create_op *create_op, int leader,
                    const tow_group_member *member)
{
    const tow_group *group = create_op->parent;
    if (member->origin == group->rank || member->replied || group->members[member->origin].state)
        return false;
    return leader == group->rank || leader == member->origin;
}

/* Returns false if the connection is not open yet. */
static bool say(const tow_group_create_op *create_op, const tow_group_member *member, uint32_t kind)
{
    const tow_conn *conn = create_op->parent->members[member->origin].conns[TOW_COLL_TRAFFIC];
    tow_frame frame = frame_for(create_op, kind);
    if (conn)
        tow_conn_say(conn, &frame, NULL, 0);
    return conn && conn->once.peer;
}

/* Returns whether there is a result. */
static bool ask(tow_group_create_op *create_op, bool again)
{
    tow_group *child = create_op->child;
    int leader = find_leader(create_op);
    bool due = false;
    for (int rank = 0; !create_op->settled && rank < child->size; rank++) {
        tow_group_member *member = &child->members[rank];
        if (!awaited(create_op, leader, member))
            continue;
        due = true;
        tow_conn_open(create_op->parent, member->origin, TOW_COLL_TRAFFIC);
        if (again || !member->asked)
            member->asked = say(create_op, member, TOW_FRAME_AGREE);
    }
    for (int rank = 0; !due && leader == create_op->parent->rank && rank < child->size; rank++)
        say(create_op, &child->members[rank], TOW_FRAME_REPLY);
    return !due;
}

static void complete(tow_group_create_op *create_op)
{
    tow_list_remove(&create_op->link);
    if (create_op->missed) {
        tow_tag_queue *tag_queue = tow_tag_queue_find(create_op->parent, create_op->tag);
        tag_queue->failed = TOW_MIN(tag_queue->failed, create_op->number);
    } else if (!create_op->parent->closed) {
        tow_create_op_hand_out(create_op);
        return;
    }
    tow_group_leave(create_op->child, false);
    tow_group_fail(create_op->parent, &create_op->op);
}

void tow_agree_begin(tow_group_create_op *create_op)
{
    create_op->agreeing = true;
    tow_group_keep_ticking(create_op->parent);
    if (create_op->parent->closed)
        complete(create_op);
    else
        tow_group_note(create_op->parent);
}

bool tow_agree_progress(tow_group *group, bool ticked)
{
    bool waiting = false;
    for (tow_list *entry = group->create_ops.next; entry != &group->create_ops;
         entry = entry->next) {
        tow_group_create_op *create_op = create_op_at(entry);
        if (create_op->agreeing && (group->closed || ask(create_op, ticked))) {
            complete(create_op);
            entry = &group->create_ops; /* Its watchers may have stopped others. */
        } else {
            waiting |= create_op->agreeing;
        }
    }
    return waiting;
}

void tow_agree_stop(tow_group_create_op *create_op)
{
    tow_op *op = &create_op->op;
    const tow_group_member *members = create_op->child->members;
    int leader = find_leader(create_op), rank = 0;
    while (rank < create_op->child->size - 1 && !awaited(create_op, leader, &members[rank]))
        rank++;
    tow_list_remove(&create_op->link);
    tow_group_leave(create_op->child, false);
    if (op->stopping == TOW_CANCELLED)
        tow_op_stopped(op);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the %s did not end within %g s: it waits for rank %d. Check that every rank "
                    "does its part, or allow more time",
                    op->kind->name, tow_to_seconds(op->timeout), members[rank].origin);
}

void tow_agree_on_question(const tow_conn *conn, const tow_frame *frame)
{
    tow_group *group = conn->group;
    const tow_group_create_op *create_op = find_create_op(group, frame);
    const tow_tag_queue *tag_queue = tow_tag_queue_find(group, frame->tag);
    tow_frame reply = {TOW_FRAME_REPLY, frame->arg, frame->id, frame->tag, false};
    bool knows;
    if (create_op) {
        /* One that we could not reach would otherwise wait for us, and others for it. */
        knows = create_op->agreeing && !create_op->settled &&
                (find_leader(create_op) == conn->rank || group->members[conn->rank].state);
    } else if (frame->arg) {
        knows = !group->shrink;
    } else {
        reply.size = tag_queue && frame->id >= tag_queue->failed;
        knows = reply.size || (tag_queue && frame->id < tow_tag_queue_ended(tag_queue));
    }
    if (knows)
        tow_conn_say(conn, &reply, NULL, 0);
}

void tow_agree_on_reply(const tow_conn *conn, const tow_frame *frame)
{
    tow_group *group = conn->group;
    tow_group_create_op *create_op = find_create_op(group, frame);
    if (!create_op || !create_op->agreeing || create_op->settled)
        return;
    int leader = find_leader(create_op);
    for (int rank = 0; rank < create_op->child->size; rank++) {
        tow_group_member *member = &create_op->child->members[rank];
        if (member->origin != conn->rank || !awaited(create_op, leader, member))
            continue;
        member->replied = true;
        /* The revoke that made it miss came before. */
        create_op->missed = frame->size && create_op->split_entries && group->error;
        create_op->settled = create_op->missed || leader == conn->rank;
    }
    tow_group_note(group);
}
