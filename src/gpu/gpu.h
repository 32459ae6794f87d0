/* GPU memory, as the rest of the library sees it. Nothing here needs a node's lock.
 *
 * A failure sets this thread's last error. */
#ifndef TOW_GPU_GPU_H
#define TOW_GPU_GPU_H

#include "core/list.h"
#include "core/span.h"
#include "core/status.h"

#include <towline/cuda.h>

/* Sets the device up, once. All that follows is for a device that is open. */
tow_status tow_gpu_open(int device);

typedef struct tow_gpu_visit {
    bool entered;
    int capture_mode;
} tow_gpu_visit;

/* Makes the device's context current. If that fails, so do the calls that follow. */
tow_gpu_visit tow_gpu_enter(int device);
void tow_gpu_leave(tow_gpu_visit visit);

typedef struct tow_gpu_allocation {
    uint64_t start, size;
    uint64_t id; /* Unlike its address, never that of a later one. */
} tow_gpu_allocation;

/* describe.c. Empty if the driver knows of none. */
tow_gpu_allocation tow_gpu_allocation_at(const void *address);

/* span.c. Whether the span's events have happened: TOW_PENDING if not yet. */
tow_status tow_gpu_span_ready(const tow_span *span);

/* copier.c. A copier moves bytes between a span that is ready and its own buffer, or other memory.
 */
enum { TOW_COPIER_SIZE = 2 << 20 };

/* Where its buffer is, of TOW_COPIER_SIZE bytes. Only the pinned kind takes host pieces too. */
typedef enum tow_copier_kind {
    TOW_COPIER_BARE,
    TOW_COPIER_PINNED,
    TOW_COPIER_ON_GPU,
    TOW_COPIER_KINDS
} tow_copier_kind;

typedef struct tow_copier tow_copier;

tow_status tow_copier_take(int device, tow_copier_kind kind, tow_copier **copier);
void tow_copier_give(tow_copier *copier); /* Halts it first. */
char *tow_copier_buffer(const tow_copier *copier);

/* Copies the bytes from `offset` on, as many as `other` has. That is the start of the copier's
 * buffer or, for a bare one, any GPU memory. Both spans stay as they are until the copy ends. */
void tow_copier_start(tow_copier *copier, const tow_span *span, size_t offset,
                      const tow_span *other, bool into_span);

/* Never waits. TOW_PENDING until the bytes are there for every stream to see. */
tow_status tow_copier_step(tow_copier *copier);

/* Waits for what the GPU has been given, and leaves the rest undone. */
void tow_copier_halt(tow_copier *copier);

/* Copies between a span that is ready and any host memory, and waits. */
tow_status tow_gpu_copy(const tow_span *span, size_t offset, char *flat, size_t size,
                        bool into_span);

/* ipc_staging.c. GPU memory that another process can map, with CUDA IPC. */
enum { TOW_IPC_STAGING_SIZE = 64 << 20 };

typedef struct tow_gpu_handle {
    char bytes[64];
} tow_gpu_handle;

typedef struct tow_ipc_staging {
    tow_list link;
    int device;
    char *data;
    tow_gpu_handle handle;
} tow_ipc_staging;

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging);
void tow_ipc_staging_give(tow_ipc_staging *staging);

/* Between tow_gpu_enter() and tow_gpu_leave(): whether one mapping has all these bytes. */
bool tow_gpu_has(char *data, size_t size);

/* Maps another process's staging buffer for `device`, and sets `data`; the rest is filled in. */
tow_status tow_ipc_staging_import(tow_ipc_staging *staging);

/* Unmaps and frees it on a thread of its own, since that may wait for the whole GPU. */
void tow_ipc_staging_unmap(tow_ipc_staging *staging);

#endif
