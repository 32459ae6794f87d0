/* Describing CUDA memory as a tow_buffer. None of this needs CUDA's headers or its runtime.
 *
 * The driver is loaded when the first GPU buffer comes. Without one, that call fails with
 * TOW_UNSUPPORTED. Memory, streams and events must belong to a device's primary context, as those
 * of the CUDA runtime do. */
#ifndef TOWLINE_CUDA_H
#define TOWLINE_CUDA_H

#include <towline/op.h>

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

/* The same between two buffers of CUDA memory that have the same size, on one GPU or on two. */
TOW_API tow_status tow_cuda_copy_between(tow_buffer to, tow_buffer from);

/* Allocates GPU memory, unless that would leave the GPU with fewer than `reserve` bytes free. Fails
 * with TOW_NO_MEMORY, or like a mark. */
TOW_API tow_status tow_cuda_allocate(int device, size_t size, size_t reserve, tow_buffer *buffer);

/* Frees such a buffer, which no op or stream may be using, and does not wait for the GPU. The
 * process keeps up to 256 MiB for reuse, until an allocation finds the GPU full. Accepts a buffer
 * of no size. */
TOW_API void tow_cuda_free(tow_buffer buffer);

/* Gives what is kept for reuse back to the driver, so that other allocators can have it. Does not
 * wait: it returns TOW_PENDING until the driver has every buffer that was freed. */
TOW_API tow_status tow_cuda_trim(void);

/* Takes the last bytes of the op's message or reply, if they have arrived on a GPU. They are then
 * undefined in tow_op_data(), and the op can no longer be put back. Free them with tow_cuda_free().
 * Otherwise, and from the second call on, the buffer has no size.
 *
 * That can happen only with TOW_GPU_TAIL, for a trusted peer's buffer of over 32 KiB whose GPU
 * pieces all come last. It needs a path from GPU to GPU, and room for twice their size. They are on
 * the GPU that has the sender's number, unless this process lacks that or uses only others. */
TOW_API tow_buffer tow_op_take_gpu_tail(tow_op *op);

/* Like tow_node_serve(), but requests arrive as with TOW_GPU_TAIL. */
TOW_API tow_status tow_node_serve_gpu_tails(tow_node *node, const char *name);

#endif
