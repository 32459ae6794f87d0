/* GPU memory of the library's own, for bytes that have no buffer of the program's.
 *
 * To free GPU memory waits for the whole GPU. So the blocks that were freed last are kept for
 * reuse, and the others are freed on a thread of their own. */
#include "core/process.h"
#include "gpu/driver.h"

enum { BLOCK_MIN = 64 << 10, SPARES_MAX = 16, SPARE_BYTES_MAX = 256 << 20 };

typedef struct free_request {
    tow_gpu_request base;
    void *data;
} free_request;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tow_buffer spares[SPARES_MAX]; /* The oldest first. */
static size_t spare_count, spare_bytes;
static _Atomic size_t being_freed;

/* A block that may be kept has one of eight sizes between two powers of two. */
static size_t block_size(size_t size)
{
    if (size > SPARE_BYTES_MAX)
        return size;
    size_t step = BLOCK_MIN;
    while (16 * step < size)
        step *= 2;
    return (size + step - 1) / step * step;
}

static tow_buffer remove_spare(size_t at)
{
    tow_buffer block = spares[at];
    memmove(&spares[at], &spares[at + 1], (--spare_count - at) * sizeof *spares);
    spare_bytes -= block.size;
    return block;
}

static char *take_spare(int device, size_t size)
{
    char *data = NULL;
    pthread_mutex_lock(&mutex);
    for (size_t i = spare_count; i-- > 0 && !data;)
        if (spares[i].device == device && spares[i].size == size)
            data = remove_spare(i).data;
    pthread_mutex_unlock(&mutex);
    return data;
}

static tow_status allocate(int device, size_t size, size_t reserve, char **data)
{
    size_t available = 0, total;
    tow_gpu_visit visit = tow_gpu_enter(device);
    int result = tow_cuda.cuMemGetInfo(&available, &total);
    bool fits = size <= available && reserve <= available - size;
    if (!result && fits)
        result = tow_cuda.cuMemAlloc(data, size);
    tow_gpu_leave(visit);
    if (!result && !fits)
        return tow_fail(TOW_NO_MEMORY, "GPU %d has %zu bytes free, and %zu are needed: free some",
                        device, available, size + TOW_MIN(reserve, SIZE_MAX - size));
    return tow_cuda_check(result, "allocate GPU memory");
}

static void *free_block(void *data)
{
    int device = tow_gpu_device_at(data);
    if (device >= 0) { /* Otherwise the driver has failed, or the process is leaving. */
        tow_gpu_visit visit = tow_gpu_enter(device);
        tow_cuda.cuMemFree(data);
        tow_gpu_leave(visit);
    }
    being_freed--;
    return NULL;
}

static tow_status start_freeing(tow_gpu_request *request)
{
    tow_run_aside(free_block, ((free_request *)request)->data);
    free(request);
    return TOW_OK;
}

/* The caller may hold a node's lock. So if no thread can be started, the GPU thread frees it. */
static void free_later(void *data)
{
    being_freed++;
    free_request *request = malloc(sizeof *request);
    if (!request) {
        tow_run_aside(free_block, data);
        return;
    }
    request->data = data;
    tow_gpu_submit_detached(&request->base, start_freeing);
}

static void free_spares(int device)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = spare_count; i-- > 0;)
        if (spares[i].device == device)
            free_later(remove_spare(i).data);
    pthread_mutex_unlock(&mutex);
}

tow_status tow_cuda_allocate(int device, size_t size, size_t reserve, tow_buffer *buffer)
{
    if (!size)
        return tow_fail(TOW_INVALID, "GPU memory cannot have 0 bytes: ask for at least 1");
    tow_status status = tow_gpu_open(device);
    if (status != TOW_OK)
        return status;
    char *data = take_spare(device, block_size(size));
    if (!data)
        status = allocate(device, block_size(size), reserve, &data);
    if (status == TOW_NO_MEMORY)
        free_spares(device);
    if (status == TOW_OK)
        *buffer = (tow_buffer){data, size, TOW_MEMORY_CUDA, device, NULL};
    return status;
}

void tow_cuda_free(tow_buffer buffer)
{
    if (!buffer.size || !tow_cuda_usable())
        return;
    buffer.size = block_size(buffer.size);
    if (buffer.size > SPARE_BYTES_MAX) {
        free_later(buffer.data);
        return;
    }
    pthread_mutex_lock(&mutex);
    while (spare_count == SPARES_MAX || spare_bytes + buffer.size > SPARE_BYTES_MAX)
        free_later(remove_spare(0).data);
    spares[spare_count++] = buffer;
    spare_bytes += buffer.size;
    pthread_mutex_unlock(&mutex);
}

tow_status tow_cuda_trim(void)
{
    if (!tow_cuda_usable())
        return TOW_OK;
    for (int device = 0; device < TOW_GPUS_MAX; device++)
        free_spares(device);
    return being_freed ? TOW_PENDING : TOW_OK;
}

static bool is_in_use(int handle)
{
    unsigned flags;
    int active = 0;
    return !tow_cuda.cuDevicePrimaryCtxGetState(handle, &flags, &active) && active;
}

/* A context takes hundreds of megabytes of its GPU, so none is made if the process has one. */
int tow_gpu_choose(int wanted)
{
    int count = 0, handle, first_in_use = -1;
    if (tow_cuda_load(false) != TOW_OK || tow_cuda.cuInit(0))
        return 0;
    for (; count < TOW_GPUS_MAX && !tow_cuda.cuDeviceGet(&handle, count); count++)
        if (is_in_use(handle) && (first_in_use < 0 || count == wanted))
            first_in_use = count;
    if (first_in_use >= 0)
        return first_in_use;
    return wanted >= 0 && wanted < count ? wanted : 0;
}
