/* A region's registration with one context, and its key. */
#ifndef TOW_LINK_UCX_KEYS_H
#define TOW_LINK_UCX_KEYS_H

#include "link/ucx/state.h"

/* A region in more pieces than this gets no window. Large pieces are cut further, into slices. */
enum { TOW_UCX_PIECES_MAX = 768, TOW_UCX_SLICES_MAX = 128 };

typedef enum tow_ucx_memory {
    TOW_UCX_HOST,
    TOW_UCX_GPU,
    TOW_UCX_GPU_READ_ONLY /* For cards: see TOW_CARD_READS. */
} tow_ucx_memory;

/* A key is this, and then for each piece a tow_ucx_key_piece and UCX's packed key. */
typedef struct tow_ucx_key_head {
    uint32_t count, memory;
} tow_ucx_key_head;

typedef struct tow_ucx_key_piece {
    uint64_t address, size, packed_size;
} tow_ucx_key_piece;

/* Memory that UCX has registered in one piece. */
typedef struct tow_ucx_slice {
    struct iovec place;
    ucp_mem_h handle;
    struct tow_ucx_registration *registration; /* NULL for a buffer of direct.c. */
} tow_ucx_slice;

typedef struct tow_ucx_registration {
    tow_registration base;
    tow_ucx_context *context;
    tow_ucx_memory memory;
    size_t references; /* The region's, and those of our own requests that use its GPU memory. */
    size_t done;
    char *key; /* NULL once it has failed. */
    size_t key_size, count;
    tow_ucx_slice slices[];
} tow_ucx_registration;

/* Registers nothing yet. NULL if the span can have no key, or if memory ran out. */
tow_ucx_registration *tow_ucx_registration_begin(tow_ucx_context *context, const tow_span *span,
                                                 tow_ucx_memory memory);
/* Registers one more slice. A failure undoes all of them. For GPU memory it needs no lock. */
ucs_status_t tow_ucx_registration_extend(tow_ucx_registration *made, const tow_span *span);
void tow_ucx_registration_unref(tow_ucx_registration *old);

bool tow_ucx_prepare_key(tow_link *link, tow_mr *mr);
size_t tow_ucx_grant_key(tow_link *link, tow_mr *mr, uint32_t *number, char *key);

/* UCX also reports success if it has registered GPU memory with no card. Its packed key begins with
 * a bit for each card that has it. */
static inline bool tow_ucx_has_card(const void *packed_key)
{
    uint64_t cards;
    memcpy(&cards, packed_key, sizeof cards);
    return cards;
}

/* gpu_memory.c. A context's registered GPU memory, by address. A slice that overlaps an earlier one
 * is left out. */
void tow_ucx_gpu_memory_add(tow_ucx_context *context, tow_ucx_slice *slice);
void tow_ucx_gpu_memory_remove(tow_ucx_context *context, const tow_ucx_slice *slice);
const tow_ucx_slice *tow_ucx_gpu_memory_at(const tow_ucx_context *context, void *address);

#endif
