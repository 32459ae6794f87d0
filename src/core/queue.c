/* Completion queues. A queue's lock is taken under an engine's, never the other way round. */
#include "core/progress.h"

#include <sys/eventfd.h>
#include <towline/queue.h>
#include <unistd.h>

struct tow_queue {
    pthread_mutex_t mutex;
    unsigned generation;
    int fd;
    bool destroyed;
    size_t references; /* The user's, and one for each op that has not ended. */
    tow_list ready;
};

typedef struct notice {
    tow_watch watch;
    tow_queue *queue;
    tow_op *op;
    tow_callback callback;
    void *context;
} notice;

tow_status tow_queue_create(tow_queue **queue)
{
    tow_queue *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_queue){.mutex = PTHREAD_MUTEX_INITIALIZER,
                        .generation = tow_watch_forks(),
                        .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                        .references = 1};
    if (made->fd < 0) {
        tow_status status = tow_fail_errno("create a queue");
        free(made);
        return status;
    }
    tow_list_init(&made->ready);
    *queue = made;
    return TOW_OK;
}

int tow_queue_fd(const tow_queue *queue)
{
    return queue->fd;
}

static void release_and_unlock(tow_queue *queue)
{
    bool last = --queue->references == 0;
    pthread_mutex_unlock(&queue->mutex);
    if (last) {
        pthread_mutex_destroy(&queue->mutex);
        free(queue);
    }
}

/* Returns false if the queue was destroyed, and the notice is still the caller's. */
static bool post(notice *entry)
{
    tow_queue *queue = entry->queue;
    pthread_mutex_lock(&queue->mutex);
    bool open = !queue->destroyed;
    if (open && tow_list_empty(&queue->ready))
        eventfd_write(queue->fd, 1);
    if (open)
        tow_list_append(&queue->ready, &entry->watch.link);
    release_and_unlock(queue);
    return open;
}

static void ended(tow_watch *watch, tow_op *op)
{
    notice *entry = TOW_CONTAINER_OF(watch, notice, watch);
    op->engine->watchers--;
    if (post(entry))
        return;
    tow_op_unref(op);
    free(entry);
}

tow_status tow_op_on_done(tow_op *op, tow_queue *queue, tow_callback callback, void *context)
{
    tow_engine *engine = op->engine;
    if (!queue || !callback)
        return tow_fail(TOW_INVALID, "pass a queue and a callback, not NULL");
    if (queue->generation != tow_generation || (engine && tow_engine_inherited(engine)))
        return tow_fail(TOW_CLOSED, TOW_INHERITED_TEXT);
    notice *entry = malloc(sizeof *entry);
    if (!entry)
        return tow_fail_memory();
    *entry = (notice){.queue = queue, op, callback, context};
    pthread_mutex_lock(&queue->mutex);
    queue->references++;
    pthread_mutex_unlock(&queue->mutex);
    if (!engine) {
        if (!post(entry))
            free(entry);
        return TOW_OK;
    }
    tow_engine_lock(engine);
    op->references++;
    engine->watchers++;
    tow_op_watch(op, &entry->watch, ended);
    if (tow_op_pending(op))
        tow_background_take_over(engine);
    tow_engine_unlock(engine);
    return TOW_OK;
}

static size_t consume(tow_list *notices, bool call)
{
    size_t count = 0;
    for (tow_list *link; (link = tow_list_pop(notices)); count++) {
        notice *entry = TOW_CONTAINER_OF(link, notice, watch.link);
        if (call)
            entry->callback(entry->op, entry->context);
        tow_op_release(entry->op);
        free(entry);
    }
    return count;
}

size_t tow_queue_run(tow_queue *queue)
{
    if (queue->generation != tow_generation)
        return 0;
    tow_list notices;
    eventfd_t count;
    pthread_mutex_lock(&queue->mutex);
    tow_list_take(&notices, &queue->ready);
    if (!tow_list_empty(&notices))
        eventfd_read(queue->fd, &count);
    pthread_mutex_unlock(&queue->mutex);
    return consume(&notices, true);
}

void tow_queue_destroy(tow_queue *queue)
{
    if (!queue || queue->generation != tow_generation)
        return;
    tow_list notices;
    pthread_mutex_lock(&queue->mutex);
    queue->destroyed = true;
    close(queue->fd);
    tow_list_take(&notices, &queue->ready);
    release_and_unlock(queue);
    consume(&notices, false);
}
