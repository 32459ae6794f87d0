/* Credit bounds what a node holds for receives that have not come.
 *
 * A peer sends only what it has credit for. Each peer may always have a quota of two of the
 * longest eager messages, held or on their way, so that another's flood cannot stop it. Beyond
 * that it draws on a pool of three quarters of the node's limit. A busy peer's window doubles
 * until credit is never what it waits for. Credit cannot be taken back from a peer that has gone
 * idle, so windows widen only into half of the pool.
 *
 * A rendezvous would cost a message just past the eager limit more than its copy does. So once such
 * medium messages are being received, the window widens, and they go eagerly while credit lasts.
 * That ends while much is waiting for receives, so that they cannot use up the room of small ones.
 *
 * A peer that starts while the node is full is restricted until there is room again: its peer
 * offers every message that has bytes, as it does large ones. */
#include "message/credit.h"
#include "message/leftovers.h"

enum { WINDOW_MAX = 1 << 20, MEDIUM_PER_WINDOW = 4 };

void tow_credit_init(tow_mailbox *mailbox, uint64_t limit)
{
    mailbox->eager_max = TOW_MIN(limit / 32, TOW_PAYLOAD_MAX);
    mailbox->cost_max = mailbox->eager_max + TOW_MESSAGE_COST;
    mailbox->window_max = TOW_MIN(limit / 8, WINDOW_MAX);
    mailbox->pool = limit / 4 * 3;
}

static uint64_t quota(const tow_mailbox *mailbox)
{
    return 2 * mailbox->cost_max;
}

static uint64_t left_of(uint64_t whole, uint64_t used)
{
    return whole > used ? whole - used : 0;
}

static void grant(tow_msg_peer *msg_peer, uint32_t kind, uint64_t amount)
{
    msg_peer->grant.granted += amount;
    msg_peer->mailbox->committed += amount;
    uint64_t eager_max = tow_list_empty(&msg_peer->restricted) ? msg_peer->mailbox->eager_max : 0;
    bool has_spare_room = msg_peer->mailbox->stats.unexpected_bytes < msg_peer->mailbox->pool / 4;
    uint64_t medium_max =
        eager_max && has_spare_room ? msg_peer->grant.window / MEDIUM_PER_WINDOW : 0;
    tow_frame frame = {
        .credit = {kind, .medium_max = medium_max, .eager_max = eager_max, .amount = amount}};
    tow_peer_signal(&msg_peer->peer, &frame, NULL, 0);
}

static bool is_full(const tow_mailbox *mailbox)
{
    return tow_leftovers_held(mailbox) >= mailbox->cm->config->unexpected_limit;
}

static void lift_restrictions(tow_mailbox *mailbox)
{
    while (!tow_list_empty(&mailbox->restricted) && !is_full(mailbox)) {
        tow_list *entry = tow_list_pop(&mailbox->restricted);
        grant(TOW_CONTAINER_OF(entry, tow_msg_peer, restricted), TOW_FRAME_CREDIT, 0);
    }
}

void tow_credit_start(tow_msg_peer *msg_peer)
{
    if (is_full(msg_peer->mailbox))
        tow_list_append(&msg_peer->mailbox->restricted, &msg_peer->restricted);
    msg_peer->grant.window = quota(msg_peer->mailbox);
    grant(msg_peer, TOW_FRAME_TERMS, msg_peer->grant.window);
}

TOW_NOINLINE void tow_credit_refill(tow_msg_peer *msg_peer)
{
    tow_mailbox *mailbox = msg_peer->mailbox;
    if (msg_peer->grant.granted >= msg_peer->grant.window / 2 ||
        msg_peer->peer.state != TOW_PEER_OPEN)
        return;
    uint64_t window = TOW_MIN(2 * msg_peer->grant.window, mailbox->window_max);
    if (mailbox->widened + window - msg_peer->grant.window > mailbox->pool / 2)
        window = msg_peer->grant.window;
    uint64_t wanted = window - msg_peer->grant.granted;
    uint64_t room = TOW_MAX(left_of(quota(mailbox), msg_peer->grant.granted + msg_peer->grant.held),
                            left_of(mailbox->pool, mailbox->committed));
    tow_list_remove(&msg_peer->starved);
    if (room >= wanted) {
        mailbox->widened += window - msg_peer->grant.window;
        msg_peer->grant.window = window;
    }
    /* Return a small amount of credit only if the peer's messages are being consumed. Otherwise
     * wait until there is more. */
    if (room >= mailbox->cost_max || (room && msg_peer->grant.held < quota(mailbox)))
        grant(msg_peer, TOW_FRAME_CREDIT, TOW_MIN(room, wanted));
    if (msg_peer->grant.granted < msg_peer->grant.window / 2)
        tow_list_append(&mailbox->starved, &msg_peer->starved);
}

void tow_credit_widen(tow_msg_peer *msg_peer, uint64_t size)
{
    tow_mailbox *mailbox = msg_peer->mailbox;
    uint64_t more = left_of(mailbox->window_max, msg_peer->grant.window);
    if (size > TOW_MIN(msg_peer->peer.link->payload_max, mailbox->window_max / MEDIUM_PER_WINDOW) ||
        size <= msg_peer->grant.window / MEDIUM_PER_WINDOW ||
        mailbox->widened + more > mailbox->pool / 2 ||
        more > left_of(mailbox->pool, mailbox->committed))
        return;
    mailbox->widened += more;
    msg_peer->grant.window += more;
    grant(msg_peer, TOW_FRAME_CREDIT, more);
}

static void refill_starved(tow_mailbox *mailbox)
{
    while (!tow_list_empty(&mailbox->starved) &&
           left_of(mailbox->pool, mailbox->committed) >= mailbox->cost_max)
        tow_credit_refill(TOW_CONTAINER_OF(tow_list_pop(&mailbox->starved), tow_msg_peer, starved));
}

void tow_credit_hold(tow_msg_peer *msg_peer, uint64_t cost)
{
    msg_peer->grant.held += cost;
    msg_peer->mailbox->committed += cost;
    TOW_MSG_STAT_ADD(msg_peer, unexpected_messages, 1);
    TOW_MSG_STAT_ADD(msg_peer, unexpected_bytes, cost);
}

void tow_credit_release(tow_msg_peer *msg_peer, uint64_t cost)
{
    TOW_ASSERT(cost <= msg_peer->grant.held);
    msg_peer->grant.held -= cost;
    msg_peer->mailbox->committed -= cost;
    TOW_MSG_STAT_ADD(msg_peer, unexpected_messages, -1);
    TOW_MSG_STAT_ADD(msg_peer, unexpected_bytes, -cost);
    if (!msg_peer->stats.unexpected_messages)
        tow_leftovers_gone(msg_peer);
    lift_restrictions(msg_peer->mailbox);
    refill_starved(msg_peer->mailbox);
    tow_credit_refill(msg_peer);
}

void tow_credit_revoke(tow_msg_peer *msg_peer)
{
    msg_peer->mailbox->committed -= msg_peer->grant.granted;
    msg_peer->mailbox->widened -= left_of(msg_peer->grant.window, quota(msg_peer->mailbox));
    msg_peer->grant.revoked += msg_peer->grant.granted;
    msg_peer->grant.granted = msg_peer->grant.window = 0;
    tow_list_remove(&msg_peer->starved);
    tow_list_remove(&msg_peer->restricted);
    refill_starved(msg_peer->mailbox);
}
