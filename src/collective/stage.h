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
#ifndef TOW_COLLECTIVE_STAGE_H
#define TOW_COLLECTIVE_STAGE_H

#include "collective/state.h"

#include <stdalign.h>
#include <sys/un.h>

enum { TOW_SEATS_MAX = 256, TOW_DESK_BYTES = 256 << 10, TOW_LINE = 64 };

typedef struct tow_stage_desk {
    alignas(4096) _Atomic uint64_t mark;
    _Atomic uint64_t size;     /* The most bytes that this seat gives to any one. */
    char brief[TOW_LINE - 16]; /* So few bytes arrive with the mark. */
    alignas(2 * TOW_LINE) char bytes[TOW_DESK_BYTES];
    _Atomic uint64_t sizes[TOW_SEATS_MAX]; /* For each seat, where they differ. */
} tow_stage_desk;

typedef struct tow_stage_memory {
    _Atomic uint16_t waits_for[TOW_SEATS_MAX]; /* A seat plus one; 0 while awake. */
    tow_stage_desk desks[][2];
} tow_stage_memory;

/* What only those who know a rank's address can work out. */
typedef struct tow_bell {
    uint64_t name, password;
} tow_bell;

typedef struct tow_stage {
    tow_stage_memory *memory;
    int size, seat;
    uint64_t round, mark; /* The last that we published. */
    int seen;             /* The seats before this one have published it too. */
    bool waiting, dozing;
    unsigned outlook; /* What a poll says while it waits. */
    tow_group *group;
    tow_source socket;
    tow_bell *bells;
    int ranks[]; /* By seat. */
} tow_stage;

/* Setting it up takes three steps, with all ranks meeting after each. False means doing without. */
bool tow_stage_open(tow_group *group, const int *ranks, int size);
bool tow_stage_lend(tow_stage *stage);
bool tow_stage_borrow(tow_stage *stage);
void tow_stage_close(tow_group *group);

void tow_stage_publish(tow_stage *stage, uint64_t stamp, bool bulky);
/* Returns false if there is work. */
bool tow_stage_doze(tow_stage *stage);
void tow_stage_rise(tow_stage *stage);

/* For a turn: a seat's desk of the last round, and ours of the next. */
static inline tow_stage_desk *tow_stage_theirs(const tow_stage *stage, int seat)
{
    return &stage->memory->desks[seat][stage->round % 2];
}

static inline tow_stage_desk *tow_stage_ours(const tow_stage *stage)
{
    return &stage->memory->desks[stage->seat][(stage->round + 1) % 2];
}

/* Where a desk has a run of `size` bytes. */
static inline char *tow_desk_bytes(tow_stage_desk *desk, size_t size)
{
    return size <= sizeof desk->brief ? desk->brief : desk->bytes;
}

/* The bytes of a desk that are for each seat, when it is shared out. */
static inline size_t tow_stage_slot(const tow_stage *stage)
{
    return (size_t)(TOW_DESK_BYTES / stage->size / TOW_LINE) * TOW_LINE;
}

static inline bool tow_stage_arrived(tow_stage *stage)
{
    while (stage->seen < stage->size &&
           (stage->seen == stage->seat ||
            atomic_load(&tow_stage_theirs(stage, stage->seen)->mark) == stage->mark))
        stage->seen++;
    return stage->seen == stage->size;
}

#endif
