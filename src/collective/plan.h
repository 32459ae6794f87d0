/* A plan is one rank's part in a collective: a list of steps that are taken in order. A send or
 * receive step only starts the message, and a later TOW_STEP_AWAIT waits for it. The messages
 * between two ranks match in the order in which they were planned.
 *
 * A plan must not rely on a send ending before its receive has started. If memory runs out while a
 * plan is being made, `out_of_memory` is set and further steps are ignored. */
#ifndef TOW_COLLECTIVE_PLAN_H
#define TOW_COLLECTIVE_PLAN_H

#include "collective/kernel/kernel.h"
#include "core/io.h"
#include "core/op.h"

typedef struct tow_coll_op tow_coll_op;
typedef struct tow_plan tow_plan;

typedef struct tow_run {
    char *data;
    size_t size;
} tow_run;

/* A buffer, cut into one share for each of `parts` ranks. */
typedef struct tow_shares {
    char *data;
    size_t size;
    const size_t *starts; /* `parts` + 1 offsets; NULL for shares as even as can be. */
    uint32_t unit;        /* The size of an element. */
    int parts;
} tow_shares;

static inline size_t tow_share_start(const tow_shares *shares, int index)
{
    if (shares->starts)
        return shares->starts[index];
    size_t count = shares->size / shares->unit, parts = (size_t)shares->parts;
    return (count / parts * (size_t)index + TOW_MIN((size_t)index, count % parts)) * shares->unit;
}

static inline tow_run tow_shares_between(const tow_shares *shares, int first, int end)
{
    size_t start = tow_share_start(shares, first);
    return (tow_run){shares->data + start, tow_share_start(shares, end) - start};
}

static inline tow_run tow_share(const tow_shares *shares, int index)
{
    return tow_shares_between(shares, index, index + 1);
}

static inline tow_run tow_whole(const tow_shares *shares)
{
    return (tow_run){shares->data, shares->size};
}

/* The same cuts, in another buffer. */
static inline tow_shares tow_shares_at(const tow_shares *shares, char *data)
{
    tow_shares moved = *shares;
    moved.data = data;
    return moved;
}

/* Piece `index` of a run that is cut every `length` bytes. It is empty past the end. */
static inline tow_run tow_piece_of(tow_run run, size_t index, size_t length)
{
    size_t start = TOW_MIN(index * length, run.size);
    return (tow_run){run.data + start, TOW_MIN(length, run.size - start)};
}

/* The number of pieces in `size` bytes. It is at least one, so that ranks also exchange, and thus
 * check, an empty buffer. */
static inline size_t tow_pieces_in(size_t size, size_t length)
{
    return size > length ? (size + length - 1) / length : 1;
}

/* Some of a group's ranks, which algorithms number from 0. */
typedef struct tow_team {
    int size, index;
    const int *ranks; /* NULL for the whole group. */
    int substitute;   /* Unless negative, the rank that takes the place of number `replaced`. */
    int replaced;
} tow_team;

static inline int tow_team_rank(const tow_team *team, int index)
{
    if (!team->ranks)
        return index;
    return team->substitute >= 0 && index == team->replaced ? team->substitute : team->ranks[index];
}

/* A collective among the ranks of one host, in rounds: see shm.h. `run_round` does this rank's work
 * for one round, and returns false after the last. It may run outside the node's lock, so it
 * changes nothing but the buffers and the plan's `mismatch`. */
typedef struct tow_shm_step {
    bool (*run_round)(tow_plan *plan, const struct tow_shm_step *shm_step, size_t number);
    tow_shares data, out;
    int from, to; /* The local rank that sends, and the one that receives; negative for all. */
} tow_shm_step;

typedef enum tow_step_kind {
    TOW_STEP_SEND,
    TOW_STEP_RECV,
    TOW_STEP_AWAIT,
    TOW_STEP_COPY,
    TOW_STEP_COMBINE,
    TOW_STEP_CHECK, /* These four are an average's: see kernel.h. */
    TOW_STEP_DIVIDE,
    TOW_STEP_WIDEN,
    TOW_STEP_NARROW,
    TOW_STEP_SHM,
    TOW_STEP_CALL,
    TOW_STEP_CONTINUE,
} tow_step_kind;

