#include "bulk/gpu/read.h"

#include "bulk/gpu/paths.h"
#include "link/shm/allocation.h"

/* A batch of up to FEW_COPIES needs no kernel, which would have to wait while others fill the GPU.
 * Whatever must stop waits for the ROUND_BYTES of each copier. */
enum { FEW_COPIES = 16, ROUND_BYTES = 256 << 20, COPIERS_MAX = 8 };

/* A batch that has begun. */
typedef struct job {
    tow_poll_entry poll_entry;
    tow_list link; /* In `waiting`. */
    tow_gpu_pipeline *pipeline;
    tow_batch *batch;
    tow_copier *copier;
    int device;
    bool by_kernel;
    /* One that is HALTING holds the link, until the GPU has let go of its buffer. */
    enum { MAPPING, REFUSED, READING, HALTING } state;
    const tow_span *from, *to;
    tow_span host; /* The end that is in host memory, if any, as the GPU addresses it. */
    tow_piece pieces[];
} job;

/* Otherwise the window's region is on a GPU. */
static bool is_on_host(const tow_window *window)
{
    return window->methods->mapping_at;
}

static uint64_t epoch_of(const tow_window *window)
{
    return window->link->epochs->read(window->link, window->methods->view(window).epoch);
}

static bool is_open(const tow_window *window)
{
    return epoch_of(window) == window->methods->view(window).id;
}

static bool is_allocated(const tow_span *span)
{
    for (size_t i = 0; i < span->count; i++) {
        tow_piece piece = tow_span_piece(span, i);
        if (!tow_allocation_at(piece.data, piece.size).size)
            return false;
    }
    return true;
}

static int device_for(const tow_span *local)
{
    return tow_span_on_gpu(local) ? local->mem_attrs->device : tow_gpu_only_open();
}

bool tow_gpu_read_suits(const tow_window *window, const tow_batch *batch)
{
    const tow_span *local = &batch->local;
    const tow_peer *peer = window->link->user;
    int device = batch->opcode == TOW_READ ? device_for(local) : -1;
    if (device < 0 || !tow_gpu_has_kernel(device) ||
        !(peer->cm->config->transports & TOW_USE_CUDA) || !is_open(window) ||
        (tow_span_on_gpu(local) ? local->mem_attrs->mixed : !is_allocated(local)))
        return false;
    return is_on_host(window) ? window->methods->view(window).span != NULL
                              : tow_gpu_path_maps(peer);
}

static void note_refusal(const job *one)
{
    tow_peer *peer = one->pipeline->peer;
    bool *failed = &one->pipeline->windows.registration_failed;
    tow_log(peer->engine, *failed ? TOW_LOG_DEBUG : TOW_LOG_INFO, "a read from %s is staged: %s",
            peer->peer_info.name, tow_last_error());
    *failed = true;
}

/* Registers the mappings that the span lies in, and makes `host` of it. A kernel may reach them at
 * other addresses than a copy does. */
static tow_status register_host(job *one, const tow_span *span)
{
    const tow_window *window = one->batch->window;
    tow_host_mapping mapping = {0};
    char *for_kernel = NULL;
    for (tow_span *host = &one->host; host->count < span->count; host->count++) {
        tow_piece piece = tow_span_piece(span, host->count);
        if (!tow_host_mapping_has(&mapping, piece.data)) {
            mapping = is_on_host(window) ? window->methods->mapping_at(window, piece.data)
                                         : tow_allocation_at(piece.data, piece.size);
            tow_status status = tow_host_mapping_register(mapping, one->device, &for_kernel);
            if (status != TOW_OK && status != TOW_PENDING)
                note_refusal(one);
            if (status != TOW_OK)
                return status;
        }
        /* Pieces that adjoin may have been merged, though they lie in two mappings. */
        if (!tow_host_mapping_has(&mapping, piece.data + piece.size - 1))
            return TOW_UNSUPPORTED;
        if (one->by_kernel)
            piece.data = for_kernel + (piece.data - mapping.data);
        host->pieces[host->count] = piece;
    }
    return TOW_OK;
}

