/* Messages of peers that have gone, and the callers that come after them.
 *
 * A receive from any peer can take such a message, so it is kept. But a program that receives only
 * from single peers can no longer take those of a peer that it has let go of. They are dropped once
 * they take up room that a new caller may need.
 *
 * A node that is full all the same takes the caller, and restricts it (credit.c): its messages wait
 * in the sender, and so leave nothing behind. */
#include "message/state.h"

void tow_leftovers_keep(tow_channel *channel)
{
    if (!channel->tally.unexpected_messages || !tow_list_empty(&channel->departed))
        return;
    tow_list_append(&channel->mailbox->departed, &channel->departed);
    channel->mailbox->departed_count++;
}

void tow_leftovers_gone(tow_channel *channel)
{
    channel->mailbox->departed_count -= !tow_list_empty(&channel->departed);
    tow_list_remove(&channel->departed);
}

uint64_t tow_leftovers_held(const tow_mailbox *mailbox)
{
    return mailbox->tally.unexpected_bytes + mailbox->departed_count * sizeof(tow_channel);
}

/* Each message holds a reference to its peer, and so does the list of losses. */
static bool is_unreachable(const tow_channel *channel)
{
    const tow_peer *peer = &channel->peer;
    size_t ours = channel->tally.unexpected_messages + !tow_list_empty(&peer->loss.link);
    return channel->read_by_peer && peer->references == ours;
}

static void drop_unreachable(tow_mailbox *mailbox, uint64_t down_to)
{
    TOW_LIST_EACH (entry, &mailbox->departed) {
        tow_channel *channel = TOW_OWNER(entry, tow_channel, departed);
        if (tow_leftovers_held(mailbox) <= down_to)
            return;
        if (!is_unreachable(channel))
            continue;
        tow_log(channel->peer.engine, TOW_LOG_INFO,
                "dropped %llu unread messages of %s, which has gone and is no longer referenced",
                (unsigned long long)channel->tally.unexpected_messages, channel->peer.party.name);
        tow_match_drop_arrivals(channel, false);
    }
}

tow_status tow_leftovers_admit(tow_roster *roster)
{
    tow_mailbox *mailbox = tow_mailbox_of(roster);
    uint64_t limit = roster->config->unexpected_limit;
    if (!mailbox->read_by_node)
        drop_unreachable(mailbox, limit / 2);
    /* Empty messages need no receive even from a restricted peer, so they must stop somewhere. */
    if (mailbox->empty_messages < limit / TOW_MESSAGE_COST)
        return TOW_OK;
    return tow_fail(TOW_LIMIT_EXCEEDED, "empty messages that await a receive fill its "
                                        "unexpected_limit. Have that node receive them");
}
