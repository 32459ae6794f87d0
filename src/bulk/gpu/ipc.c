/* Exporting a program's own GPU memory to a local peer, which then needs only one copy.
 *
 * Whole allocations are exported. The importer keeps them in the transfer's `remote`: a piece's
 * `start` is the exporter's address, and its `data` the importer's. */
#include "bulk/gpu/ipc.h"
#include "bulk/gpu/host_export.h"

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

/* Takes as much off the front of `rest` as lies before the address `end`. */
static struct iovec cut_at(struct iovec *rest, uint64_t end)
{
    struct iovec part = {rest->iov_base, TOW_MIN(rest->iov_len, end - (uintptr_t)rest->iov_base)};
    *rest = (struct iovec){(void *)((uintptr_t)part.iov_base + part.iov_len),
                           rest->iov_len - part.iov_len};
    return part;
}

struct iovec tow_ipc_cut(const tow_gpu_export *exports, size_t count, struct iovec *rest,
                         size_t *at)
{
    *at = tow_ipc_find(exports, count, (struct iovec){rest->iov_base, 1}, *at);
    return *at == count
               ? (struct iovec){0}
               : cut_at(rest, exports[*at].allocation.start + exports[*at].allocation.size);
}

tow_status tow_ipc_export_span(const tow_span *span, tow_gpu_export *exports, size_t most,
                               size_t *count)
{
    size_t found = 0, at = 0;
    bool on_gpu = tow_span_on_gpu(span);
    *count = 0;
    for (size_t i = 0; i < span->count; i++) {
        if (on_gpu && !span->mem_attrs->each[i].on_gpu)
            continue;
        tow_piece piece = tow_span_piece(span, i);
        for (struct iovec rest = {piece.data, piece.size}; rest.iov_len;) {
            if (tow_ipc_cut(exports, found, &rest, &at).iov_len)
                continue;
            if (found++ == most || (!on_gpu && !tow_host_export_at(rest.iov_base, &exports[at])))
                return TOW_OK;
            if (!on_gpu)
                continue;
            tow_status status =
                tow_gpu_export_at(span->mem_attrs->device, rest.iov_base, &exports[at]);
            if (status != TOW_OK)
                return status;
        }
    }
    *count = found;
    return TOW_OK;
}

void tow_ipc_note_offer(tow_gpu_pipeline *pipeline, const tow_gpu_export *exports, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pipeline->offered_virtual |= exports[i].allocation.block_id != 0;
}

static size_t most_exports(const tow_span *span)
{
    return TOW_MIN(span->size / BYTES_PER_ALLOCATION, TOW_IPC_EXPORT_MAX);
}

bool tow_ipc_may_pay(const tow_gpu_pipeline *pipeline, const tow_span *span)
{
    return most_exports(span) && tow_now() - pipeline->refused_at >= REST;
}

typedef struct export_result {
    size_t count;
    tow_gpu_export exports[];
} export_result;

static tow_status run_export(const tow_span *span, void *argument, void *result)
{
    export_result *made = result;
    (void)argument;
    return tow_ipc_export_span(span, made->exports, most_exports(span), &made->count);
}

bool tow_ipc_export(tow_gpu_pipeline *pipeline, const tow_span *span, tow_gpu_export *exports,
                    size_t *count)
{
    static const tow_span_work work = {.run = run_export, .early = true};
    if (!tow_span_on_gpu(span))
        return tow_ipc_export_span(span, exports, most_exports(span), count) == TOW_OK;
    tow_status status = tow_gpu_span_run(
        span, &work, NULL, sizeof(export_result) + most_exports(span) * sizeof *exports);
    if (status == TOW_PENDING)
        return false;
    *count = 0;
    if (status == TOW_OK) {
        const export_result *made = tow_gpu_span_result(span);
        *count = made->count;
        memcpy(exports, made->exports, *count * sizeof *exports);
        tow_ipc_note_offer(pipeline, exports, *count);
    } else {
        tow_ipc_note_failure(pipeline);
    }
    tow_gpu_span_let_go(span);
    return true;
}

