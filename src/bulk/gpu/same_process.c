#include "bulk/gpu/same_process.h"

/* No kernel reaches another GPU's memory, so each piece is a copy of its own there. With smaller
 * pieces, staging is quicker. */
enum { FEW_PIECES = 16, BYTES_PER_PIECE = 256 << 10 };

tow_same_process_offer tow_same_process_describe(const tow_span *span)
{
    return (tow_same_process_offer){tow_gpu_sources_identity(), (uint64_t)span->mem_attrs->device,
                                    span->count};
}

bool tow_same_process_suits(const tow_transfer *transfer, const void *offer, size_t size)
{
    tow_same_process_offer theirs, ours = tow_same_process_describe(&transfer->span);
    if (size != sizeof theirs)
        return false;
    memcpy(&theirs, offer, size);
    return theirs.identity == ours.identity &&
           (theirs.device == ours.device ||
            theirs.pieces + ours.pieces <= FEW_PIECES + transfer->size / BYTES_PER_PIECE);
}

static const tow_span *lock_source(const tow_chunk *chunk)
{
    return tow_gpu_source_lock(chunk->source_id, chunk->whole->span.mem_attrs->device);
}

/* A source that has gone never comes back, so the first step finds that too. */
bool tow_same_process_start(tow_chunk *chunk, const void *id, size_t size)
{
    if (size != sizeof chunk->source_id)
        return false;
    memcpy(&chunk->source_id, id, size);
    const tow_span *source = lock_source(chunk);
    if (!source)
        return true;
    bool fits = source->size == chunk->part.size;
    if (fits)
        tow_copier_start(chunk->copier, &chunk->whole->span, chunk->offset, source, true);
    tow_gpu_source_unlock();
    return fits;
}

tow_status tow_same_process_step(tow_chunk *chunk)
{
    if (!lock_source(chunk))
        return TOW_CANCELLED;
    tow_status status = tow_copier_step(chunk->copier);
    tow_gpu_source_unlock();
    return status;
}
