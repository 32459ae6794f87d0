/* Copies between two spans, in rounds.
 *
 * A round gives the GPU a copy for each large piece, and one kernel for a table of the small ones.
 * The table is in pinned memory, so the next round waits for the last. Copiers are kept for reuse
 * and never freed, since to unpin memory waits for the whole GPU. */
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
    tow_list link;
    int device;
    tow_copier_kind kind;
    char *mapping, *mapping_for_gpu; /* The table, and then any pinned buffer. */
    char *buffer;
    void *event;

    const tow_span *span;
    size_t offset, size, done;
    const tow_piece *run; /* The piece of the other span that is next. */
    tow_piece only_run;
    bool many_runs;
    int run_device;
    void *stream;
    bool into_span, busy;
};

/* Ordinary memory that is then pinned, so that the kernel can copy it between processes. */
static tow_status set_up(tow_copier *copier, size_t size)
{
    enum { PORTABLE_AND_MAPPED = 3 };
    int result = tow_cuda.cuMemHostRegister(copier->mapping, size, PORTABLE_AND_MAPPED);
    if (result)
        return tow_cuda_check(result, "pin host memory");
    result = tow_cuda.cuMemHostGetDevicePointer(&copier->mapping_for_gpu, copier->mapping, 0);
    if (!result)
        result = tow_cuda.cuEventCreate(&copier->event, TOW_CUDA_EVENT_UNTIMED);
    if (!result && copier->kind == TOW_COPIER_ON_GPU) {
        result = tow_cuda.cuMemAlloc(&copier->buffer, TOW_COPIER_SIZE);
        if (result)
            tow_cuda.cuEventDestroy(copier->event);
    }
    if (result)
        tow_cuda.cuMemHostUnregister(copier->mapping);
    return tow_cuda_check(result, "prepare a copy");
}

static tow_status make(int device, tow_copier_kind kind, tow_copier **made)
{
    bool pinned = kind == TOW_COPIER_PINNED;
    size_t size = kind == TOW_COPIER_ROWS ? TOW_COPIER_ROWS_MAX * sizeof(tow_gpu_row)
                                          : TABLE_SIZE + (pinned ? TOW_COPIER_SIZE : 0);
    tow_copier *copier = malloc(sizeof *copier);
    char *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tow_status status = copier && mapping != MAP_FAILED ? TOW_OK : tow_fail_memory();
    if (status == TOW_OK) {
        *copier = (tow_copier){.device = device, .kind = kind, .mapping = mapping};
        copier->buffer = pinned ? mapping + TABLE_SIZE : NULL;
        madvise(mapping, size, MADV_DONTFORK);
        tow_gpu_visit visit = tow_gpu_enter(device);
        status = set_up(copier, size);
        tow_gpu_leave(visit);
    }
    if (status == TOW_OK) {
        *made = copier;
        return TOW_OK;
    }
    if (mapping != MAP_FAILED)
        munmap(mapping, size);
    free(copier);
    return status;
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
    tow_copier_halt(copier);
    tow_gpu_give_spare(&tow_gpus[copier->device].spare_copiers[copier->kind], &copier->link);
}

char *tow_copier_buffer(const tow_copier *copier)
{
    return copier->buffer;
}

void tow_copier_start(tow_copier *copier, const tow_span *span, size_t offset,
                      const tow_span *other, bool into_span)
{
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
    copier->busy = true;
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

tow_status tow_copier_start_rows(tow_copier *copier, unsigned count, bool by_kernel)
{
    const tow_gpu_row *rows = tow_copier_rows(copier);
    copier->stream = tow_gpus[copier->device].streams[TOW_STREAM_IN];
    copier->size = copier->done = 0;
    copier->into_span = copier->busy = true;
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    int result = by_kernel ? launch(copier, count) : 0;
    for (unsigned i = 0; !by_kernel && i < count && !result; i++)
        result = tow_cuda.cuMemcpyAsync(rows[i].to, rows[i].from, rows[i].size, copier->stream);
    if (!result)
        result = tow_cuda.cuEventRecord(copier->event, copier->stream);
    tow_gpu_leave(visit);
    return report(copier, result);
}

tow_status tow_copier_step(tow_copier *copier)
{
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    int result = copier->busy ? tow_cuda.cuEventQuery(copier->event) : 0;
    copier->busy = result != 0;
    if (!result && copier->done < copier->size) {
        result = give_round(copier, FEW_PIECES);
        result = result ? result : tow_cuda.cuEventRecord(copier->event, copier->stream);
    }
    tow_gpu_leave(visit);
    if (result && result != TOW_CUDA_NOT_READY)
        return report(copier, result);
    return copier->busy ? TOW_PENDING : TOW_OK;
}

void tow_copier_halt(tow_copier *copier)
{
    copier->size = copier->done;
    if (!copier->busy)
        return;
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    tow_cuda.cuStreamSynchronize(copier->stream);
    tow_gpu_leave(visit);
    copier->busy = false;
}

static tow_status finish(tow_copier *copier)
{
    int result = 0;
    copier->stream = tow_gpus[copier->device].streams[TOW_STREAM_QUICK];
    tow_gpu_visit visit = tow_gpu_enter(copier->device);
    while (copier->done < copier->size && !result) {
        result = give_round(copier, FEW_IF_AWAITED);
        result = result ? result : tow_cuda.cuStreamSynchronize(copier->stream);
    }
    tow_gpu_leave(visit);
    copier->busy = result != 0;
    return report(copier, result);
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
        tow_copier_start(copier, span, offset + at, &pinned, into_span);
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
    status = tow_gpu_span_ready(&span);
    if (status == TOW_OK)
        status = tow_gpu_copy(&span, 0, host, span.size, to_gpu);
    tow_span_free(&span);
    return status;
}
