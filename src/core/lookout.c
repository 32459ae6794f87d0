#include "core/lookout.h"

#define PAUSE_MIN (50 * TOW_US)
#define PAUSE_MAX TOW_MS

static unsigned poll_vigils(tow_poller *poller)
{
    tow_lookout *lookout = TOW_OWNER(poller, tow_lookout, poller);
    uint64_t pause = lookout->pause;
    bool worked = false;
    tow_list due;
    tow_list_take(&due, &lookout->vigils);
    // NOLINTNEXTLINE(clang-analyzer-core.StackAddressEscape): each is unlinked as it is looked at.
    for (tow_list *entry; (entry = tow_list_pop(&due));) {
        tow_vigil *vigil = TOW_OWNER(entry, tow_vigil, link);
        worked |= vigil->look(vigil);
    }
    lookout->pause = worked ? PAUSE_MIN : pause;
    if (tow_list_empty(&lookout->vigils))
        tow_poller_remove(poller);
    if (worked)
        return TOW_WORKED | TOW_COPIED;
    return pause == PAUSE_MIN ? TOW_EXPECTING : TOW_IDLE;
}

static void look_again(tow_timer *timer)
{
    tow_lookout *lookout = TOW_OWNER(timer, tow_lookout, timer);
    lookout->pause = TOW_MIN(2 * lookout->pause, PAUSE_MAX);
    tow_poller_warm(lookout->engine, &lookout->poller);
}

static bool cool(tow_poller *poller)
{
    tow_lookout *lookout = TOW_OWNER(poller, tow_lookout, poller);
    if (!tow_list_empty(&lookout->vigils))
        tow_timer_start(lookout->engine, &lookout->timer, lookout->pause, look_again);
    return true;
}

void tow_lookout_init(tow_lookout *lookout, tow_engine *engine)
{
    *lookout = (tow_lookout){engine, {.poll = poll_vigils, .cool = cool}, .pause = PAUSE_MIN};
    tow_list_init(&lookout->vigils);
}

void tow_vigil_keep(tow_vigil *vigil, tow_lookout *lookout)
{
    lookout->pause = PAUSE_MIN;
    tow_list_move(&lookout->vigils, &vigil->link);
    tow_poller_warm(lookout->engine, &lookout->poller);
}
