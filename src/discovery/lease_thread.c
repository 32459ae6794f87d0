/* The thread that does a directory's work in the store. */
#include "discovery/directory.h"

#define RETRY_PAUSE (250 * TOW_MS)

static bool is_leaving(void *directory)
{
    return ((tow_directory *)directory)->state >= TOW_LEAVING;
}

static bool is_past(void *deadline)
{
    return tow_now() >= *(uint64_t *)deadline;
}

/* An outage that was noticed since the last renewal makes the next one due at once. */
static void renew_if_due(tow_directory *directory)
{
    tow_engine *engine = directory->engine;
    uint64_t began = tow_now(), period = directory->own.lease / 3;
    if (began < directory->renew_at && directory->outage_at <= directory->tried_at)
        return;
    bool lapsed = false;
    tow_engine_unlock(engine);
    tow_status status = tow_lease_renew(directory, directory->store, &lapsed);
    tow_engine_lock(engine);
    bool failed = status != TOW_OK;
    if (lapsed || (failed && status != TOW_ACCESS_DENIED))
        directory->outage_at = tow_now();
    directory->tried_at = tow_now();
    directory->renew_at = began + (failed ? TOW_MIN(period, RETRY_PAUSE) : period);
    if (failed && !directory->failing && !is_leaving(directory))
        tow_log(engine, TOW_LOG_WARNING, "cannot renew the lease of \"%s\", and keeps trying: %s",
                directory->name, tow_last_error());
    else if (!failed && (lapsed || directory->failing))
        tow_log(engine, TOW_LOG_INFO, "the member \"%s\" is listed again", directory->name);
    directory->failing = failed;
}

void tow_lease_thread_run_urgent(tow_directory *directory)
{
    tow_engine_lock(directory->engine);
    if (!is_leaving(directory)) {
        renew_if_due(directory);
        tow_connects_step(directory);
    }
    tow_engine_unlock(directory->engine);
}

static void sleep_until(tow_directory *directory, uint64_t time)
{
    struct timespec until = tow_timespec(time);
    tow_engine_unlock(directory->engine);
    sem_clockwait(&directory->news, CLOCK_MONOTONIC, &until);
    while (sem_trywait(&directory->news) == 0) {
    }
    tow_engine_lock(directory->engine);
}

/* Each round does at most one renewal, one lookup and one poll, so that none starves the others. */
static void work(tow_directory *directory)
{
    while (!is_leaving(directory)) {
        renew_if_due(directory);
        uint64_t lookup_at = tow_connects_step(directory),
                 scan_at = tow_directory_watches_step(directory);
        uint64_t next = TOW_MIN(lookup_at, scan_at);
        if (next && !is_leaving(directory))
            sleep_until(directory, TOW_MIN(next, directory->renew_at));
    }
}

void *tow_lease_thread_run(void *argument)
{
    tow_directory *directory = argument;
    tow_engine *engine = directory->engine;
    pthread_setname_np(pthread_self(), "towline-lease");
    tow_store_set_interrupt(is_leaving, directory);
    tow_engine_lock(engine);
    work(directory);
    tow_engine_unlock(engine);

    uint64_t deadline = tow_now() + TOW_LEAVING_TIMEOUT;
    tow_store_set_interrupt(is_past, &deadline);
    tow_lease_release(directory);
    tow_store_release(directory->store);
    tow_store_set_interrupt(NULL, NULL);

    tow_engine_lock(engine);
    directory->store = NULL;
    tow_directory_left(directory);
    tow_directory_unref(directory);
    tow_engine_unlock(engine);
    return NULL;
}
