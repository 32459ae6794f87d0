/* The lease thread polls the store for each watch, and the ops of tow_changes_next() take the
 * events that it finds. */
#include "discovery/changes.h"
#include "peer/conn_manager.h"

#include <stdlib.h>

#define SHORTEST_PAUSE (100 * TOW_MS)
#define LONGEST_PAUSE (2 * TOW_SECOND)

/* A watch with this many unread events is not polled until some are read. */
enum { BACKLOG_MAX = 4096 };

struct tow_changes {
    tow_engine *engine;
    sem_t *wakeup; /* Valid until the watch is closed. */
    size_t references;
    tow_list link; /* In `tow_watches.open`, until it is closed. */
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
    tow_engine_release(watch->engine);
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

void tow_watches_close(tow_watches *watches)
{
    watches->closed = true;
    TOW_LIST_EACH (entry, &watches->open)
        close_watch(TOW_CONTAINER_OF(entry, tow_changes, link));
}

/* A large scope, or a slow store, is polled less often, so that members do not keep the store busy.
 */
static uint64_t pause_after(const tow_view *view, uint64_t took)
{
    uint64_t pause = TOW_MAX(view->keys.size * 2 * TOW_US, 4 * took);
    return view->behind || pause < SHORTEST_PAUSE ? SHORTEST_PAUSE : TOW_MIN(pause, LONGEST_PAUSE);
}

static void poll_watch(tow_changes *watch, tow_view_source *source)
{
    tow_list events;
    uint64_t began = tow_now();
    tow_list_init(&events);
    tow_engine_unlock(watch->engine);
    tow_status status = tow_view_poll(&watch->view, source, &events);
    tow_engine_lock(watch->engine);
    uint64_t now = tow_now();
    watch->poll_at = now + pause_after(&watch->view, now - began);
    for (tow_list *entry; (entry = tow_list_pop(&events)); watch->backlog++)
        tow_list_append(&watch->events, entry);
    if (status == TOW_CLOSED)
        tow_list_remove(&watch->link);
    deliver(watch);
}

uint64_t tow_watches_step(tow_watches *watches, tow_view_source *source)
{
    tow_changes *first = NULL;
    TOW_LIST_EACH (entry, &watches->open) {
        tow_changes *each = TOW_CONTAINER_OF(entry, tow_changes, link);
        if (each->backlog < BACKLOG_MAX && (!first || each->poll_at < first->poll_at))
            first = each;
    }
    if (!first || first->poll_at > tow_now())
        return first ? first->poll_at : TOW_NEVER;
    first->references++;
    poll_watch(first, source);
    unref(first);
    return 0;
}

void tow_watches_init(tow_watches *watches, const tow_identity *self, sem_t *wakeup)
{
    *watches = (tow_watches){.self = self, .wakeup = wakeup};
    tow_list_init(&watches->open);
}

tow_status tow_watches_add(tow_watches *watches, tow_store *store, bool updates,
                           tow_changes **changes)
{
    tow_engine *engine = watches->self->cm->engine;
    tow_changes *watch = malloc(sizeof *watch);
    if (!watch)
        return tow_fail_memory();
    *watch = (tow_changes){engine, watches->wakeup, .references = 1,
                           .poll_at = tow_now() + SHORTEST_PAUSE};
    tow_list_init(&watch->link);
    tow_list_init(&watch->events);
    tow_list_init(&watch->readers);
    tow_view_init(&watch->view, watches->self->scope, watches->self->name, updates);
    tow_status status =
        tow_view_poll(&watch->view, &(tow_view_source){.store = store}, &watch->events);
    free_events(&watch->events); /* Those who are members already are no change. */
    if (status != TOW_OK) {
        tow_view_free(&watch->view);
        free(watch);
        return status;
    }
    tow_engine_lock(engine);
    tow_engine_retain(engine);
    if (!watches->closed)
        tow_list_append(&watches->open, &watch->link);
    sem_post(watches->wakeup);
    tow_engine_unlock(engine);
    *changes = watch;
    return TOW_OK;
}

static void stop(tow_op *op)
{
    tow_list_remove(&((reader *)op)->listed.link);
    if (op->stopping == TOW_TIMEOUT)
        tow_op_fail(op, TOW_TIMEOUT, "no member %s within %g s",
                    ((reader *)op)->watch->view.updates ? "joined, left or was updated"
                                                        : "joined or left",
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
    static const tow_op_kind kind = {"change", stop, dispose, put_back, NULL};
    tow_engine *engine = changes->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *started = tow_op_begin(engine, &kind, &settings);
    if (started) {
        if (changes->backlog >= BACKLOG_MAX && !is_closed(changes))
            sem_post(changes->wakeup);
        changes->references++;
        ((reader *)started)->watch = changes;
        tow_listed_add(&changes->readers, started);
        deliver(changes);
    }
    return tow_op_leave(engine, started, op);
}

void tow_changes_destroy(tow_changes *changes)
{
    tow_engine *engine = changes ? changes->engine : NULL;
    if (!engine || tow_engine_enter(engine) != TOW_OK)
        return;
    close_watch(changes);
    unref(changes);
    tow_engine_unlock(engine);
}
