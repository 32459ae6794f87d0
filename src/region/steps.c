#include "region/steps.h"
#include "core/io.h"
#include "peer/conn_manager.h"

static unsigned poll_steps(tow_poller *poller)
{
    tow_regions *regions = TOW_CONTAINER_OF(poller, tow_regions, poller);
    tow_engine *engine = regions->cm->engine;
    if (tow_list_empty(&regions->steps)) {
        tow_poller_remove(poller);
        return TOW_IDLE;
    }
    unsigned unfinished;
    do {
        tow_task *step = TOW_CONTAINER_OF(regions->steps.next, tow_task, link);
        unfinished = engine->io.unfinished;
        step->run(step);
    } while (!tow_list_empty(&regions->steps) && tow_io_wants_more(engine, unfinished));
    return tow_list_empty(&regions->steps) ? TOW_WORKED : TOW_WORKED | TOW_COPIED;
}

static bool arm(tow_poller *poller)
{
    return tow_list_empty(&TOW_CONTAINER_OF(poller, tow_regions, poller)->steps);
}

void tow_steps_init(tow_regions *regions)
{
    tow_list_init(&regions->steps);
    regions->poller = (tow_poller){.poll = poll_steps, .arm = arm};
}

void tow_steps_schedule(tow_regions *regions, tow_task *step)
{
    tow_list_move(&regions->steps, &step->link);
    tow_poller_disarm(regions->cm->engine, &regions->poller);
}
