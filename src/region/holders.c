/* The owner's side of a lookup: who waits for a name, and who has been told of a region. */
#include "region/holders.h"
#include "peer/conn_manager.h"
#include "region/expose.h"

typedef struct waiter {
    tow_named named;
    tow_list link;
    tow_region_peer *region_peer;
    uint64_t id;
    char name[];
} waiter;

typedef struct holder {
    tow_list of_region, of_region_peer;
    tow_keyed keyed;
    tow_region *region;
    tow_region_peer *region_peer;
    uint32_t grant;
    const tow_window_methods *granted_by; /* NULL if it has no key. */
    bool awaits_key;
} holder;

_Static_assert(TOW_REGION_NAME_MAX + 1 + TOW_WINDOW_KEY_MAX <= TOW_PAYLOAD_MAX,
               "FOUND fits a frame");

static holder *find_holder(tow_region_peer *region_peer, uint64_t id)
{
    tow_keyed *found = tow_index_find(&region_peer->regions->holders, region_peer, id);
    return found ? TOW_CONTAINER_OF(found, holder, keyed) : NULL;
}

static void drop_holder(holder *old)
{
    tow_list_remove(&old->of_region);
    tow_list_remove(&old->of_region_peer);
    tow_index_remove(&old->region_peer->regions->holders, &old->keyed);
    free(old);
}

static holder *add_holder(tow_region_peer *region_peer, tow_region *region)
{
    holder *made = malloc(sizeof *made);
    if (!made) {
        tow_region_peer_out_of_memory(region_peer);
        return NULL;
    }
    *made = (holder){.region = region, .region_peer = region_peer, .awaits_key = true};
    tow_list_append(&region->holders, &made->of_region);
    tow_list_append(&region_peer->target.holders, &made->of_region_peer);
    tow_index_add(&region_peer->regions->holders, &made->keyed, region_peer, region->mr.id, 0);
    return made;
}

static const tow_window_methods *windows_of(const tow_region_peer *region_peer,
                                            const tow_region *region)
{
    return tow_windows_for(region_peer->peer->link, tow_span_on_gpu(&region->mr.span));
}

static void send_late_keys(tow_timer *timer);

/* If it is not, this looks again later. */
static bool key_is_ready(const holder *one)
{
    tow_region *region = one->region;
    const tow_window_methods *windows = windows_of(one->region_peer, region);
    if (!windows || !windows->ready || windows->ready(&region->mr))
        return true;
    if (!region->recheck.due)
        tow_timer_start(one->region_peer->peer->engine, &region->recheck, TOW_MS, send_late_keys);
    return false;
}

/* Returns the size of the key. */
static size_t grant(holder *one, char *key)
{
    const tow_window_methods *windows = windows_of(one->region_peer, one->region);
    tow_link *link = one->region_peer->peer->link;
    size_t size = windows ? windows->grant(link, &one->region->mr, &one->grant, key) : 0;
    one->granted_by = size ? windows : NULL;
    one->awaits_key = false;
    return size;
}

static void send_found(tow_region_peer *region_peer, uint64_t lookup, tow_region *region)
{
    char payload[TOW_PAYLOAD_MAX];
    size_t size = strlen(region->name) + 1;
    memcpy(payload, region->name, size);
    holder *one = find_holder(region_peer, region->mr.id);
    if (!one)
        one = add_holder(region_peer, region);
    if (one && one->awaits_key && key_is_ready(one))
        size += grant(one, payload + size);
    const tow_span *span = &region->mr.span;
    uint32_t traits = region->mr.writable ? TOW_REGION_WRITABLE : 0;
    if (tow_span_on_gpu(span))
        traits |= TOW_REGION_ON_GPU | (uint32_t)span->mem_attrs->device << TOW_REGION_DEVICE_SHIFT;
    tow_frame frame = {.found = {TOW_FRAME_FOUND, .traits = traits, .lookup = lookup,
                                 .region = region->mr.id, .size = region->size}};
    tow_peer_signal(region_peer->peer, &frame, payload, size);
}

static void send_late_keys(tow_timer *timer)
{
    tow_region *region = TOW_CONTAINER_OF(timer, tow_region, recheck);
    TOW_LIST_EACH (entry, &region->holders) {
        holder *one = TOW_CONTAINER_OF(entry, holder, of_region);
        if (one->awaits_key && one->region_peer->peer->state == TOW_PEER_OPEN && key_is_ready(one))
            send_found(one->region_peer, 0, region);
    }
}

static void drop_waiter(waiter *old)
{
    tow_list_remove(&old->link);
    old->region_peer->target.waiter_count--;
    tow_index_remove(&old->region_peer->regions->waiters, &old->named.keyed);
    free(old);
}