/* The memory of a region that has closed may have been freed, so it is not mapped. */
static tow_status map(job *one)
{
    tow_batch *batch = one->batch;
    tow_window *window = batch->window;
    if (!is_open(window))
        return TOW_NOT_FOUND;
    tow_status status = is_on_host(window) ? TOW_OK : tow_gpu_window_map(window, one->device);
    if (status != TOW_OK)
        return status;
    const tow_span *region = window->methods->view(window).span;
    one->by_kernel = batch->count + (region->count - 1) + (batch->local.count - 1) > FEW_COPIES;
    one->from = is_on_host(window) ? &one->host : region;
    one->to = tow_span_on_gpu(&batch->local) ? &batch->local : &one->host;
    return one->from == &one->host ? register_host(one, region)
           : one->to == &one->host ? register_host(one, &batch->local)
                                   : TOW_OK;
}

static const tow_piece *piece_near(const tow_span *span, const tow_piece *last, size_t offset)
{
    return offset - last->start < last->size ? last : tow_span_piece_at(span, offset);
}

/* Cuts a round's worth of rows from the batch, and returns their number. */
static unsigned fill_rows(const job *one)
{
    tow_batch *batch = one->batch;
    tow_gpu_row *rows = tow_copier_rows(one->copier);
    size_t row_max = one->by_kernel ? TOW_KERNEL_ROW_MAX : ROUND_BYTES;
    const tow_span *source = one->from, *target = one->to;
    const tow_piece *from = source->pieces, *to = target->pieces;
    unsigned count = 0;
    for (size_t left = ROUND_BYTES;
         left && count < TOW_COPIER_ROWS_MAX && batch->at < batch->count;) {
        const tow_block *block = &batch->blocks[batch->at];
        from = piece_near(source, from, block->remote_offset);
        to = piece_near(target, to, block->local_offset);
        size_t from_skip = block->remote_offset - from->start,
               to_skip = block->local_offset - to->start;
        size_t size = TOW_MIN(TOW_MIN(block->length, TOW_MIN(row_max, left)),
                              TOW_MIN(from->size - from_skip, to->size - to_skip));
        rows[count++] = (tow_gpu_row){to->data + to_skip, from->data + from_skip, size};
        tow_batch_advance(batch, size);
        left -= size;
    }
    return count;
}

static bool let_go(const job *one)
{
    const tow_span *local = &one->batch->local;
    return one->copier ? tow_copier_cancel(one->copier)
                       : !tow_span_on_gpu(local) || tow_gpu_span_let_go(local);
}

/* Of what the job waits for: the mapping, its buffer's stream, or its copier. */
static tow_status status_of(job *one)
{
    const tow_span *local = &one->batch->local;
    if (one->state == HALTING)
        return let_go(one) ? TOW_OK : TOW_PENDING;
    if (one->copier)
        return tow_copier_poll(one->copier);
    if (one->state == MAPPING) {
        tow_status status = map(one);
        if (status == TOW_PENDING)
            return status;
        one->state = status == TOW_OK ? READING : REFUSED;
    }
    return one->state == READING && tow_span_on_gpu(local) ? tow_gpu_span_ready(local) : TOW_OK;
}

/* False if it has to wait, for `look` or for the link that this has broken. */
static bool passes(job *one, tow_status status)
{
    if (status == TOW_PENDING)
        tow_gpu_poll_later(one->pipeline->peer->cm, &one->poll_entry);
    return status != TOW_PENDING && tow_gpu_pipeline_passes(one->pipeline, status);
}

static bool look(tow_poll_entry *poll_entry)
{
    job *one = TOW_CONTAINER_OF(poll_entry, job, poll_entry);
    if (!passes(one, status_of(one)))
        return false;
    one->batch->resume(one->batch);
    return true;
}

