#include "discovery/lease_thread.h"

#include "store/store.h"

static bool is_stopping(void *thread)
{
    return ((tow_lease_thread *)thread)->stopping;
}

static bool is_past(void *deadline)
{
    return tow_now() >= *(uint64_t *)deadline;
}

/* A poll may read many records. Renewals and lookups cannot wait for all of them. */
static void run_urgent_steps(tow_view_source *source)
{
    tow_lease_thread *thread = TOW_CONTAINER_OF(source, tow_lease_thread, source);
    tow_engine_lock(thread->engine);
    if (!thread->stopping) {
        tow_lease_step(thread->lease, source->store, &source->outage_at);
        tow_connects_step(thread->connects, source->store);
    }
    tow_engine_unlock(thread->engine);
}

static void sleep_until(tow_lease_thread *thread, uint64_t time)
{
    struct timespec until = tow_timespec(time);
    tow_engine_unlock(thread->engine);
    sem_clockwait(thread->wakeup, CLOCK_MONOTONIC, &until);
    while (sem_trywait(thread->wakeup) == 0) {
    }
    tow_engine_lock(thread->engine);
}

/* Each round does at most one renewal, one lookup and one poll, so that none starves the others. */
static void run_steps(tow_lease_thread *thread)
{
    tow_view_source *source = &thread->source;
    while (!thread->stopping) {
        uint64_t renew_at = tow_lease_step(thread->lease, source->store, &source->outage_at);
        uint64_t lookup_at = tow_connects_step(thread->connects, source->store);
        uint64_t poll_at = tow_watches_step(thread->watches, source);
        uint64_t next = TOW_MIN(lookup_at, poll_at);
        if (next && !thread->stopping)
            sleep_until(thread, TOW_MIN(renew_at, next));
    }
}

static void *run(void *argument)
{
    tow_lease_thread *thread = argument;
    tow_engine *engine = thread->engine;
    pthread_setname_np(pthread_self(), "towline-lease");
    tow_store_set_interrupt(is_stopping, thread);
    tow_engine_lock(engine);
    run_steps(thread);
    tow_engine_unlock(engine);

    uint64_t deadline = tow_now() + TOW_LEAVING_TIMEOUT;
    tow_store_set_interrupt(is_past, &deadline);
    tow_lease_release(thread->lease, thread->source.store);
    tow_store_release(thread->source.store);
    tow_store_set_interrupt(NULL, NULL);

    tow_engine_lock(engine);
    thread->ended(thread);
    tow_engine_unlock(engine);
    return NULL;
}

tow_status tow_lease_thread_start(tow_lease_thread *thread, tow_store *store)
{
    pthread_t id;
    thread->source = (tow_view_source){.store = store, .between_reads = run_urgent_steps};
    tow_status status = tow_thread_start(run, thread, &id);
    if (status == TOW_OK) {
        pthread_detach(id);
        tow_store_retain(store); /* The thread cannot use it before the lock is released. */
    }
    return status;
}

void tow_lease_thread_stop(tow_lease_thread *thread)
{
    thread->stopping = true;
    sem_post(thread->wakeup);
}

tow_store *tow_lease_thread_store(const tow_lease_thread *thread)
{
    return tow_store_retain(thread->source.store);
}
