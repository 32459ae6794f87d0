/* UCX workers: creating, polling, arming and destroying them. */
#include "link/ucx/state.h"

#include <sys/epoll.h>

/* A worker that has had links to this many nodes takes no more, which bounds `instances`. */
enum { INSTANCES_MAX = 4096 };

#define PAUSE_MIN (50 * TOW_US)
#define PAUSE_MAX TOW_MS

static void destroy(tow_ucx_worker *worker)
{
    tow_timer_stop(worker->engine, &worker->poll_timer);
    tow_poller_remove(&worker->poller);
    tow_source_stop(worker->engine, &worker->events);
    if (worker->address)
        tow_ucx_api.ucp_worker_release_address(worker->handle, worker->address);
    if (worker->handle)
        tow_ucx_api.ucp_worker_destroy(worker->handle);
    tow_list_remove(&worker->link);
    tow_ucx_context_release(worker->context);
    tow_index_free(&worker->links);
    free(worker->spare);
    free(worker->instances);
    free(worker);
}

void tow_ucx_worker_release(tow_ucx_worker *worker)
{
    if (!worker->links.keys && !worker->polling)
        destroy(worker);
}

static unsigned poll_worker(tow_poller *poller)
{
    tow_ucx_worker *worker = TOW_CONTAINER_OF(poller, tow_ucx_worker, poller);
    worker->polling = true;
    unsigned found = tow_ucx_api.ucp_worker_progress(worker->handle) ? TOW_WORKED : TOW_IDLE;
    if (found) {
        worker->arming = TOW_UCX_UNARMED;
        worker->pause = PAUSE_MIN;
    } else if (worker->arming == TOW_UCX_ARMED) {
        worker->arming = TOW_UCX_ARMED_AND_EMPTY;
    }
    if (!tow_list_empty(&worker->active)) {
        tow_list active;
        tow_list_take(&active, &worker->active);
        for (tow_list *entry; (entry = tow_list_pop(&active));)
            found |= tow_ucx_link_progress(TOW_CONTAINER_OF(entry, tow_ucx_link, active));
    }
    worker->polling = false;
    if (worker->chunks)
        found |= found ? TOW_COPIED | TOW_EXPECTING : TOW_EXPECTING;
    poller->used |= found & TOW_WORKED;
    tow_ucx_worker_release(worker);
    return found | TOW_PEER_WOKEN;
}

static void on_poll_timer(tow_timer *timer)
{
    tow_ucx_worker *worker = TOW_CONTAINER_OF(timer, tow_ucx_worker, poll_timer);
    worker->pause = tow_backoff(worker->pause, PAUSE_MIN, PAUSE_MAX);
    tow_poller_disarm(worker->engine, &worker->poller);
}

/* Verbs raise an event only for a completion that comes after the queue was armed, and UCX does not
 * look for one that came just before. So the worker may sleep only once a poll has followed the
 * arming, and has found nothing. ucp_worker_arm() fails if any event has come since. */
static bool arm(tow_poller *poller)
{
    tow_ucx_worker *worker = TOW_CONTAINER_OF(poller, tow_ucx_worker, poller);
    if (!tow_list_empty(&worker->active))
        return false;
    if (tow_ucx_api.ucp_worker_arm(worker->handle) != UCS_OK)
        worker->arming = TOW_UCX_UNARMED;
    else if (worker->arming == TOW_UCX_UNARMED)
        worker->arming = TOW_UCX_ARMED;
    bool may_sleep = worker->arming == TOW_UCX_ARMED_AND_EMPTY;
    if (may_sleep && worker->lacks_events)
        tow_timer_start(worker->engine, &worker->poll_timer, worker->pause, on_poll_timer);
    return may_sleep;
}

static void on_event(tow_source *source)
{
    tow_ucx_worker *worker = TOW_CONTAINER_OF(source, tow_ucx_worker, events);
    tow_poller_disarm(worker->engine, &worker->poller);
}

static ucs_status_t handle(tow_ucx_worker *worker, unsigned id, ucp_am_recv_callback_t callback)
{
    ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = callback,
        .arg = worker};
    return tow_ucx_api.ucp_worker_set_am_recv_handler(worker->handle, &params);
}

static ucs_status_t start(tow_ucx_worker *worker)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    /* UCX's shared memory stays out of the address, whatever the settings have turned on. */
    ucp_worker_attr_t facts = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                             UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                               .address_flags = UCP_WORKER_ADDRESS_FLAG_NET_ONLY};
    ucs_status_t status =
        tow_ucx_api.ucp_worker_create(worker->context->handle, &params, &worker->handle);
    if (status == UCS_OK)
        status = handle(worker, TOW_UCX_AM_FRAME, tow_ucx_on_frame);
    if (status == UCS_OK)
        status = handle(worker, TOW_UCX_AM_CHUNK, tow_ucx_on_chunk);
    if (status == UCS_OK)
        status = tow_ucx_api.ucp_worker_get_efd(worker->handle, &worker->events.fd);
    if (status == UCS_OK)
        status = tow_ucx_api.ucp_worker_query(worker->handle, &facts);
    worker->address = facts.address;
    worker->address_size = facts.address_length;
    return status;
}

static tow_status create(tow_engine *engine, tow_ucx_context *context, tow_ucx_worker **made)
{
    tow_ucx_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return tow_fail_memory();
    *worker = (tow_ucx_worker){.poller = {.poll = poll_worker, .arm = arm},
                               .events = {-1, on_event},
                               .engine = engine,
                               .pause = PAUSE_MIN,
                               .context = context,
                               .instances = malloc(INSTANCES_MAX * sizeof *worker->instances)};
    context->references++;
    tow_list_append(&context->workers, &worker->link);
    tow_list_init(&worker->active);
    tow_index_init(&worker->links);
    ucs_status_t result = worker->instances ? start(worker) : UCS_ERR_NO_MEMORY;
    tow_status status = result == UCS_OK ? tow_source_watch(engine, &worker->events, EPOLLIN)
                                         : tow_ucx_fail("make a worker", context->devices, result);
    if (status != TOW_OK) {
        destroy(worker);
        return status;
    }
    tow_poller_disarm(engine, &worker->poller);
    *made = worker;
    return TOW_OK;
}

static bool may_link_to(const tow_ucx_worker *worker, uint64_t instance)
{
    for (size_t i = 0; i < worker->instance_count; i++)
        if (worker->instances[i] == instance)
            return false;
    return worker->instance_count < INSTANCES_MAX;
}

tow_status tow_ucx_worker_get(tow_ucx *ucx, uint64_t instance, tow_ucx_worker **worker)
{
    tow_ucx_context *context;
    tow_status status = tow_ucx_context_get(ucx, &context);
    if (status != TOW_OK)
        return status;
    tow_list *entry = context->workers.next;
    while (entry != &context->workers &&
           !may_link_to(TOW_CONTAINER_OF(entry, tow_ucx_worker, link), instance))
        entry = entry->next;
    if (entry != &context->workers)
        *worker = TOW_CONTAINER_OF(entry, tow_ucx_worker, link);
    else
        status = create(ucx->engine, context, worker);
    if (status == TOW_OK)
        (*worker)->instances[(*worker)->instance_count++] = instance;
    return status;
}