static void wake_next(const tow_gpu_windows *windows)
{
    if (windows->copiers == COPIERS_MAX || tow_list_empty(&windows->waiting))
        return;
    tow_batch *next = TOW_CONTAINER_OF(windows->waiting.next, job, link)->batch;
    next->resume(next);
}

static void give_way(job *one)
{
    tow_gpu_windows *windows = &one->pipeline->windows;
    if (one->copier) {
        tow_copier_give(one->copier);
        windows->copiers--;
    }
    one->copier = NULL;
    tow_list_remove(&one->link);
    wake_next(windows);
}

static tow_batch_result end_job(job *one, tow_batch_result result)
{
    if (one->state == HALTING)
        tow_link_unhold(one->batch->window->link);
    give_way(one);
    tow_list_remove(&one->poll_entry.link);
    one->batch->job = NULL;
    free(one);
    return result;
}

/* False if it has to wait. One that gets a copier lets the next in line try. */
static bool take_copier(job *one)
{
    tow_gpu_windows *windows = &one->pipeline->windows;
    if (tow_list_empty(&one->link))
        tow_list_append(&windows->waiting, &one->link);
    if (windows->copiers == COPIERS_MAX || windows->waiting.next != &one->link ||
        !passes(one, tow_copier_take(one->device, TOW_COPIER_ROWS, &one->copier)))
        return false;
    tow_list_remove(&one->link);
    windows->copiers++;
    wake_next(windows);
    return true;
}

static tow_batch_result advance(job *one)
{
    tow_batch *batch = one->batch;
    const tow_window *window = batch->window;
    if (!passes(one, status_of(one)))
        return TOW_BATCH_WAIT;
    if (one->state != READING)
        return end_job(one, one->state == HALTING ? TOW_BATCH_HALTED : TOW_BATCH_REFUSED);
    uint64_t epoch = epoch_of(window);
    if (epoch == TOW_EPOCH_LEFT)
        return TOW_BATCH_WAIT; /* The link reports that, after the frames that were sent before. */
    if (epoch != window->methods->view(window).id)
        return end_job(one, TOW_BATCH_REVOKED);
    if (batch->at < batch->count) {
        if (one->copier) /* Jobs take turns, a round at a time. */
            give_way(one);
        if (take_copier(one)) {
            tow_copier_start_rows(one->copier, fill_rows(one), one->by_kernel);
            passes(one, TOW_PENDING);
        }
        return TOW_BATCH_WAIT;
    }
    tow_gpu_node_of(one->pipeline->peer->cm)->ipc_bytes += batch->size;
    return end_job(one, TOW_BATCH_DONE);
}

/* A process that has opened a second GPU since tow_gpu_read_suits() may have no device for it. */
static bool begin_job(const tow_window *window, tow_batch *batch)
{
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(window->link->user);
    int device = device_for(&batch->local);
    size_t pieces = is_on_host(window)               ? window->methods->view(window).span->count
                    : tow_span_on_gpu(&batch->local) ? 0
                                                     : batch->local.count;
    job *made = pipeline && device >= 0 ? malloc(sizeof *made + pieces * sizeof(tow_piece)) : NULL;
    if (!made)
        return false;
    *made = (job){.pipeline = pipeline, .batch = batch, .device = device};
    made->host.pieces = made->pieces;
    tow_poll_entry_init(&made->poll_entry, look);
    tow_list_init(&made->link);
    batch->job = made;
    return true;
}

tow_batch_result tow_gpu_read_step(tow_window *window, tow_batch *batch, bool halt)
{
    if (!batch->job && halt)
        return TOW_BATCH_HALTED;
    if (!batch->job && !begin_job(window, batch))
        return TOW_BATCH_REFUSED;
    job *one = batch->job;
    if (halt && one->state != HALTING) {
        one->state = HALTING;
        tow_link_hold(window->link);
    }
    return advance(one);
}
