/* GPU memory, as the rest of the library sees it. Nothing here needs a node's lock.
 *
 * What is marked "calls the driver" must not be called under one: see thread.h. The rest leaves
 * that to the GPU thread, and never waits.
 *
 * A failure sets this thread's last error. */
#ifndef TOW_GPU_GPU_H
#define TOW_GPU_GPU_H

#include "core/list.h"
#include "core/span.h"
#include "core/status.h"
#include "gpu/thread.h"

#include <towline/cuda.h>

/* Calls the driver. Sets the device up, once. All that follows is for a device that is open. */
tow_status tow_gpu_open(int device);

/* The GPU that is open, if exactly one is. Otherwise -1. */
int tow_gpu_only_open(void);

/* What is shared as a whole: an allocation, or one physical block of a virtual mapping. */
typedef struct tow_gpu_allocation {
    uint64_t start, size;
    uint64_t id;       /* Unlike its address, never that of a later one. */
    uint64_t block_id; /* The same for a block, and otherwise 0. */
} tow_gpu_allocation;

/* span.c. Work of the GPU thread on a span, which has room for one request. Whoever has been told
 * TOW_PENDING asks again until that changes, or else until tow_gpu_span_let_go() is true. */
typedef struct tow_span_work {
    tow_status (*run)(const tow_span *span, void *argument, void *result); /* Once. */
    bool early; /* It need not wait for the span's events. */
} tow_span_work;

/* Starts the work, or polls it. Its status and result are kept until the span is let go of, or is
 * given other work. */
tow_status tow_gpu_span_run(const tow_span *span, const tow_span_work *work, void *argument,
                            size_t result_size);
void *tow_gpu_span_result(const tow_span *span);

/* The work of waiting for the span's events. It takes no request if they are known to have
 * happened. */
tow_status tow_gpu_span_ready(const tow_span *span);
bool tow_gpu_span_known_ready(const tow_span *span);

/* The work of copying all of the span into the result. */
tow_status tow_gpu_span_fetch(const tow_span *span);

typedef struct tow_host_copy {
    size_t offset, size;
    char *flat;
    bool into_span;
} tow_host_copy;

/* The work of tow_gpu_copy(). After TOW_OK, the next call starts another. */
tow_status tow_gpu_span_copy(const tow_span *span, tow_host_copy *copy);

/* allocate.c. The GPU for bytes that their sender has on its GPU `wanted`. It calls the driver. */
int tow_gpu_choose(int wanted);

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
void tow_copier_give(tow_copier *copier); /* Its copy has ended. */

/* A buffer on the GPU exists only after a first copy, which may be this empty one. */
char *tow_copier_buffer(const tow_copier *copier);
void tow_copier_start_empty(tow_copier *copier);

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
void tow_copier_start_rows(tow_copier *copier, unsigned count, bool by_kernel);

/* TOW_PENDING until the bytes are there for every stream to see. */
tow_status tow_copier_poll(const tow_copier *copier);

/* Gives the GPU no further work, and returns whether the copy has ended. See tow_gpu_cancel(). */
bool tow_copier_cancel(tow_copier *copier);

/* Calls the driver. Copies between a span that is ready and any host memory, and waits. */
tow_status tow_gpu_copy(const tow_span *span, size_t offset, char *flat, size_t size,
                        bool into_span);

/* sources.c. A span that is ready, and that other nodes of this process may copy from. It begins as
 * zeros. */
typedef struct tow_gpu_source {
    tow_list link;
    uint64_t id; /* 0 unless it has been added. No other source ever has the same. */
    const tow_span *span;
    unsigned readers;
} tow_gpu_source;

/* Tells this library's sources from those of another copy of it. */
uint64_t tow_gpu_sources_identity(void);

void tow_gpu_source_add(tow_gpu_source *source, const tow_span *span);

/* Admits no further reader, and returns whether none is left. Only then may the span go. */
bool tow_gpu_source_remove(tow_gpu_source *source);

/* NULL if it has been removed. Otherwise its span may be read until the release. */
tow_gpu_source *tow_gpu_source_acquire(uint64_t id);
void tow_gpu_source_release(tow_gpu_source *source);

/* ipc.c. CUDA IPC: a process maps whole allocations of another on its host. */
typedef struct tow_gpu_handle {
    char bytes[64];
} tow_gpu_handle;

typedef struct tow_gpu_export {
    tow_gpu_allocation allocation;
    tow_gpu_handle handle;
    uint64_t
        on_host; /* Not 0 for host memory, whose handle is not CUDA's, and means nothing here. */
} tow_gpu_export;

/* Calls the driver. Exports the allocation at that address. A block gets no handle: see
 * tow_gpu_fd_export. The memory of a pool fails with TOW_UNSUPPORTED. */
tow_status tow_gpu_export_at(int device, const void *address, tow_gpu_export *made);

typedef struct tow_gpu_import {
    tow_list link;
    tow_gpu_export theirs;
    int device;
    tow_gpu_request opening, closing;
    char *mapping; /* These two belong to whatever maps it. */
    int fd;
    char *data;        /* NULL until tow_gpu_import_poll() has found it mapped. */
    size_t references; /* These three are its user's. */
    uint64_t used_at;
    bool failed;
} tow_gpu_import;

/* The status of an import that cannot be mapped now, but may be later. It is no failure. */
#define TOW_IMPORT_LATER TOW_LIMIT_EXCEEDED

/* Starts to map `theirs` for `device`. That ends as TOW_IMPORT_LATER if memory that the exporter
 * had at that address before is still mapped. */
void tow_gpu_import_open(tow_gpu_import *import);
tow_status tow_gpu_import_poll(tow_gpu_import *import);

/* Empties the list. Its imports are unmapped and freed on a thread of their own, since that may
 * wait for the whole GPU. */
void tow_gpu_imports_close(tow_list *imports);

/* virtual.c. The same for a block of a virtual mapping. */
typedef struct tow_gpu_fd_export {
    tow_gpu_request request;
    tow_gpu_allocation block;
    int fd; /* Once the request has succeeded, for its owner to close. */
} tow_gpu_fd_export;

void tow_gpu_export_fd(tow_gpu_fd_export *fd_export);
void tow_gpu_import_fd(tow_gpu_import *import, int fd); /* Takes `fd` over. */

/* rdma.c. What a network card may do with GPU memory. */
typedef enum tow_card_access {
    TOW_CARD_NO_ACCESS,
    TOW_CARD_READS, /* The GPU would not see a card's writes in order. */
    TOW_CARD_READS_AND_WRITES
} tow_card_access;

/* Calls the driver. The span is all on a GPU. */
tow_card_access tow_gpu_card_access(const tow_span *span);

/* ipc_staging.c. GPU memory of our own, for bytes whose own allocation cannot be exported. */
enum { TOW_IPC_STAGING_SIZE = 64 << 20 };

typedef struct tow_ipc_staging {
    tow_list link;
    int device;
    tow_gpu_request request; /* What follows is there once this has succeeded. */
    char *data;
    tow_gpu_export exported;
} tow_ipc_staging;

tow_status tow_ipc_staging_take(int device, tow_ipc_staging **staging);
void tow_ipc_staging_give(tow_ipc_staging *staging);

#endif
