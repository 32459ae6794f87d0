/* Copies between two spans, in rounds.
 *
 * A round gives the GPU a copy for each large piece, and one kernel for a table of the small ones.
 * The table is in pinned memory, so the next round waits for the last. Copiers are kept for reuse
 * and never freed, since to unpin memory waits for the whole GPU. A new one is set up by its first
 * copy. */
#include "core/assert.h"
#include "gpu/driver.h"
#include "gpu/span.h"

#include <sys/mman.h>

enum { ROWS = 4096, LARGE_PIECE = 1 << 20 };

/* Up to so many pieces take a copy each. A kernel has to wait while others fill the GPU, which
 * matters more if we wait for it. */
enum { FEW_PIECES = 2, FEW_IF_AWAITED = 16 };

enum { TABLE_SIZE = 128 << 10 };

_Static_assert(ROWS * sizeof(tow_gpu_row) <= TABLE_SIZE, "the rows fit the table");

struct tow_copier {
    tow_gpu_request request;
    tow_list link;
    int device;
    tow_copier_kind kind;
    char *mapping, *mapping_for_gpu; /* The table, and then any pinned buffer. */
    char *buffer;
    void *event; /* NULL until it is set up. */

    const tow_span *span;
    size_t offset, size, done;
    const tow_piece *run; /* The piece of the other span that is next. */
    tow_piece only_run;
    bool many_runs;
    int run_device;
    void *stream;
    unsigned rows; /* Of the table that its user has filled, until the GPU has them. */
    bool into_span, by_kernel;
};

static size_t mapping_size(tow_copier_kind kind)
{
    return kind == TOW_COPIER_ROWS ? TOW_COPIER_ROWS_MAX * sizeof(tow_gpu_row)
                                   : TABLE_SIZE + (kind == TOW_COPIER_PINNED ? TOW_COPIER_SIZE : 0);
}

/* Ordinary memory that is then pinned, so that the kernel can copy it between processes. */
static tow_status set_up(tow_copier *copier)
{
    void *event = NULL;
    if (copier->event)
        return TOW_OK;
    int result = tow_cuda.cuMemHostRegister(copier->mapping, mapping_size(copier->kind),
                                            TOW_CUDA_PORTABLE_AND_MAPPED);
    if (result)
        return tow_cuda_check(result, "pin host memory");
    result = tow_cuda.cuMemHostGetDevicePointer(&copier->mapping_for_gpu, copier->mapping, 0);
    if (!result)
        result = tow_cuda.cuEventCreate(&event, TOW_CUDA_EVENT_UNTIMED);
    if (!result && copier->kind == TOW_COPIER_ON_GPU) {
        result = tow_cuda.cuMemAlloc(&copier->buffer, TOW_COPIER_SIZE);
        if (result)
            tow_cuda.cuEventDestroy(event);
    }
    if (result)
        tow_cuda.cuMemHostUnregister(copier->mapping);
    else
        copier->event = event;
    return tow_cuda_check(result, "prepare a copy");
}

static tow_status make(int device, tow_copier_kind kind, tow_copier **made)
{
    size_t size = mapping_size(kind);
    tow_copier *copier = malloc(sizeof *copier);
    char *mapping =
        copier ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
               : MAP_FAILED;
    if (mapping == MAP_FAILED) {
        free(copier);
        return tow_fail_memory();
    }
    madvise(mapping, size, MADV_DONTFORK);
    *copier = (tow_copier){.device = device, .kind = kind, .mapping = mapping};
    copier->buffer = kind == TOW_COPIER_PINNED ? mapping + TABLE_SIZE : NULL;
    *made = copier;
    return TOW_OK;
}

tow_status tow_copier_take(int device, tow_copier_kind kind, tow_copier **copier)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_copiers[kind]);
    if (!spare)
        return make(device, kind, copier);
    *copier = TOW_CONTAINER_OF(spare, tow_copier, link);
    return TOW_OK;
}

void tow_copier_give(tow_copier *copier)
{
    TOW_ASSERT(copier->request.status != TOW_PENDING);
    tow_gpu_give_spare(&tow_gpus[copier->device].spare_copiers[copier->kind], &copier->link);
}

char *tow_copier_buffer(const tow_copier *copier)
{
    return copier->buffer;
}

static void aim(tow_copier *copier, const tow_span *span, size_t offset, const tow_span *other,
                bool into_span)
{
    copier->rows = 0;
    copier->span = span;
    copier->offset = offset;
    copier->size = other->size;
    copier->done = 0;
    copier->only_run = (tow_piece){other->data, 0, other->size};
    copier->run = other->pieces ? other->pieces : &copier->only_run;
    copier->many_runs = other->count > FEW_PIECES;
    copier->run_device = tow_span_on_gpu(other) ? other->mem_attrs->device : copier->device;
    copier->stream = tow_gpus[copier->device].streams[into_span ? TOW_STREAM_IN : TOW_STREAM_OUT];
    copier->into_span = into_span;
}

