/* From a user's blocks to a batch: all are checked before a byte moves, and adjacent ones are
 * merged.
 */
#include "region/batch.h"
#include "region/lookup.h"

static bool fits(uint64_t offset, uint64_t length, uint64_t size)
{
    return length <= size && offset <= size - length;
}

/* Numbers are shown signed, since one that is past 2^63 was most likely negative. */
static tow_status refuse(const tow_batch *batch, const tow_remote *remote,
                         const tow_access_options *options, size_t row, tow_block block)
{
    char which[48] = "the range";
    uint64_t remote_offset = block.remote_offset;
    if ((int64_t)options->offset < 0)
        remote_offset = options->offset;
    else if ((int64_t)remote_offset >= 0)
        remote_offset += options->offset;
    if (options->blocks)
        tow_format(which, sizeof which, "block %zu", row);
    if (!fits(block.local_offset, block.length, batch->local.size))
        return tow_fail(TOW_OUT_OF_BOUNDS,
                        "%s (%lld bytes at local offset %lld) lies outside the local buffer of %zu "
                        "bytes, so nothing was moved. Offsets and lengths count bytes",
                        which, (long long)block.length, (long long)block.local_offset,
                        batch->local.size);
    return tow_fail(TOW_OUT_OF_BOUNDS,
                    "%s (%lld bytes at remote offset %lld) lies outside the %llu bytes of the "
                    "%s \"%.300s\" of %s, so nothing was moved. Offsets and lengths count bytes",
                    which, (long long)block.length, (long long)remote_offset,
                    (unsigned long long)remote->size,
                    remote->members ? "concatenation that begins with" : "region", remote->name,
                    remote->peer->peer_info.name);
}

static tow_status take_blocks(tow_batch *batch, const tow_remote *remote,
                              const tow_access_options *options, const tow_block *given,
                              size_t given_count)
{
    tow_block *blocks = batch->blocks;
    uint64_t offset = options->offset, local_size = batch->local.size;
    uint64_t remote_size = remote->size - offset, size = 0;
    uint64_t local_end = 0, remote_end = 0;
    size_t count = 0;
    for (size_t i = 0; i < given_count; i++) {
        tow_block block = given[i];
        if (offset > remote->size || !fits(block.local_offset, block.length, local_size) ||
            !fits(block.remote_offset, block.length, remote_size))
            return refuse(batch, remote, options, i, block);
        if (!block.length)
            continue;
        block.remote_offset += offset;
        if (count && block.local_offset == local_end && block.remote_offset == remote_end)
            blocks[count - 1].length += block.length;
        else
            blocks[count++] = block;
        local_end = block.local_offset + block.length;
        remote_end = block.remote_offset + block.length;
        size += block.length;
    }
    batch->count = count;
    batch->size = size;
    return TOW_OK;
}

tow_status tow_batch_plan(tow_batch *batch, tow_block *only_block, const tow_remote *remote,
                          const tow_access_options *options)
{
    tow_block whole = {0, 0, batch->local.size};
    size_t count = options->blocks ? options->block_count : 1;
    if (count > TOW_BLOCKS_MAX)
        return tow_fail(TOW_LIMIT_EXCEEDED, "a batch has at most %d blocks, not %zu: split it",
                        TOW_BLOCKS_MAX, count);
    batch->blocks = count > 1 ? malloc(count * sizeof *batch->blocks) : only_block;
    if (!batch->blocks)
        return tow_fail_memory();
    return take_blocks(batch, remote, options, options->blocks ? options->blocks : &whole, count);
}
