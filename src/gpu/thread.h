/* The GPU thread, which makes every driver call that a node needs.
 *
 * Any driver call can wait for seconds: another thread's first kernel launch, or its free, holds a
 * lock of the driver's. So none is made under a node's lock. A node submits a request and polls it.
 *
 * A process has one such thread, from the opening of its first GPU. It touches no node. Requests
 * lie within what they serve, whose limits therefore bound the queue. They first run in the order
 * of their submission. Nothing here waits for the thread. */
#ifndef TOW_GPU_THREAD_H
#define TOW_GPU_THREAD_H

#include "core/list.h"
#include "core/status.h"

#include <stdatomic.h>

/* All zero is a request that has succeeded. While one is pending, it stays in place, and what `run`
 * touches is the thread's. */
typedef struct tow_gpu_request {
    tow_list link;
    /* After TOW_PENDING it is called again. A failure sets the thread's last error. */
    tow_status (*run)(struct tow_gpu_request *request);
    _Atomic tow_status status;
    _Atomic bool stopping;
    bool running, detached;
    bool in_flight;  /* Kept by `run`: the GPU has work of this request, so it cannot be dropped. */
    bool progressed; /* Set by a `run` that has done something, and is still pending. */
    char error[240];
} tow_gpu_request;

/* For the opening of a GPU, under its lock. */
tow_status tow_gpu_thread_start(void);

void tow_gpu_submit(tow_gpu_request *request, tow_status (*run)(tow_gpu_request *request));

/* The same for a request that nobody polls. It runs once, and `run` may free it. */
void tow_gpu_submit_detached(tow_gpu_request *request, tow_status (*run)(tow_gpu_request *request));

/* TOW_PENDING, or how it has ended. A failure sets this thread's last error. */
tow_status tow_gpu_poll(const tow_gpu_request *request);

/* Has it end as soon as it can, as TOW_CANCELLED if work was left. Returns whether it has ended. */
bool tow_gpu_cancel(tow_gpu_request *request);

#endif
