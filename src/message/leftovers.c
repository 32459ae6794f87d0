/* Messages of peers that have gone, and the callers that come after them.
 *
 * A receive from any peer can take such a message, so it is kept. But a program that receives only
 * from single peers can no longer take those of a peer that it has let go of. They are dropped once
 * they take up room that a new caller may need.
 *
 * A node that is full all the same takes the caller, and restricts it (credit.c): its messages wait
 * in the sender, and so leave nothing behind. */
#include "message/leftovers.h"
#include "message/match.h"

void tow_leftovers_keep(tow_msg_peer *msg_peer)
{
    if (!msg_peer->stats.unexpected_messages || !tow_list_empty(&msg_peer->departed))
        return;
    tow_list_append(&msg_peer->mailbox->departed, &msg_peer->departed);
    msg_peer->mailbox->departed_count++;
}

void tow_leftovers_gone(tow_msg_peer *msg_peer)
{
    msg_peer->mailbox->departed_count -= !tow_list_empty(&msg_peer->departed);
    tow_list_remove(&msg_peer->departed);
}

uint64_t tow_leftovers_held(const tow_mailbox *mailbox)
{
    return mailbox->stats.unexpected_bytes + mailbox->departed_count * sizeof(tow_msg_peer);
}

/* Each message holds a reference to its peer, and so does the list of losses. */
static bool is_unreachable(const tow_msg_peer *msg_peer)
{
    const tow_peer *peer = &msg_peer->peer;
    size_t ours = msg_peer->stats.unexpected_messages + !tow_list_empty(&peer->loss.link);
    return msg_peer->read_by_peer && peer->references == ours;
}

static void drop_unreachable(tow_mailbox *mailbox, uint64_t down_to)
{
    TOW_LIST_EACH (entry, &mailbox->departed) {
        tow_msg_peer *msg_peer = TOW_CONTAINER_OF(entry, tow_msg_peer, departed);
        if (tow_leftovers_held(mailbox) <= down_to)
            return;
        if (!is_unreachable(msg_peer))
            continue;
        tow_log(msg_peer->peer.engine, TOW_LOG_INFO,
                "dropped %llu unread messages of %s, which has gone and is no longer referenced",
                (unsigned long long)msg_peer->stats.unexpected_messages,
                msg_peer->peer.peer_info.name);
        tow_match_drop_unexpected_msgs(msg_peer, false);
    }
}

tow_status tow_leftovers_admit(tow_conn_manager *cm)
{
    tow_mailbox *mailbox = tow_mailbox_of(cm);
    uint64_t limit = cm->config->unexpected_limit;
    if (!mailbox->read_by_node)
        drop_unreachable(mailbox, limit / 2);
    /* Empty messages need no receive even from a restricted peer, so they must stop somewhere. */
    if (mailbox->empty_messages < limit / TOW_MESSAGE_COST)
        return TOW_OK;
    return tow_fail(TOW_LIMIT_EXCEEDED, "empty messages that await a receive fill its "
                                        "unexpected_limit. Have that node receive them");
}
