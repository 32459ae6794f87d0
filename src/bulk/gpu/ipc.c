/* Exporting a program's own GPU memory to a local peer, which then needs only one copy.
 *
 * Whole allocations are exported. The importer keeps them in the transfer's `remote`: a piece's
 * `start` is the exporter's address, and its `data` the importer's. */
#include "bulk/gpu/ipc.h"

/* Mapping an allocation takes as long as a second copy of far more than this. But the mapping is
 * kept, and programs use their buffers again. */
enum { BYTES_PER_ALLOCATION = 1 << 20 };

/* After a refusal, the exporter does not ask again so soon. */
#define REST (100 * TOW_MS)

static bool is_within(struct iovec part, uint64_t start, uint64_t size)
{
    size_t skip = (uintptr_t)part.iov_base - start;
    return skip < size && part.iov_len <= size - skip;
}

void tow_ipc_note_failure(tow_gpu_pipeline *pipeline)
{
    tow_log(pipeline->peer->engine, pipeline->export_failed ? TOW_LOG_DEBUG : TOW_LOG_INFO,
            "a GPU buffer to or from %s is copied twice: %s", pipeline->peer->peer_info.name,
            tow_last_error());
    pipeline->export_failed = true;
}

size_t tow_ipc_find(const tow_gpu_export *exports, size_t count, struct iovec part, size_t guess)
{
    for (size_t tried = 0; tried < count; tried++) {
        size_t at = (guess + tried) % count;
        if (is_within(part, exports[at].allocation.start, exports[at].allocation.size))
            return at;
    }
    return count;
}

size_t tow_ipc_export_span(tow_gpu_pipeline *pipeline, const tow_span *span,
                           tow_gpu_export *exports, size_t most)
{
    size_t count = 0, at = 0;
    for (size_t i = 0; i < span->count; i++) {
        struct iovec part = {span->pieces[i].data, span->pieces[i].size};
        at = tow_ipc_find(exports, count, part, at);
        if (at < count)
            continue;
        if (count++ == most)
            return 0;
        if (tow_gpu_export_at(span->mem_attrs->device, part.iov_base, &exports[at]) != TOW_OK) {
            tow_ipc_note_failure(pipeline);
            return 0;
        }
        if (!is_within(part, exports[at].allocation.start, exports[at].allocation.size))
            return 0;
    }
    return count;
}

size_t tow_ipc_export(tow_gpu_pipeline *pipeline, const tow_span *span, tow_gpu_export *exports)
{
    size_t most = TOW_MIN(span->size / BYTES_PER_ALLOCATION, TOW_IPC_EXPORT_MAX);
    return tow_now() - pipeline->refused_at < REST
               ? 0
               : tow_ipc_export_span(pipeline, span, exports, most);
}

static tow_status import_each(tow_gpu_pipeline *pipeline, int device, const char *exports,
                              size_t count, tow_span *mapped)
{
    *mapped = (tow_span){.pieces = malloc(count * sizeof(tow_piece))};
    if (!mapped->pieces)
        return tow_fail_memory();
    for (; mapped->count < count; mapped->count++) {
        tow_gpu_export theirs;
        tow_gpu_import *import;
        memcpy(&theirs, exports + mapped->count * sizeof theirs, sizeof theirs);
        tow_status status = tow_imports_get(pipeline, device, &theirs, &import);
        if (status != TOW_OK)
            return status;
        mapped->pieces[mapped->count] =
            (tow_piece){import->data, theirs.allocation.start, theirs.allocation.size};
        tow_imports_put(pipeline, import);
    }
    return TOW_OK;
}

bool tow_ipc_import(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *exports,
                    size_t size)
{
    size_t count = size / sizeof(tow_gpu_export);
    if (!count || count > TOW_IPC_EXPORT_MAX)
        return false;
    tow_status status =
        import_each(pipeline, transfer->span.mem_attrs->device, exports, count, &transfer->remote);
    if (status != TOW_OK && status != TOW_PENDING)
        tow_ipc_note_failure(pipeline);
    if (status != TOW_OK)
        tow_span_free(&transfer->remote);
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
