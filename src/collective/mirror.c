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

struct tow_mirror {
    tow_vigil vigil;
    tow_job *job;
    size_t count;
    image images[2]; /* They share their bytes, if they are of the same memory. */
};

static tow_status readiness(const tow_mirror *mirror)
{
    tow_status status = TOW_OK;
    for (size_t i = 0; i < mirror->count && status == TOW_OK; i++)
        status = tow_gpu_span_ready(&mirror->images[i].span);
    return status;
}

/* The events of a job that has ended may be gone. */
static bool look(tow_vigil *vigil)
{
    tow_mirror *mirror = TOW_OWNER(vigil, tow_mirror, vigil);
    tow_group *group = mirror->job->group;
    if (!tow_op_pending(&mirror->job->op))
        return false;
    bool waiting = readiness(mirror) == TOW_PENDING;
    if (waiting)
        tow_vigil_keep(vigil, &group->mailbox->roster.lookout);
    else
        tow_group_stir(group);
    return !waiting;
}

tow_status tow_mirror_add(tow_mirror **mirror, const tow_buffer *buffer, bool written, char **bytes)
{
    if (!*mirror) {
        *mirror = calloc(1, sizeof **mirror);
        if (!*mirror)
            return tow_fail_memory();
        tow_vigil_init(&(*mirror)->vigil, look);
    }
    image *first = (*mirror)->images, *one = &first[(*mirror)->count];
    tow_status status = tow_span_init(&one->span, buffer, 1);
    if (status != TOW_OK)
        return status;
    (*mirror)->count++;
    bool same = one != first && first->span.pieces->data == buffer->data &&
                first->span.size == buffer->size;
    *bytes = one->bytes = same ? first->bytes : malloc(buffer->size);
    *(written ? &one->unstored : &one->unfetched) = buffer->size;
    return one->bytes ? TOW_OK : tow_fail_memory();
}

void tow_mirror_free(tow_mirror *mirror)
{
    if (!mirror)
        return;
    image *images = mirror->images;
    tow_list_remove(&mirror->vigil.link);
    if (images[1].bytes != images[0].bytes)
        free(images[1].bytes);
    free(images[0].bytes);
    tow_span_free(&images[0].span);
    tow_span_free(&images[1].span);
    free(mirror);
}

static tow_status copy_some(tow_job *job, bool storing)
{
    for (size_t i = 0; i < job->mirror->count; i++) {
        image *one = &job->mirror->images[i];
        size_t *left = storing ? &one->unstored : &one->unfetched;
        size_t offset = one->span.size - *left, size = TOW_MIN(*left, TOW_COPIER_SIZE);
        tow_status status =
            size ? tow_gpu_copy(&one->span, offset, one->bytes + offset, size, storing) : TOW_OK;
        *left -= size;
        job->group->mailbox->roster.gpu_staged_bytes += size;
        if (status != TOW_OK || *left)
            return status != TOW_OK ? status : TOW_PENDING;
    }
    return TOW_OK;
}

TOW_APART bool tow_mirror_copy(tow_job *job, bool storing, unsigned *found)
{
    tow_group *group = job->group;
    tow_status status = readiness(job->mirror);
    if (status == TOW_PENDING) {
        job->mirror->job = job;
        tow_vigil_keep(&job->mirror->vigil, &group->mailbox->roster.lookout);
        return false;
    }
    if (status == TOW_OK)
        status = copy_some(job, storing);
    *found = TOW_WORKED | TOW_COPIED;
    if (status == TOW_PENDING)
        tow_group_stir(group);
    else if (status != TOW_OK)
        tow_job_alarm(job, status, "rank %d %s", group->rank, tow_last_error());
    return status == TOW_OK;
}
