/* Watches, which the public API calls tow_changes. The lease thread polls the store for each watch,
 * and the ops of tow_changes_next() take the events that it finds. */
#include "discovery/directory.h"
#include "discovery/view.h"

#define SHORTEST_PAUSE (100 * TOW_MS)
#define LONGEST_PAUSE (2 * TOW_SECOND)

/* A watch with this many unread events is not polled until some are read. */
enum { BACKLOG_MAX = 4096 };

struct tow_changes {
    tow_directory *directory;
    size_t references;
    tow_list link; /* In the directory's `watches`, until it is closed. */
    tow_view view;
    uint64_t poll_at;
    tow_list events, readers;
    size_t backlog;
};

typedef struct reader {
    tow_listed_op listed;
    tow_changes *watch;
} reader;

static void free_events(tow_list *events)
{
    for (tow_list *entry; (entry = tow_list_pop(events));)
        free(TOW_CONTAINER_OF(entry, tow_event, link));
}

static void unref(tow_changes *watch)
{
    if (--watch->references)
        return;
    free_events(&watch->events);
    tow_view_free(&watch->view);
    tow_directory_unref(watch->directory);
    free(watch);
}

static bool is_closed(const tow_changes *watch)
{
    return tow_list_empty(&watch->link);
}

static void deliver(tow_changes *watch)
{
    while (!tow_list_empty(&watch->readers) && (watch->backlog || is_closed(watch))) {
        tow_op *op = tow_listed_pop(&watch->readers);
        if (!watch->backlog) {
            tow_op_fail(op, TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
            continue;
        }
        op->data = &TOW_CONTAINER_OF(tow_list_pop(&watch->events), tow_event, link)->change;
        watch->backlog--;
        tow_op_finish(op, TOW_OK);
    }
}

static void close_watch(tow_changes *watch)
{
    tow_list_remove(&watch->link);
    deliver(watch);
}

void tow_directory_watches_close(tow_directory *directory)
{
    TOW_LIST_EACH (entry, &directory->watches)
        close_watch(TOW_CONTAINER_OF(entry, tow_changes, link));
}

/* A large scope, or a slow store, is polled less often, so that members do not keep the store busy.
 */
static uint64_t pause_after(const tow_view *view, uint64_t took)
{
    uint64_t pause = TOW_MAX(view->keys.size * 2 * TOW_US, 4 * took);
    return view->behind || pause < SHORTEST_PAUSE ? SHORTEST_PAUSE : TOW_MIN(pause, LONGEST_PAUSE);
}

static void poll_watch(tow_directory *directory, tow_changes *watch)
{
    tow_list events;
    uint64_t began = tow_now();
    tow_list_init(&events);
    tow_engine_unlock(directory->engine);
    tow_status status =
        tow_view_poll(&watch->view, directory->store, &directory->outage_at, &events);
    tow_engine_lock(directory->engine);
    uint64_t now = tow_now();
    watch->poll_at = now + pause_after(&watch->view, now - began);
    for (tow_list *entry; (entry = tow_list_pop(&events)); watch->backlog++)
        tow_list_append(&watch->events, entry);
    if (status == TOW_CLOSED)
        tow_list_remove(&watch->link);
    deliver(watch);
}

uint64_t tow_directory_watches_step(tow_directory *directory)
{
    tow_changes *first = NULL;
    TOW_LIST_EACH (entry, &directory->watches) {
        tow_changes *each = TOW_CONTAINER_OF(entry, tow_changes, link);
        if (each->backlog < BACKLOG_MAX && (!first || each->poll_at < first->poll_at))
            first = each;
    }
    if (!first || first->poll_at > tow_now())
        return first ? first->poll_at : TOW_NEVER;
    first->references++;
    poll_watch(directory, first);
    unref(first);
    return 0;
}

static tow_status first_poll(tow_directory *directory, tow_view *view)
{
    tow_store *store;
    tow_list events;
    tow_list_init(&events);
    tow_status status = tow_directory_store(directory, &store);
    if (status != TOW_OK)
        return status;
    status = tow_view_poll(view, store, &(uint64_t){0}, &events);
    free_events(&events);
    tow_store_release(store);
    return status;
}

tow_status tow_directory_changes(tow_directory *directory, tow_changes **changes)
{
    tow_changes *watch = malloc(sizeof *watch);
    if (!watch)
        return tow_fail_memory();
    *watch = (tow_changes){directory, .references = 1, .poll_at = tow_now() + SHORTEST_PAUSE};
    tow_list_init(&watch->link);
    tow_list_init(&watch->events);
    tow_list_init(&watch->readers);
    tow_view_init(&watch->view, directory->scope, directory->name);
    tow_status status = first_poll(directory, &watch->view);
    if (status != TOW_OK) {
        tow_view_free(&watch->view);
        free(watch);
        return status;
    }
    watch->view.kept_by = directory;
    tow_engine_lock(directory->engine);
    directory->references++;
    if (directory->state == TOW_JOINED)
        tow_list_append(&directory->watches, &watch->link);
    sem_post(&directory->news);
    tow_engine_unlock(directory->engine);
    *changes = watch;
    return TOW_OK;
}

static void stop(tow_op *op)
{
    tow_list_remove(&((reader *)op)->listed.link);
    if (op->stopping == TOW_TIMEOUT)
        tow_op_fail(op, TOW_TIMEOUT, "no member joined or left within %g s",
                    tow_to_seconds(op->timeout));
    else
        tow_op_stopped(op);
}

static void dispose(tow_op *op)
{
    if (op->data)
        free(TOW_CONTAINER_OF(op->data, tow_event, change));
    unref(((reader *)op)->watch);
}

static tow_status put_back(tow_op *op)
{
    tow_changes *watch = ((reader *)op)->watch;
    tow_list_append(watch->events.next, &TOW_CONTAINER_OF(op->data, tow_event, change)->link);
    op->data = NULL;
    watch->backlog++;
    deliver(watch);
    return TOW_OK;
}

tow_status tow_changes_next(tow_changes *changes, const tow_op_options *options, tow_op **op)
{
    static const tow_op_kind kind = {"change", stop, dispose, put_back};
    tow_engine *engine = changes->directory->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = tow_op_begin(engine, &kind, &settings);
    if (started) {
        if (changes->backlog >= BACKLOG_MAX)
            sem_post(&changes->directory->news);
        changes->references++;
        ((reader *)started)->watch = changes;
        tow_listed_add(&changes->readers, started);
        deliver(changes);
    }
    return tow_op_leave(engine, started, op);
}

void tow_changes_destroy(tow_changes *changes)
{
    tow_engine *engine = changes ? changes->directory->engine : NULL;
    if (!engine || tow_engine_enter(engine) != TOW_OK)
        return;
    close_watch(changes);
    unref(changes);
    tow_engine_unlock(engine);
}
