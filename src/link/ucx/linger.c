/* Endpoints that outlast their links.
 *
 * A caller's UCX introduces its endpoint before the first frame. If ours is closed by then, our UCX
 * makes one of its own to answer, and 1.13 aborts if that cannot connect. So a caller begins only
 * if it has seen no hang-up, and an endpoint that was closed before any frame stays for a while, to
 * take an introduction that is on its way. It holds no buffer, and does not keep its worker. */
#include "link/ucx/state.h"

/* Counted in beats, so that a process that was itself stopped reads what has come first. */
#define BEAT (500 * TOW_MS)
enum { BEATS = 8 };

static void forget(tow_ucx_link *link)
{
    tow_timer_stop(link->link.engine, &link->timer);
    tow_list_remove(&link->lingering);
    void *request = tow_ucx_link_close_endpoint(link);
    if (request)
        tow_ucx_api.ucp_request_free(request);
    free(link);
}

static void on_beat(tow_timer *timer)
{
    tow_ucx_link *link = TOW_CONTAINER_OF(timer, tow_ucx_link, timer);
    tow_poller_disarm(link->link.engine, &link->worker->poller);
    if (++link->beats < BEATS)
        tow_timer_start(link->link.engine, timer, BEAT, on_beat);
    else
        forget(link);
}

bool tow_ucx_must_linger(const tow_ucx_link *link)
{
    return link->endpoint && !link->received && link->first_flush == TOW_FLUSH_DUE &&
           !link->has_verbs && !link->failed;
}

void tow_ucx_linger(tow_ucx_link *link)
{
    tow_list_append(&link->worker->lingering, &link->lingering);
    tow_timer_start(link->link.engine, &link->timer, BEAT, on_beat);
}

void tow_ucx_end_lingering(tow_ucx_worker *worker)
{
    for (tow_list *entry; (entry = tow_list_pop(&worker->lingering));)
        forget(TOW_CONTAINER_OF(entry, tow_ucx_link, lingering));
}
