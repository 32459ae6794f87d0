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

bool tow_same_process_start(tow_chunk *chunk, const void *id, size_t size)
{
    uint64_t source_id;
    if (size != sizeof source_id)
        return false;
    memcpy(&source_id, id, size);
    chunk->acquired = tow_gpu_source_acquire(source_id);
    if (!chunk->acquired)
        return true;
    const tow_span *source = chunk->acquired->span;
    if (source->size != chunk->part.size)
        return false;
    tow_copier_start(chunk->copier, &chunk->whole->span, chunk->offset, source, true);
    return true;
}

void tow_same_process_release(tow_chunk *chunk)
{
    if (chunk->acquired)
        tow_gpu_source_release(chunk->acquired);
    chunk->acquired = NULL;
}
