/* TOW_IPC: the receiver maps the sender's buffer. */
#ifndef TOW_BULK_GPU_IPC_H
#define TOW_BULK_GPU_IPC_H

#include "bulk/gpu/state.h"

enum { TOW_IPC_EXPORT_MAX = 128 }; /* Allocations, or blocks of virtual mappings. */

enum { TOW_IPC_PLACES_MAX = TOW_PAYLOAD_MAX / sizeof(struct iovec) }; /* Of a chunk. */

/* Calls the driver, unless the span is in host memory. Exports the allocations that the span lies
 * in. Their `*count` is 0 if there are more than `most`, or if one cannot be exported, which is a
 * failure. */
tow_status tow_ipc_export_span(const tow_span *span, tow_gpu_export *exports, size_t most,
                               size_t *count);

/* Comes before exports are sent to the peer. */
void tow_ipc_note_offer(tow_gpu_pipeline *pipeline, const tow_gpu_export *exports, size_t count);

/* Whether mapping the span of one transfer may pay. */
bool tow_ipc_may_pay(const tow_gpu_pipeline *pipeline, const tow_span *span);

/* Has the GPU thread export that span. False until it has; `*count` may then be 0. */
bool tow_ipc_export(tow_gpu_pipeline *pipeline, const tow_span *span, tow_gpu_export *exports,
                    size_t *count);

/* Which of them holds `part`, or else `count`. The search starts at `guess`. */
size_t tow_ipc_find(const tow_gpu_export *exports, size_t count, struct iovec part, size_t guess);

/* Cuts off the start of `rest` that lies in one of them, or nothing if none has its first byte. The
 * search starts at `*at`, which becomes that one's index. */
struct iovec tow_ipc_cut(const tow_gpu_export *exports, size_t count, struct iovec *rest,
                         size_t *at);

/* Logs this thread's last error as the reason for a slower path. */
void tow_ipc_note_failure(tow_gpu_pipeline *pipeline);

/* `exports` is an unaligned array of `size` bytes. TOW_PENDING while they are being mapped. */
tow_status tow_ipc_import(tow_gpu_pipeline *pipeline, tow_transfer *transfer, const void *exports,
                          size_t size);

/* Makes the chunk's part of the places that its sender names. False if they were not exported. */
bool tow_ipc_translate(tow_gpu_pipeline *pipeline, tow_chunk *chunk, const void *payload,
                       size_t size);

#endif
