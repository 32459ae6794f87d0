/* Copies between a span and one flat run, in rounds.
 *
 * A round gives the GPU a copy for each large piece, and one kernel for a table of the small ones.
 * The table is in pinned memory, so the next round waits for the last. Copiers are kept for reuse
 * and never freed, since to unpin memory waits for the whole GPU. */
#include "core/gpu/driver.h"

#include <sys/mman.h>

enum { ROWS = 4096, ROW_MAX = 32 << 10, LARGE_PIECE = 1 << 20 };

/* Up to so many pieces take a copy each. A kernel has to wait while others fill the GPU, which
 * matters more if we wait for it. */
enum { FEW_PIECES = 2, FEW_IF_AWAITED = 16 };

enum { TABLE_SIZE = 128 << 10 };

_Static_assert(ROWS * sizeof(tow_gpu_row) <= TABLE_SIZE, "the rows fit the table");

struct tow_copier {
    tow_list link;
    int device;
    bool has_pinned;
    char *mapping, *mapping_for_gpu; /* The table, and then the pinned memory. */
    void *event;

    const tow_span *span;
    size_t offset, size, done;
    char *flat, *flat_for_gpu;
    void *stream;
    bool into_span, busy;
};

/* Ordinary memory that is then pinned, so that the kernel can copy it between processes. */
static tow_status furnish(tow_copier *copier, size_t size)
{
    enum { PORTABLE_AND_MAPPED = 3 };
    int result = tow_cuda.cuMemHostRegister(copier->mapping, size, PORTABLE_AND_MAPPED);
    if (result)
        return tow_cuda_check(result, "pin host memory");
    result = tow_cuda.cuMemHostGetDevicePointer(&copier->mapping_for_gpu, copier->mapping, 0);
    if (!result)
        result = tow_cuda.cuEventCreate(&copier->event, TOW_CUDA_EVENT_UNTIMED);
    if (result)
        tow_cuda.cuMemHostUnregister(copier->mapping);
    return tow_cuda_check(result, "prepare a copy");
}

static tow_status make(int device, bool pinned, tow_copier **made)
{
    size_t size = TABLE_SIZE + (pinned ? TOW_PINNED_SIZE : 0);
    tow_copier *copier = malloc(sizeof *copier);
    char *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tow_status status = copier && mapping != MAP_FAILED ? TOW_OK : tow_fail_memory();
    if (status == TOW_OK) {
        *copier = (tow_copier){.device = device, .has_pinned = pinned, .mapping = mapping};
        madvise(mapping, size, MADV_DONTFORK);
        tow_gpu_visit visit = tow_gpu_enter(device);
        status = furnish(copier, size);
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

tow_status tow_copier_take(int device, bool pinned, tow_copier **copier)
{
    tow_list *spare = tow_gpu_take_spare(&tow_gpus[device].spare_copiers[pinned]);
    if (!spare)
        return make(device, pinned, copier);
    *copier = TOW_OWNER(spare, tow_copier, link);
    return TOW_OK;
}

void tow_copier_give(tow_copier *copier)
{
    tow_copier_halt(copier);
    tow_gpu_give_spare(&tow_gpus[copier->device].spare_copiers[copier->has_pinned], &copier->link);
}

char *tow_copier_pinned(const tow_copier *copier)
{
    return copier->has_pinned ? copier->mapping + TABLE_SIZE : NULL;
}

void tow_copier_start(tow_copier *copier, const tow_span *span, size_t offset, size_t size,
                      char *on_gpu, bool into_span)
{
    copier->span = span;
    copier->offset = offset;
    copier->size = size;
    copier->done = 0;
    copier->flat = on_gpu ? on_gpu : copier->mapping + TABLE_SIZE;
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): no copier is made without one.
    copier->flat_for_gpu = on_gpu ? on_gpu : copier->mapping_for_gpu + TABLE_SIZE;
    copier->stream = tow_gpus[copier->device].streams[into_span ? TOW_STREAM_IN : TOW_STREAM_OUT];
    copier->into_span = into_span;
}

static tow_gpu_row row_of(const tow_copier *copier, char *piece, char *flat, size_t size)
{
    flat += copier->done;
    return copier->into_span ? (tow_gpu_row){piece, flat, size} : (tow_gpu_row){flat, piece, size};
}

static int launch(tow_copier *copier, unsigned rows)
{
    void *arguments[] = {(void *)&copier->mapping_for_gpu};
    return tow_cuda.cuLaunchKernel(tow_gpus[copier->device].kernel, rows, 1, 1, TOW_KERNEL_THREADS,
                                   1, 1, 0, copier->stream, arguments, NULL);
}

/* Returns a CUresult. */
static int give_round(tow_copier *copier, int few)
{
    const tow_span *span = copier->span;
    const tow_piece *piece = tow_span_piece_at(span, copier->offset + copier->done);
    bool tabled = tow_gpus[copier->device].kernel &&
                  tow_span_piece_at(span, copier->offset + copier->size - 1) - piece >= few;
    tow_gpu_row *table = (tow_gpu_row *)copier->mapping;
    unsigned rows = 0, calls = 0;
    int result = 0;
    copier->busy = true;
    while (copier->done < copier->size && rows + calls < ROWS && !result) {
        size_t skip = copier->offset + copier->done - piece->start;
        size_t size = TOW_MIN(piece->size - skip, copier->size - copier->done);
        tow_gpu_row row = row_of(copier, piece->data + skip, copier->flat, size);
        if (!span->marks->each[piece - span->pieces].on_gpu) {
            memcpy(row.to, row.from, size);
        } else if (tabled && size < LARGE_PIECE) {
            size = TOW_MIN(size, ROW_MAX);
            table[rows++] = row_of(copier, piece->data + skip, copier->flat_for_gpu, size);
        } else {
            result = tow_cuda.cuMemcpyAsync(row.to, row.from, size, copier->stream);
            calls++;
        }
        copier->done += size;
        piece += skip + size == piece->size;
    }
    return rows && !result ? launch(copier, rows) : result;
}

static tow_status report(const tow_copier *copier, int result)
{
    return tow_cuda_check(result, copier->into_span ? "copy to the GPU" : "copy from the GPU");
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
    tow_status status = tow_copier_take(span->marks->device, true, &copier);
    if (status != TOW_OK)
        return status;
    char *pinned = copier->mapping + TABLE_SIZE;
    for (size_t at = 0; at < size && status == TOW_OK; at += TOW_PINNED_SIZE) {
        size_t length = TOW_MIN(size - at, TOW_PINNED_SIZE);
        if (into_span)
            memcpy(pinned, flat + at, length);
        tow_copier_start(copier, span, offset + at, length, NULL, into_span);
        status = finish(copier);
        if (!into_span && status == TOW_OK)
            memcpy(flat + at, pinned, length);
    }
    tow_copier_give(copier);
    return status;
}
