/* Sends and receives between two ranks. Each is a message op, wrapped so that it can wait for its
 * line and name ranks in its failures. */
#include "collective/state.h"

typedef struct mail_op {
    tow_op op;
    tow_list link;
    tow_group *group;
    tow_span span; /* Until it is posted. */
    tow_op *inner;
    tow_watch watch;
    uint64_t place; /* Among receives. */
    int rank;
    int missed; /* The rank whose going has failed a receive from any; otherwise -1. */
} mail_op;

_Static_assert(sizeof(mail_op) <= TOW_OP_SIZE, "it fits an op");

static const tow_op_kind sending, receiving;

static void fail_for(mail_op *mail, int rank)
{
    char cause[TOW_CAUSE_MAX];
    tow_status status = tow_fellow_explain(mail->group, rank, cause);
    mail->group->members[rank].reported = true;
    tow_op_fail(&mail->op, status, "the %s failed: %s", mail->op.kind->name, cause);
}

static void time_out(mail_op *mail)
{
    char other[32] = "some rank";
    if (mail->rank != TOW_ANY_RANK)
        tow_format(other, sizeof other, "rank %d", mail->rank);
    tow_op_fail(&mail->op, TOW_TIMEOUT,
                "the %s (tag %llu) did not end within %g s. Check that %s does its part, or allow "
                "more time",
                mail->op.kind->name, (unsigned long long)mail->op.tag,
                tow_to_seconds(mail->op.timeout), other);
}

/* Ends one that has moved no message. */
static void give_up(mail_op *mail)
{
    int rank = mail->rank == TOW_ANY_RANK ? mail->missed : mail->rank;
    tow_list_remove(&mail->link);
    if (mail->op.stopping == TOW_TIMEOUT)
        time_out(mail);
    else if (mail->op.stopping)
        tow_op_stopped(&mail->op);
    else if (mail->group->fate)
        tow_group_fail(mail->group, &mail->op);
    else if (rank >= 0 && mail->group->members[rank].presence)
        fail_for(mail, rank);
    else if (mail->inner)
        tow_op_fail(&mail->op, mail->inner->status, "%s", tow_op_error(mail->inner));
    else
        tow_op_fail(&mail->op, TOW_NO_MEMORY, "there is no memory to start it: free some");
}

static const tow_line *line_with(const tow_group *group, const tow_peer *peer)
{
    TOW_LIST_EACH (entry, &group->lines)
        if (TOW_OWNER(entry, tow_line, link)->peer == peer)
            return TOW_OWNER(entry, tow_line, link);
    return NULL;
}

static void on_ended(tow_watch *watch, tow_op *inner)
{
    mail_op *mail = TOW_OWNER(watch, mail_op, watch);
    tow_op *op = &mail->op;
    if (mail->rank == TOW_ANY_RANK && inner->message.peer)
        mail->rank = line_with(mail->group, inner->message.peer)->rank;
    if (mail->rank >= 0)
        tow_fellow_gone_from(mail->group, mail->rank, TOW_MAIL_LANE);
    if (mail->group->closed)
        tow_group_stir(mail->group);
    if (inner->status != TOW_OK && inner->status != TOW_TRUNCATED) {
        give_up(mail);
        return;
    }
    tow_list_remove(&mail->link);
    op->has_message = inner->has_message;
    if (inner->has_message)
        op->message = (tow_message){NULL, inner->message.tag, inner->message.size};
    if (inner->status == TOW_OK)
        tow_op_finish(op, TOW_OK);
    else
        tow_op_fail(op, TOW_TRUNCATED,
                    "the message from rank %d (tag %llu) has %llu bytes, the buffer %llu. It is "
                    "still queued: receive it into a larger buffer",
                    mail->rank, (unsigned long long)op->tag, (unsigned long long)op->message.size,
                    (unsigned long long)op->size);
}

static void post(mail_op *mail, tow_peer *peer)
{
    static const tow_op_settings settings = {.timeout = TOW_NEVER, .space = TOW_MAIL_LANE};
    tow_group *group = mail->group;
    tow_wanted wanted = {peer, &group->commons, mail->op.tag, TOW_EXACT_TAG, mail->place};
    tow_list_move(&group->mail, &mail->link);
    mail->op.party = peer ? &peer->party : NULL;
    mail->inner = mail->op.kind == &sending
                      ? tow_send_message(peer, &mail->span, mail->op.tag, &settings)
                      : tow_recv_message(group->mailbox, &wanted, &mail->span, &settings);
    if (mail->inner)
        tow_op_watch(mail->inner, &mail->watch, on_ended);
    else
        give_up(mail);
}

static void try_to_post(mail_op *mail)
{
    tow_group *group = mail->group;
    bool any = mail->rank == TOW_ANY_RANK;
    tow_peer *peer = any ? NULL : tow_line_peer(group, mail->rank, TOW_MAIL_LANE);
    if (group->fate || (!any && tow_line_hopeless(group, mail->rank, TOW_MAIL_LANE))) {
        give_up(mail);
        return;
    }
    if (any ? group->gone > 0 : !peer)
        tow_group_keep_ticking(group);
    if (any || peer)
        post(mail, peer);
    else
        tow_line_call(group, mail->rank, TOW_MAIL_LANE);
}

