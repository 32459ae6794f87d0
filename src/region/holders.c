/* The owner's side of a lookup: who waits for a name, and who has been told of a region. */
#include "region/state.h"

typedef struct waiter {
    tow_named named;
    tow_list link;
    tow_side *side;
    uint64_t id;
    char name[];
} waiter;

typedef struct holder {
    tow_list of_region, of_side;
    tow_keyed keyed;
    tow_region *region;
    tow_side *side;
    uint32_t grant;
    bool granted;
} holder;

_Static_assert(TOW_REGION_NAME_MAX + 1 + TOW_WINDOW_KEY_MAX <= TOW_PAYLOAD_MAX,
               "FOUND fits a frame");

static holder *find_holder(tow_side *side, uint64_t id)
{
    tow_keyed *found = tow_index_find(&side->regions->holders, side, id);
    return found ? TOW_OWNER(found, holder, keyed) : NULL;
}

static void drop_holder(holder *old)
{
    tow_list_remove(&old->of_region);
    tow_list_remove(&old->of_side);
    tow_index_remove(&old->side->regions->holders, &old->keyed);
    free(old);
}

/* Returns the size of the key. */
static size_t add_holder(tow_side *side, tow_region *region, char *key)
{
    tow_link *link = side->peer->link;
    holder *made = malloc(sizeof *made);
    if (!made) {
        tow_side_out_of_memory(side);
        return 0;
    }
    *made = (holder){.region = region, .side = side};
    tow_list_append(&region->holders, &made->of_region);
    tow_list_append(&side->holders, &made->of_side);
    tow_index_add(&side->regions->holders, &made->keyed, side, region->exposure.id, 0);
    bool has_window = link->windows && !tow_span_on_gpu(&region->exposure.span);
    size_t size = has_window ? link->windows->grant(link, &region->exposure, &made->grant, key) : 0;
    made->granted = size;
    return size;
}

static void tell(tow_side *side, uint64_t lookup, tow_region *region)
{
    char payload[TOW_PAYLOAD_MAX];
    size_t size = strlen(region->name) + 1;
    memcpy(payload, region->name, size);
    if (!find_holder(side, region->exposure.id))
        size += add_holder(side, region, payload + size);
    uint32_t traits = (region->exposure.writable ? TOW_REGION_WRITABLE : 0) |
                      (tow_span_on_gpu(&region->exposure.span) ? TOW_REGION_ON_GPU : 0);
    tow_frame frame = {TOW_FRAME_FOUND, traits, lookup, region->exposure.id, region->size};
    tow_peer_signal(side->peer, &frame, payload, size);
}

static void drop_waiter(waiter *old)
{
    tow_list_remove(&old->link);
    old->side->waiter_count--;
    tow_index_remove(&old->side->regions->waiters, &old->named.keyed);
    free(old);
}

static void add_waiter(tow_side *side, uint64_t id, const char *name, size_t length)
{
    waiter *made = malloc(sizeof *made + length + 1);
    if (!made) {
        tow_side_out_of_memory(side);
        return;
    }
    *made = (waiter){.side = side, .id = id};
    memcpy(made->name, name, length + 1);
    tow_list_append(&side->waiters, &made->link);
    side->waiter_count++;
    tow_named_add(&side->regions->waiters, &made->named, made->name);
}

static void go_on_preparing(tow_timer *timer)
{
    tow_holders_welcome(TOW_OWNER(timer, tow_region, recheck));
}

/* Whether a lookup can be answered now. Until then it waits, as for a name that is not there. */
static bool prepare(tow_side *side, tow_region *region)
{
    tow_link *link = side->peer->link;
    if (!link->windows || !link->windows->prepare)
        return true;
    if (!region->recheck.due && link->windows->prepare(link, &region->exposure))
        return true;
    if (!region->recheck.due)
        tow_timer_start(link->engine, &region->recheck, TOW_MS, go_on_preparing);
    return false;
}

static void on_lookup(tow_side *side, const tow_frame *frame, const void *payload, size_t size)
{
    char name[TOW_REGION_NAME_MAX + 1];
    size_t length = tow_name_read(payload, size, name);
    if (!length || side->waiter_count == TOW_LOOKUPS_MAX) {
        tow_peer_lose(side->peer, "it looked a region up wrongly");
        return;
    }
    if (side->peer->state != TOW_PEER_OPEN)
        return; /* Our BYE ends its lookup. */
    tow_named *found = tow_named_find(&side->regions->by_name, name);
    if (found && prepare(side, TOW_OWNER(found, tow_region, named)))
        tell(side, frame->id, TOW_OWNER(found, tow_region, named));
    else if (found || frame->size)
        add_waiter(side, frame->id, name, length);
    else
        tow_side_say(side, TOW_FRAME_MISSING, frame->id, 0);
}

static void on_forget(tow_side *side, uint64_t id)
{
    TOW_LIST_EACH (entry, &side->waiters) {
        if (TOW_OWNER(entry, waiter, link)->id == id) {
            drop_waiter(TOW_OWNER(entry, waiter, link));
            return;
        }
    }
}

static void let_go(holder *old)
{
    tow_region *region = old->region;
    drop_holder(old);
    tow_region_review(region);
}

void tow_holders_on_frame(tow_side *side, const tow_frame *frame, const void *payload, size_t size)
{
    if (frame->kind == TOW_FRAME_LOOKUP) {
        on_lookup(side, frame, payload, size);
    } else if (frame->kind == TOW_FRAME_FORGET) {
        on_forget(side, frame->id);
    } else {
        holder *old = find_holder(side, frame->tag);
        if (old && old->region->state == TOW_REGION_CLOSING)
            let_go(old);
    }
}

void tow_holders_on_change(tow_side *side)
{
    TOW_LIST_EACH (entry, &side->waiters)
        drop_waiter(TOW_OWNER(entry, waiter, link));
    if (side->peer->state == TOW_PEER_GONE)
        TOW_LIST_EACH (entry, &side->holders)
            let_go(TOW_OWNER(entry, holder, of_side));
}

void tow_holders_welcome(tow_region *region)
{
    for (tow_named *found; (found = tow_named_find(&region->regions->waiters, region->name));) {
        waiter *one = TOW_OWNER(found, waiter, named);
        if (region->state == TOW_REGION_OPEN && !prepare(one->side, region))
            return;
        tell(one->side, one->id, region);
        drop_waiter(one);
    }
}

void tow_holders_dismiss(tow_region *region)
{
    /* Lookups that came in time still find it, with or without a key. */
    tow_timer_stop(region->regions->roster->engine, &region->recheck);
    tow_holders_welcome(region);
    TOW_LIST_EACH (entry, &region->holders) {
        holder *one = TOW_OWNER(entry, holder, of_region);
        tow_link *link = one->side->peer->link;
        bool harmless = !one->granted || link->windows->revoke(link, one->grant);
        tow_side_say(one->side, TOW_FRAME_REVOKE, 0, region->exposure.id);
        if (harmless)
            drop_holder(one);
    }
}
