/* One-sided access from a GPU buffer that the cards do not reach.
 *
 * A bounce takes some of a batch's blocks through a copier's buffer on this side's GPU: for a read
 * the link fills that and the GPU scatters it, and for a write the other way round. Several are
 * under way at once, and a peer's jobs take turns for them. */
#include "bulk/gpu/direct_job.h"
#include "bulk/gpu/paths.h"

enum { BOUNCES_MAX = 8, BOUNCE_BLOCKS = TOW_COPIER_SIZE / TOW_PACKED_BLOCK_MAX };

typedef struct bounce {
    tow_batch crossing; /* Between the copier's buffer and the region. */
    tow_list link;
    tow_direct_job *job;
    tow_copier *copier;
    tow_span view, flat; /* Its bytes in the program's buffer, and in the copier's. */
    enum { ALLOCATING, CROSSING, COPYING, ARRIVED, GIVEN_UP } state;
    tow_block blocks[BOUNCE_BLOCKS];
} bounce;

static bool wants_more(const tow_direct_job *job)
{
    return !job->stopping && job->rest.length;
}

static void wake_next(const tow_direct_windows *windows)
{
    if (windows->bounces == BOUNCES_MAX || tow_list_empty(&windows->waiting))
        return;
    tow_batch *next = TOW_CONTAINER_OF(windows->waiting.next, tow_direct_job, waiting_link)->batch;
    next->resume(next);
}

static void free_bounce(bounce *old)
{
    tow_list_remove(&old->link);
    old->job->pipeline->direct_windows.bounces--;
    if (old->copier)
        tow_copier_give(old->copier);
    tow_span_free(&old->view);
    tow_span_free(&old->crossing.local);
    free(old);
}

void tow_direct_drop_bounces(tow_direct_job *job)
{
    TOW_LIST_EACH (entry, &job->bounces)
        free_bounce(TOW_CONTAINER_OF(entry, bounce, link));
}

/* How much of a block goes into `room` bytes, so that neither part of it is a small one. */
static uint64_t fitting(uint64_t length, uint64_t room)
{
    if (length <= room)
        return length;
    uint64_t part = TOW_MIN(room, length - TOW_PACKED_BLOCK_MAX);
    return part >= TOW_PACKED_BLOCK_MAX ? part : 0;
}

/* False if memory ran out. */
static bool take_blocks(tow_direct_job *job, bounce *made)
{
    tow_block *rest = &job->rest;
    size_t capacity = 0;
    while (made->crossing.count < BOUNCE_BLOCKS) {
        uint64_t part = fitting(rest->length, TOW_COPIER_SIZE - made->view.size);
        if (!part)
            break;
        made->blocks[made->crossing.count++] =
            (tow_block){made->view.size, rest->remote_offset, part};
        if (!tow_span_append(&made->view, &capacity, &job->batch->local, rest->local_offset, part))
            return false;
        *rest =
            (tow_block){rest->local_offset + part, rest->remote_offset + part, rest->length - part};
        if (!rest->length && job->next < job->large.count)
            *rest = job->large.blocks[job->next++];
    }
    return true;
}

static void resume(tow_batch *crossing)
{
    tow_batch *batch = TOW_CONTAINER_OF(crossing, bounce, crossing)->job->batch;
    batch->resume(batch);
}

static void start_copy(bounce *one)
{
    one->state = COPYING;
    tow_copier_start(one->copier, &one->view, 0, &one->flat, one->crossing.opcode == TOW_READ);
}

/* Follows the allocation of the copier's buffer, which has ended with `status`. */
static void launch(bounce *one, tow_status status)
{
    tow_gpu_pipeline *pipeline = one->job->pipeline;
    tow_link *link = pipeline->peer->link;
    struct iovec place = {tow_copier_buffer(one->copier), TOW_COPIER_SIZE}, key;
    one->state = GIVEN_UP;
    if (pipeline->indirect)
        return;
    if (status != TOW_OK || !link->direct->reach(link, place, &key)) {
        tow_gpu_path_give_up_direct(pipeline);
        return;
    }
    one->flat = tow_span_of(place.iov_base, one->view.size);
    tow_buffer buffer = {place.iov_base, one->view.size, TOW_MEMORY_CUDA,
                         one->view.mem_attrs->device, NULL};
    if (tow_span_from_parts(&one->crossing.local, &buffer, 1) != TOW_OK)
        return;
    if (one->crossing.opcode == TOW_WRITE)
        start_copy(one);
    else
        one->state = CROSSING;
}

