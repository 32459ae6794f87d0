/* TOW_SAME_PROCESS: the receiver copies straight out of the buffer of another node's op.
 *
 * No mapping keeps that memory alive, so each chunk is a tow_gpu_source. A sender that stops
 * removes it, and waits for the copies that are under way. */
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

/* Has the chunk's copier start on the source that `id` names. False if that is malformed. */
bool tow_same_process_start(tow_chunk *chunk, const void *id, size_t size);

/* tow_copier_step(), or TOW_CANCELLED if the sender has stopped. */
tow_status tow_same_process_step(tow_chunk *chunk);

#endif
