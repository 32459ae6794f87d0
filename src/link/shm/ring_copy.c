#include "link/shm/ring_copy.h"

#include "core/clock.h"
#include "core/copy.h"
#include "core/list.h"

#include <stdatomic.h>

/* Two copies in every TRIAL_EVERY are a trial, which casts one vote. So a trial that was disturbed,
 * by a page fault or an interrupt, changes nothing. */
enum { TRIAL_EVERY = 64, VOTES_MAX = 2 };

/* The reader then has to fetch the bytes from memory, so streaming must win by this much. */
#define MARGIN 1.4F

static void copy(bool streaming, char *to, const char *from, size_t size)
{
    if (streaming) {
        tow_copy_past_cache(to, from, size);
        tow_copy_fence();
    } else {
        memcpy(to, from, size);
    }
}

static float cost_of(bool streaming, char *to, const char *from, size_t size)
{
    uint64_t start = tow_now();
    copy(streaming, to, from, size);
    atomic_thread_fence(memory_order_seq_cst);
    return (float)(tow_now() - start) / (float)size;
}

void tow_ring_copy_in(tow_store_choice *choice, char *to, const char *from, size_t size)
{
    unsigned turn = choice->copies++ % TRIAL_EVERY;
    if (turn == TRIAL_EVERY - 2) {
        choice->ordinary_cost = cost_of(false, to, from, size);
    } else if (turn == TRIAL_EVERY - 1) {
        bool wins = cost_of(true, to, from, size) * MARGIN < choice->ordinary_cost;
        choice->votes = wins ? TOW_MIN(choice->votes + 1, VOTES_MAX)
                             : TOW_MAX(choice->votes - 1, 1 - VOTES_MAX);
    } else {
        copy(choice->votes > 0, to, from, size);
    }
}