/* Stopping one op may end others, so those that were asked are set aside first. */
static void cancel_each(tow_group *group, int missed)
{
    tow_list rest;
    tow_list_take(&rest, &group->mail);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each is unlinked in its turn.
    for (tow_list *entry; (entry = tow_list_pop(&rest));) {
        mail_op *mail = TOW_OWNER(entry, mail_op, link);
        tow_list_append(&group->mail, entry);
        if (missed >= 0 && mail->rank != TOW_ANY_RANK)
            continue;
        mail->missed = missed;
        tow_op_stop(mail->inner, TOW_CANCELLED);
    }
}

void tow_mail_review(tow_group *group)
{
    TOW_LIST_EACH (entry, &group->unposted)
        try_to_post(TOW_OWNER(entry, mail_op, link));
    if (group->fate)
        cancel_each(group, -1);
}

/* A rank whose line is open may still have messages on their way, whatever others say of it. */
bool tow_mail_tick(tow_group *group)
{
    int missed = -1, silent = 0;
    bool lingering = false;
    for (int rank = 0; group->gone && !tow_list_empty(&group->mail) && rank < group->size; rank++) {
        const tow_peer *peer = tow_line_peer(group, rank, TOW_MAIL_LANE);
        tow_presence presence = group->members[rank].presence;
        if (presence && peer && peer->state == TOW_PEER_OPEN)
            lingering = true;
        else if (presence && (++silent == group->size - 1 || presence == TOW_LOST) && missed < 0)
            missed = rank;
    }
    if (missed >= 0)
        cancel_each(group, missed);
    return lingering || !tow_list_empty(&group->unposted);
}

static void stop(tow_op *op)
{
    mail_op *mail = (mail_op *)op;
    if (mail->inner)
        tow_op_stop(mail->inner, TOW_CANCELLED);
    else
        give_up(mail);
}

static void dispose(tow_op *op)
{
    mail_op *mail = (mail_op *)op;
    tow_span_free(&mail->span);
    if (mail->inner)
        tow_op_unref(mail->inner);
    tow_group_unref(mail->group);
}

static tow_status put_back(tow_op *op)
{
    tow_op *inner = ((mail_op *)op)->inner;
    return inner->kind->put_back(inner);
}

static const tow_op_kind sending = {"send", stop, dispose, NULL};
static const tow_op_kind receiving = {"recv", stop, dispose, put_back};

static tow_op *begin(tow_group *group, const tow_op_kind *kind, tow_span *span, int rank,
                     uint64_t tag, const tow_op_settings *settings)
{
    mail_op *mail = (mail_op *)tow_op_begin(group->engine, kind, settings);
    if (!mail)
        return NULL;
    mail->op.tag = tag;
    mail->op.mask = TOW_EXACT_TAG;
    mail->op.size = span->size;
    mail->group = group;
    mail->span = *span;
    mail->inner = NULL;
    mail->place = ++group->mailbox->rank;
    mail->rank = rank;
    mail->missed = -1;
    *span = tow_span_of(NULL, 0);
    group->references++;
    tow_list_append(&group->unposted, &mail->link);
    try_to_post(mail);
    return &mail->op;
}

static tow_status start(tow_group *group, const tow_op_kind *kind, const tow_buffer *parts,
                        size_t count, int rank, const tow_collective_options *options, tow_op **op)
{
    bool any = kind == &receiving && rank == TOW_ANY_RANK && group->size > 1;
    if (!any && (rank < 0 || rank >= group->size || rank == group->rank))
        return tow_fail(TOW_INVALID,
                        "a %s needs another rank than this one (%d) from 0 to %d, not %d",
                        kind->name, group->rank, group->size - 1, rank);
    tow_collective_options asked;
    tow_op_settings settings;
    tow_span span;
    tow_status status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    status = tow_group_enter(group, options, &asked, &settings);
    if (status == TOW_OK)
        status =
            tow_op_leave(group->engine, begin(group, kind, &span, rank, asked.tag, &settings), op);
    tow_span_free(&span);
    return status;
}

tow_status tow_group_send(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                          const tow_collective_options *options, tow_op **op)
{
    return start(group, &sending, parts, count, rank, options, op);
}

tow_status tow_group_recv(tow_group *group, const tow_buffer *parts, size_t count, int rank,
                          const tow_collective_options *options, tow_op **op)
{
    return start(group, &receiving, parts, count, rank, options, op);
}

int tow_op_rank(const tow_op *op)
{
    bool received = op->kind == &receiving && tow_op_status(op) == TOW_OK;
    return received ? ((const mail_op *)op)->rank : TOW_ANY_RANK;
}