typedef struct tow_step {
    tow_step_kind kind;
    int rank;
    tow_run run;
    union {
        struct {
            tow_op *op; /* While it is pending. */
            tow_watch watch;
            tow_plan *plan;
        };
        struct {
            const char *a, *b;
        };
        char *wide;
        size_t target; /* The index of a step, or of an entry in `shm_steps`. */
        void (*call)(tow_group *group);
        void (*planner)(tow_plan *plan);
    };
} tow_step;

enum { TOW_PLAN_SCRATCHES = 4, TOW_PLAN_SHM_STEPS = 2 };

typedef struct tow_average {
    char *data;    /* The collective's input, or a copy of it. */
    size_t rounds; /* How many rounds have been planned. */
    char large;    /* Whether a sum in the collective's own type might overflow. */
} tow_average;

/* `rank` sends `given` bytes where `expected` are due. There is none while they are equal. */
typedef struct tow_mismatch {
    int rank;
    size_t given, expected;
} tow_mismatch;

struct tow_plan {
    tow_coll_op *coll;
    uint64_t stamp;
    tow_arithmetic arithmetic;
    size_t count, awaited; /* The steps before `awaited` need no further await. */
    size_t next, progress; /* The step that is being taken, and how far it has come. */
    size_t pending;        /* Sends, receives and `io`, from their start to their end. */
    unsigned scratches, shm_step_count;
    bool out_of_memory, halted;

    tow_io io;             /* Runs a large piece of the current step outside the node's lock. */
    bool more_rounds;      /* What `run_round` has returned there. */
    tow_mismatch mismatch; /* What a `run_round` has found. */

    /* For stall_check.c. `moves` changes whenever the plan makes progress. */
    uint64_t moves, moves_at_tick;
    unsigned stalls, finished_answers;
    int culprit, status;

    /* These are kept when the plan is reused for the next collective. */
    tow_step *steps;
    size_t capacity;
    tow_run scratch[TOW_PLAN_SCRATCHES];
    tow_shm_step shm_steps[TOW_PLAN_SHM_STEPS];

    /* Only an average sets these. */
    unsigned kept_scratches; /* How many scratch buffers outlast a TOW_STEP_CONTINUE. */
    tow_average average;
};

/* plan.c: making a plan. */
tow_plan *tow_plan_new(tow_coll_op *coll);
/* Frees the plan, or keeps it for reuse. None of its messages may be pending. */
void tow_plan_retire(tow_plan *plan);
void tow_plan_free(tow_plan *plan);

/* Returns memory that lasts until the collective ends, or NULL. */
char *tow_plan_scratch(tow_plan *plan, size_t size);

/* These two return the index of the step, for tow_plan_await(). */
size_t tow_plan_send(tow_plan *plan, int rank, tow_run run);
size_t tow_plan_recv(tow_plan *plan, int rank, tow_run run);
void tow_plan_await(tow_plan *plan, size_t step);
void tow_plan_await_all(tow_plan *plan);
void tow_plan_copy(tow_plan *plan, tow_run to, const char *from);
void tow_plan_combine(tow_plan *plan, tow_run to, const char *a, const char *b);
/* Adds a step of an average. `run` has the collective's own type. TOW_STEP_CHECK and
 * TOW_STEP_DIVIDE take no `wide`. */
void tow_plan_convert(tow_plan *plan, tow_step_kind kind, tow_run run, char *wide);
void tow_plan_shm_step(tow_plan *plan, const tow_shm_step *shm_step);
void tow_plan_call(tow_plan *plan, void (*call)(tow_group *group));
/* Adds a last step, which empties the plan and has `planner` fill it again. Every message must have
 * been awaited by then. */
void tow_plan_continue(tow_plan *plan, void (*planner)(tow_plan *plan));

/* steps.c: running a plan. Returns the flags of a poll. */
unsigned tow_plan_advance(tow_plan *plan);
/* Stops the plan, and cancels its pending messages. */
void tow_plan_halt(tow_plan *plan);
/* Returns the rank that the current step waits for, or -1. */
int tow_plan_awaits(const tow_plan *plan);

static inline bool tow_plan_done(const tow_plan *plan)
{
    return plan->next == plan->count && !plan->halted;
}

#endif
