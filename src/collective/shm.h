/* The memory that a group's ranks on one host share. Each has a seat there, with two desks.
 *
 * The seats go through rounds together. In a turn, a seat reads all desks of the last round and
 * writes its own for the next, and then publishes that desk by setting its mark. Its next turn
 * begins once every seat has published. Rounds use the two desks by turns, so a desk is written
 * only after all have published the round in between, and thus have finished reading it. A
 * seat may also leave an answer in the slot that is for it on a desk of the last round: nobody else
 * looks there until the desk's owner does, in its next turn.
 *
 * A mark is a hash of the job's stamp and the round, so a seat that is in another job never counts
 * as arrived. No length or index is ever taken from this memory unchecked, and no rank touches
 * another's buffers: one that dies or freezes can only stall the rest.
 *
 * Sleeping: a seat notes whom it waits for and then looks at that one's mark. A seat sets its mark
 * and then looks at the notes. Both have a full fence in between. The bell is a datagram. */
#ifndef TOW_COLLECTIVE_SHM_H
#define TOW_COLLECTIVE_SHM_H

#include "collective/state.h"

#include <stdalign.h>
#include <sys/un.h>

enum { TOW_LOCAL_RANKS_MAX = 256, TOW_SHM_BUFFER_BYTES = 256 << 10, TOW_CACHE_LINE = 64 };

typedef struct tow_shm_buffer {
    alignas(4096) _Atomic uint64_t mark;
    _Atomic uint64_t size;           /* The most bytes that this seat gives to any one. */
    char brief[TOW_CACHE_LINE - 16]; /* So few bytes arrive with the mark. */
    alignas(2 * TOW_CACHE_LINE) char bytes[TOW_SHM_BUFFER_BYTES];
    _Atomic uint64_t sizes[TOW_LOCAL_RANKS_MAX]; /* For each seat, where they differ. */
} tow_shm_buffer;

typedef struct tow_shm_segment {
    _Atomic uint16_t waits_for[TOW_LOCAL_RANKS_MAX]; /* A seat plus one; 0 while awake. */
    tow_shm_buffer shm_buffers[][2];
} tow_shm_segment;

/* What only those who know a rank's address can work out. */
typedef struct tow_doorbell {
    uint64_t name, password;
} tow_doorbell;

typedef struct tow_coll_shm {
    tow_shm_segment *memory;
    int size, local_rank;
    uint64_t round, mark; /* The last that we published. */
    int seen;             /* The seats before this one have published it too. */
    bool waiting, dozing;
    unsigned outlook; /* What a poll says while it waits. */
    tow_group *group;
    tow_source socket;
    tow_doorbell *doorbells;
    int ranks[]; /* By seat. */
} tow_coll_shm;

/* Setting it up takes three steps, with all ranks meeting after each. False means doing without. */
bool tow_coll_shm_open(tow_group *group, const int *ranks, int size);
bool tow_coll_shm_export(tow_coll_shm *shm);
bool tow_coll_shm_import(tow_coll_shm *shm);
void tow_coll_shm_close(tow_group *group);

void tow_coll_shm_publish(tow_coll_shm *shm, uint64_t stamp, bool bulky);
/* Returns false if there is work. */
bool tow_coll_shm_arm(tow_coll_shm *shm);
void tow_coll_shm_disarm(tow_coll_shm *shm);

/* For a turn: a seat's desk of the last round, and ours of the next. */
static inline tow_shm_buffer *tow_coll_shm_theirs(const tow_coll_shm *shm, int local_rank)
{
    return &shm->memory->shm_buffers[local_rank][shm->round % 2];
}

static inline tow_shm_buffer *tow_coll_shm_ours(const tow_coll_shm *shm)
{
    return &shm->memory->shm_buffers[shm->local_rank][(shm->round + 1) % 2];
}

/* Where a desk has a run of `size` bytes. */
static inline char *tow_shm_buffer_bytes(tow_shm_buffer *shm_buffer, size_t size)
{
    return size <= sizeof shm_buffer->brief ? shm_buffer->brief : shm_buffer->bytes;
}

/* The bytes of a desk that are for each seat, when it is shared out. */
static inline size_t tow_coll_shm_slot(const tow_coll_shm *shm)
{
    return (size_t)(TOW_SHM_BUFFER_BYTES / shm->size / TOW_CACHE_LINE) * TOW_CACHE_LINE;
}

static inline bool tow_coll_shm_arrived(tow_coll_shm *shm)
{
    while (shm->seen < shm->size &&
           (shm->seen == shm->local_rank ||
            atomic_load(&tow_coll_shm_theirs(shm, shm->seen)->mark) == shm->mark))
        shm->seen++;
    return shm->seen == shm->size;
}

#endif
