/* The reader's side of a window to a GPU region. */
#include "bulk/gpu/paths.h"
#include "bulk/gpu/window_key.h"

/* After a failure to map, reads go to the owner for this long. */
#define REST (100 * TOW_MS)

/* A batch of up to FEW_COPIES needs no kernel, which would have to wait while others fill the GPU.
 * Whatever must stop waits for the ROUND_BYTES of each copier. */
enum { FEW_COPIES = 16, ROUND_BYTES = 256 << 20, COPIERS_MAX = 8 };

typedef struct gpu_window {
    tow_window base;
    tow_gpu_pipeline *pipeline;
    uint64_t id, failed_at;
    tow_gpu_key_head head;
    tow_span span; /* In the owner's address space, and in ours once it is `mapped`. */
    int device;    /* That it is mapped for. */
    bool mapped;
    size_t imported;
    tow_gpu_import **imports;
    tow_gpu_export exports[];
} gpu_window;

/* A batch that has begun. */
typedef struct job {
    tow_poll_entry poll_entry;
    tow_list link; /* In `waiting`. */
    tow_batch *batch;
    tow_copier *copier;
    /* One that is HALTING holds the link, until the GPU has let go of its buffer. */
    enum { MAPPING, REFUSED, READING, HALTING } state;
} job;

void tow_gpu_windows_init(tow_gpu_windows *windows)
{
    tow_list_init(&windows->unready_grants);
    tow_list_init(&windows->waiting);
}

static void put_imports(gpu_window *window)
{
    while (window->imported)
        tow_imports_put(window->pipeline, window->imports[--window->imported]);
}

static void close_window(tow_window *base)
{
    gpu_window *window = (gpu_window *)base;
    put_imports(window);
    free((void *)window->imports);
    free(window->span.pieces);
    free(window);
}

static size_t export_of(const gpu_window *window, const tow_piece *piece, size_t guess)
{
    struct iovec place = {piece->data, piece->size};
    return tow_ipc_find(window->exports, window->head.exports, place, guess);
}

/* False unless the pieces lie in the exports, and add up to `size`. */
static bool read_pieces(gpu_window *window, const char *places, uint64_t size)
{
    tow_span *span = &window->span;
    for (size_t at = 0; span->count < window->head.pieces; span->count++) {
        struct iovec place;
        memcpy(&place, places + span->count * sizeof place, sizeof place);
        span->pieces[span->count] = (tow_piece){place.iov_base, span->size, place.iov_len};
        at = export_of(window, &span->pieces[span->count], at);
        if (at == window->head.exports || !place.iov_len || place.iov_len > size - span->size)
            return false;
        span->size += place.iov_len;
    }
    return span->size == size;
}

static tow_window *open_window(tow_link *link, uint64_t id, uint64_t size, const char *key,
                               size_t key_size)
{
    tow_gpu_key_head head = {0};
    if (key_size >= sizeof head)
        memcpy(&head, key, sizeof head);
    size_t exports_size = head.exports * sizeof(tow_gpu_export);
    if (head.epoch >= TOW_REGION_EPOCHS || !head.exports || !head.pieces ||
        key_size != sizeof head + exports_size + head.pieces * sizeof(struct iovec))
        return NULL;
    tow_gpu_pipeline *pipeline = tow_gpu_pipeline_of(link->user);
    gpu_window *window = pipeline ? malloc(sizeof *window + exports_size) : NULL;
    if (!window)
        return NULL;
    *window = (gpu_window){.base.link = link, .pipeline = pipeline, .id = id, .head = head};
    memcpy(window->exports, key + sizeof head, exports_size);
    window->span.pieces = malloc(head.pieces * sizeof(tow_piece));
    window->imports = (tow_gpu_import **)malloc(head.exports * sizeof(tow_gpu_import *));
    if (window->span.pieces && window->imports &&
        read_pieces(window, key + sizeof head + exports_size, size))
        return &window->base;
    close_window(&window->base);
    return NULL;
}

