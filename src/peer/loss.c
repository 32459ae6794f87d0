/* Losses that the program has yet to be told of.
 *
 * A peer that goes without all that was sent to it stays in the roster's `losses` until the program
 * has been told: by an op of that peer that the program holds, or by a flush or a close of the
 * node, each of which reports one loss. Once the node is closing for an exit, nobody will look at
 * an op, and losses go to standard error. */
#include "peer/peer.h"

#include <stdio.h>

static void describe(const tow_peer *peer, char text[TOW_TEXT_MAX])
{
    const char *name = peer->party.name;
    if (peer->verdict == TOW_PEER_LOST)
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s is lost, and may lack the last messages that were sent to it: %s",
                   name, peer->why);
    else if (peer->verdict == TOW_TIMEOUT)
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s may lack the last messages that were sent to it: nothing moved for "
                   "peer_timeout (%g s) while closing. If such pauses are normal, raise that",
                   name, tow_to_seconds(peer->roster->config->peer_timeout));
    else
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s may lack the last messages that were sent to it, since closing was "
                   "aborted",
                   name);
}

static void describe_overflow(tow_roster *roster, char text[TOW_TEXT_MAX])
{
    tow_format(text, TOW_TEXT_MAX,
               "%zu more peers are lost, and may lack the last messages that were sent to them",
               roster->unlisted_losses);
    roster->unlisted_losses = 0;
}

static void print(const char *text)
{
    (void)fprintf(stderr, "towline: %s\n", text);
}

/* May free the peer. */
static void unlist(tow_peer *peer)
{
    if (tow_list_empty(&peer->loss.link))
        return;
    tow_list_remove(&peer->loss.link);
    peer->roster->loss_count--;
    tow_peer_unref(peer);
}

static tow_peer *oldest(const tow_roster *roster)
{
    return tow_list_empty(&roster->losses) ? NULL
                                           : TOW_OWNER(roster->losses.next, tow_peer, loss.link);
}

void tow_loss_dismiss(tow_peer *peer)
{
    peer->loss.dismissed = true;
    unlist(peer);
}

static void print_loss(tow_peer *peer)
{
    char text[TOW_TEXT_MAX];
    describe(peer, text);
    tow_scrub(text);
    print(text);
    tow_loss_dismiss(peer);
}

static bool is_due(const tow_peer *peer)
{
    const tow_loss *loss = &peer->loss;
    const tow_roster *roster = peer->roster;
    if (peer->heard_bye || loss->dismissed || loss->told || !tow_list_empty(&loss->link))
        return false;
    if (peer->verdict == TOW_CLOSED)
        return loss->unacknowledged && roster->exiting && roster->aborted;
    return peer->verdict != TOW_OK && (loss->unacknowledged || loss->send_failed);
}

void tow_loss_review(tow_peer *peer)
{
    tow_roster *roster = peer->roster;
    if (!is_due(peer))
        return;
    if (roster->exiting) {
        print_loss(peer);
    } else if (roster->loss_count == TOW_LOSSES_MAX) {
        roster->unlisted_losses++;
        peer->loss.dismissed = true;
    } else {
        tow_list_append(&roster->losses, &tow_peer_ref(peer)->loss.link);
        roster->loss_count++;
    }
}

void tow_loss_tell(tow_peer *peer, tow_op *op)
{
    if (op->references == 1 || op->ignored)
        return;
    op->tells_of_loss = op->party == &peer->party;
    peer->loss.told++;
    unlist(peer);
}

void tow_loss_fail(tow_peer *peer, tow_op *op)
{
    char text[TOW_TEXT_MAX];
    tow_status verdict = peer->verdict;
    describe(peer, text);
    tow_loss_tell(peer, op);
    tow_op_fail(op, verdict, "%s", text);
}

void tow_op_ignore(tow_op *op)
{
    tow_engine *engine = op->engine;
    if (!engine || tow_engine_enter(engine) != TOW_OK)
        return;
    op->ignored = true;
    if (op->tells_of_loss) {
        tow_peer *peer = TOW_OWNER(op->party, tow_peer, party);
        op->tells_of_loss = false;
        peer->loss.told--;
        tow_loss_review(peer);
    }
    tow_engine_unlock(engine);
}

void tow_losses_report(tow_roster *roster, tow_op *op)
{
    tow_peer *peer = oldest(roster);
    if (peer) {
        op->message.peer = tow_peer_ref(peer);
        op->party = &peer->party;
        tow_loss_fail(peer, op);
    } else if (roster->unlisted_losses) {
        char text[TOW_TEXT_MAX];
        describe_overflow(roster, text);
        tow_op_fail(op, TOW_PEER_LOST, "%s", text);
    } else {
        tow_op_finish(op, TOW_OK);
    }
}

void tow_losses_dismiss(tow_roster *roster)
{
    for (tow_peer *peer; (peer = oldest(roster));)
        tow_loss_dismiss(peer);
    roster->unlisted_losses = 0;
}

void tow_losses_print(tow_roster *roster)
{
    for (tow_peer *peer; (peer = oldest(roster));)
        print_loss(peer);
    if (roster->unlisted_losses) {
        char text[TOW_TEXT_MAX];
        describe_overflow(roster, text);
        print(text);
    }
}