static tow_gpu_row row_of(const tow_copier *copier, char *piece, char *run, size_t size)
{
    return copier->into_span ? (tow_gpu_row){piece, run, size} : (tow_gpu_row){run, piece, size};
}

/* A kernel may reach pinned memory at another address. */
static char *for_kernel(const tow_copier *copier, char *run)
{
    return copier->kind == TOW_COPIER_PINNED ? copier->mapping_for_gpu + (run - copier->mapping)
                                             : run;
}

static int launch(tow_copier *copier, unsigned rows)
{
    void *arguments[] = {(void *)&copier->mapping_for_gpu};
    return tow_cuda.cuLaunchKernel(tow_gpus[copier->device].kernel, rows, 1, 1, TOW_KERNEL_THREADS,
                                   1, 1, 0, copier->stream, arguments, NULL);
}

/* Between two GPUs, only a copy that names both contexts reaches pools and virtual mappings. */
static int copy_row(const tow_copier *copier, tow_gpu_row row)
{
    if (copier->run_device == copier->device)
        return tow_cuda.cuMemcpyAsync(row.to, row.from, row.size, copier->stream);
    return tow_cuda.cuMemcpyPeerAsync(row.to, tow_gpus[copier->device].context, row.from,
                                      tow_gpus[copier->run_device].context, row.size,
                                      copier->stream);
}

/* Returns a CUresult. */
static int give_round(tow_copier *copier, int few)
{
    const tow_span *span = copier->span;
    const tow_piece *piece = tow_span_piece_at(span, copier->offset + copier->done);
    const tow_piece *last = tow_span_piece_at(span, copier->offset + copier->size - 1);
    bool tabled = tow_gpus[copier->device].kernel && copier->run_device == copier->device &&
                  (last - piece >= few || copier->many_runs);
    tow_gpu_row *table = tow_copier_rows(copier);
    unsigned rows = 0, calls = 0;
    int result = 0;
    while (copier->done < copier->size && rows + calls < ROWS && !result) {
        size_t skip = copier->offset + copier->done - piece->start;
        size_t run_skip = copier->done - copier->run->start;
        size_t size = TOW_MIN(piece->size - skip, copier->run->size - run_skip);
        // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): a run with bytes has an address.
        char *run = copier->run->data + run_skip;
        tow_gpu_row row = row_of(copier, piece->data + skip, run, size);
        if (!span->mem_attrs->each[piece - span->pieces].on_gpu) {
            memcpy(row.to, row.from, size);
        } else if (tabled && size < LARGE_PIECE) {
            size = TOW_MIN(size, TOW_KERNEL_ROW_MAX);
            table[rows++] = row_of(copier, piece->data + skip, for_kernel(copier, run), size);
        } else {
            result = copy_row(copier, row);
            calls++;
        }
        copier->done += size;
        piece += skip + size == piece->size;
        copier->run += run_skip + size == copier->run->size;
    }
    return rows && !result ? launch(copier, rows) : result;
}

static tow_status report(const tow_copier *copier, int result)
{
    return tow_cuda_check(result, copier->into_span ? "copy to the GPU" : "copy from the GPU");
}

bool tow_gpu_has_kernel(int device)
{
    return tow_gpus[device].kernel != NULL;
}

tow_gpu_row *tow_copier_rows(const tow_copier *copier)
{
    return (tow_gpu_row *)copier->mapping;
}

/* Returns a CUresult. */
static int give_rows(tow_copier *copier)
{
    const tow_gpu_row *rows = tow_copier_rows(copier);
    unsigned count = copier->rows;
    int result = copier->by_kernel ? launch(copier, count) : 0;
    for (unsigned i = 0; !copier->by_kernel && i < count && !result; i++)
        result = tow_cuda.cuMemcpyAsync(rows[i].to, rows[i].from, rows[i].size, copier->stream);
    copier->rows = 0;
    return result;
}

/* After a failure, the GPU may still have a part of the round. */
static tow_status fail(const tow_copier *copier, int result)
{
    tow_cuda.cuStreamSynchronize(copier->stream);
    return report(copier, result);
}

static tow_status take_step(tow_copier *copier)
{
    tow_gpu_request *request = &copier->request;
    int result = request->in_flight ? tow_cuda.cuEventQuery(copier->event) : 0;
    if (result)
        return result == TOW_CUDA_NOT_READY ? TOW_PENDING : fail(copier, result);
    request->in_flight = false;
    if (!copier->rows && copier->done == copier->size)
        return TOW_OK;
    if (request->stopping)
        return TOW_PENDING;
    result = copier->rows ? give_rows(copier) : give_round(copier, FEW_PIECES);
    if (!result)
        result = tow_cuda.cuEventRecord(copier->event, copier->stream);
    request->in_flight = request->progressed = true;
    return result ? fail(copier, result) : TOW_PENDING;
}

