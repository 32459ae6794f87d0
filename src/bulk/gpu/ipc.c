/* Exporting a program's own GPU memory to a local peer, which then needs only one copy.
 *
 * Whole allocations are exported. The importer keeps them in the transfer's `remote`: a piece's
 * `start` is the exporter's address, and its `data` the importer's. */
#include "bulk/gpu/ipc.h"

/* Mapping an allocation takes as long as a second copy of far more than this. But the mapping is
 * kept, and programs use their buffers again. */
enum { BYTES_PER_ALLOCATION = 1 << 20 };

/* How long mappings are kept after the last import. What the exporter frees stays allocated while
 * it is mapped. */
#define KEPT_FOR (2 * TOW_SECOND)

/* After a refusal, the exporter does not ask again so soon. */
#define REST (100 * TOW_MS)

static bool is_within(struct iovec part, uint64_t start, uint64_t size)
{
    size_t skip = (uintptr_t)part.iov_base - start;
    return skip < size && part.iov_len <= size - skip;
}

/* Returns their number, or 0 if there are more than `most`. */
static size_t list_allocations(const tow_span *span, tow_gpu_allocation *found, size_t most)
{
    size_t count = 0, at = 0;
    for (size_t i = 0; i < span->count; i++) {
        struct iovec part = {span->pieces[i].data, span->pieces[i].size};
        size_t tried = 0;
        for (; tried < count && !is_within(part, found[at].start, found[at].size); tried++)
            at = (at + 1) % count;
        if (tried < count)
            continue;
        if (count == most)
            return 0;
        at = count++;
        found[at] = tow_gpu_allocation_at(part.iov_base);
        if (!is_within(part, found[at].start, found[at].size))
            return 0;
    }
    return count;
}

static void note_failure(tow_gpu_pipeline *pipeline)
{
    tow_log(pipeline->peer->engine, pipeline->export_failed ? TOW_LOG_DEBUG : TOW_LOG_INFO,
            "a GPU buffer to or from %s is copied twice: %s", pipeline->peer->peer_info.name,
            tow_last_error());
    pipeline->export_failed = true;
}

size_t tow_ipc_export(tow_gpu_pipeline *pipeline, const tow_span *span, char *ipc_export)
{
    tow_gpu_allocation allocations[TOW_IPC_EXPORT_MAX];
    size_t most = TOW_MIN(span->size / BYTES_PER_ALLOCATION, TOW_IPC_EXPORT_MAX), size = 0;
    size_t count =
        tow_now() - pipeline->refused_at < REST ? 0 : list_allocations(span, allocations, most);
    if (count && tow_ucx_ipc_export(pipeline->peer->cm->config, span->mem_attrs->device,
                                    allocations, count, ipc_export, &size) != TOW_OK)
        note_failure(pipeline);
    return size;
}

static bool has_imported(const tow_list *transfers)
{
    TOW_LIST_EACH (entry, transfers)
        if (TOW_CONTAINER_OF(entry, tow_transfer, link)->path == TOW_IPC)
            return true;
    return false;
}

static void close_imports_when_free(tow_timer *timer)
{
    tow_gpu_pipeline *pipeline = TOW_CONTAINER_OF(timer, tow_gpu_pipeline, import_timer);
    bool busy = has_imported(&pipeline->unready) || has_imported(&pipeline->receiving);
    for (int i = 0; i < TOW_CHUNKS; i++) /* Those of a dropped transfer are in no list. */
        busy |= pipeline->in[i].state != TOW_CHUNK_FREE && pipeline->in[i].path == TOW_IPC;
    if (busy)
        tow_timer_start(pipeline->peer->engine, timer, REST / 4, close_imports_when_free);
    else
        tow_ipc_close(pipeline);
}

bool tow_ipc_import(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *ipc_export,
                    size_t size)
{
    tow_status status =
        tow_ucx_ipc_import(pipeline->peer->cm->config, transfer->span.mem_attrs->device, ipc_export,
                           size, &pipeline->ipc_exporter, &transfer->remote);
    if (status != TOW_OK)
        note_failure(pipeline);
    tow_timer_start(pipeline->peer->engine, &pipeline->import_timer,
                    status == TOW_OK ? KEPT_FOR : 0, close_imports_when_free);
    return status == TOW_OK;
}

/* NULL if it was not exported. The search starts at `*at`, where the last one ended. */
static char *translate(const tow_span *exported, struct iovec place, size_t *at)
{
    for (size_t tried = 0; tried < exported->count; tried++, *at = (*at + 1) % exported->count) {
        const tow_piece *whole = &exported->pieces[*at];
        if (is_within(place, whole->start, whole->size))
            return whole->data + ((uintptr_t)place.iov_base - whole->start);
    }
    return NULL;
}

bool tow_ipc_translate(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *places,
                       size_t size)
{
    size_t count = size / sizeof(struct iovec), at = 0;
    tow_span *part = &chunk->part.span;
    *part = (tow_span){.pieces = malloc((count + 1) * sizeof(tow_piece))};
    if (!part->pieces) {
        tow_peer_lose(pipeline->peer, TOW_OUT_OF_MEMORY_TEXT);
        return false;
    }
    for (; part->count < count; part->count++) {
        struct iovec place;
        memcpy(&place, (const char *)places + part->count * sizeof place, sizeof place);
        char *here = translate(&chunk->whole->remote, place, &at);
        if (!here || !place.iov_len)
            return false;
        part->pieces[part->count] = (tow_piece){here, part->size, place.iov_len};
        part->size += place.iov_len;
    }
    return part->size == chunk->part.size;
}

void tow_ipc_close(tow_gpu_pipeline *pipeline)
{
    tow_timer_stop(pipeline->peer->engine, &pipeline->import_timer);
    if (pipeline->ipc_exporter)
        tow_ucx_ipc_close(pipeline->ipc_exporter);
    pipeline->ipc_exporter = NULL;
}
