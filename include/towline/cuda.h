/* Describing CUDA memory as a tow_buffer. None of this needs CUDA's headers or its runtime.
 *
 * The driver is loaded when the first GPU buffer comes. Without one, that call fails with
 * TOW_UNSUPPORTED. Memory, streams and events must belong to a device's primary context, as those
 * of the CUDA runtime do. */
#ifndef TOWLINE_CUDA_H
#define TOWLINE_CUDA_H

#include <towline/base.h>

#define TOW_GPUS_MAX 32

/* Whether the address is in GPU memory. False in a process that has not loaded the driver. */
TOW_API bool tow_cuda_owns(const void *address);

/* Fills in the `device` of each piece whose `memory` is TOW_MEMORY_CUDA. Fails with TOW_INVALID if
 * the driver does not know the address of one, or with TOW_UNSUPPORTED. */
TOW_API tow_status tow_cuda_locate(tow_buffer *parts, size_t count);

/* Gives an event, for a buffer's `ready`, that follows all that `stream` has queued so far. NULL is
 * the default stream. Fails with TOW_INVALID, TOW_UNSUPPORTED or TOW_SYSTEM. */
TOW_API tow_status tow_cuda_mark(int device, void *stream, void **event);

/* Frees such an event. */
TOW_API void tow_cuda_unmark(int device, void *event);

/* Gives a stream on which nothing runs, for a library that tells of its work only by making
 * another stream wait for it, as DLPack does. Mark that stream afterwards. */
TOW_API tow_status tow_cuda_idle_stream(int device, void **stream);

/* Copies all of a buffer of CUDA memory to `host`, or from there, and waits for the copy. Until the
 * buffer's `ready` has happened, it does nothing and returns TOW_PENDING. Fails like a mark. */
TOW_API tow_status tow_cuda_copy(tow_buffer buffer, void *host, bool to_gpu);

#endif
