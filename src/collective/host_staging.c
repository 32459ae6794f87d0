/* A job's GPU buffers, mirrored in host memory, where the algorithms work.
 *
 * A job fetches what it reads before its plan is made, and stores what it has written after its
 * plan is done. Each copy is short and is waited for, so a job that ends leaves nothing under way.
 */
#include "collective/state.h"
#include "core/gpu/gpu.h"

typedef struct image {
    tow_span span;
    char *bytes;
    size_t unfetched, unstored; /* How many of the last bytes. */
} image;

struct tow_host_staging {
    tow_poll_entry poll_entry;
    tow_coll_op *coll;
    size_t count;
    image images[2]; /* They share their bytes, if they are of the same memory. */
};

static tow_status readiness(const tow_host_staging *host_staging)
{
    tow_status status = TOW_OK;
    for (size_t i = 0; i < host_staging->count && status == TOW_OK; i++)
        status = tow_gpu_span_ready(&host_staging->images[i].span);
    return status;
}

/* The events of a job that has ended may be gone. */
static bool look(tow_poll_entry *poll_entry)
{
    tow_host_staging *host_staging = TOW_CONTAINER_OF(poll_entry, tow_host_staging, poll_entry);
    tow_group *group = host_staging->coll->group;
    if (!tow_op_pending(&host_staging->coll->op))
        return false;
    bool waiting = readiness(host_staging) == TOW_PENDING;
    if (waiting)
        tow_poll_entry_keep(poll_entry, &group->mailbox->cm.backoff_poller);
    else
        tow_group_schedule(group);
    return !waiting;
}

tow_status tow_host_staging_add(tow_host_staging **host_staging, const tow_buffer *buffer,
                                bool written, char **bytes)
{
    if (!*host_staging) {
        *host_staging = calloc(1, sizeof **host_staging);
        if (!*host_staging)
            return tow_fail_memory();
        tow_poll_entry_init(&(*host_staging)->poll_entry, look);
    }
    image *first = (*host_staging)->images, *one = &first[(*host_staging)->count];
    tow_status status = tow_span_init(&one->span, buffer, 1);
    if (status != TOW_OK)
        return status;
    (*host_staging)->count++;
    bool same = one != first && first->span.pieces->data == buffer->data &&
                first->span.size == buffer->size;
    *bytes = one->bytes = same ? first->bytes : malloc(buffer->size);
    *(written ? &one->unstored : &one->unfetched) = buffer->size;
    return one->bytes ? TOW_OK : tow_fail_memory();
}

void tow_host_staging_free(tow_host_staging *host_staging)
{
    if (!host_staging)
        return;
    image *images = host_staging->images;
    tow_list_remove(&host_staging->poll_entry.link);
    if (images[1].bytes != images[0].bytes)
        free(images[1].bytes);
    free(images[0].bytes);
    tow_span_free(&images[0].span);
    tow_span_free(&images[1].span);
    free(host_staging);
}

static tow_status copy_some(tow_coll_op *coll, bool storing)
{
    for (size_t i = 0; i < coll->host_staging->count; i++) {
        image *one = &coll->host_staging->images[i];
        size_t *left = storing ? &one->unstored : &one->unfetched;
        size_t offset = one->span.size - *left, size = TOW_MIN(*left, TOW_COPIER_SIZE);
        tow_status status =
            size ? tow_gpu_copy(&one->span, offset, one->bytes + offset, size, storing) : TOW_OK;
        *left -= size;
        coll->group->mailbox->cm.gpu_staged_bytes += size;
        if (status != TOW_OK || *left)
            return status != TOW_OK ? status : TOW_PENDING;
    }
    return TOW_OK;
}

TOW_NOINLINE bool tow_host_staging_copy(tow_coll_op *coll, bool storing, unsigned *found)
{
    tow_group *group = coll->group;
    tow_status status = readiness(coll->host_staging);
    if (status == TOW_PENDING) {
        coll->host_staging->coll = coll;
        tow_poll_entry_keep(&coll->host_staging->poll_entry, &group->mailbox->cm.backoff_poller);
        return false;
    }
    if (status == TOW_OK)
        status = copy_some(coll, storing);
    *found = TOW_WORKED | TOW_COPIED;
    if (status == TOW_PENDING)
        tow_group_schedule(group);
    else if (status != TOW_OK)
        tow_coll_revoke(coll, status, "rank %d %s", group->rank, tow_last_error());
    return status == TOW_OK;
}
