#include "core/backoff_poller.h"

#define PAUSE_MIN (50 * TOW_US)
#define PAUSE_MAX TOW_MS

static unsigned poll_entries(tow_poller *poller)
{
    tow_backoff_poller *backoff_poller = TOW_CONTAINER_OF(poller, tow_backoff_poller, poller);
    uint64_t pause = backoff_poller->pause;
    bool worked = false;
    tow_list due;
    tow_list_take(&due, &backoff_poller->poll_entries);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each is unlinked as it is looked at.
    for (tow_list *entry; (entry = tow_list_pop(&due));) {
        tow_poll_entry *poll_entry = TOW_CONTAINER_OF(entry, tow_poll_entry, link);
        worked |= poll_entry->look(poll_entry);
    }
    backoff_poller->pause = worked ? PAUSE_MIN : pause;
    if (tow_list_empty(&backoff_poller->poll_entries))
        tow_poller_remove(poller);
    if (worked)
        return TOW_WORKED | TOW_COPIED;
    return pause == PAUSE_MIN ? TOW_EXPECTING : TOW_IDLE;
}

static void look_again(tow_timer *timer)
{
    tow_backoff_poller *backoff_poller = TOW_CONTAINER_OF(timer, tow_backoff_poller, timer);
    backoff_poller->pause = tow_backoff(backoff_poller->pause, PAUSE_MIN, PAUSE_MAX);
    tow_poller_disarm(backoff_poller->engine, &backoff_poller->poller);
}

static bool arm(tow_poller *poller)
{
    tow_backoff_poller *backoff_poller = TOW_CONTAINER_OF(poller, tow_backoff_poller, poller);
    if (!tow_list_empty(&backoff_poller->poll_entries))
        tow_timer_start(backoff_poller->engine, &backoff_poller->timer, backoff_poller->pause,
                        look_again);
    return true;
}

void tow_backoff_poller_init(tow_backoff_poller *backoff_poller, tow_engine *engine)
{
    *backoff_poller =
        (tow_backoff_poller){engine, {.poll = poll_entries, .arm = arm}, .pause = PAUSE_MIN};
    tow_list_init(&backoff_poller->poll_entries);
}

void tow_poll_entry_keep(tow_poll_entry *poll_entry, tow_backoff_poller *backoff_poller)
{
    backoff_poller->pause = PAUSE_MIN;
    tow_list_move(&backoff_poller->poll_entries, &poll_entry->link);
    tow_poller_disarm(backoff_poller->engine, &backoff_poller->poller);
}
