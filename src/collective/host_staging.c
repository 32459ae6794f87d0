/* Host copies of a collective's GPU buffers, since the algorithms work on host memory.
 *
 * A collective fetches its input before its plan is made, and stores its output after its plan is
 * done. Each copy is short and is waited for, so a collective that ends leaves no copy under
 * way. */
#include "collective/host_staging.h"

#include "bulk/gpu/gpu_node.h"
#include "collective/coll_op.h"
#include "collective/revoke.h"
#include "gpu/gpu.h"
#include "gpu/span.h"

typedef struct host_copy {
    tow_span span;
    char *bytes;
    size_t unfetched, unstored; /* The bytes at the end that are still to be copied. */
} host_copy;

struct tow_host_staging {
    tow_poll_entry poll_entry;
    tow_coll_op *coll;
    size_t count;
    host_copy copies[2]; /* Two of the same GPU memory share their `bytes`. */
};

static tow_status readiness(const tow_host_staging *host_staging)
{
    tow_status status = TOW_OK;
    for (size_t i = 0; i < host_staging->count && status == TOW_OK; i++)
        status = tow_gpu_span_ready(&host_staging->copies[i].span);
    return status;
}

/* Polls the buffers' events, unless the collective has ended: then they may be gone. */
static bool poll_events(tow_poll_entry *poll_entry)
{
    tow_host_staging *host_staging = TOW_CONTAINER_OF(poll_entry, tow_host_staging, poll_entry);
    tow_group *group = host_staging->coll->group;
    if (!tow_op_pending(&host_staging->coll->op))
        return false;
    bool waiting = readiness(host_staging) == TOW_PENDING;
    if (waiting)
        tow_gpu_poll_later(group->mailbox->cm, poll_entry);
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
        tow_poll_entry_init(&(*host_staging)->poll_entry, poll_events);
    }
    host_copy *first = (*host_staging)->copies, *one = &first[(*host_staging)->count];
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
    host_copy *copies = host_staging->copies;
    tow_list_remove(&host_staging->poll_entry.link);
    if (copies[1].bytes != copies[0].bytes)
        free(copies[1].bytes);
    free(copies[0].bytes);
    tow_span_free(&copies[0].span);
    tow_span_free(&copies[1].span);
    free(host_staging);
}

static tow_status copy_some(tow_coll_op *coll, bool storing)
{
    for (size_t i = 0; i < coll->host_staging->count; i++) {
        host_copy *one = &coll->host_staging->copies[i];
        size_t *left = storing ? &one->unstored : &one->unfetched;
        size_t offset = one->span.size - *left, size = TOW_MIN(*left, TOW_COPIER_SIZE);
        tow_status status =
            size ? tow_gpu_copy(&one->span, offset, one->bytes + offset, size, storing) : TOW_OK;
        *left -= size;
        tow_gpu_node_of(coll->group->mailbox->cm)->staged_bytes += size;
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
        tow_gpu_poll_later(group->mailbox->cm, &coll->host_staging->poll_entry);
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
