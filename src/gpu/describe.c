/* What a program needs in order to describe its GPU memory: the device, and an event. */
#include "gpu/driver.h"

#include <link.h>
#include <stdatomic.h>

typedef struct allocation {
    unsigned type; /* 0 if the driver does not know the address. */
    int device;
    uintptr_t start;
    size_t size;
    uint64_t id;
    int exportable;
} allocation;

static allocation look_up(const void *address)
{
    enum { MEMORY_TYPE = 2, BUFFER_ID = 7, DEVICE_ORDINAL = 9 };
    enum { IS_LEGACY_CUDA_IPC_CAPABLE = 10, RANGE_START = 11, RANGE_SIZE = 12 };
    allocation found = {0};
    int attributes[] = {MEMORY_TYPE, DEVICE_ORDINAL, RANGE_START,
                        RANGE_SIZE,  BUFFER_ID,      IS_LEGACY_CUDA_IPC_CAPABLE};
    void *answers[] = {&found.type, &found.device, &found.start,
                       &found.size, &found.id,     &found.exportable};
    if (tow_cuda.cuPointerGetAttributes(TOW_COUNT(attributes), attributes, answers, address))
        return (allocation){0};
    return found;
}

/* Of a virtual mapping, the range is the whole reservation, parts of which may have no memory. So
 * this asks for the block. An older driver does not know these attributes. */
static tow_gpu_allocation block_at(const void *address, uint64_t id)
{
    enum { HANDLE_TYPES = 14, POOL = 17, MAPPING_SIZE = 18, MAPPING_START = 19, BLOCK_ID = 20 };
    tow_gpu_allocation block = {.id = id};
    uint64_t handle_types = 0;
    void *pool = NULL;
    int attributes[] = {HANDLE_TYPES, POOL, MAPPING_START, MAPPING_SIZE, BLOCK_ID};
    void *answers[] = {&handle_types, (void *)&pool, &block.start, &block.size, &block.block_id};
    bool shareable =
        !tow_cuda.cuPointerGetAttributes(TOW_COUNT(attributes), attributes, answers, address) &&
        handle_types & TOW_CUDA_BY_FD && !pool && block.block_id;
    return shareable ? block : (tow_gpu_allocation){0};
}

tow_gpu_allocation tow_gpu_exportable_at(const void *address)
{
    allocation found = look_up(address);
    if (!found.type)
        return (tow_gpu_allocation){0};
    return found.exportable ? (tow_gpu_allocation){found.start, found.size, found.id, 0}
                            : block_at(address, found.id);
}

int tow_gpu_device_at(const void *address)
{
    allocation found = look_up(address);
    return found.type ? found.device : -1;
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *count)
{
    (void)size;
    *(unsigned long long *)count = info->dlpi_adds;
    return 1;
}

/* Looking for the driver searches the disk, so that is done only after a library has been loaded.
 */
static bool driver_present(void)
{
    static _Atomic unsigned long long looked_at;
    unsigned long long libraries = 0;
    if (!tow_cuda_usable() && dl_iterate_phdr(count_loads, &libraries) && libraries != looked_at &&
        tow_cuda_load(true) != TOW_OK)
        looked_at = libraries;
    return tow_cuda_usable();
}

bool tow_cuda_owns(const void *address)
{
    enum { DEVICE_MEMORY = 2 };
    return driver_present() && look_up(address).type == DEVICE_MEMORY;
}

tow_status tow_cuda_locate(tow_buffer *parts, size_t count)
{
    allocation last = {0};
    for (size_t i = 0; i < count; i++) {
        if (parts[i].memory != TOW_MEMORY_CUDA || !parts[i].size)
            continue;
        tow_status status = tow_cuda_load(false);
        if (status != TOW_OK)
            return status;
        if ((uintptr_t)parts[i].data - last.start >= last.size)
            last = look_up(parts[i].data);
        if (!last.type)
            return tow_fail(tow_cuda.cuInit(0) ? TOW_UNSUPPORTED : TOW_INVALID,
                            "the buffer claims to be in GPU memory, but the CUDA driver knows of "
                            "none at %p. Check that this process has a GPU, and that the buffer "
                            "has not been freed",
                            parts[i].data);
        parts[i].device = last.device;
    }
    return TOW_OK;
}

static int record(void *stream, void **event)
{
    int result = tow_cuda.cuEventCreate(event, TOW_CUDA_EVENT_UNTIMED);
    if (result)
        return result;
    result = tow_cuda.cuEventRecord(*event, stream);
    if (result)
        tow_cuda.cuEventDestroy(*event);
    return result;
}

/* An event must be of its stream's context, which need not be the buffer's: CuPy names the current
 * device's stream for an array on any device. */
static tow_status mark(void *stream, void **event)
{
    /* Other streams are being captured, and the default stream would wait for them. */
    enum { OTHERS_ARE_CAPTURED = 906 };
    void *context;
    int capturing = 0, result = tow_cuda.cuStreamIsCapturing(stream, &capturing);
    if (result ? result == OTHERS_ARE_CAPTURED : capturing)
        return tow_fail(TOW_UNSUPPORTED, "the buffer's stream is being captured into a CUDA graph: "
                                         "transfer it before or after the capture");
    if (!result)
        result = tow_cuda.cuStreamGetCtx(stream, &context);
    if (!result)
        result = tow_cuda.cuCtxPushCurrent(context);
    if (!result) {
        result = record(stream, event);
        tow_cuda.cuCtxPopCurrent(&context);
    }
    return tow_cuda_check(result, "follow the buffer's stream");
}

tow_status tow_cuda_mark(int device, void *stream, void **event)
{
    void *made = NULL;
    tow_status status = tow_gpu_open(device);
    if (status != TOW_OK)
        return status;
    tow_gpu_visit visit = tow_gpu_enter(device);
    status = mark(stream, &made);
    tow_gpu_leave(visit);
    if (status == TOW_OK)
        *event = made;
    return status;
}

void tow_cuda_unmark(int device, void *event)
{
    if (!event || !tow_cuda_usable())
        return;
    tow_gpu_visit visit = tow_gpu_enter(device);
    tow_cuda.cuEventDestroy(event);
    tow_gpu_leave(visit);
}

tow_status tow_cuda_idle_stream(int device, void **stream)
{
    tow_status status = tow_gpu_open(device);
    if (status == TOW_OK)
        *stream = tow_gpus[device].streams[TOW_STREAM_IDLE];
    return status;
}
