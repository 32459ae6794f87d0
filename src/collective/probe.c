#include "collective/probe.h"

#include "collective/conn.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"

/* This is even, so it cannot be a key from tow_group_acceptor_key(), which are all odd. */
#define PROBE_KEY UINT64_C(0x70726f6265000000)

/* A process that is dying may still accept a connection, and then drop it. Attempts are a tick
 * apart. */
enum { ATTEMPTS = 10 };

/* What a node keeps from its first group on. */
typedef struct registry {
    tow_acceptor acceptor;
    tow_list lineages, probes;
} registry;

static registry *registry_of(const tow_conn_manager *cm)
{
    return cm->protocol_states[TOW_GROUP_PROTOCOL];
}

static tow_accept_decision admit_all(tow_acceptor *acceptor, const tow_peer *peer)
{
    (void)acceptor;
    (void)peer;
    return TOW_ACCEPT;
}

static void answer(tow_acceptor *acceptor, tow_peer *peer)
{
    tow_frame frame = {.kind = TOW_FRAME_MEMBER_STATE};
    TOW_LIST_EACH (entry, &TOW_CONTAINER_OF(acceptor, registry, acceptor)->lineages) {
        const tow_lineage *each = TOW_CONTAINER_OF(entry, tow_lineage, link);
        if (!each->shrunk && tow_mix(each->nonce, each->id) == peer->private_data.detail) {
            frame.member_state.present = 1;
            frame.member_state.generation =
                TOW_MAX(frame.member_state.generation, each->formed_generation);
        }
    }
    tow_peer_signal(peer, &frame, NULL, 0);
    tow_peer_start_closing(peer, false);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    (void)acceptor;
}

bool tow_lineage_init(tow_group *group)
{
    tow_conn_manager *cm = group->mailbox->cm;
    registry *ours = registry_of(cm);
    if (!ours) {
        ours = cm->protocol_states[TOW_GROUP_PROTOCOL] = malloc(sizeof *ours);
        if (!ours)
            return false;
        ours->acceptor = (tow_acceptor){
            .key = PROBE_KEY, .admits = admit_all, .opened = answer, .closed = on_node_closed};
        tow_list_init(&ours->lineages);
        tow_list_init(&ours->probes);
        tow_list_append(&cm->acceptors, &ours->acceptor.link);
    }
    *group->lineage = (tow_lineage){.id = group->id, .nonce = group->nonce};
    tow_list_append(&ours->lineages, &group->lineage->link);
    return true;
}

void tow_lineage_inherit(tow_lineage *child, const tow_lineage *parent)
{
    child->id = parent->id;
    child->generation = parent->generation + 1;
    child->formed_generation = parent->formed_generation;
}

void tow_lineage_formed(tow_lineage *lineage)
{
    lineage->absentees = (tow_absentees){0};
    lineage->formed_generation = lineage->generation;
}

void tow_lineage_leave(tow_lineage *lineage)
{
    tow_list_remove(&lineage->link);
}

void tow_probes_free(tow_conn_manager *cm)
{
    free(registry_of(cm));
}

static void on_connect_ended(tow_watch *watch, tow_op *connect)
{
    tow_probe *probe = TOW_CONTAINER_OF(watch, tow_probe, watch);
    if (tow_connect_found_nobody(connect))
        probe->vote = TOW_VOTE_VOID;
    else if (connect->status == TOW_TIMEOUT)
        probe->vote = TOW_VOTE_COUNTS;
    tow_group_note(probe->group);
}

void tow_probe_start(tow_probe *probe, tow_group *group, int rank)
{
    tow_conn_manager *cm = group->mailbox->cm;
    const tow_rank_info *info = group->members[rank].rank_info;
    if (probe->connect)
        return;
    tow_address address;
    tow_conn_private_data private_data = {PROBE_KEY, tow_mix(info->nonce, group->lineage->id), true,
                                          ""};
    tow_op_settings settings = {.timeout = cm->config->peer_timeout};
    if (probe->attempts++ < ATTEMPTS &&
        tow_address_decode(info->address, info->address_size, &address) == TOW_OK)
        probe->connect = tow_cm_connect(cm, NULL, &address, &private_data, &settings);
    if (!probe->connect) {
        probe->vote = TOW_VOTE_COUNTS;
        return;
    }
    probe->group = group;
    tow_list_append(&registry_of(cm)->probes, &probe->link);
    tow_op_watch(probe->connect, &probe->watch, on_connect_ended);
}

bool tow_probe_ended(const tow_probe *probe)
{
    const tow_op *connect = probe->connect;
    if (!connect || tow_op_pending(connect))
        return false;
    return !connect->message.peer || connect->message.peer->state != TOW_PEER_OPEN;
}

void tow_probe_stop(tow_probe *probe)
{
    tow_op *connect = probe->connect;
    if (!connect)
        return;
    probe->connect = NULL;
    tow_list_remove(&probe->link);
    tow_list_remove(&probe->watch.link);
    tow_op_stop(connect, TOW_CANCELLED);
    if (connect->message.peer)
        tow_peer_start_closing(connect->message.peer, false);
    tow_op_unref(connect);
}

void tow_probe_on_answer(tow_peer *peer, const tow_frame *frame)
{
    const registry *ours = registry_of(peer->cm);
    if (!ours)
        return;
    TOW_LIST_EACH (entry, &ours->probes) {
        tow_probe *probe = TOW_CONTAINER_OF(entry, tow_probe, link);
        if (probe->connect->message.peer != peer)
            continue;
        bool ahead = frame->member_state.generation > probe->group->lineage->generation;
        probe->vote = !frame->member_state.present ? TOW_VOTE_VOID
                      : ahead                      ? TOW_VOTE_AHEAD
                                                   : TOW_VOTE_COUNTS;
        tow_group_note(probe->group);
    }
}
