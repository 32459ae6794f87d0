/* Losses that the program has yet to be told of.
 *
 * A peer that goes without all that was sent to it stays in its node's tow_losses until the program
 * has been told: by an op of that peer that the program holds, or by a flush or a close of the
 * node, each of which reports one loss. Once the node is closing for an exit, nobody will look at
 * an op, and losses go to standard error. */
#include "peer/conn_manager.h"
#include "peer/peer.h"

static void describe(const tow_peer *peer, char text[TOW_TEXT_MAX])
{
    const char *name = peer->peer_info.name;
    if (peer->close_status == TOW_PEER_LOST)
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s is lost, and may lack the last messages that were sent to it: %s",
                   name, peer->why);
    else if (peer->close_status == TOW_TIMEOUT)
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s may lack the last messages that were sent to it: nothing moved for "
                   "peer_timeout (%g s) while closing. If such pauses are normal, raise that",
                   name, tow_to_seconds(peer->cm->config->peer_timeout));
    else
        tow_format(text, TOW_TEXT_MAX,
                   "the peer %s may lack the last messages that were sent to it, since closing was "
                   "aborted",
                   name);
}

static void describe_overflow(tow_conn_manager *cm, char text[TOW_TEXT_MAX])
{
    tow_format(text, TOW_TEXT_MAX,
               "%zu more peers are lost, and may lack the last messages that were sent to them",
               cm->losses.unlisted);
    cm->losses.unlisted = 0;
}

static void print(const char *text)
{
    tow_print_error(text);
}

/* May free the peer. */
static void unlist(tow_peer *peer)
{
    if (tow_list_empty(&peer->loss.link))
        return;
    tow_list_remove(&peer->loss.link);
    peer->cm->losses.count--;
    tow_peer_unref(peer);
}

static tow_peer *oldest(const tow_conn_manager *cm)
{
    return tow_list_empty(&cm->losses.peers)
               ? NULL
               : TOW_CONTAINER_OF(cm->losses.peers.next, tow_peer, loss.link);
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
    const tow_conn_manager *cm = peer->cm;
    if (peer->heard_bye || loss->dismissed || loss->told || !tow_list_empty(&loss->link))
        return false;
    if (peer->close_status == TOW_CLOSED)
        return loss->unacknowledged && cm->exiting && cm->aborted;
    return peer->close_status != TOW_OK && (loss->unacknowledged || loss->send_failed);
}

void tow_loss_progress(tow_peer *peer)
{
    tow_conn_manager *cm = peer->cm;
    if (!is_due(peer))
        return;
    if (cm->exiting) {
        print_loss(peer);
    } else if (cm->losses.count == TOW_LOSSES_MAX) {
        cm->losses.unlisted++;
        peer->loss.dismissed = true;
    } else {
        tow_list_append(&cm->losses.peers, &tow_peer_ref(peer)->loss.link);
        cm->losses.count++;
    }
}

void tow_loss_tell(tow_peer *peer, tow_op *op)
{
    if (op->references == 1 || op->ignored)
        return;
    op->tells_of_loss = op->peer_info == &peer->peer_info;
    peer->loss.told++;
    unlist(peer);
}

void tow_loss_fail(tow_peer *peer, tow_op *op)
{
    char text[TOW_TEXT_MAX];
    tow_status close_status = peer->close_status;
    describe(peer, text);
    tow_loss_tell(peer, op);
    tow_op_fail(op, close_status, "%s", text);
}

void tow_op_ignore(tow_op *op)
{
    tow_engine *engine = op->engine;
    if (!engine || tow_engine_enter(engine) != TOW_OK)
        return;
    op->ignored = true;
    if (op->tells_of_loss) {
        tow_peer *peer = TOW_CONTAINER_OF(op->peer_info, tow_peer, peer_info);
        op->tells_of_loss = false;
        peer->loss.told--;
        tow_loss_progress(peer);
    }
    tow_engine_unlock(engine);
}

void tow_losses_report(tow_conn_manager *cm, tow_op *op)
{
    tow_peer *peer = oldest(cm);
    if (peer) {
        op->message.peer = tow_peer_ref(peer);
        op->peer_info = &peer->peer_info;
        tow_loss_fail(peer, op);
    } else if (cm->losses.unlisted) {
        char text[TOW_TEXT_MAX];
        describe_overflow(cm, text);
        tow_op_fail(op, TOW_PEER_LOST, "%s", text);
    } else {
        tow_op_finish(op, TOW_OK);
    }
}

void tow_losses_dismiss(tow_conn_manager *cm)
{
    for (tow_peer *peer; (peer = oldest(cm));)
        tow_loss_dismiss(peer);
    cm->losses.unlisted = 0;
}

void tow_losses_print(tow_conn_manager *cm)
{
    for (tow_peer *peer; (peer = oldest(cm));)
        print_loss(peer);
    if (cm->losses.unlisted) {
        char text[TOW_TEXT_MAX];
        describe_overflow(cm, text);
        print(text);
    }
}