static tow_status import_each(tow_gpu_pipeline *pipeline, int device, const char *exports,
                              size_t count, tow_span *mapped)
{
    *mapped = (tow_span){.pieces = malloc(count * sizeof(tow_piece))};
    if (!mapped->pieces)
        return tow_fail_memory();
    bool all_mapped = true, pending = false;
    for (; mapped->count < count; mapped->count++) {
        tow_gpu_export theirs;
        tow_gpu_import *import;
        memcpy(&theirs, exports + mapped->count * sizeof theirs, sizeof theirs);
        tow_status status = tow_imports_get(pipeline, device, &theirs, &import);
        pending |= status == TOW_PENDING;
        if (status == TOW_PENDING)
            continue;
        if (status != TOW_OK)
            return status;
        mapped->pieces[mapped->count] =
            (tow_piece){import->data, theirs.allocation.start, theirs.allocation.size};
        all_mapped &= import->data != NULL;
        tow_imports_put(pipeline, import);
    }
    return !all_mapped ? TOW_IMPORT_LATER : pending ? TOW_PENDING : TOW_OK;
}

tow_status tow_ipc_import(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *exports,
                          size_t size)
{
    size_t count = size / sizeof(tow_gpu_export);
    if (!count || count > TOW_IPC_EXPORT_MAX)
        return TOW_INVALID;
    tow_status status =
        import_each(pipeline, transfer->span.mem_attrs->device, exports, count, &transfer->remote);
    if (status != TOW_OK && status != TOW_PENDING && status != TOW_IMPORT_LATER)
        tow_ipc_note_failure(pipeline);
    if (status != TOW_OK)
        tow_span_free(&transfer->remote);
    return status;
}

/* The export that has the first byte of `place`, or NULL. The search starts at `*at`, where the
 * last one ended. */
static const tow_piece *find_mapped(const tow_span *exported, struct iovec place, size_t *at)
{
    for (size_t tried = 0; tried < exported->count; tried++, *at = (*at + 1) % exported->count) {
        const tow_piece *whole = &exported->pieces[*at];
        if (is_within((struct iovec){place.iov_base, 1}, whole->start, whole->size))
            return whole;
    }
    return NULL;
}

/* Gives `part` a piece for each export that a place lies in, or only counts them if it has no
 * `pieces`. False unless all of the places were exported, and add up to at most `most` bytes. */
static bool translate(const tow_span *exported, const struct iovec *places, size_t count,
                      size_t most, tow_span *part)
{
    for (size_t i = 0, at = 0; i < count; i++) {
        if (places[i].iov_len > most - part->size)
            return false;
        for (struct iovec rest = places[i]; rest.iov_len; part->count++) {
            const tow_piece *whole = find_mapped(exported, rest, &at);
            if (!whole)
                return false;
            char *here = whole->data + ((uintptr_t)rest.iov_base - whole->start);
            size_t size = cut_at(&rest, whole->start + whole->size).iov_len;
            if (part->pieces)
                part->pieces[part->count] = (tow_piece){here, part->size, size};
            part->size += size;
        }
    }
    return true;
}

/* The places are read once, since the peer may be able to change them. */
bool tow_ipc_translate(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *payload,
                       size_t size)
{
    struct iovec places[TOW_IPC_PLACES_MAX];
    size_t count = TOW_MIN(size / sizeof *places, TOW_IPC_PLACES_MAX);
    const tow_span *exported = &chunk->whole->remote;
    tow_span counted = {0}, *part = &chunk->part.span;
    memcpy(places, payload, count * sizeof *places);
    if (!translate(exported, places, count, chunk->part.size, &counted) ||
        counted.size != chunk->part.size)
        return false;
    *part = (tow_span){.pieces = malloc((counted.count + 1) * sizeof(tow_piece))};
    if (!part->pieces) {
        tow_peer_lose(pipeline->peer, TOW_OUT_OF_MEMORY_TEXT);
        return false;
    }
    return translate(exported, places, count, chunk->part.size, part);
}
