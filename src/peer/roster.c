/* A node's peers as a whole: accepting them, and closing them all. */
#include "peer/peer.h"

tow_status tow_roster_init(tow_roster *roster, tow_engine *engine, const tow_config *config,
                           const tow_service *service, void (*emptied)(tow_roster *))
{
    *roster = (tow_roster){engine, config, service, emptied, .spare = -1};
    tow_ucx_init(&roster->ucx, engine, config);
    tow_lookout_init(&roster->lookout, engine);
    tow_list *lists[] = {&roster->peers, &roster->unaccepted, &roster->accepts,    &roster->dials,
                         &roster->doors, &roster->visitors,   &roster->receptions, &roster->losses};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    tow_status status = tow_random(&roster->instance, sizeof roster->instance);
    return status == TOW_OK ? tow_random(roster->secret, sizeof roster->secret) : status;
}

static tow_peer *take_unaccepted(tow_roster *roster)
{
    tow_list *entry = tow_list_pop(&roster->unaccepted);
    roster->unaccepted_count -= entry != NULL;
    return entry ? TOW_OWNER(entry, tow_peer, unaccepted) : NULL;
}

/* Gives the peer to the oldest accept, or else queues it before `place`. */
static void offer(tow_roster *roster, tow_peer *peer, tow_list *place)
{
    tow_peer_ref(peer);
    tow_op *op = tow_listed_pop(&roster->accepts);
    if (op) {
        op->message.peer = peer;
        tow_op_finish(op, TOW_OK);
    } else {
        tow_list_append(place, &peer->unaccepted);
        roster->unaccepted_count++;
    }
}

/* A program that only receives from any peer never accepts, and must not fill the queue by that.
 * Peers that have gone, and whose messages wait, count towards unexpected_limit instead. */
bool tow_roster_make_room(tow_roster *roster)
{
    size_t count = roster->unaccepted_count + roster->arriving_count;
    TOW_LIST_EACH (entry, &roster->unaccepted) {
        tow_peer *peer = TOW_OWNER(entry, tow_peer, unaccepted);
        if (count < TOW_UNACCEPTED_MAX)
            break;
        if (peer->state != TOW_PEER_GONE)
            continue;
        count--;
        if (!roster->service->holds(peer)) {
            tow_list_remove(entry);
            roster->unaccepted_count--;
            tow_peer_unref(peer);
        }
    }
    return count < TOW_UNACCEPTED_MAX;
}

void tow_roster_announce(tow_roster *roster, tow_peer *peer)
{
    offer(roster, peer, &roster->unaccepted);
}

tow_reception *tow_roster_reception(tow_roster *roster, uint64_t key)
{
    TOW_LIST_EACH (entry, &roster->receptions)
        if (TOW_OWNER(entry, tow_reception, link)->key == key)
            return TOW_OWNER(entry, tow_reception, link);
    return NULL;
}

static tow_status put_back(tow_op *op)
{
    tow_roster *roster = op->message.peer->roster;
    if (!roster->closed)
        offer(roster, op->message.peer, roster->unaccepted.next);
    return TOW_OK;
}

tow_op *tow_roster_accept(tow_roster *roster, const tow_op_settings *settings)
{
    static const tow_op_kind kind = {"accept", tow_listed_stop, tow_op_drop_peer, put_back};
    tow_op *op = tow_op_begin(roster->engine, &kind, settings);
    if (!op)
        return NULL;
    op->message.peer = take_unaccepted(roster);
    if (op->message.peer)
        tow_op_finish(op, TOW_OK);
    else if (roster->closed)
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    else
        tow_listed_add(&roster->accepts, op);
    return op;
}

void tow_roster_close(tow_roster *roster, uint64_t flags)
{
    bool abort = flags & TOW_ABORT;
    roster->closed = true;
    roster->aborted |= abort;
    roster->exiting |= (flags & TOW_AT_EXIT) != 0;
    if (roster->exiting)
        tow_losses_print(roster);
    else if (abort)
        tow_losses_dismiss(roster);
    tow_doors_close(roster);
    tow_dials_close(roster);
    tow_desks_close(roster);
    for (tow_list *entry; (entry = tow_list_pop(&roster->receptions));) {
        tow_reception *reception = TOW_OWNER(entry, tow_reception, link);
        reception->closed(reception);
    }
    for (tow_op *op; (op = tow_listed_pop(&roster->accepts));)
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    for (tow_peer *peer; (peer = take_unaccepted(roster));)
        tow_peer_unref(peer);
    TOW_LIST_EACH (entry, &roster->peers) {
        tow_peer *peer = TOW_OWNER(entry, tow_peer, member);
        tow_peer_start_closing(peer, abort);
        if (roster->exiting)
            tow_peer_prepare_exit(peer);
    }
}

void tow_roster_review(tow_roster *roster)
{
    if (roster->closed && tow_list_empty(&roster->peers) && !roster->memberships)
        roster->emptied(roster);
}
