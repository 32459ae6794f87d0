/* The key to a GPU region, and the owner's side of it. */
#ifndef TOW_BULK_GPU_WINDOW_KEY_H
#define TOW_BULK_GPU_WINDOW_KEY_H

#include "bulk/gpu/ipc.h"

/* A key is this, `exports` of tow_gpu_export, and `pieces` of struct iovec. */
typedef struct tow_gpu_key_head {
    uint32_t epoch, exports, pieces;
} tow_gpu_key_head;

enum { TOW_GPU_KEY_PIECES_MAX = 1024 };

/* Marks the id in an epoch word while the region's stream is at work. */
#define TOW_EPOCH_UNREADY (UINT64_C(1) << 63)

size_t tow_gpu_key_grant(tow_link *link, tow_mr *mr, uint32_t *number, char *key);
bool tow_gpu_key_revoke(tow_link *link, uint32_t number);

#endif
