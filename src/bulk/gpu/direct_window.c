/* The initiator's side of a window to a GPU region over RDMA. */
#include "bulk/gpu/direct_job.h"
#include "bulk/gpu/paths.h"

typedef struct direct_window {
    tow_window base;
    tow_window *inner; /* The link's own. */
    tow_gpu_pipeline *pipeline;
    tow_list jobs;
} direct_window;

static tow_window *open_window(tow_link *link, uint64_t id, uint64_t size, const char *key,
                               size_t key_size)
{
    const tow_peer *peer = link->user;
    tow_gpu_pipeline *pipeline =
        peer->cm->config->transports & TOW_USE_CUDA ? tow_gpu_pipeline_of(link->user) : NULL;
    direct_window *window = pipeline ? malloc(sizeof *window) : NULL;
    tow_window *inner = window ? link->windows->open(link, id, size, key, key_size) : NULL;
    if (!inner) {
        free(window);
        return NULL;
    }
    inner->methods = link->windows;
    *window = (direct_window){.base.link = link, .inner = inner, .pipeline = pipeline};
    tow_list_init(&window->jobs);
    return &window->base;
}

static void free_job(tow_direct_job *job)
{
    tow_list_remove(&job->link);
    tow_list_remove(&job->poll_entry.link);
    free(job);
}

/* A job is left only if it was waiting for the link when that closed. Its batch is gone. */
static void close_window(tow_window *base)
{
    direct_window *window = (direct_window *)base;
    TOW_LIST_EACH (entry, &window->jobs) {
        tow_direct_drop_bounces(TOW_CONTAINER_OF(entry, tow_direct_job, link));
        free_job(TOW_CONTAINER_OF(entry, tow_direct_job, link));
    }
    window->inner->methods->close(window->inner);
    free(window);
}

static bool suits(const tow_window *base, const tow_batch *batch)
{
    const direct_window *window = (const direct_window *)base;
    return batch->size > batch->count * TOW_PACKED_BLOCK_MAX &&
           window->inner->methods->suits(window->inner, batch) &&
           (!tow_span_on_gpu(&batch->local) ||
            tow_gpu_path_best(window->pipeline, &batch->local) == TOW_DIRECT);
}

/* Moves the small blocks to the end, and returns where they begin. */
static size_t set_small_blocks_aside(tow_batch *batch)
{
    size_t end = batch->at;
    for (size_t i = batch->at; i < batch->count; i++) {
        tow_block block = batch->blocks[i];
        if (block.length > TOW_PACKED_BLOCK_MAX) {
            batch->blocks[i] = batch->blocks[end];
            batch->blocks[end++] = block;
        }
    }
    return end;
}

bool tow_direct_job_passes(tow_direct_job *job, tow_status status)
{
    if (status == TOW_PENDING)
        tow_gpu_poll_later(job->pipeline->peer->cm, &job->poll_entry);
    return status != TOW_PENDING && tow_gpu_pipeline_passes(job->pipeline, status);
}

/* Of a job that is halted. Returns whether the GPU thread has nothing of it any more. */
static bool let_go(tow_direct_job *job)
{
    const tow_span *local = &job->batch->local;
    bool ended = job->state == TOW_DIRECT_AWAITING_STREAM
                     ? !tow_span_on_gpu(local) || tow_gpu_span_let_go(local)
                     : tow_direct_cancel_copies(job);
    if (!ended && !job->holds_link)
        tow_link_hold(job->pipeline->peer->link);
    if (ended && job->holds_link)
        tow_link_unhold(job->pipeline->peer->link);
    job->holds_link = !ended;
    tow_list_remove(&job->poll_entry.link);
    return tow_direct_job_passes(job, ended ? TOW_OK : TOW_PENDING);
}

/* Returns whether something that the job waits for has happened. */
static bool poll_gpu(tow_direct_job *job)
{
    if (job->holds_link)
        return let_go(job);
    if (job->state == TOW_DIRECT_BOUNCING)
        return tow_direct_poll_copies(job);
    return tow_direct_job_passes(job, tow_gpu_span_ready(&job->batch->local));
}

