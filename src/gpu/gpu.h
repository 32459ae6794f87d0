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

/* What is shared as a whole: an allocation, or one physical block of a virtual mapping. */
typedef struct tow_gpu_allocation {
    uint64_t start, size;
    uint64_t id;       /* Unlike its address, never that of a later one. */
    uint64_t block_id; /* The same for a block, and otherwise 0. */
} tow_gpu_allocation;

/* describe.c. Empty if the driver knows of none, or cannot share it. */
tow_gpu_allocation tow_gpu_exportable_at(const void *address);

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
    TOW_COPIER_ROWS, /* It has no buffer, but a long table: see tow_copier_start_rows(). */
    TOW_COPIER_KINDS
} tow_copier_kind;

typedef struct tow_copier tow_copier;

tow_status tow_copier_take(int device, tow_copier_kind kind, tow_copier **copier);
void tow_copier_give(tow_copier *copier); /* Halts it first. */
char *tow_copier_buffer(const tow_copier *copier);

/* Copies the bytes from `offset` on, as many as `other` has. That is the start of the copier's
 * buffer or, for a bare one, any GPU memory. If `other` names another GPU, it is the source, and
 * each piece takes a copy. Both spans stay as they are until the copy ends. */
void tow_copier_start(tow_copier *copier, const tow_span *span, size_t offset,
                      const tow_span *other, bool into_span);

/* One copy within the GPU's reach. In the kernel, one block of threads copies one row. */
typedef struct tow_gpu_row {
    char *to;
    const char *from;
    uint64_t size;
} tow_gpu_row;

enum { TOW_COPIER_ROWS_MAX = 1 << 16, TOW_KERNEL_ROW_MAX = 32 << 10 };

bool tow_gpu_has_kernel(int device);
tow_gpu_row *tow_copier_rows(const tow_copier *copier);

/* Gives the GPU the first `count` of its rows: in one kernel, or else in a copy each. */
tow_status tow_copier_start_rows(tow_copier *copier, unsigned count, bool by_kernel);

/* Never waits. TOW_PENDING until the bytes are there for every stream to see. */
tow_status tow_copier_step(tow_copier *copier);

/* Waits for what the GPU has been given, and leaves the rest undone. */
void tow_copier_halt(tow_copier *copier);

/* Copies between a span that is ready and any host memory, and waits. */
tow_status tow_gpu_copy(const tow_span *span, size_t offset, char *flat, size_t size,
                        bool into_span);

/* sources.c. A span that is ready, and that other nodes of this process may copy from. It begins as
 * zeros. */
typedef struct tow_gpu_source {
    tow_list link;
    uint64_t id; /* 0 unless it has been added. No other source ever has the same. */
    const tow_span *span;
    int reader; /* The GPU that it is copied to, or -1. */
} tow_gpu_source;

/* Tells this library's sources from those of another copy of it. */
uint64_t tow_gpu_sources_identity(void);

void tow_gpu_source_add(tow_gpu_source *source, const tow_span *span);

/* Does nothing unless it has been added. With `maybe_in_use`, it waits for the copies from it. */
void tow_gpu_source_remove(tow_gpu_source *source, bool maybe_in_use);

/* NULL if it has been removed. Otherwise, until the unlock, a copier of the GPU `reader` may start
 * on the span, or take a step. */
const tow_span *tow_gpu_source_lock(uint64_t id, int reader);
void tow_gpu_source_unlock(void);

/* ipc.c. CUDA IPC: a process maps whole allocations of another on its host. */
typedef struct tow_gpu_handle {
    char bytes[64];
} tow_gpu_handle;

typedef struct tow_gpu_export {
    tow_gpu_allocation allocation;
    tow_gpu_handle handle;
} tow_gpu_export;

/* Exports the allocation at that address. A block gets no handle: see tow_gpu_export_fd(). The
 * memory of a pool fails with TOW_UNSUPPORTED. */
tow_status tow_gpu_export_at(int device, const void *address, tow_gpu_export *made);

typedef struct tow_gpu_import {
    tow_list link;
    tow_gpu_export theirs;
    int device;
    char *data;        /* NULL until it is mapped. */
    size_t references; /* These three are its user's. */
    uint64_t used_at;
    bool failed;
} tow_gpu_import;

/* Maps `theirs` for `device`, and sets `data`. TOW_PENDING if memory that the exporter had at that
 * address before is still mapped. */
tow_status tow_gpu_import_open(tow_gpu_import *import);

/* Empties the list. Its imports are unmapped and freed on a thread of their own, since that may
 * wait for the whole GPU. */
void tow_gpu_imports_close(tow_list *imports);

/* virtual.c. The same for a block of a virtual mapping. The callers close the descriptors. */
tow_status tow_gpu_export_fd(const tow_gpu_allocation *block, int *fd);
tow_status tow_gpu_import_fd(tow_gpu_import *import, int fd);

/* ipc_staging.c. GPU memory of our own, for bytes whose own allocation cannot be exported. */
enum { TOW_IPC_STAGING_SIZE = 64 << 20 };

typedef struct tow_ipc_staging {
    tow_list link;
    int device;
    char *data;
    tow_gpu_export exported;
} tow_ipc_staging;

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging);
void tow_ipc_staging_give(tow_ipc_staging *staging);

#endif
