/* A window to a local peer's GPU region, through which read.h reads without that peer's help.
 *
 * The key exports the region's allocations, once. The reader maps them at its first such read,
 * so a lookup alone never starts CUDA.
 *
 * The owner revokes by clearing an epoch word (link/window.h), which the reader checks before a
 * batch and after it. Until the region's stream has done what it had queued at the expose, the word
 * holds the id with a mark, and reads go to the owner. Writes always do, since a reader's kernel
 * cannot be stopped. */
#ifndef TOW_BULK_GPU_WINDOW_H
#define TOW_BULK_GPU_WINDOW_H

#include "link/window.h"

/* A peer's state. */
typedef struct tow_gpu_windows {
    tow_list unready_grants; /* Of our regions whose streams are still at work. */
    tow_list waiting;        /* Jobs that wait for a copier, in order. */
    bool registration_failed;
    unsigned copiers; /* How many jobs have one. */
} tow_gpu_windows;

/* For links that have `epochs`, and whose user is a peer. */
extern const tow_window_methods tow_gpu_window_methods;

/* Maps the region for that GPU. TOW_PENDING while the GPU thread does that. A read does not wait
 * for the owner's descriptors: it goes to the owner after any other status but TOW_OK. */
tow_status tow_gpu_window_map(tow_window *window, int device);

void tow_gpu_windows_init(tow_gpu_windows *windows);

/* The peer is ending. False while the GPU thread has a region's events. */
bool tow_gpu_windows_end(tow_gpu_windows *windows);

/* Calls the driver. Exports a region that is on a GPU, for all of its keys, as one of its
 * `registrations`. Without that, it gets no window. */
void tow_gpu_region_export(tow_mr *mr);

#endif