static bool look(tow_poll_entry *poll_entry)
{
    tow_direct_job *job = TOW_CONTAINER_OF(poll_entry, tow_direct_job, poll_entry);
    bool moved = poll_gpu(job);
    if (moved)
        job->batch->resume(job->batch);
    return moved;
}

static void resume(tow_batch *large)
{
    tow_batch *batch = TOW_CONTAINER_OF(large, tow_direct_job, large)->batch;
    batch->resume(batch);
}

static bool begin_job(direct_window *window, tow_batch *batch)
{
    tow_direct_job *job = malloc(sizeof *job);
    if (!job)
        return false;
    *job = (tow_direct_job){.pipeline = window->pipeline,
                            .batch = batch,
                            .large = {.window = window->inner,
                                      .local = batch->local,
                                      .blocks = batch->blocks,
                                      .count = set_small_blocks_aside(batch),
                                      .at = batch->at,
                                      .opcode = batch->opcode,
                                      .resume = resume}};
    tow_poll_entry_init(&job->poll_entry, look);
    tow_list_init(&job->waiting_link);
    tow_list_init(&job->bounces);
    tow_list_append(&window->jobs, &job->link);
    batch->job = job;
    return true;
}

static tow_batch_result end_job(tow_direct_job *job, bool halt)
{
    tow_batch *batch = job->batch;
    uint64_t moved = batch->size;
    for (size_t i = batch->at; i < batch->count; i++)
        moved -= batch->blocks[i].length;
    tow_gpu_node_of(job->pipeline->peer->cm)->direct_bytes += moved;
    batch->job = NULL;
    free_job(job);
    if (batch->at == batch->count)
        return TOW_BATCH_DONE;
    return halt ? TOW_BATCH_HALTED : TOW_BATCH_REFUSED;
}

static bool goes_on(tow_batch_result result)
{
    return result == TOW_BATCH_AGAIN || result == TOW_BATCH_WAIT;
}

/* TOW_BATCH_AGAIN, TOW_BATCH_WAIT, or any other result once the job will move no more. */
static tow_batch_result advance(tow_direct_job *job, bool halt)
{
    tow_batch *batch = job->batch, *large = &job->large;
    bool on_gpu = tow_span_on_gpu(&batch->local);
    if (halt && !let_go(job))
        return TOW_BATCH_WAIT;
    if (job->state == TOW_DIRECT_AWAITING_STREAM) {
        if (halt)
            return TOW_BATCH_HALTED;
        if (on_gpu && !poll_gpu(job))
            return TOW_BATCH_WAIT;
        tow_list_remove(&job->poll_entry.link);
        job->state = TOW_DIRECT_IN_PLACE;
    }
    if (job->state == TOW_DIRECT_IN_PLACE) {
        tow_batch_result result = large->window->methods->step(large->window, large, halt);
        if (goes_on(result))
            return result;
        batch->at = large->at;
        if (result != TOW_BATCH_REFUSED || !on_gpu)
            return result;
        job->state = TOW_DIRECT_BOUNCING;
        job->rest = batch->blocks[batch->at];
        job->next = batch->at + 1;
    }
    return tow_direct_bounce(job, halt);
}

static tow_batch_result step(tow_window *base, tow_batch *batch, bool halt)
{
    if (!batch->job && (halt || !begin_job((direct_window *)base, batch)))
        return halt ? TOW_BATCH_HALTED : TOW_BATCH_REFUSED;
    tow_batch_result result = advance(batch->job, halt);
    return goes_on(result) ? result : end_job(batch->job, halt);
}

const tow_window_methods tow_direct_window_methods = {.ready = tow_direct_key_ready,
                                                      .grant = tow_direct_key_grant,
                                                      .revoke = tow_direct_key_revoke,
                                                      .open = open_window,
                                                      .suits = suits,
                                                      .step = step,
                                                      .close = close_window};
