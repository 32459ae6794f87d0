/* A node's peers as a whole: accepting them, and closing them all. */
#include "peer/conn_manager.h"
#include "peer/connect.h"
#include "peer/peer.h"

static tow_status read_advertise(const char *text, tow_host_port *advertise)
{
    tow_sockaddrs found;
    if (!text)
        return TOW_OK;
    if (tow_host_port_parse(text, advertise) != TOW_OK || advertise->is_path || !*advertise->host ||
        strpbrk(advertise->host, TOW_WHITE_SPACE ",") ||
        strlen(advertise->host) + sizeof "[]:65535" > sizeof advertise->host ||
        (tow_host_port_resolve(advertise, true, &found) == TOW_OK &&
         tow_sockaddr_is_wildcard(found.at)))
        return tow_fail(TOW_INVALID,
                        "advertise is \"%.80s\": give the \"host\" or \"host:port\" by which "
                        "others reach this node",
                        text);
    return TOW_OK;
}

tow_status tow_cm_init(tow_conn_manager *cm, tow_engine *engine, const tow_config *config,
                       void (*emptied)(tow_conn_manager *))
{
    *cm = (tow_conn_manager){
        engine, config, sizeof(tow_peer), emptied, .ports = config->ports, .listening.spare = -1};
    tow_tcp_init(&cm->tcp, engine);
    tow_ucx_init(&cm->ucx, engine, config);
    tow_list *lists[] = {&cm->peers,
                         &cm->unaccepted,
                         &cm->accepts,
                         &cm->dials,
                         &cm->listening.listen_sockets,
                         &cm->listening.pending_conns,
                         &cm->acceptors,
                         &cm->losses.peers};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    tow_status status = read_advertise(config->advertise, &cm->advertise);
    if (status == TOW_OK && cm->advertise.port + cm->ports.last - cm->ports.first > UINT16_MAX)
        status =
            tow_fail(TOW_INVALID, "from advertise's port, the range of ports would pass 65535: "
                                  "advertise the one that leads to the first of the range");
    if (status == TOW_OK)
        status = tow_random(&cm->instance, sizeof cm->instance);
    return status == TOW_OK ? tow_random(cm->secret, sizeof cm->secret) : status;
}

static tow_peer *take_unaccepted(tow_conn_manager *cm)
{
    tow_list *entry = tow_list_pop(&cm->unaccepted);
    cm->unaccepted_count -= entry != NULL;
    return entry ? TOW_CONTAINER_OF(entry, tow_peer, unaccepted) : NULL;
}

/* Gives the peer to the oldest accept, or else queues it before `position`. */
static void offer(tow_conn_manager *cm, tow_peer *peer, tow_list *position)
{
    tow_peer_ref(peer);
    tow_op *op = tow_listed_pop(&cm->accepts);
    if (op) {
        op->message.peer = peer;
        tow_op_finish(op, TOW_OK);
    } else {
        tow_list_append(position, &peer->unaccepted);
        cm->unaccepted_count++;
    }
}

/* A program that only receives from any peer never accepts, and must not fill the queue by that.
 * Peers that have gone, and whose messages wait, count towards unexpected_limit instead. */
bool tow_cm_make_room(tow_conn_manager *cm)
{
    size_t count = cm->unaccepted_count + cm->arriving_count;
    TOW_LIST_EACH (entry, &cm->unaccepted) {
        tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, unaccepted);
        if (count < TOW_UNACCEPTED_MAX)
            break;
        if (peer->state != TOW_PEER_GONE)
            continue;
        count--;
        if (!tow_protocols_hold(peer)) {
            tow_list_remove(entry);
            cm->unaccepted_count--;
            tow_peer_unref(peer);
        }
    }
    return count < TOW_UNACCEPTED_MAX;
}

void tow_cm_announce(tow_conn_manager *cm, tow_peer *peer)
{
    offer(cm, peer, &cm->unaccepted);
}

tow_acceptor *tow_cm_acceptor(tow_conn_manager *cm, uint64_t key)
{
    TOW_LIST_EACH (entry, &cm->acceptors)
        if (TOW_CONTAINER_OF(entry, tow_acceptor, link)->key == key)
            return TOW_CONTAINER_OF(entry, tow_acceptor, link);
    return NULL;
}

static tow_status put_back(tow_op *op)
{
    tow_conn_manager *cm = op->message.peer->cm;
    if (!cm->closed)
        offer(cm, op->message.peer, cm->unaccepted.next);
    return TOW_OK;
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    (void)op;
    tow_format(text, capacity, "a caller");
}

tow_op *tow_cm_accept(tow_conn_manager *cm, const tow_op_settings *settings)
{
    TOW_ASSERT_LOCKED(cm->engine);
    static const tow_op_kind kind = {"accept", tow_listed_stop, tow_op_drop_peer, put_back, awaits};
    tow_op *op = tow_op_begin(cm->engine, &kind, settings);
    if (!op)
        return NULL;
    op->message.peer = take_unaccepted(cm);
    if (op->message.peer)
        tow_op_finish(op, TOW_OK);
    else if (cm->closed)
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    else
        tow_listed_add(&cm->accepts, op);
    return op;
}

void tow_cm_close(tow_conn_manager *cm, uint64_t flags)
{
    TOW_ASSERT_LOCKED(cm->engine);
    bool abort = flags & TOW_ABORT;
    cm->closed = true;
    cm->aborted |= abort;
    cm->exiting |= (flags & TOW_AT_EXIT) != 0;
    if (cm->exiting)
        tow_losses_print(cm);
    else if (abort)
        tow_losses_dismiss(cm);
    tow_listen_sockets_close(cm);
    tow_protocols_close(cm);
    for (tow_list *entry; (entry = tow_list_pop(&cm->acceptors));) {
        tow_acceptor *acceptor = TOW_CONTAINER_OF(entry, tow_acceptor, link);
        acceptor->closed(acceptor);
    }
    tow_dials_close(cm); /* After the acceptors, since a group ends its connects in its own way. */
    for (tow_op *op; (op = tow_listed_pop(&cm->accepts));)
        tow_op_fail(op, TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    for (tow_peer *peer; (peer = take_unaccepted(cm));)
        tow_peer_unref(peer);
    TOW_LIST_EACH (entry, &cm->peers) {
        tow_peer *peer = TOW_CONTAINER_OF(entry, tow_peer, member);
        tow_peer_start_closing(peer, abort);
        if (cm->exiting)
            tow_peer_prepare_exit(peer);
    }
}

void tow_cm_progress(tow_conn_manager *cm)
{
    if (cm->closed && tow_list_empty(&cm->peers) && !cm->close_holds)
        cm->emptied(cm);
}