static void add_waiter(tow_region_peer *region_peer, uint64_t id, const char *name, size_t length)
{
    waiter *made = malloc(sizeof *made + length + 1);
    if (!made) {
        tow_region_peer_out_of_memory(region_peer);
        return;
    }
    *made = (waiter){.region_peer = region_peer, .id = id};
    memcpy(made->name, name, length + 1);
    tow_list_append(&region_peer->target.waiters, &made->link);
    region_peer->target.waiter_count++;
    tow_named_add(&region_peer->regions->waiters, &made->named, made->name);
}

static void go_on_preparing(tow_timer *timer)
{
    tow_holders_answer_waiters(TOW_CONTAINER_OF(timer, tow_region, recheck));
}

/* Whether a lookup can be answered now. Until then it waits, as for a name that is not there. */
static bool prepare(tow_region_peer *region_peer, tow_region *region)
{
    tow_link *link = region_peer->peer->link;
    const tow_window_methods *windows = windows_of(region_peer, region);
    if (!windows || !windows->prepare)
        return true;
    if (!region->recheck.due && windows->prepare(link, &region->mr))
        return true;
    if (!region->recheck.due)
        tow_timer_start(link->engine, &region->recheck, TOW_MS, go_on_preparing);
    return false;
}

static void on_lookup(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                      size_t size)
{
    char name[TOW_REGION_NAME_MAX + 1];
    size_t length = tow_name_read(payload, size, name);
    if (!length || region_peer->target.waiter_count == TOW_LOOKUPS_MAX) {
        tow_peer_lose(region_peer->peer, "it looked a region up wrongly");
        return;
    }
    if (region_peer->peer->state != TOW_PEER_OPEN)
        return; /* Our BYE ends its lookup. */
    tow_named *found = tow_named_find(&region_peer->regions->by_name, name);
    if (found && prepare(region_peer, TOW_CONTAINER_OF(found, tow_region, named)))
        send_found(region_peer, frame->lookup.id, TOW_CONTAINER_OF(found, tow_region, named));
    else if (found || frame->lookup.waits)
        add_waiter(region_peer, frame->lookup.id, name, length);
    else
        tow_region_peer_say(region_peer,
                            (tow_frame){.lookup = {TOW_FRAME_MISSING, .id = frame->lookup.id}});
}

static void on_forget(tow_region_peer *region_peer, uint64_t id)
{
    TOW_LIST_EACH (entry, &region_peer->target.waiters) {
        if (TOW_CONTAINER_OF(entry, waiter, link)->id == id) {
            drop_waiter(TOW_CONTAINER_OF(entry, waiter, link));
            return;
        }
    }
}

static void let_go(holder *old)
{
    tow_region *region = old->region;
    drop_holder(old);
    tow_region_progress(region);
}

void tow_holders_on_frame(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                          size_t size)
{
    if (frame->kind == TOW_FRAME_LOOKUP) {
        on_lookup(region_peer, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_FORGET) {
        on_forget(region_peer, frame->lookup.id);
    } else {
        holder *old = find_holder(region_peer, frame->revoke.region);
        if (old && old->region->state == TOW_REGION_CLOSING)
            let_go(old);
    }
}

void tow_holders_on_change(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->target.waiters)
        drop_waiter(TOW_CONTAINER_OF(entry, waiter, link));
    if (region_peer->peer->state == TOW_PEER_GONE)
        TOW_LIST_EACH (entry, &region_peer->target.holders)
            let_go(TOW_CONTAINER_OF(entry, holder, of_region_peer));
}

void tow_holders_answer_waiters(tow_region *region)
{
    for (tow_named *found; (found = tow_named_find(&region->regions->waiters, region->name));) {
        waiter *one = TOW_CONTAINER_OF(found, waiter, named);
        if (region->state == TOW_REGION_OPEN && !prepare(one->region_peer, region))
            return;
        send_found(one->region_peer, one->id, region);
        drop_waiter(one);
    }
}

void tow_holders_revoke(tow_region *region)
{
    /* Lookups that came in time still find it, with or without a key. */
    tow_timer_stop(region->regions->cm->engine, &region->recheck);
    tow_holders_answer_waiters(region);
    TOW_LIST_EACH (entry, &region->holders) {
        holder *one = TOW_CONTAINER_OF(entry, holder, of_region);
        tow_link *link = one->region_peer->peer->link;
        bool harmless = !one->granted_by || one->granted_by->revoke(link, one->grant);
        tow_region_peer_say(one->region_peer,
                            (tow_frame){.revoke = {TOW_FRAME_REVOKE, .region = region->mr.id}});
        if (harmless)
            drop_holder(one);
    }
}
