/* Loading the driver, and opening a GPU. */
#include "gpu/driver.h"

#include "core/process.h"
#include "core/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>

enum { STREAM_NON_BLOCKING = 1, CAPTURE_RELAXED = 2 };

/* The driver clamps this to its highest. */
enum { PRIORITY = -100 };

tow_cuda_api tow_cuda;
tow_gpu tow_gpus[TOW_GPUS_MAX];

static pthread_mutex_t setting_up = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sparing = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool loaded, started;
static unsigned generation; /* The tow_generation of the process that started the driver. Loading it
                               does not count. */

bool tow_cuda_usable(void)
{
    return loaded && (!started || generation == tow_generation);
}

const char *tow_cuda_error_name(int result)
{
    const char *name = NULL;
    return tow_cuda.cuGetErrorName(result, &name) == 0 && name ? name : "an unknown error";
}

tow_status tow_cuda_check(int result, const char *action)
{
    if (result == TOW_CUDA_OUT_OF_MEMORY)
        return tow_fail(TOW_NO_MEMORY, "cannot %s, since CUDA is out of memory: free some", action);
    if (result)
        return tow_fail(TOW_SYSTEM,
                        "cannot %s (%s). Check for a GPU buffer or stream that was freed, and for "
                        "a kernel that failed",
                        action, tow_cuda_error_name(result));
    return TOW_OK;
}

static tow_status refuse(const char *what, const char *why)
{
    return tow_fail(TOW_UNSUPPORTED,
                    "the buffer is in GPU memory, but the CUDA driver %s (%s). Install a current "
                    "NVIDIA driver and give this process a GPU, or copy the buffer to the host",
                    what, why);
}

static tow_status load(bool only_if_present)
{
#define SYMBOL(name, suffix, ...) {#name suffix, offsetof(tow_cuda_api, name)},
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {TOW_CUDA_TABLE(SYMBOL)};
#undef SYMBOL
    const char *named = secure_getenv("TOWLINE_CUDA_LIBRARY");
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s", tow_blank(named) ? "libcuda.so.1" : named);
    void *library = dlopen(tow_trim(path), RTLD_NOW | (only_if_present ? RTLD_NOLOAD : 0));
    if (!library)
        return refuse("cannot be loaded", only_if_present ? "it is not in use" : dlerror());
    for (size_t i = 0; i < TOW_COUNT(symbols); i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function)
            return refuse("lacks a function", symbols[i].name);
        memcpy((char *)&tow_cuda + symbols[i].offset, (void *)&function, sizeof function);
    }
    loaded = true;
    return TOW_OK;
}

/* One of our threads may be loading the driver when the program forks. */
static void unlock_in_child(void)
{
    pthread_mutex_init(&setting_up, NULL);
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, unlock_in_child);
}

tow_status tow_cuda_load(bool only_if_present)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!loaded) {
        pthread_once(&once, watch_forks);
        pthread_mutex_lock(&setting_up);
        tow_status status = loaded ? TOW_OK : load(only_if_present);
        pthread_mutex_unlock(&setting_up);
        return status;
    }
    if (tow_cuda_usable())
        return TOW_OK;
    return tow_fail(TOW_UNSUPPORTED,
                    "the buffer is in GPU memory, and CUDA does not survive a fork: start this "
                    "process with spawn or forkserver");
}

/* Relaxed, since our calls would otherwise spoil a graph that another thread is capturing. */
tow_gpu_visit tow_gpu_enter(int device)
{
    tow_gpu_visit visit = {tow_cuda.cuCtxPushCurrent(tow_gpus[device].context) == 0,
                           CAPTURE_RELAXED};
    tow_cuda.cuThreadExchangeStreamCaptureMode(&visit.capture_mode);
    return visit;
}

void tow_gpu_leave(tow_gpu_visit visit)
{
    void *context;
    tow_cuda.cuThreadExchangeStreamCaptureMode(&visit.capture_mode);
    if (visit.entered)
        tow_cuda.cuCtxPopCurrent(&context);
}

/* What a failed attempt has made serves the next. */
static tow_status set_up(tow_gpu *gpu)
{
    int result = 0;
    for (int i = 0; i < TOW_STREAMS && !result; i++)
        if (!gpu->streams[i])
            result = tow_cuda.cuStreamCreateWithPriority(&gpu->streams[i], STREAM_NON_BLOCKING,
                                                         PRIORITY);
    void *module;
    if (result || tow_cuda.cuModuleLoadData(&module, tow_gpu_kernel) ||
        tow_cuda.cuModuleGetFunction(&gpu->kernel, module, "towline_copy"))
        gpu->kernel = NULL;
    for (int i = 0; i < TOW_COPIER_KINDS; i++)
        tow_list_init(&gpu->spare_copiers[i]);
    tow_list_init(&gpu->spare_stagings);
    return tow_cuda_check(result, "create a stream");
}

static tow_status open_gpu(int device)
{
    tow_gpu *gpu = &tow_gpus[device];
    int handle, result = tow_cuda.cuInit(0);
    if (result)
        return refuse("does not start", tow_cuda_error_name(result));
    if (!started)
        generation = tow_watch_forks();
    started = true;
    if (tow_cuda.cuDeviceGet(&handle, device))
        return tow_fail(TOW_INVALID, "this process has no GPU %d: check the buffer's device",
                        device);
    result = gpu->context ? 0 : tow_cuda.cuDevicePrimaryCtxRetain(&gpu->context, handle);
    if (result)
        return tow_cuda_check(result, "open the GPU");
    tow_gpu_visit visit = tow_gpu_enter(device);
    tow_status status = set_up(gpu);
    tow_gpu_leave(visit);
    if (status == TOW_OK)
        status = tow_gpu_thread_start();
    gpu->open = status == TOW_OK;
    return status;
}

tow_status tow_gpu_open(int device)
{
    if (device < 0 || device >= TOW_GPUS_MAX)
        return tow_fail(TOW_INVALID, "there is no GPU %d: give a device from 0 to %d", device,
                        TOW_GPUS_MAX - 1);
    tow_status status = tow_cuda_load(false);
    if (status != TOW_OK || tow_gpus[device].open)
        return status;
    pthread_mutex_lock(&setting_up);
    status = tow_gpus[device].open ? TOW_OK : open_gpu(device);
    pthread_mutex_unlock(&setting_up);
    return status;
}

int tow_gpu_only_open(void)
{
    int found = -1, count = 0;
    for (int device = 0; device < TOW_GPUS_MAX; device++) {
        if (tow_gpus[device].open) {
            found = device;
            count++;
        }
    }
    return count == 1 && tow_cuda_usable() ? found : -1;
}

tow_list *tow_gpu_take_spare(tow_list *spares)
{
    pthread_mutex_lock(&sparing);
    tow_list *entry = tow_list_pop(spares);
    pthread_mutex_unlock(&sparing);
    return entry;
}

void tow_gpu_give_spare(tow_list *spares, tow_list *entry)
{
    pthread_mutex_lock(&sparing);
    tow_list_append(spares->next, entry);
    pthread_mutex_unlock(&sparing);
}
