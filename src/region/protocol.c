/* Joins regions to peers, and holds what both ends of an access need. */
#include "peer/conn_manager.h"
#include "region/access.h"
#include "region/expose.h"
#include "region/fragments.h"
#include "region/holders.h"
#include "region/lookup.h"
#include "region/state.h"
#include "region/steps.h"
#include "region/target.h"

tow_region_peer *tow_region_peer_get(tow_peer *peer)
{
    if (tow_region_peer_of(peer))
        return tow_region_peer_of(peer);
    tow_region_peer *region_peer = malloc(sizeof *region_peer);
    if (!region_peer)
        return NULL;
    *region_peer =
        (tow_region_peer){.peer = peer, .regions = peer->cm->protocol_states[TOW_REGION_PROTOCOL]};
    tow_list *lists[] = {
        &region_peer->target.waiters,         &region_peer->target.holders,
        &region_peer->target.target_requests, &region_peer->target.answers,
        &region_peer->initiator.fragments,    &region_peer->initiator.lookups,
        &region_peer->initiator.remotes,      &region_peer->initiator.accesses,
        &region_peer->initiator.queue,        &region_peer->initiator.notifications};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    peer->protocol_states[TOW_REGION_PROTOCOL] = region_peer;
    return region_peer;
}

static void on_frame(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size)
{
    tow_region_peer *region_peer = tow_region_peer_get(peer);
    if (!region_peer) {
        tow_peer_lose(peer, TOW_OUT_OF_MEMORY_TEXT);
        return;
    }
    switch (frame->kind) {
    case TOW_FRAME_LOOKUP:
    case TOW_FRAME_FORGET:
    case TOW_FRAME_RELEASED:
        tow_holders_on_frame(region_peer, frame, payload, size);
        break;
    case TOW_FRAME_FOUND:
    case TOW_FRAME_MISSING:
    case TOW_FRAME_REVOKE:
        tow_lookup_on_frame(region_peer, frame, payload, size);
        break;
    case TOW_FRAME_READ:
    case TOW_FRAME_WRITE:
    case TOW_FRAME_ATOMIC:
        tow_target_requests_on_frame(region_peer, frame, payload, size);
        break;
    case TOW_FRAME_ANSWER:
        tow_fragments_on_frame(region_peer, frame, payload, size);
        break;
    default:
        tow_peer_lose(peer, "it sent a frame of an unknown kind");
    }
}

static void on_room(tow_peer *peer)
{
    tow_target_requests_on_room(tow_region_peer_of(peer));
    tow_access_pump(tow_region_peer_of(peer));
}

static void on_change(tow_peer *peer)
{
    tow_region_peer *region_peer = tow_region_peer_of(peer);
    if (peer->state == TOW_PEER_GONE) {
        tow_target_requests_on_gone(region_peer);
        tow_fragments_on_gone(region_peer);
    }
    tow_access_progress_all(region_peer);
    tow_lookup_on_change(region_peer);
    tow_holders_on_change(region_peer);
}

static bool drained(const tow_peer *peer)
{
    return tow_list_empty(&tow_region_peer_of(peer)->initiator.accesses);
}

static bool quiet(const tow_peer *peer)
{
    const tow_region_peer *region_peer = tow_region_peer_of(peer);
    return !region_peer->target.target_request_count && !region_peer->initiator.fragment_count;
}

static void each_index(tow_regions *regions, void (*apply)(tow_index *))
{
    apply(&regions->by_name);
    apply(&regions->by_id);
    apply(&regions->waiters);
    apply(&regions->holders);
    apply(&regions->remotes);
}

static void free_regions(tow_conn_manager *cm)
{
    each_index(cm->protocol_states[TOW_REGION_PROTOCOL], tow_index_free);
}

void tow_regions_init(tow_regions *regions, tow_conn_manager *cm)
{
    static const tow_protocol protocol = {.frame = on_frame,
                                          .room = on_room,
                                          .changed = on_change,
                                          .drained = drained,
                                          .quiet = quiet,
                                          .close = tow_regions_let_go,
                                          .free = free_regions,
                                          .free_peer = free};
    *regions = (tow_regions){.cm = cm};
    tow_list_init(&regions->open);
    each_index(regions, tow_index_init);
    tow_steps_init(regions);
    cm->protocols[TOW_REGION_PROTOCOL] = &protocol;
    cm->protocol_states[TOW_REGION_PROTOCOL] = regions;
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
        tow_named *entry = TOW_CONTAINER_OF(keyed, tow_named, keyed);
        if (!strcmp(entry->name, name))
            return entry;
        keyed = TOW_CONTAINER_OF(keyed->peers.link.next, tow_keyed, peers.link);
        if (keyed == first)
            break;
    }
    return NULL;
}
