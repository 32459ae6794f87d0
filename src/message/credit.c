/* Credit bounds what a node holds for receives that have not come.
 *
 * A peer sends only what it has credit for. Each channel may always have a quota of two of the
 * longest eager messages, held or on their way, so that another's flood cannot stop it. Beyond
 * that it draws on a pool of three quarters of the node's limit. A busy channel's window doubles
 * until credit is never what it waits for. Credit cannot be taken back from a peer that has gone
 * idle, so windows widen only into half of the pool.
 *
 * A channel that starts while the node is full is restricted until there is room again: its peer
 * offers every message that has bytes, as it does large ones. */
#include "message/state.h"

enum { WINDOW_MAX = 1 << 20 };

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

static void grant(tow_channel *channel, uint32_t kind, uint64_t amount)
{
    channel->granted += amount;
    channel->mailbox->committed += amount;
    uint64_t eager_max = tow_list_empty(&channel->restricted) ? channel->mailbox->eager_max : 0;
    tow_frame frame = {.kind = kind, .tag = eager_max, .size = amount};
    tow_peer_signal(&channel->peer, &frame, NULL, 0);
}

static bool is_full(const tow_mailbox *mailbox)
{
    return tow_leftovers_held(mailbox) >= mailbox->roster.config->unexpected_limit;
}

static void lift_restrictions(tow_mailbox *mailbox)
{
    while (!tow_list_empty(&mailbox->restricted) && !is_full(mailbox)) {
        tow_list *entry = tow_list_pop(&mailbox->restricted);
        grant(TOW_OWNER(entry, tow_channel, restricted), TOW_FRAME_CREDIT, 0);
    }
}

void tow_credit_start(tow_channel *channel)
{
    if (is_full(channel->mailbox))
        tow_list_append(&channel->mailbox->restricted, &channel->restricted);
    channel->window = quota(channel->mailbox);
    grant(channel, TOW_FRAME_TERMS, channel->window);
}

TOW_APART void tow_credit_refill(tow_channel *channel)
{
    tow_mailbox *mailbox = channel->mailbox;
    if (channel->granted >= channel->window / 2 || channel->peer.state != TOW_PEER_OPEN)
        return;
    uint64_t window = TOW_MIN(2 * channel->window, mailbox->window_max);
    if (mailbox->widened + window - channel->window > mailbox->pool / 2)
        window = channel->window;
    uint64_t wanted = window - channel->granted;
    uint64_t room = TOW_MAX(left_of(quota(mailbox), channel->granted + channel->held),
                            left_of(mailbox->pool, mailbox->committed));
    tow_list_remove(&channel->starved);
    if (room >= wanted) {
        mailbox->widened += window - channel->window;
        channel->window = window;
    }
    /* Crumbs are worth a frame only to a peer whose messages are being received. */
    if (room >= mailbox->cost_max || (room && channel->held < quota(mailbox)))
        grant(channel, TOW_FRAME_CREDIT, TOW_MIN(room, wanted));
    if (channel->granted < channel->window / 2)
        tow_list_append(&mailbox->starved, &channel->starved);
}

static void feed_the_starved(tow_mailbox *mailbox)
{
    while (!tow_list_empty(&mailbox->starved) &&
           left_of(mailbox->pool, mailbox->committed) >= mailbox->cost_max)
        tow_credit_refill(TOW_OWNER(tow_list_pop(&mailbox->starved), tow_channel, starved));
}

void tow_credit_hold(tow_channel *channel, uint64_t cost)
{
    channel->held += cost;
    channel->mailbox->committed += cost;
    TOW_TALLY(channel, unexpected_messages, 1);
    TOW_TALLY(channel, unexpected_bytes, cost);
}

void tow_credit_release(tow_channel *channel, uint64_t cost)
{
    channel->held -= cost;
    channel->mailbox->committed -= cost;
    TOW_TALLY(channel, unexpected_messages, -1);
    TOW_TALLY(channel, unexpected_bytes, -cost);
    if (!channel->tally.unexpected_messages)
        tow_leftovers_gone(channel);
    lift_restrictions(channel->mailbox);
    feed_the_starved(channel->mailbox);
    tow_credit_refill(channel);
}

void tow_credit_revoke(tow_channel *channel)
{
    channel->mailbox->committed -= channel->granted;
    channel->mailbox->widened -= left_of(channel->window, quota(channel->mailbox));
    channel->granted = channel->window = 0;
    tow_list_remove(&channel->starved);
    tow_list_remove(&channel->restricted);
    feed_the_starved(channel->mailbox);
}
