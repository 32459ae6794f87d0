/* Memory for requests and replies.
 *
 * The kernel takes longer to clear fresh pages than a link takes to fill them. So the huge block
 * that was freed last is kept, for a second, for the next of its size. */
#include "rpc/block.h"
#include "core/memory.h"
#include "peer/conn_manager.h"

enum { CACHE_LINE = 64 };

static uint64_t round_up(uint64_t size, uint64_t unit)
{
    return (size + unit - 1) / unit * unit;
}

void *tow_block_take(tow_rpc_node *rpc_node, uint64_t size)
{
    void *block = rpc_node->spare;
    if (size <= TOW_PAYLOAD_MAX)
        return malloc(TOW_MAX(size, 1));
    if (size < TOW_HUGE_BUFFER)
        return aligned_alloc(CACHE_LINE, round_up(size, CACHE_LINE));
    if (size > PTRDIFF_MAX)
        return NULL;
    size = round_up(size, TOW_HUGE_PAGE);
    if (block && size == rpc_node->spare_size) {
        rpc_node->spare = NULL;
        return block;
    }
    return tow_buffer_allocate(size);
}

void tow_block_drop_spare(tow_rpc_node *rpc_node)
{
    tow_timer_stop(rpc_node->cm->engine, &rpc_node->spare_deadline);
    free(rpc_node->spare);
    rpc_node->spare = NULL;
}

static void on_unwanted(tow_timer *timer)
{
    tow_block_drop_spare(TOW_CONTAINER_OF(timer, tow_rpc_node, spare_deadline));
}

void tow_block_give(tow_rpc_node *rpc_node, void *block, uint64_t size)
{
    if (size < TOW_HUGE_BUFFER || rpc_node->cm->closed) {
        free(block);
        return;
    }
    free(rpc_node->spare);
    rpc_node->spare = block;
    rpc_node->spare_size = round_up(size, TOW_HUGE_PAGE);
    tow_timer_start(rpc_node->cm->engine, &rpc_node->spare_deadline, TOW_SECOND, on_unwanted);
}
