#include "bulk/gpu/host_export.h"
#include "bulk/gpu/virtual.h"

#define KEPT_FOR (2 * TOW_SECOND)
#define SWEEP_EVERY (KEPT_FOR / 4)

enum { IMPORTS_MAX = 4096 };

static tow_gpu_import *import_at(tow_list *entry)
{
    return TOW_CONTAINER_OF(entry, tow_gpu_import, link);
}

void tow_imports_init(tow_gpu_pipeline *pipeline)
{
    tow_list_init(&pipeline->imports.all);
}

static bool reads(const tow_transfer *transfer, const tow_gpu_import *import)
{
    const tow_span *remote = &transfer->remote;
    for (size_t i = 0; remote->pieces && i < remote->count; i++)
        if (remote->pieces[i].data == import->data)
            return true;
    return !remote->pieces && remote->data == import->data;
}

static bool any_reads(const tow_list *transfers, const tow_gpu_import *import)
{
    TOW_LIST_EACH (entry, transfers)
        if (reads(TOW_CONTAINER_OF(entry, tow_transfer, link), import))
            return true;
    return false;
}

/* A transfer that has stopped is in neither list, while its chunks may still be copied. */
static bool in_use(const tow_gpu_pipeline *pipeline, const tow_gpu_import *import)
{
    if (import->references || !import->data)
        return import->references;
    for (int i = 0; i < TOW_CHUNKS; i++)
        if (pipeline->in[i].whole && reads(pipeline->in[i].whole, import))
            return true;
    return any_reads(&pipeline->unready, import) || any_reads(&pipeline->receiving, import);
}

/* Unmaps those that were last asked for before that time. Returns whether one is left that no
 * window holds. */
static bool close_unused(tow_gpu_pipeline *pipeline, uint64_t before)
{
    bool unheld = false;
    tow_list unused;
    tow_list_init(&unused);
    TOW_LIST_EACH (entry, &pipeline->imports.all) {
        if (import_at(entry)->used_at < before && !in_use(pipeline, import_at(entry))) {
            tow_list_move(&unused, entry);
            pipeline->imports.count--;
            if (import_at(entry)->theirs.on_host) {
                tow_list_remove(entry);
                tow_host_import_free(import_at(entry));
            }
        } else {
            unheld |= !import_at(entry)->references;
        }
    }
    tow_gpu_imports_close(&unused);
    return unheld;
}

static void sweep(tow_timer *timer)
{
    tow_gpu_pipeline *pipeline = TOW_CONTAINER_OF(timer, tow_gpu_pipeline, imports.sweep);
    if (close_unused(pipeline, tow_now() - KEPT_FOR))
        tow_timer_start(pipeline->peer->engine, timer, SWEEP_EVERY, sweep);
}

static bool overlap(const tow_gpu_allocation *a, const tow_gpu_allocation *b)
{
    return a->start < b->start + b->size && b->start < a->start + a->size;
}

/* GPU memory that could not be mapped is forgotten, so that the next call tries anew. Host memory
 * that CUDA has refused is kept as failed. */
static tow_status refer(tow_gpu_pipeline *pipeline, tow_gpu_import *found, tow_gpu_import **import)
{
    tow_status status = found->theirs.on_host               ? tow_host_import_poll(found)
                        : found->theirs.allocation.block_id ? TOW_OK
                                                            : tow_gpu_import_poll(found);
    bool failed = status != TOW_OK && status != TOW_PENDING;
    if (failed && !found->theirs.on_host) {
        tow_list_remove(&found->link);
        pipeline->imports.count--;
        free(found);
        return status;
    }
    found->failed = failed;
    found->references++;
    if (status == TOW_OK)
        *import = found;
    else
        tow_imports_put(pipeline, found);
    return status;
}

static tow_status add(tow_gpu_pipeline *pipeline, int device, const tow_gpu_export *theirs,
                      tow_gpu_import **import)
{
    if (pipeline->imports.count == IMPORTS_MAX)
        return TOW_IMPORT_LATER;
    tow_gpu_import *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_gpu_import){.theirs = *theirs, .device = device};
    if (theirs->on_host && !tow_host_import_open(pipeline->peer->link, made)) {
        free(made);
        return tow_fail(TOW_UNSUPPORTED, "this process may not map its host memory");
    }
    tow_list_append(&pipeline->imports.all, &made->link);
    pipeline->imports.count++;
    if (theirs->allocation.block_id)
        tow_virtual_ask(pipeline);
    else if (!theirs->on_host)
        tow_gpu_import_open(made);
    return refer(pipeline, made, import);
}

/* Another allocation at the same addresses was freed, and must be unmapped first. */
tow_status tow_imports_get(tow_gpu_pipeline *pipeline, int device, const tow_gpu_export *theirs,
                           tow_gpu_import **import)
{
    bool obstructed = false;
    TOW_LIST_EACH (entry, &pipeline->imports.all) {
        tow_gpu_import *old = import_at(entry);
        bool same =
            !memcmp(&old->theirs.allocation, &theirs->allocation, sizeof theirs->allocation);
        if (same && old->device == device && old->failed) /* It is tried again once it expires. */
            return TOW_IMPORT_LATER;
        if (same && old->device == device)
            return refer(pipeline, old, import);
        if (!same && overlap(&old->theirs.allocation, &theirs->allocation)) {
            old->used_at = 0;
            obstructed = true;
        }
    }
    if (!obstructed)
        return add(pipeline, device, theirs, import);
    close_unused(pipeline, 1);
    return TOW_IMPORT_LATER;
}

void tow_imports_put(tow_gpu_pipeline *pipeline, tow_gpu_import *import)
{
    import->references--;
    import->used_at = tow_now();
    if (tow_peer_state_of(pipeline->peer) >= TOW_PEER_ENDING)
        close_unused(pipeline, TOW_NEVER);
    else if (!pipeline->imports.sweep.due)
        tow_timer_start(pipeline->peer->engine, &pipeline->imports.sweep, KEPT_FOR + TOW_MS, sweep);
}

void tow_imports_end(tow_gpu_pipeline *pipeline)
{
    tow_timer_stop(pipeline->peer->engine, &pipeline->imports.sweep);
    if (pipeline->imports.asked)
        pipeline->imports.asked->references--;
    pipeline->imports.asked = NULL;
    pipeline->imports.mapping = false;
    close_unused(pipeline, TOW_NEVER);
}
