/* Memory for requests and replies.
 *
 * The kernel takes longer to clear fresh pages than a link takes to fill them. So the huge block
 * that was freed last is kept, for a second, for the next of its size. */
#include "call/state.h"

#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, HUGE = 2 * HUGE_PAGE, CACHE_LINE = 64 };

static uint64_t round_up(uint64_t size, uint64_t unit)
{
    return (size + unit - 1) / unit * unit;
}

void *tow_block_take(tow_call_exchange *exchange, uint64_t size)
{
    void *block = exchange->spare;
    if (size <= TOW_PAYLOAD_MAX)
        return malloc(TOW_MAX(size, 1));
    if (size < HUGE)
        return aligned_alloc(CACHE_LINE, round_up(size, CACHE_LINE));
    if (size > PTRDIFF_MAX)
        return NULL;
    size = round_up(size, HUGE_PAGE);
    if (block && size == exchange->spare_size) {
        exchange->spare = NULL;
        return block;
    }
    if (posix_memalign(&block, HUGE_PAGE, size) != 0)
        return NULL;
    madvise(block, size, MADV_HUGEPAGE);
    return block;
}

void tow_block_drop_spare(tow_call_exchange *exchange)
{
    tow_timer_stop(exchange->roster->engine, &exchange->spare_deadline);
    free(exchange->spare);
    exchange->spare = NULL;
}

static void on_unwanted(tow_timer *timer)
{
    tow_block_drop_spare(TOW_OWNER(timer, tow_call_exchange, spare_deadline));
}

void tow_block_give(tow_call_exchange *exchange, void *block, uint64_t size)
{
    if (size < HUGE || exchange->roster->closed) {
        free(block);
        return;
    }
    free(exchange->spare);
    exchange->spare = block;
    exchange->spare_size = round_up(size, HUGE_PAGE);
    tow_timer_start(exchange->roster->engine, &exchange->spare_deadline, TOW_SECOND, on_unwanted);
}
