/* Host copies of a collective's GPU buffers, since the algorithms work on host memory.
 *
 * A collective fetches its input before its plan is made, and stores its output after its plan is
 * done. The GPU thread makes the copies, in steps. Neither the collective nor its node's close ends
 * while that thread has a buffer. */
#include "collective/host_staging.h"

#include "bulk/gpu/gpu_node.h"
#include "collective/coll_op.h"
#include "collective/revoke.h"
#include "gpu/gpu.h"
#include "gpu/span.h"

/* The GPU thread does nothing else during a step. */
enum { STEP_BYTES = 4 * TOW_COPIER_SIZE };

typedef struct host_copy {
    tow_span span;
    char *bytes;
    size_t unfetched, unstored; /* The bytes at the end that are still to be copied. */
} host_copy;

struct tow_host_staging {
    tow_poll_entry poll_entry;
    tow_coll_op *coll;
    tow_host_copy step; /* Its size is 0 unless it has been started. */
    bool storing, halting, waiting;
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

static tow_status copy_rest(tow_host_staging *host_staging, host_copy *one)
{
    size_t *left = host_staging->storing ? &one->unstored : &one->unfetched;
    tow_host_copy *step = &host_staging->step;
    while (*left) {
        size_t offset = one->span.size - *left;
        if (!step->size)
            *step = (tow_host_copy){offset, TOW_MIN(*left, STEP_BYTES), one->bytes + offset,
                                    host_staging->storing};
        tow_status status = tow_gpu_span_copy(&one->span, step);
        if (status != TOW_OK)
            return status;
        *left -= step->size;
        tow_gpu_node_of(host_staging->coll->group->mailbox->cm)->staged_bytes += step->size;
        step->size = 0;
    }
    return TOW_OK;
}

static tow_status copy_or_halt(tow_host_staging *host_staging)
{
    tow_status status = host_staging->halting ? TOW_OK : readiness(host_staging);
    for (size_t i = 0; i < host_staging->count && status == TOW_OK; i++) {
        host_copy *one = &host_staging->copies[i];
        status = !host_staging->halting            ? copy_rest(host_staging, one)
                 : tow_gpu_span_let_go(&one->span) ? TOW_OK
                                                   : TOW_PENDING;
    }
    return status;
}

static tow_status advance(tow_host_staging *host_staging)
{
    tow_conn_manager *cm = host_staging->coll->group->mailbox->cm;
    tow_status status = copy_or_halt(host_staging);
    bool waited = host_staging->waiting;
    host_staging->waiting = status == TOW_PENDING;
    if (host_staging->waiting) {
        cm->close_holds += !waited;
        tow_gpu_poll_later(cm, &host_staging->poll_entry);
    } else if (waited) {
        tow_list_remove(&host_staging->poll_entry.link);
        cm->close_holds--;
        tow_cm_progress(cm);
    }
    return status;
}

/* The wait goes on, with its hold on the node, until the collective has seen its end. */
static bool poll_gpu(tow_poll_entry *poll_entry)
{
    tow_host_staging *host_staging = TOW_CONTAINER_OF(poll_entry, tow_host_staging, poll_entry);
    tow_group *group = host_staging->coll->group;
    uint64_t before = tow_gpu_node_of(group->mailbox->cm)->staged_bytes;
    bool waiting = copy_or_halt(host_staging) == TOW_PENDING;
    if (waiting)
        tow_gpu_poll_later(group->mailbox->cm, poll_entry);
    else
        tow_group_schedule(group);
    return !waiting || tow_gpu_node_of(group->mailbox->cm)->staged_bytes != before;
}

bool tow_host_staging_let_go(tow_host_staging *host_staging)
{
    host_staging->halting = true;
    return !host_staging->waiting || advance(host_staging) == TOW_OK;
}

tow_status tow_host_staging_add(tow_host_staging **host_staging, const tow_buffer *buffer,
                                bool written, char **bytes)
{
    if (!*host_staging) {
        *host_staging = calloc(1, sizeof **host_staging);
        if (!*host_staging)
            return tow_fail_memory();
        tow_poll_entry_init(&(*host_staging)->poll_entry, poll_gpu);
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

TOW_NOINLINE bool tow_host_staging_copy(tow_coll_op *coll, bool storing, unsigned *found)
{
    tow_group *group = coll->group;
    coll->host_staging->coll = coll;
    coll->host_staging->storing = storing;
    tow_status status = advance(coll->host_staging);
    if (status == TOW_PENDING)
        return false;
    *found = TOW_WORKED | TOW_COPIED;
    if (status != TOW_OK)
        tow_coll_revoke(coll, status, "rank %d %s", group->rank, tow_last_error());
    return status == TOW_OK;
}