static tow_status run(tow_gpu_request *request)
{
    tow_copier *copier = TOW_CONTAINER_OF(request, tow_copier, request);
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    tow_status status = set_up(copier);
    if (status == TOW_OK)
        status = take_step(copier);
    tow_gpu_leave(visit);
    return status;
}

void tow_copier_start(tow_copier *copier, const tow_span *span, size_t offset,
                      const tow_span *other, bool into_span)
{
    aim(copier, span, offset, other, into_span);
    tow_gpu_submit(&copier->request, run);
}

void tow_copier_start_rows(tow_copier *copier, unsigned count, bool by_kernel)
{
    copier->stream = tow_gpus[copier->device].streams[TOW_STREAM_IN];
    copier->size = copier->done = 0;
    copier->rows = count;
    copier->by_kernel = by_kernel;
    copier->into_span = true;
    tow_gpu_submit(&copier->request, run);
}

void tow_copier_start_empty(tow_copier *copier)
{
    tow_copier_start_rows(copier, 0, false);
}

tow_status tow_copier_poll(const tow_copier *copier)
{
    return tow_gpu_poll(&copier->request);
}

bool tow_copier_cancel(tow_copier *copier)
{
    return tow_gpu_cancel(&copier->request);
}

static tow_status finish(tow_copier *copier)
{
    copier->stream = tow_gpus[copier->device].streams[TOW_STREAM_QUICK];
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    tow_status status = set_up(copier);
    while (copier->done < copier->size && status == TOW_OK) {
        int result = give_round(copier, FEW_IF_AWAITED);
        status = result ? fail(copier, result)
                        : report(copier, tow_cuda.cuStreamSynchronize(copier->stream));
    }
    tow_gpu_leave(visit);
    return status;
}

tow_status tow_gpu_copy(const tow_span *span, size_t offset, char *flat, size_t size,
                        bool into_span)
{
    tow_copier *copier;
    tow_status status = tow_copier_take(span->mem_attrs->device, TOW_COPIER_PINNED, &copier);
    if (status != TOW_OK)
        return status;
    for (size_t at = 0; at < size && status == TOW_OK; at += TOW_COPIER_SIZE) {
        tow_span pinned = tow_span_of(copier->buffer, TOW_MIN(size - at, TOW_COPIER_SIZE));
        if (into_span)
            memcpy(pinned.data, flat + at, pinned.size);
        aim(copier, span, offset + at, &pinned, into_span);
        status = finish(copier);
        if (!into_span && status == TOW_OK)
            memcpy(flat + at, pinned.data, pinned.size);
    }
    tow_copier_give(copier);
    return status;
}

tow_status tow_cuda_copy(tow_buffer buffer, void *host, bool to_gpu)
{
    if (!buffer.size)
        return TOW_OK;
    if (buffer.memory != TOW_MEMORY_CUDA || !host)
        return tow_fail(TOW_INVALID, "the copy needs a buffer of CUDA memory, and a host address");
    tow_span span;
    tow_status status = tow_span_init(&span, &buffer, 1);
    if (status != TOW_OK)
        return status;
    status = tow_gpu_span_query(&span);
    if (status == TOW_OK)
        status = tow_gpu_copy(&span, 0, host, span.size, to_gpu);
    tow_span_free(&span);
    return status;
}

static tow_status copy_between(const tow_span *to, const tow_span *from)
{
    tow_copier *copier;
    tow_status status = tow_gpu_span_query(to);
    if (status == TOW_OK)
        status = tow_gpu_span_query(from);
    if (status == TOW_OK)
        status = tow_copier_take(to->mem_attrs->device, TOW_COPIER_BARE, &copier);
    if (status != TOW_OK)
        return status;
    aim(copier, to, 0, from, true);
    status = finish(copier);
    tow_copier_give(copier);
    return status;
}

tow_status tow_cuda_copy_between(tow_buffer to, tow_buffer from)
{
    if (!to.size && !from.size)
        return TOW_OK;
    if (to.memory != TOW_MEMORY_CUDA || from.memory != TOW_MEMORY_CUDA || to.size != from.size)
        return tow_fail(TOW_INVALID, "the copy needs two buffers of CUDA memory, of one size");
    tow_span target, source;
    tow_status status = tow_span_init(&target, &to, 1);
    if (status != TOW_OK)
        return status;
    status = tow_span_init(&source, &from, 1);
    if (status == TOW_OK) {
        status = copy_between(&target, &source);
        tow_span_free(&source);
    }
    tow_span_free(&target);
    return status;
}
