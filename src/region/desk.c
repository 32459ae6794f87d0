/* Joins regions to peers, and holds what both ends of an access need. */
#include "region/state.h"

tow_side *tow_side_get(tow_peer *peer)
{
    if (tow_side_of(peer))
        return tow_side_of(peer);
    tow_side *side = malloc(sizeof *side);
    if (!side)
        return NULL;
    *side = (tow_side){.peer = peer, .regions = peer->roster->desk_states[TOW_REGION_DESK]};
    tow_list *lists[] = {&side->waiters, &side->holders, &side->jobs,    &side->answers,
                         &side->legs,    &side->lookups, &side->remotes, &side->accesses,
                         &side->queue,   &side->notices};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    peer->desk_states[TOW_REGION_DESK] = side;
    return side;
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_side *side = tow_side_get(peer);
    if (!side) {
        tow_peer_lose(peer, "memory ran out on this side");
        return;
    }
    switch (frame->kind) {
    case TOW_FRAME_LOOKUP:
    case TOW_FRAME_FORGET:
    case TOW_FRAME_RELEASED:
        tow_holders_on_frame(side, frame, payload, size);
        break;
    case TOW_FRAME_FOUND:
    case TOW_FRAME_MISSING:
    case TOW_FRAME_REVOKE:
        tow_lookup_on_frame(side, frame, payload, size);
        break;
    case TOW_FRAME_READ:
    case TOW_FRAME_WRITE:
    case TOW_FRAME_ATOMIC:
    case TOW_FRAME_READ_DONE:
        tow_jobs_on_frame(side, frame, payload, size);
        break;
    case TOW_FRAME_GO:
    case TOW_FRAME_ANSWER:
        tow_legs_on_frame(side, frame, payload, size);
        break;
    default:
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
    }
}

static void on_room(tow_peer *peer)
{
    tow_jobs_on_room(tow_side_of(peer));
    tow_access_pump(tow_side_of(peer));
}

static void on_moved(tow_peer *peer, tow_transfer *transfer)
{
    tow_haul *haul = TOW_OWNER(transfer, tow_haul, transfer);
    haul->moving = false;
    if (haul->is_job)
        tow_jobs_on_moved(tow_side_of(peer), haul);
    else
        tow_legs_on_moved(tow_side_of(peer), haul);
}

static void on_change(tow_peer *peer)
{
    tow_side *side = tow_side_of(peer);
    if (peer->state == TOW_PEER_GONE) {
        tow_jobs_on_gone(side);
        tow_legs_on_gone(side);
    }
    tow_access_review_all(side);
    tow_lookup_on_change(side);
    tow_holders_on_change(side);
}

static bool drained(const tow_peer *peer)
{
    return tow_list_empty(&tow_side_of(peer)->accesses);
}

static bool quiet(const tow_peer *peer)
{
    const tow_side *side = tow_side_of(peer);
    return !side->job_count && !side->leg_count;
}

static void each_index(tow_regions *regions, void (*apply)(tow_index *))
{
    apply(&regions->by_name);
    apply(&regions->by_id);
    apply(&regions->waiters);
    apply(&regions->holders);
    apply(&regions->remotes);
}

static void free_regions(tow_roster *roster)
{
    each_index(roster->desk_states[TOW_REGION_DESK], tow_index_free);
}

void tow_regions_init(tow_regions *regions, tow_roster *roster)
{
    static const tow_desk desk = {.frame = on_frame,
                                  .room = on_room,
                                  .moved = on_moved,
                                  .changed = on_change,
                                  .drained = drained,
                                  .quiet = quiet,
                                  .free = free_regions};
    *regions = (tow_regions){.roster = roster};
    tow_list_init(&regions->open);
    each_index(regions, tow_index_init);
    tow_access_init_poller(regions);
    roster->desks[TOW_REGION_DESK] = &desk;
    roster->desk_states[TOW_REGION_DESK] = regions;
}

tow_status tow_name_check(const char *name)
{
    size_t length = name ? strlen(name) : 0;
    if (length && length <= TOW_REGION_NAME_MAX)
        return TOW_OK;
    return tow_fail(TOW_INVALID, "a region's name has from 1 to %d bytes, not %zu",
                    TOW_REGION_NAME_MAX, length);
}

size_t tow_name_read(const char *payload, size_t size, char name[TOW_REGION_NAME_MAX + 1])
{
    size = TOW_MIN(size, TOW_REGION_NAME_MAX + 1);
    if (size)
        memcpy(name, payload, size);
    size_t length = strnlen(name, size);
    return length < size ? length : 0;
}

void tow_named_add(tow_index *index, tow_named *entry, const char *name)
{
    entry->name = name;
    tow_index_add(index, &entry->keyed, NULL, tow_hash(name, strlen(name)), 0);
}

tow_named *tow_named_find(const tow_index *index, const char *name)
{
    tow_keyed *first = tow_index_find(index, NULL, tow_hash(name, strlen(name)));
    for (tow_keyed *keyed = first; keyed;) {
        tow_named *entry = TOW_OWNER(keyed, tow_named, keyed);
        if (!strcmp(entry->name, name))
            return entry;
        keyed = TOW_OWNER(keyed->peers.link.next, tow_keyed, peers.link);
        if (keyed == first)
            break;
    }
    return NULL;
}

void tow_haul_init(tow_haul *haul, uint64_t id, tow_verb verb, bool is_job)
{
    *haul = (tow_haul){.id = id, .verb = verb, .is_job = is_job};
    /* Our reads and the peer's writes move the same way, and each side counts for itself. */
    haul->transfer.id = TOW_TRANSFER_ID(TOW_REGION_FRAMES, 2 * id + (verb == TOW_WRITE));
    haul->transfer.layer = TOW_REGION_FRAMES;
}

bool tow_haul_divert(tow_haul *haul, tow_peer *peer)
{
    tow_transfer *transfer = &haul->transfer;
    if (!haul->moving)
        return true;
    if (!haul->scratch) {
        haul->scratch = calloc(1, transfer->size);
        if (!haul->scratch) {
            tow_link_break(peer->link, "memory ran out on this side");
            return false;
        }
        tow_span_free(&transfer->span);
        transfer->span = tow_span_of(haul->scratch, transfer->size);
    }
    return tow_transfer_divert(peer, transfer);
}

void tow_haul_free(tow_haul *haul)
{
    tow_span_free(&haul->transfer.span);
    free(haul->scratch);
    free(haul);
}