static tow_status give_up(gpu_window *window)
{
    window->failed_at = tow_now();
    put_imports(window);
    return TOW_IMPORT_LATER;
}

static tow_status get_imports(gpu_window *window, int device)
{
    if (tow_now() - window->failed_at < REST || (window->imported && device != window->device))
        return TOW_IMPORT_LATER;
    window->device = device;
    for (; window->imported < window->head.exports; window->imported++) {
        tow_status status =
            tow_imports_get(window->pipeline, device, &window->exports[window->imported],
                            &window->imports[window->imported]);
        if (status == TOW_PENDING)
            return status;
        if (status != TOW_OK && status != TOW_IMPORT_LATER)
            tow_ipc_note_failure(window->pipeline);
        if (status != TOW_OK)
            return give_up(window);
    }
    return TOW_OK;
}

/* A read waits for the GPU thread, which is TOW_PENDING, but not for the owner. The window keeps
 * its imports while their descriptors are on their way. */
static tow_status map(gpu_window *window, int device)
{
    if (window->mapped)
        return device == window->device ? TOW_OK : TOW_IMPORT_LATER;
    tow_status status = get_imports(window, device);
    if (status != TOW_OK)
        return status;
    for (size_t i = 0; i < window->imported; i++)
        if (!window->imports[i]->data)
            return window->imports[i]->failed ? give_up(window) : TOW_IMPORT_LATER;
    for (size_t i = 0, at = 0; i < window->span.count; i++) {
        tow_piece *piece = &window->span.pieces[i];
        at = export_of(window, piece, at);
        piece->data = window->imports[at]->data +
                      ((uintptr_t)piece->data - window->exports[at].allocation.start);
    }
    window->mapped = true;
    return TOW_OK;
}

static uint64_t epoch_of(const gpu_window *window)
{
    return window->base.link->epochs->read(window->base.link, window->head.epoch);
}

static bool suits(const tow_window *base, const tow_batch *batch)
{
    const gpu_window *window = (const gpu_window *)base;
    return batch->opcode == TOW_READ &&
           tow_gpu_path_best(window->pipeline, &batch->local) == TOW_IPC &&
           tow_gpu_has_kernel(batch->local.mem_attrs->device) && epoch_of(window) == window->id;
}

static const tow_piece *piece_near(const tow_span *span, const tow_piece *last, size_t offset)
{
    return offset - last->start < last->size ? last : tow_span_piece_at(span, offset);
}

