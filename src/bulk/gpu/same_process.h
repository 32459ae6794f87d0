/* TOW_SAME_PROCESS: the receiver copies straight out of the buffer of another node's op.
 *
 * No mapping keeps that memory alive, so each chunk is a tow_gpu_source. A sender that stops
 * removes it. If the receiver is copying from it by then, the sender keeps its buffer until TAKEN.
 */
#ifndef TOW_BULK_GPU_SAME_PROCESS_H
#define TOW_BULK_GPU_SAME_PROCESS_H

#include "bulk/gpu/state.h"

/* The payload of BEGIN. That of a CHUNK is the id of its source. */
typedef struct tow_same_process_offer {
    uint64_t identity; /* A process may hold two copies of this library. */
    uint64_t device, pieces;
} tow_same_process_offer;

tow_same_process_offer tow_same_process_describe(const tow_span *span);
bool tow_same_process_suits(const tow_transfer *transfer, const void *offer, size_t size);

/* Has the chunk's copier start on the source that `id` names, unless that has gone. False if that
 * is malformed. */
bool tow_same_process_start(tow_chunk *chunk, const void *id, size_t size);

/* Lets go of the chunk's source, if it has one. Its copy has ended. */
void tow_same_process_release(tow_chunk *chunk);

#endif