static bool start_bounce(tow_direct_job *job)
{
    bounce *made = calloc(1, sizeof *made);
    if (!made)
        return false;
    made->crossing = (tow_batch){.window = job->large.window,
                                 .blocks = made->blocks,
                                 .opcode = job->large.opcode,
                                 .resume = resume};
    made->job = job;
    made->state = ALLOCATING;
    tow_list_append(&job->bounces, &made->link);
    job->pipeline->direct_windows.bounces++;
    int device = job->batch->local.mem_attrs->device;
    if (!take_blocks(job, made) ||
        tow_copier_take(device, TOW_COPIER_ON_GPU, &made->copier) != TOW_OK) {
        free_bounce(made);
        return false;
    }
    if (tow_copier_buffer(made->copier))
        launch(made, TOW_OK);
    else
        tow_copier_start_empty(made->copier);
    return true;
}

/* A job that has had its turn goes to the end of the line. */
static void start_bounces(tow_direct_job *job)
{
    tow_direct_windows *windows = &job->pipeline->direct_windows;
    while (wants_more(job)) {
        if (tow_list_empty(&job->waiting_link))
            tow_list_append(&windows->waiting, &job->waiting_link);
        if (windows->bounces == BOUNCES_MAX || windows->waiting.next != &job->waiting_link)
            return;
        tow_list_remove(&job->waiting_link);
        job->stopping = !start_bounce(job);
    }
    tow_list_remove(&job->waiting_link);
}

static bool poll_copy(bounce *one)
{
    tow_status status = tow_copier_poll(one->copier);
    if (one->state == ALLOCATING && status != TOW_PENDING)
        launch(one, status);
    else if (tow_direct_job_passes(one->job, status))
        one->state = one->crossing.opcode == TOW_READ ? ARRIVED : CROSSING;
    else
        return false;
    return true;
}

static bool waits_for_gpu(const bounce *one)
{
    return one->state == ALLOCATING || one->state == COPYING;
}

bool tow_direct_poll_copies(tow_direct_job *job)
{
    bool ended = false;
    TOW_LIST_EACH (entry, &job->bounces)
        if (waits_for_gpu(TOW_CONTAINER_OF(entry, bounce, link)))
            ended |= poll_copy(TOW_CONTAINER_OF(entry, bounce, link));
    return ended;
}

bool tow_direct_cancel_copies(tow_direct_job *job)
{
    bool all = true;
    job->stopping = true;
    tow_list_remove(&job->waiting_link);
    wake_next(&job->pipeline->direct_windows);
    TOW_LIST_EACH (entry, &job->bounces) {
        bounce *one = TOW_CONTAINER_OF(entry, bounce, link);
        if (waits_for_gpu(one) && tow_copier_cancel(one->copier))
            one->state = GIVEN_UP;
        all &= !waits_for_gpu(one);
    }
    return all;
}

/* Returns whether it should be called again at once. */
static bool cross(bounce *one, bool halt)
{
    tow_window *window = one->crossing.window;
    tow_batch_result result = window->methods->step(window, &one->crossing, halt);
    if (result == TOW_BATCH_DONE && one->crossing.opcode == TOW_WRITE)
        one->state = ARRIVED;
    else if (result == TOW_BATCH_DONE && !halt)
        start_copy(one);
    else if (result != TOW_BATCH_AGAIN && result != TOW_BATCH_WAIT)
        one->state = GIVEN_UP;
    return result == TOW_BATCH_AGAIN;
}

static void take_from_batch(tow_batch *batch, uint64_t size)
{
    while (size) {
        uint64_t part = TOW_MIN(size, batch->blocks[batch->at].length);
        tow_batch_advance(batch, part);
        size -= part;
    }
}

static void retire_bounces(tow_direct_job *job)
{
    TOW_LIST_EACH (entry, &job->bounces) {
        bounce *first = TOW_CONTAINER_OF(entry, bounce, link);
        if (first->state != ARRIVED && first->state != GIVEN_UP)
            return;
        if (first->state == GIVEN_UP)
            job->stopping = job->cut_short = true;
        if (!job->cut_short)
            take_from_batch(job->batch, first->view.size);
        free_bounce(first);
    }
}

tow_batch_result tow_direct_bounce(tow_direct_job *job, bool halt)
{
    bool again = false;
    TOW_LIST_EACH (entry, &job->bounces)
        if (TOW_CONTAINER_OF(entry, bounce, link)->state == CROSSING)
            again |= cross(TOW_CONTAINER_OF(entry, bounce, link), halt);
    retire_bounces(job);
    const tow_list *last = job->bounces.prev;
    start_bounces(job);
    again |= job->bounces.prev != last;
    again |= tow_direct_poll_copies(job);
    wake_next(&job->pipeline->direct_windows);
    if (tow_list_empty(&job->bounces) && !wants_more(job))
        return TOW_BATCH_DONE;
    return again ? TOW_BATCH_AGAIN : TOW_BATCH_WAIT;
}
