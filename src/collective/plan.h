/* A plan is one rank's part in a collective: steps that are taken in order. A send or a receive
 * only starts; a later step awaits it. Between two ranks, they match in the order planned.
 *
 * A plan must not count on a send ending before its receive has started. If memory runs out while
 * it is made, it notes that and ignores further steps. */
#ifndef TOW_COLLECTIVE_PLAN_H
#define TOW_COLLECTIVE_PLAN_H

#include "collective/kernel/kernel.h"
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

/* At least one, so that empty buffers meet and are checked like others. */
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

/* A collective among the ranks of one host: see shm.h. `turn` returns false after the last. */
typedef struct tow_shm_step {
    bool (*turn)(tow_plan *plan, const struct tow_shm_step *shm_step, size_t number);
    tow_shares data, out;
    int from, to; /* The one seat that gives, and the one that takes; negative for all. */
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
        size_t target; /* A step, or an act. */
        void (*call)(tow_group *group);
        void (*planner)(tow_plan *plan);
    };
} tow_step;

enum { TOW_PLAN_SCRATCHES = 4, TOW_PLAN_SHM_STEPS = 2 };

typedef struct tow_average {
    char *data;    /* The job's, or a copy of it. */
    size_t rounds; /* That have been planned. */
    char large;    /* Whether a sum in the job's own type might overflow. */
} tow_average;

struct tow_plan {
    tow_coll_op *coll;
    uint64_t stamp;
    tow_arithmetic arithmetic;
    size_t count, awaited; /* The steps before `awaited` need no further await. */
    size_t next, progress; /* The step that is being taken, and how far it has come. */
    size_t pending;        /* Sends and receives. */
    unsigned scratches, shm_steps;
    bool starved, halted;

    /* For inquiries. `moves` changes whenever anything happens. */
    uint64_t moves, moves_at_tick;
    unsigned stalls, finished_answers;
    int culprit, status;

    /* These outlast a job. */
    tow_step *steps;
    size_t capacity;
    tow_run scratch[TOW_PLAN_SCRATCHES];
    tow_shm_step shm_step[TOW_PLAN_SHM_STEPS];

    /* Set only by a job that has a use for them. */
    unsigned kept_scratches; /* So many outlast a TOW_STEP_CONTINUE. */
    tow_average average;
};

/* plan.c: making one. */
tow_plan *tow_plan_new(tow_coll_op *coll);
/* Nothing is pending. */
void tow_plan_retire(tow_plan *plan);
void tow_plan_free(tow_plan *plan);

/* Memory for the length of the job, or NULL. */
char *tow_plan_scratch(tow_plan *plan, size_t size);

/* These two return the step, to be awaited. */
size_t tow_plan_send(tow_plan *plan, int rank, tow_run run);
size_t tow_plan_recv(tow_plan *plan, int rank, tow_run run);
void tow_plan_await(tow_plan *plan, size_t step);
void tow_plan_await_all(tow_plan *plan);
void tow_plan_copy(tow_plan *plan, tow_run to, const char *from);
void tow_plan_combine(tow_plan *plan, tow_run to, const char *a, const char *b);
/* A step of an average. `run` has the job's own type; a check and a division have no `wide`. */
void tow_plan_convert(tow_plan *plan, tow_step_kind kind, tow_run run, char *wide);
void tow_plan_shm_step(tow_plan *plan, const tow_shm_step *shm_step);
void tow_plan_call(tow_plan *plan, void (*call)(tow_group *group));
/* A last step, which empties the plan and has `planner` fill it anew. All must be awaited by then.
 */
void tow_plan_continue(tow_plan *plan, void (*planner)(tow_plan *plan));

/* steps.c: carrying it out. Returns what a poll would. */
unsigned tow_plan_advance(tow_plan *plan);
/* Asks whatever is pending to end. */
void tow_plan_halt(tow_plan *plan);
/* The rank that holds it up, or -1. */
int tow_plan_awaits(const tow_plan *plan);
/* Raises the alarm: `rank` gives `given` bytes, where this one expects others. */
void tow_plan_misfit(tow_plan *plan, int rank, size_t given, size_t expected);

static inline bool tow_plan_done(const tow_plan *plan)
{
    return plan->next == plan->count && !plan->halted;
}

#endif
