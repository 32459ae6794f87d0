/* Access to a peer's memory without that peer's help, on links that can do it.
 *
 * The owner grants access to a memory region (a tow_mr), which gives a key. With the key, the other
 * side opens a window, and steps batches through it. Bounds and rights have been checked before a
 * batch gets here. */
#ifndef TOW_LINK_WINDOW_H
#define TOW_LINK_WINDOW_H

#include "gpu/host_memory.h"
#include "link/link.h"

#include <towline/region.h>

enum { TOW_WINDOW_KEY_MAX = 30 << 10 };

/* What a link has set up for a tow_mr, and shares with other links. */
typedef struct tow_registration {
    tow_list link;
    void (*release)(struct tow_registration *registration);
} tow_registration;

typedef struct tow_mr {
    uint64_t id; /* Never 0, and never used again. */
    tow_span span;
    bool writable;
    tow_list registrations; /* Its owner releases them, after the last grant was revoked. */
} tow_mr;

typedef enum tow_access_opcode {
    TOW_READ,
    TOW_WRITE,
    TOW_FETCH_ADD,
    TOW_COMPARE_SWAP
} tow_access_opcode;

/* Returns the old value. `operands` are the value to add or to store, and what a swap expects. */
static inline uint64_t tow_atomic_apply(_Atomic uint64_t *word, tow_access_opcode opcode,
                                        const uint64_t operands[2])
{
    uint64_t old_value = operands[1];
    if (opcode == TOW_FETCH_ADD)
        return atomic_fetch_add(word, operands[0]);
    atomic_compare_exchange_strong(word, &old_value, operands[0]);
    return old_value;
}

/* After any but the first two, the batch is no longer the window's. */
typedef enum tow_batch_result {
    TOW_BATCH_AGAIN,
    TOW_BATCH_WAIT, /* For `resume`, or for the link to end. */
    TOW_BATCH_DONE,
    TOW_BATCH_HALTED,
    TOW_BATCH_REVOKED,
    TOW_BATCH_FAULT,   /* The memory is not there. */
    TOW_BATCH_REFUSED, /* Ask the owner for the rest. */
} tow_batch_result;

/* An atomic has one block of 8 bytes, and no local buffer. */
typedef struct tow_batch {
    struct tow_window *window; /* While it goes through one. */
    tow_span local;
    tow_block *blocks; /* None is empty. */
    size_t count, at;  /* What has been started is cut from the block at `at`. */
    size_t sorted;     /* A window may reorder blocks that have not been started. */
    size_t elsewhere;  /* How many blocks its access has in other regions. */
    uint64_t size;
    uint64_t operands[2]; /* The value, which becomes the old one; what a swap expects. */
    tow_access_opcode opcode;
    unsigned requests; /* While there are any, `blocks`, `at` and `sorted` are the window's. */
    tow_batch_result result; /* Of the last request, for windows that need to keep it. */
    bool unflushed, unconfirmed, refused;
    void *job;                               /* NULL, or what else the window keeps for it. */
    void (*resume)(struct tow_batch *batch); /* After TOW_BATCH_WAIT. May only schedule a step. */
} tow_batch;

static inline void tow_batch_advance(tow_batch *batch, uint64_t length)
{
    tow_block *block = &batch->blocks[batch->at];
    block->local_offset += length;
    block->remote_offset += length;
    block->length -= length;
    batch->at += !block->length;
}

/* Each link's own struct begins with this. */
typedef struct tow_window {
    tow_link *link;
    const struct tow_window_methods *methods; /* Set by whoever has opened it. */
} tow_window;

/* A region that is in this process's address space. Bytes that were read from it are good if the
 * other side's word `epoch` still holds `id` afterwards. */
typedef struct tow_window_view {
    const tow_span *span; /* NULL if it is not mapped. */
    uint64_t id;
    uint32_t epoch;
} tow_window_view;

typedef struct tow_window_methods {
    /* Writes up to TOW_WINDOW_KEY_MAX bytes and returns their number: 0 if there is to be no
     * window. */
    size_t (*grant)(tow_link *link, tow_mr *mr, uint32_t *grant, char *key);
    /* False if the memory stays within reach until the other side has closed its window. */
    bool (*revoke)(tow_link *link, uint32_t grant);
    /* NULL if the key is of no use here. */
    tow_window *(*open)(tow_link *link, uint64_t id, uint64_t size, const char *key,
                        size_t key_size);
    bool (*suits)(const tow_window *window, const tow_batch *batch);
    /* Does a bounded amount of work. With `halt`, it only finishes what has been started. */
    tow_batch_result (*step)(tow_window *window, tow_batch *batch, bool halt);
    void (*close)(tow_window *window); /* No later than in the link's `closed`. */
    /* Optional, before `grant`: does a bounded part of its work. False if more is left. */
    bool (*prepare)(tow_link *link, tow_mr *mr);
    /* Optional, before `grant`. While it is false, lookups are answered, and the key follows. */
    bool (*ready)(const tow_mr *mr);
    /* Optional, for a GPU that reads host memory by itself: the region, and the mapping that has an
     * address of its span. */
    tow_window_view (*view)(const tow_window *window);
    tow_host_mapping (*mapping_at)(const tow_window *window, const char *address);
} tow_window_methods;

enum { TOW_REGION_EPOCHS = 4096 };

/* What `read` gives once the other side has left. No region has that id. */
#define TOW_EPOCH_LEFT UINT64_MAX

/* Words of shared memory, with which an owner revokes a window without waiting for its reader. The
 * reader checks after each copy that the word still holds the region's id. 0 frees a word. */
typedef struct tow_epoch_methods {
    bool (*take)(tow_link *link, uint64_t value, uint32_t *number); /* False if none is free. */
    void (*set)(tow_link *link, uint32_t number, uint64_t value);
    uint64_t (*read)(const tow_link *link, uint32_t number); /* Of the other side's. */
} tow_epoch_methods;

#endif
