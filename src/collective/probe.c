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
    tow_reception reception;
    tow_list groups, probes;
} registry;

typedef struct probe {
    tow_list link;
    tow_group *group;
    int rank;
    tow_op *dial;
    tow_watch dialled;
} probe;

static registry *registry_of(const tow_roster *roster)
{
    return roster->desk_states[TOW_GROUP_DESK];
}

static bool admit_all(tow_reception *reception, const tow_peer *peer)
{
    (void)reception;
    (void)peer;
    return true;
}

static void answer(tow_reception *reception, tow_peer *peer)
{
    tow_frame frame = {.kind = TOW_FRAME_PRESENCE};
    TOW_LIST_EACH (entry, &TOW_OWNER(reception, registry, reception)->groups) {
        const tow_group *group = TOW_OWNER(entry, tow_group, link);
        if (!group->shrunk && tow_mix(group->nonce, group->lineage) == peer->purpose.detail) {
            frame.size = 1;
            frame.id = TOW_MAX(frame.id, group->formed_generation);
        }
    }
    tow_peer_signal(peer, &frame, NULL, 0);
    tow_peer_start_closing(peer, false);
}

static void on_node_closed(tow_reception *reception)
{
    (void)reception;
}

bool tow_probes_register(tow_group *group, tow_roster *roster)
{
    registry *ours = registry_of(roster);
    if (!ours) {
        ours = roster->desk_states[TOW_GROUP_DESK] = malloc(sizeof *ours);
        if (!ours)
            return false;
        ours->reception = (tow_reception){
            .key = PROBE_KEY, .admits = admit_all, .opened = answer, .closed = on_node_closed};
        tow_list_init(&ours->groups);
        tow_list_init(&ours->probes);
        tow_list_append(&roster->receptions, &ours->reception.link);
    }
    tow_list_append(&ours->groups, &group->link);
    return true;
}

void tow_probes_free(tow_roster *roster)
{
    free(registry_of(roster));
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
    const probe *one = TOW_OWNER(watch, probe, dialled);
    tow_fellow *member = &one->group->members[one->rank];
    if (tow_connect_found_nobody(dial))
        member->vote = TOW_VOTE_VOID;
    else if (dial->status == TOW_TIMEOUT)
        member->vote = TOW_VOTE_COUNTS;
    tow_group_note(one->group);
}

void tow_probe_start(tow_group *group, int rank)
{
    tow_roster *roster = &group->mailbox->roster;
    tow_fellow *member = &group->members[rank];
    if (member->probing)
        return;
    tow_address address;
    tow_purpose purpose = {PROBE_KEY, tow_mix(member->card->nonce, group->lineage), true};
    tow_op_settings settings = {.timeout = roster->config->peer_timeout, .has_timeout = true};
    probe *one = member->probes++ < ATTEMPTS ? malloc(sizeof *one) : NULL;
    tow_op *dial = NULL;
    if (one &&
        tow_address_decode(member->card->address, member->card->address_size, &address) == TOW_OK)
        dial = tow_roster_connect(roster, NULL, &address, &purpose, &settings);
    if (!dial) {
        free(one);
        member->vote = TOW_VOTE_COUNTS;
        return;
    }
    *one = (probe){.group = group, .rank = rank, .dial = dial};
    member->probing = true;
    tow_list_init(&one->dialled.link);
    tow_list_append(&registry_of(roster)->probes, &one->link);
    tow_op_watch(dial, &one->dialled, on_dialled);
}

void tow_probe_on_answer(tow_peer *peer, const tow_frame *frame)
{
    const registry *ours = registry_of(peer->roster);
    if (!ours)
        return;
    TOW_LIST_EACH (entry, &ours->probes) {
        const probe *one = TOW_OWNER(entry, probe, link);
        if (one->dial->message.peer != peer)
            continue;
        tow_vote present = frame->id > one->group->generation ? TOW_VOTE_AHEAD : TOW_VOTE_COUNTS;
        one->group->members[one->rank].vote = frame->size ? present : TOW_VOTE_VOID;
        tow_group_note(one->group);
    }
}

void tow_probes_drop(tow_group *group, bool all)
{
    TOW_LIST_EACH (entry, &registry_of(&group->mailbox->roster)->probes) {
        probe *one = TOW_OWNER(entry, probe, link);
        const tow_peer *peer = one->dial->message.peer;
        bool ended = peer ? peer->state != TOW_PEER_OPEN : !tow_op_pending(one->dial);
        if (one->group == group && (all || ended))
            drop(one);
    }
}
