/* The life of a region on its owner's side. */
#include "region/expose.h"
#include "gpu/span.h"
#include "peer/conn_manager.h"
#include "region/holders.h"
#include "region/target.h"

typedef struct closer {
    tow_listed_op listed;
    tow_region *region;
} closer;

static tow_engine *engine_of(const tow_region *region)
{
    return region->regions->cm->engine;
}

static void unref(tow_region *region)
{
    if (--region->references)
        return;
    tow_engine_release(engine_of(region));
    free(region);
}

tow_region *tow_region_find(const tow_regions *regions, uint64_t id)
{
    tow_keyed *found = tow_index_find(&regions->by_id, NULL, id);
    return found ? TOW_CONTAINER_OF(found, tow_region, by_id) : NULL;
}

static tow_status check_room(const tow_regions *regions, const char *name)
{
    if (regions->cm->closed)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    if (tow_named_find(&regions->by_name, name))
        return tow_fail(
            TOW_INVALID,
            "a region named \"%s\" is exposed already: close it, or choose another name", name);
    if (regions->count == TOW_REGIONS_MAX)
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "a node exposes at most %d regions: close some, or expose a list of "
                        "buffers as one",
                        TOW_REGIONS_MAX);
    return TOW_OK;
}

static void publish(tow_regions *regions, tow_region *region)
{
    region->mr.id = ++regions->last_id;
    tow_list *lists[] = {&region->holders, &region->target_requests, &region->closers};
    for (size_t i = 0; i < TOW_COUNT(lists); i++)
        tow_list_init(lists[i]);
    tow_engine_retain(engine_of(region));
    tow_list_append(&regions->open, &region->link);
    regions->count++;
    tow_named_add(&regions->by_name, &region->named, region->name);
    tow_index_add(&regions->by_id, &region->by_id, NULL, region->mr.id, 0);
    tow_holders_answer_waiters(region);
}

static void free_mr(tow_mr *mr)
{
    for (tow_list *entry; (entry = tow_list_pop(&mr->registrations));) {
        tow_registration *registration = TOW_CONTAINER_OF(entry, tow_registration, link);
        registration->release(registration);
    }
    tow_span_free(&mr->span);
}

tow_status tow_regions_expose(tow_regions *regions, const char *name, const tow_buffer *parts,
                              size_t count, bool writable, tow_region **region)
{
    tow_engine *engine = regions->cm->engine;
    tow_span span;
    tow_status status = tow_name_check(name);
    if (status == TOW_OK)
        status = tow_span_init(&span, parts, count);
    if (status != TOW_OK)
        return status;
    size_t name_size = strlen(name) + 1;
    tow_region *made = malloc(sizeof *made + name_size);
    if (!made) {
        tow_span_free(&span);
        return tow_fail_memory();
    }
    *made = (tow_region){{.span = span, .writable = writable}, regions, 2, .size = span.size};
    memcpy(made->name, name, name_size);
    tow_list_init(&made->mr.registrations);
    if (tow_span_on_gpu(&span) && regions->cm->config->transports & TOW_USE_CUDA) {
        tow_gpu_region_export(&made->mr);
        tow_direct_register(regions->cm, &made->mr);
    }
    status = tow_engine_enter(engine);
    if (status != TOW_OK)
        goto free_all;
    status = check_room(regions, name);
    if (status == TOW_OK)
        publish(regions, made);
    else
        free_mr(&made->mr); /* A registration with the cards is released under the lock. */
    tow_engine_unlock(engine);
    if (status != TOW_OK)
        goto free_all;
    *region = made;
    return TOW_OK;
free_all:
    free_mr(&made->mr);
    free(made);
    return status;
}

static bool waits_for_gpu(tow_region *region);

static void go_on_closing(tow_timer *timer)
{
    tow_region *region = TOW_CONTAINER_OF(timer, tow_region, gpu_recheck);
    tow_conn_manager *cm = region->regions->cm;
    cm->close_holds--;
    if (!waits_for_gpu(region))
        tow_region_progress(region);
    tow_cm_progress(cm);
}

/* The GPU thread may be asking about the region's events, on behalf of a window. */
static bool waits_for_gpu(tow_region *region)
{
    if (region->gpu_recheck.due)
        return true;
    if (!tow_span_on_gpu(&region->mr.span) || tow_gpu_span_let_go(&region->mr.span))
        return false;
    region->regions->cm->close_holds++;
    tow_timer_start(engine_of(region), &region->gpu_recheck, TOW_MS, go_on_closing);
    return true;
}

void tow_regions_let_go(tow_conn_manager *cm)
{
    const tow_regions *regions = cm->protocol_states[TOW_REGION_PROTOCOL];
    TOW_LIST_EACH (entry, &regions->open)
        waits_for_gpu(TOW_CONTAINER_OF(entry, tow_region, link));
}

void tow_region_progress(tow_region *region)
{
    TOW_ASSERT_LOCKED(engine_of(region));
    if (region->state != TOW_REGION_CLOSING || !tow_list_empty(&region->target_requests) ||
        !tow_list_empty(&region->holders) || waits_for_gpu(region))
        return;
    region->state = TOW_REGION_CLOSED;
    tow_timer_stop(engine_of(region), &region->recheck);
    free_mr(&region->mr);
    for (tow_op *op; (op = tow_listed_pop(&region->closers));)
        tow_op_finish(op, TOW_OK);
    unref(region);
}

static void start_closing(tow_region *region)
{
    tow_regions *regions = region->regions;
    if (region->state != TOW_REGION_OPEN)
        return;
    region->state = TOW_REGION_CLOSING;
    tow_list_remove(&region->link);
    regions->count--;
    tow_index_remove(&regions->by_name, &region->named.keyed);
    tow_index_remove(&regions->by_id, &region->by_id);
    tow_holders_revoke(region);
    region->references++;
    tow_target_requests_evict(region);
    tow_region_progress(region);
    unref(region); // NOLINT(clang-analyzer-unix.Malloc): the reference above has kept it.
}

void tow_regions_shut_down(tow_regions *regions)
{
    TOW_LIST_EACH (entry, &regions->open)
        start_closing(TOW_CONTAINER_OF(entry, tow_region, link));
}

static void stop(tow_op *op)
{
    closer *waiter = (closer *)op;
    tow_list_remove(&waiter->listed.link);
    tow_op_fail(op, op->stopping,
                "the region \"%s\" is still closing, since a peer is using it: leave its memory "
                "alone, and wait for close again",
                waiter->region->name);
}

static tow_op *await_closing(tow_region *region, const tow_op_settings *settings)
{
    static const tow_op_kind kind = {.name = "close", .stop = stop};
    if (region->state == TOW_REGION_CLOSED)
        return &tow_op_done;
    tow_op *op = tow_op_begin(engine_of(region), &kind, settings);
    if (op) {
        ((closer *)op)->region = region;
        tow_listed_add(&region->closers, op);
    }
    return op;
}

tow_status tow_region_close(tow_region *region, const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = engine_of(region);
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = await_closing(region, &settings);
    if (started)
        start_closing(region);
    return tow_op_leave(engine, started, op);
}

const char *tow_region_name(const tow_region *region)
{
    return region->name;
}

uint64_t tow_region_size(const tow_region *region)
{
    return region->size;
}

bool tow_region_writable(const tow_region *region)
{
    return region->mr.writable;
}

void tow_region_release(tow_region *region)
{
    tow_engine *engine = region ? engine_of(region) : NULL;
    if (!engine || tow_engine_inherited(engine))
        return;
    tow_engine_lock(engine);
    unref(region);
    tow_engine_unlock(engine);
}
