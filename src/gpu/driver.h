/* The CUDA driver, loaded at run time, and what this process has set up on each GPU.
 *
 * All of it belongs to the process, lasts as long, and has a lock of its own. Driver calls are made
 * between tow_gpu_enter() and tow_gpu_leave(), which leave the thread as they found it. */
#ifndef TOW_GPU_DRIVER_H
#define TOW_GPU_DRIVER_H

#include "gpu/gpu.h"

/* CUmemAccessDesc. */
typedef struct tow_cuda_access {
    int location_type, device, protection;
} tow_cuda_access;

/* X(name, the suffix of its symbol, parameters). Each returns a CUresult. A CUdeviceptr is declared
 * as a pointer, which is passed alike. */
#define TOW_CUDA_TABLE(X)                                                                          \
    X(cuInit, "", unsigned)                                                                        \
    X(cuGetErrorName, "", int, const char **)                                                      \
    X(cuDeviceGet, "", int *, int)                                                                 \
    X(cuDeviceGetAttribute, "", int *, int, int)                                                   \
    X(cuDevicePrimaryCtxRetain, "", void **, int)                                                  \
    X(cuDevicePrimaryCtxGetState, "", int, unsigned *, int *)                                      \
    X(cuCtxPushCurrent, "_v2", void *)                                                             \
    X(cuCtxPopCurrent, "_v2", void **)                                                             \
    X(cuThreadExchangeStreamCaptureMode, "", int *)                                                \
    X(cuPointerGetAttributes, "", unsigned, int *, void **, const void *)                          \
    X(cuMemAlloc, "_v2", char **, size_t)                                                          \
    X(cuMemFree, "_v2", char *)                                                                    \
    X(cuMemGetInfo, "_v2", size_t *, size_t *)                                                     \
    X(cuMemGetAddressRange, "_v2", char **, size_t *, char *)                                      \
    X(cuMemHostRegister, "_v2", void *, size_t, unsigned)                                          \
    X(cuMemHostUnregister, "", void *)                                                             \
    X(cuMemHostGetDevicePointer, "_v2", char **, void *, unsigned)                                 \
    X(cuMemRetainAllocationHandle, "", uint64_t *, void *)                                         \
    X(cuMemExportToShareableHandle, "", void *, uint64_t, int, uint64_t)                           \
    X(cuMemImportFromShareableHandle, "", uint64_t *, void *, int)                                 \
    X(cuMemRelease, "", uint64_t)                                                                  \
    X(cuMemAddressReserve, "", char **, size_t, size_t, char *, uint64_t)                          \
    X(cuMemAddressFree, "", char *, size_t)                                                        \
    X(cuMemMap, "", char *, size_t, size_t, uint64_t, uint64_t)                                    \
    X(cuMemUnmap, "", char *, size_t)                                                              \
    X(cuMemSetAccess, "", char *, size_t, const void *, size_t)                                    \
    X(cuMemcpyAsync, "", char *, const char *, size_t, void *)                                     \
    X(cuMemcpyPeerAsync, "", char *, void *, const char *, void *, size_t, void *)                 \
    X(cuStreamCreateWithPriority, "", void **, unsigned, int)                                      \
    X(cuStreamGetCtx, "", void *, void **)                                                         \
    X(cuStreamIsCapturing, "", void *, int *)                                                      \
    X(cuStreamSynchronize, "", void *)                                                             \
    X(cuEventCreate, "", void **, unsigned)                                                        \
    X(cuEventRecord, "", void *, void *)                                                           \
    X(cuEventQuery, "", void *)                                                                    \
    X(cuEventDestroy, "_v2", void *)                                                               \
    X(cuModuleLoadData, "", void **, const void *)                                                 \
    X(cuModuleGetFunction, "", void **, void *, const char *)                                      \
    X(cuLaunchKernel, "", void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, void *, void **, void **)                                                          \
    X(cuIpcGetMemHandle, "", tow_gpu_handle *, char *)                                             \
    X(cuIpcOpenMemHandle, "_v2", char **, tow_gpu_handle, unsigned)                                \
    X(cuIpcCloseMemHandle, "", char *)

typedef struct tow_cuda_api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator.
#define TOW_CUDA_MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__);
    TOW_CUDA_TABLE(TOW_CUDA_MEMBER)
#undef TOW_CUDA_MEMBER
} tow_cuda_api;

extern tow_cuda_api tow_cuda;

enum { TOW_CUDA_OUT_OF_MEMORY = 2, TOW_CUDA_NOT_READY = 600, TOW_CUDA_EVENT_UNTIMED = 2 };
enum { TOW_CUDA_BY_FD = 1, TOW_CUDA_PORTABLE_AND_MAPPED = 3 };

/* But for the idle one, these never wait for an event: only for the GPU to have room. */
enum { TOW_STREAM_OUT, TOW_STREAM_IN, TOW_STREAM_QUICK, TOW_STREAM_IDLE, TOW_STREAMS };

typedef struct tow_gpu {
    _Atomic bool open;
    void *context;
    void *streams[TOW_STREAMS];
    void *kernel; /* NULL if the driver could not compile it. */
    tow_list spare_copiers[TOW_COPIER_KINDS];
    tow_list spare_stagings;
} tow_gpu;

extern tow_gpu tow_gpus[TOW_GPUS_MAX];

typedef struct tow_gpu_visit {
    bool entered;
    int capture_mode;
} tow_gpu_visit;

/* Makes the device's context current. If that fails, so do the calls that follow. */
tow_gpu_visit tow_gpu_enter(int device);
void tow_gpu_leave(tow_gpu_visit visit);

/* kernel.c */
enum { TOW_KERNEL_THREADS = 256 };
extern const char tow_gpu_kernel[];

/* Loads the driver. With `only_if_present`, that is so only if the process has it already. */
tow_status tow_cuda_load(bool only_if_present);

/* False in the child of a fork after a GPU was opened, where the driver must not be called. */
bool tow_cuda_usable(void);

const char *tow_cuda_error_name(int result);

/* Reports a CUresult, after "cannot <action>". */
tow_status tow_cuda_check(int result, const char *action);

/* describe.c. The GPU that has that address, or -1. */
int tow_gpu_device_at(const void *address);

/* Empty if the driver knows of none, or cannot share it. */
tow_gpu_allocation tow_gpu_exportable_at(const void *address);

/* span.c. Like tow_gpu_span_ready(), but on this thread, for a span that no other has. */
tow_status tow_gpu_span_query(const tow_span *span);

/* virtual.c. The import's GPU has been entered. */
void tow_gpu_unmap_virtual(const tow_gpu_import *import);

tow_list *tow_gpu_take_spare(tow_list *spares);
void tow_gpu_give_spare(tow_list *spares, tow_list *entry);

#endif
