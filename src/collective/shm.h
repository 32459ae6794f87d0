/* The memory that a group's ranks on one host share. Each local rank owns two buffers in it.
 *
 * The local ranks go through rounds together. In each, a rank reads every rank's buffer of the last
 * round, writes its own buffer for the next, and publishes that by setting its `mark`. It starts
 * the next round once every rank has published. Rounds alternate between the two buffers, so a
 * buffer is written again only after all ranks have published the round in between, and have thus
 * finished reading it. A rank may also write a result into its own slot of another rank's buffer of
 * the last round: nobody else reads that slot until the buffer's owner does, in the next round.
 *
 * A mark is a hash of the plan's stamp and the round, so a rank that is in another collective never
 * counts as arrived. No length or index is taken from this memory unchecked, and no rank touches
 * the memory of another's program, so a rank that dies or freezes can only stall the rest.
 *
 * Before it sleeps, a rank writes whom it waits for to `waits_for`, and then reads that rank's
 * mark. A rank that publishes sets its mark, and then reads `waits_for`. Both have a full fence in
 * between, so no wake-up is missed. The doorbell is a datagram. */
#ifndef TOW_COLLECTIVE_SHM_H
#define TOW_COLLECTIVE_SHM_H

#include "collective/state.h"

#include <stdalign.h>
#include <sys/un.h>

enum { TOW_LOCAL_RANKS_MAX = 256, TOW_SHM_BUFFER_BYTES = 256 << 10, TOW_CACHE_LINE = 64 };

typedef struct tow_shm_buffer {
    alignas(4096) _Atomic uint64_t mark;
    _Atomic uint64_t size;           /* The most bytes that this rank sends to any one other. */
    char brief[TOW_CACHE_LINE - 16]; /* Data that fits here arrives in the mark's cache line. */
    alignas(2 * TOW_CACHE_LINE) char bytes[TOW_SHM_BUFFER_BYTES];
    _Atomic uint64_t sizes[TOW_LOCAL_RANKS_MAX]; /* In a scatter, the bytes for each local rank. */
} tow_shm_buffer;

typedef struct tow_shm_segment {
    _Atomic uint16_t waits_for[TOW_LOCAL_RANKS_MAX]; /* A local rank plus one; 0 while awake. */
    tow_shm_buffer buffers[][2];
} tow_shm_segment;

/* A rank's datagram socket. Only those who know the rank's address can work these out. */
typedef struct tow_doorbell {
    uint64_t name, password;
} tow_doorbell;

typedef struct tow_coll_shm {
    tow_shm_segment *memory;
    int size, local_rank;
    uint64_t round, mark; /* Of the last round that this rank published. */
    int seen;             /* The local ranks below this one have published it too. */
    bool waiting, sleeping;
    unsigned poll_flags; /* What a poll returns while this rank waits. */
    tow_group *group;
    tow_source socket;
    tow_doorbell *doorbells;
    int ranks[]; /* The group's rank for each local rank. */
} tow_coll_shm;

/* Setting up takes three steps, with a barrier after each. After false, the group does without. */
bool tow_coll_shm_open(tow_group *group, const int *ranks, int size);
bool tow_coll_shm_export(tow_coll_shm *shm);
bool tow_coll_shm_import(tow_coll_shm *shm);
void tow_coll_shm_close(tow_group *group);

void tow_coll_shm_publish(tow_coll_shm *shm, uint64_t stamp, bool bulky);
/* Returns false if there is work. */
bool tow_coll_shm_arm(tow_coll_shm *shm);
void tow_coll_shm_disarm(tow_coll_shm *shm);

/* A local rank's buffer of the last round, and this rank's buffer of the next. */
static inline tow_shm_buffer *tow_coll_shm_theirs(const tow_coll_shm *shm, int local_rank)
{
    return &shm->memory->buffers[local_rank][shm->round % 2];
}

static inline tow_shm_buffer *tow_coll_shm_ours(const tow_coll_shm *shm)
{
    return &shm->memory->buffers[shm->local_rank][(shm->round + 1) % 2];
}

/* Where a buffer holds data of `size` bytes. */
static inline char *tow_shm_buffer_bytes(tow_shm_buffer *buffer, size_t size)
{
    return size <= sizeof buffer->brief ? buffer->brief : buffer->bytes;
}

/* The size of each local rank's slot, when a buffer is divided among them. */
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