/* Cuts a round's worth of rows from the batch, and returns their number. */
static unsigned fill_rows(const gpu_window *window, tow_batch *batch, tow_gpu_row *rows,
                          size_t row_max)
{
    const tow_piece *from = window->span.pieces, *to = batch->local.pieces;
    unsigned count = 0;
    for (size_t left = ROUND_BYTES;
         left && count < TOW_COPIER_ROWS_MAX && batch->at < batch->count;) {
        const tow_block *block = &batch->blocks[batch->at];
        from = piece_near(&window->span, from, block->remote_offset);
        to = piece_near(&batch->local, to, block->local_offset);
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

static void start_round(const gpu_window *window, const job *one)
{
    tow_batch *batch = one->batch;
    bool by_kernel =
        batch->count + (window->span.count - 1) + (batch->local.count - 1) > FEW_COPIES;
    unsigned count = fill_rows(window, batch, tow_copier_rows(one->copier),
                               by_kernel ? TOW_KERNEL_ROW_MAX : ROUND_BYTES);
    tow_copier_start_rows(one->copier, count, by_kernel);
}

static bool let_go(const job *one)
{
    return one->copier ? tow_copier_cancel(one->copier) : tow_gpu_span_let_go(&one->batch->local);
}

/* Of what the job waits for: the mapping, its buffer's stream, or its copier. */
static tow_status status_of(job *one)
{
    gpu_window *window = (gpu_window *)one->batch->window;
    if (one->state == HALTING)
        return let_go(one) ? TOW_OK : TOW_PENDING;
    if (one->copier)
        return tow_copier_poll(one->copier);
    if (one->state == MAPPING) {
        /* The memory of a region that has closed may have been freed, so it is not mapped. */
        tow_status status = epoch_of(window) == window->id
                                ? map(window, one->batch->local.mem_attrs->device)
                                : TOW_IMPORT_LATER;
        if (status == TOW_PENDING)
            return status;
        one->state = status == TOW_OK ? READING : REFUSED;
    }
    return one->state == REFUSED ? TOW_OK : tow_gpu_span_ready(&one->batch->local);
}

static tow_gpu_pipeline *pipeline_of(const job *one)
{
    return ((gpu_window *)one->batch->window)->pipeline;
}

/* False if it has to wait, for `look` or for the link that this has broken. */
static bool passes(job *one, tow_status status)
{
    if (status == TOW_PENDING)
        tow_gpu_poll_later(pipeline_of(one)->peer->cm, &one->poll_entry);
    return status != TOW_PENDING && tow_gpu_pipeline_passes(pipeline_of(one), status);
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
    tow_gpu_windows *windows = &pipeline_of(one)->windows;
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
static bool take_copier(job *one, int device)
{
    tow_gpu_windows *windows = &pipeline_of(one)->windows;
    if (tow_list_empty(&one->link))
        tow_list_append(&windows->waiting, &one->link);
    if (windows->copiers == COPIERS_MAX || windows->waiting.next != &one->link ||
        !passes(one, tow_copier_take(device, TOW_COPIER_ROWS, &one->copier)))
        return false;
    tow_list_remove(&one->link);
    windows->copiers++;
    wake_next(windows);
    return true;
}

static tow_batch_result advance(gpu_window *window, job *one)
{
    tow_batch *batch = one->batch;
    if (!passes(one, status_of(one)))
        return TOW_BATCH_WAIT;
    if (one->state != READING)
        return end_job(one, one->state == HALTING ? TOW_BATCH_HALTED : TOW_BATCH_REFUSED);
    uint64_t epoch = epoch_of(window);
    if (epoch == TOW_EPOCH_LEFT)
        return TOW_BATCH_WAIT; /* The link reports that, after the frames that were sent before. */
    if (epoch != window->id)
        return end_job(one, TOW_BATCH_REVOKED);
    if (batch->at < batch->count) {
        if (one->copier) /* Jobs take turns, a round at a time. */
            give_way(one);
        if (take_copier(one, window->device)) {
            start_round(window, one);
            passes(one, TOW_PENDING);
        }
        return TOW_BATCH_WAIT;
    }
    tow_gpu_node_of(window->pipeline->peer->cm)->ipc_bytes += batch->size;
    return end_job(one, TOW_BATCH_DONE);
}

static bool begin_job(tow_batch *batch)
{
    job *made = malloc(sizeof *made);
    if (!made)
        return false;
    *made = (job){.batch = batch};
    tow_poll_entry_init(&made->poll_entry, look);
    tow_list_init(&made->link);
    batch->job = made;
    return true;
}

static tow_batch_result step(tow_window *base, tow_batch *batch, bool halt)
{
    if (!batch->job && halt)
        return TOW_BATCH_HALTED;
    if (!batch->job && !begin_job(batch))
        return TOW_BATCH_REFUSED;
    job *one = batch->job;
    if (halt && one->state != HALTING) {
        one->state = HALTING;
        tow_link_hold(base->link);
    }
    return advance((gpu_window *)base, one);
}

const tow_window_methods tow_gpu_window_methods = {.grant = tow_gpu_key_grant,
                                                   .revoke = tow_gpu_key_revoke,
                                                   .open = open_window,
                                                   .suits = suits,
                                                   .step = step,
                                                   .close = close_window};
