/* Finding out whether a rank that has gone from a group can still be part of another.
 *
 * A connection that ends proves nothing: the rank may have dropped us, and gone on. So a probe
 * calls its node. If nobody is there, it has exited. Otherwise the node answers whether it has a
 * group of the same lineage that has not been shrunk, and the latest generation that has formed
 * there. */
#include "collective/state.h"

/* The keys of groups are odd. */
#define PROBE_KEY UINT64_C(0x70726f6265000000)

/* A process that is dying may still take a call, and then drop it. Attempts are a tick apart. */
enum { ATTEMPTS = 10 };

/* What a node keeps from its first group on. */
typedef struct registry {
    tow_acceptor acceptor;
    tow_list groups, probes;
} registry;

typedef struct probe {
    tow_list link;
    tow_group *group;
    int rank;
    tow_op *dial;
    tow_watch dialled;
} probe;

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
    TOW_LIST_EACH (entry, &TOW_CONTAINER_OF(acceptor, registry, acceptor)->groups) {
        const tow_group *group = TOW_CONTAINER_OF(entry, tow_group, link);
        if (!group->shrunk && tow_mix(group->nonce, group->lineage) == peer->private_data.detail) {
            frame.size = 1;
            frame.id = TOW_MAX(frame.id, group->formed_generation);
        }
    }
    tow_peer_signal(peer, &frame, NULL, 0);
    tow_peer_start_closing(peer, false);
}

static void on_node_closed(tow_acceptor *acceptor)
{
    (void)acceptor;
}

bool tow_probes_register(tow_group *group, tow_conn_manager *cm)
{
    registry *ours = registry_of(cm);
    if (!ours) {
        ours = cm->protocol_states[TOW_GROUP_PROTOCOL] = malloc(sizeof *ours);
        if (!ours)
            return false;
        ours->acceptor = (tow_acceptor){
            .key = PROBE_KEY, .admits = admit_all, .opened = answer, .closed = on_node_closed};
        tow_list_init(&ours->groups);
        tow_list_init(&ours->probes);
        tow_list_append(&cm->acceptors, &ours->acceptor.link);
    }
    tow_list_append(&ours->groups, &group->link);
    return true;
}

void tow_probes_free(tow_conn_manager *cm)
{
    free(registry_of(cm));
}

static void drop(probe *one)
{
    one->group->members[one->rank].probing = false;
    tow_list_remove(&one->link);
    tow_list_remove(&one->dialled.link);
    tow_op_stop(one->dial, TOW_CANCELLED);
    if (one->dial->message.peer)
        tow_peer_start_closing(one->dial->message.peer, false);
    tow_op_unref(one->dial);
    free(one);
}

static void on_dialled(tow_watch *watch, tow_op *dial)
{
    const probe *one = TOW_CONTAINER_OF(watch, probe, dialled);
    tow_group_member *member = &one->group->members[one->rank];
    if (tow_connect_found_nobody(dial))
        member->vote = TOW_VOTE_VOID;
    else if (dial->status == TOW_TIMEOUT)
        member->vote = TOW_VOTE_COUNTS;
    tow_group_note(one->group);
}

void tow_probe_start(tow_group *group, int rank)
{
    tow_conn_manager *cm = &group->mailbox->cm;
    tow_group_member *member = &group->members[rank];
    if (member->probing)
        return;
    tow_address address;
    tow_conn_private_data private_data = {PROBE_KEY,
                                          tow_mix(member->rank_info->nonce, group->lineage), true};
    tow_op_settings settings = {.timeout = cm->config->peer_timeout, .has_timeout = true};
    probe *one = member->probes++ < ATTEMPTS ? malloc(sizeof *one) : NULL;
    tow_op *dial = NULL;
    if (one && tow_address_decode(member->rank_info->address, member->rank_info->address_size,
                                  &address) == TOW_OK)
        dial = tow_cm_connect(cm, NULL, &address, &private_data, &settings);
    if (!dial) {
        free(one);
        member->vote = TOW_VOTE_COUNTS;
        return;
    }
    *one = (probe){.group = group, .rank = rank, .dial = dial};
    member->probing = true;
    tow_list_init(&one->dialled.link);
    tow_list_append(&registry_of(cm)->probes, &one->link);
    tow_op_watch(dial, &one->dialled, on_dialled);
}

void tow_probe_on_answer(tow_peer *peer, const tow_frame *frame)
{
    const registry *ours = registry_of(peer->cm);
    if (!ours)
        return;
    TOW_LIST_EACH (entry, &ours->probes) {
        const probe *one = TOW_CONTAINER_OF(entry, probe, link);
        if (one->dial->message.peer != peer)
            continue;
        tow_vote present = frame->id > one->group->generation ? TOW_VOTE_AHEAD : TOW_VOTE_COUNTS;
        one->group->members[one->rank].vote = frame->size ? present : TOW_VOTE_VOID;
        tow_group_note(one->group);
    }
}

void tow_probes_drop(tow_group *group, bool all)
{
    TOW_LIST_EACH (entry, &registry_of(&group->mailbox->cm)->probes) {
        probe *one = TOW_CONTAINER_OF(entry, probe, link);
        const tow_peer *peer = one->dial->message.peer;
        bool ended = peer ? peer->state != TOW_PEER_OPEN : !tow_op_pending(one->dial);
        if (one->group == group && (all || ended))
            drop(one);
    }
}
