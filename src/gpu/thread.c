#include "gpu/thread.h"

#include "core/clock.h"
#include "core/process.h"

/* Requests that wait for the GPU are polled without a pause at first. The pauses then last a
 * quarter of the time that nothing has happened. */
#define POLL_FOR (50 * TOW_US)
#define PAUSE_MAX TOW_MS

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up;
static tow_list queue = {&queue, &queue};
static bool submitted; /* Since the last pass over the queue began. */

/* The request's owner may free it from here on. */
static void end(tow_gpu_request *request, tow_status status)
{
    atomic_store_explicit(&request->status, status, memory_order_release);
}

/* Releases the mutex meanwhile. Returns whether anything has happened. */
static bool serve(tow_gpu_request *request)
{
    bool detached = request->detached;
    request->running = true;
    request->progressed = false;
    pthread_mutex_unlock(&mutex);
    tow_status status = request->run(request);
    pthread_mutex_lock(&mutex);
    if (detached)
        return true;
    request->running = false;
    if (status == TOW_PENDING && (request->in_flight || !request->stopping)) {
        tow_list_append(&queue, &request->link);
        return request->progressed;
    }
    if (status != TOW_OK && status != TOW_PENDING)
        tow_format(request->error, sizeof request->error, "%s", tow_last_error());
    end(request, status == TOW_PENDING ? TOW_CANCELLED : status);
    return true;
}

static bool serve_queue(void)
{
    static tow_list pass;
    bool happened = submitted;
    submitted = false;
    tow_list_take(&pass, &queue);
    for (tow_list *entry; (entry = tow_list_pop(&pass));)
        happened |= serve(TOW_CONTAINER_OF(entry, tow_gpu_request, link));
    return happened || submitted;
}

static _Noreturn void *run_thread(void *unused)
{
    (void)unused;
    pthread_setname_np(pthread_self(), "towline-gpu");
    pthread_mutex_lock(&mutex);
    for (uint64_t happened_at = 0;;) {
        while (tow_list_empty(&queue))
            pthread_cond_wait(&wake_up, &mutex);
        bool happened = serve_queue();
        uint64_t now = tow_now();
        if (happened) {
            happened_at = now;
        } else if (now - happened_at > POLL_FOR) {
            struct timespec until = tow_timespec(now + TOW_MIN((now - happened_at) / 4, PAUSE_MAX));
            pthread_cond_timedwait(&wake_up, &mutex, &until);
        }
    }
}

tow_status tow_gpu_thread_start(void)
{
    static bool started;
    pthread_condattr_t attributes;
    pthread_t thread;
    if (started)
        return TOW_OK;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&wake_up, &attributes);
    pthread_condattr_destroy(&attributes);
    tow_status status = tow_thread_start(run_thread, NULL, &thread);
    started = status == TOW_OK;
    if (started)
        pthread_detach(thread);
    return status;
}

static void submit(tow_gpu_request *request, tow_status (*run)(tow_gpu_request *), bool detached)
{
    request->run = run;
    request->detached = detached;
    request->running = request->in_flight = false;
    request->stopping = false;
    request->status = TOW_PENDING;
    request->error[0] = '\0';
    pthread_mutex_lock(&mutex);
    tow_list_append(&queue, &request->link);
    submitted = true;
    pthread_mutex_unlock(&mutex);
    pthread_cond_signal(&wake_up);
}

void tow_gpu_submit(tow_gpu_request *request, tow_status (*run)(tow_gpu_request *request))
{
    submit(request, run, false);
}

void tow_gpu_submit_detached(tow_gpu_request *request, tow_status (*run)(tow_gpu_request *request))
{
    submit(request, run, true);
}

tow_status tow_gpu_poll(const tow_gpu_request *request)
{
    tow_status status = atomic_load_explicit(&request->status, memory_order_acquire);
    return status == TOW_OK || status == TOW_PENDING ? status
                                                     : tow_fail(status, "%s", request->error);
}

bool tow_gpu_cancel(tow_gpu_request *request)
{
    if (request->status != TOW_PENDING)
        return true;
    pthread_mutex_lock(&mutex);
    request->stopping = true;
    if (request->status == TOW_PENDING && !request->running && !request->in_flight) {
        tow_list_remove(&request->link);
        end(request, TOW_CANCELLED);
    }
    pthread_mutex_unlock(&mutex);
    return request->status != TOW_PENDING;
}
