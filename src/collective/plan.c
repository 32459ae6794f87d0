/* Making a plan. A group keeps its last plan for reuse, so that a steady flow of collectives never
 * calls malloc. */
#include "collective/coll_op.h"
#include "collective/conn.h"

enum { SCRATCH_KEPT = 8 << 20, STEPS_KEPT = 4096 };

static uint64_t stamp_of(const tow_coll_op *coll)
{
    uint64_t words[3], stamp = tow_mix(tow_coll_tag(coll), coll->signature.label);
    _Static_assert(sizeof words == offsetof(tow_signature, label), "a signature has no padding");
    memcpy(words, &coll->signature, sizeof words);
    for (size_t i = 0; i < TOW_COUNT(words); i++)
        stamp = tow_mix(stamp, words[i]);
    return tow_mix(stamp, coll->number);
}

tow_plan *tow_plan_new(tow_coll_op *coll)
{
    tow_group *group = coll->group;
    tow_plan *plan = group->colls->spare ? group->colls->spare : calloc(1, sizeof *plan);
    if (!plan)
        return NULL;
    group->colls->spare = NULL;
    plan->coll = coll;
    plan->stamp = stamp_of(coll);
    plan->arithmetic =
        (tow_arithmetic){group->colls->kernels, coll->signature.type, coll->signature.how};
    plan->count = plan->awaited = plan->next = plan->progress = 0;
    plan->scratches = plan->shm_step_count = 0;
    plan->out_of_memory = plan->halted = false;
    plan->moves++;
    plan->stalls = 0;
    return plan;
}

void tow_plan_free(tow_plan *plan)
{
    if (!plan)
        return;
    for (size_t i = 0; i < TOW_PLAN_SCRATCHES; i++)
        free(plan->scratch[i].data);
    free(plan->steps);
    free(plan);
}

void tow_plan_retire(tow_plan *plan)
{
    TOW_ASSERT(!plan->pending && !plan->io.busy);
    tow_group *group = plan->coll->group;
    size_t held = 0;
    for (size_t i = 0; i < TOW_PLAN_SCRATCHES; i++)
        held += plan->scratch[i].size;
    if (group->colls->spare || group->error || held > SCRATCH_KEPT || plan->capacity > STEPS_KEPT)
        tow_plan_free(plan);
    else
        group->colls->spare = plan;
}

char *tow_plan_scratch(tow_plan *plan, size_t size)
{
    if (plan->scratches == TOW_PLAN_SCRATCHES)
        abort();
    tow_run *scratch = &plan->scratch[plan->scratches++];
    if (!scratch->data || scratch->size < size) {
        free(scratch->data);
        scratch->size = size / 64 * 64 + 64;
        scratch->data = aligned_alloc(64, scratch->size);
    }
    plan->out_of_memory |= !scratch->data;
    return scratch->data;
}

TOW_NOINLINE static void grow(tow_plan *plan)
{
    size_t capacity = 2 * plan->capacity + 16;
    tow_step *steps = reallocarray(plan->steps, capacity, sizeof *steps);
    plan->out_of_memory |= !steps;
    if (steps) {
        plan->steps = steps;
        plan->capacity = capacity;
    }
}

static size_t add(tow_plan *plan, tow_step step)
{
    if (plan->count == plan->capacity && !plan->out_of_memory)
        grow(plan);
    if (plan->out_of_memory)
        return 0;
    plan->steps[plan->count] = step;
    return plan->count++;
}

/* Only the lower rank opens the connection, so that two connects seldom cross. */
static size_t add_message(tow_plan *plan, tow_step_kind kind, int rank, tow_run run)
{
    tow_group *group = plan->coll->group;
    if (group->rank < rank)
        tow_conn_open(group, rank, TOW_COLL_TRAFFIC);
    return add(plan, (tow_step){kind, rank, run, .plan = plan});
}

size_t tow_plan_send(tow_plan *plan, int rank, tow_run run)
{
    return add_message(plan, TOW_STEP_SEND, rank, run);
}

size_t tow_plan_recv(tow_plan *plan, int rank, tow_run run)
{
    return add_message(plan, TOW_STEP_RECV, rank, run);
}

void tow_plan_await(tow_plan *plan, size_t step)
{
    add(plan, (tow_step){TOW_STEP_AWAIT, .target = step});
}

void tow_plan_await_all(tow_plan *plan)
{
    for (size_t end = plan->count; plan->awaited < end; plan->awaited++)
        if (plan->steps[plan->awaited].kind <= TOW_STEP_RECV)
            tow_plan_await(plan, plan->awaited);
}

void tow_plan_copy(tow_plan *plan, tow_run to, const char *from)
{
    if (to.data != from && to.size)
        add(plan, (tow_step){TOW_STEP_COPY, .run = to, .a = from});
}

void tow_plan_combine(tow_plan *plan, tow_run to, const char *a, const char *b)
{
    if (to.size)
        add(plan, (tow_step){TOW_STEP_COMBINE, .run = to, .a = a, .b = b});
}

void tow_plan_convert(tow_plan *plan, tow_step_kind kind, tow_run run, char *wide)
{
    if (run.size)
        add(plan, (tow_step){kind, .run = run, .wide = wide});
}

void tow_plan_shm_step(tow_plan *plan, const tow_shm_step *shm_step)
{
    TOW_ASSERT(plan->coll->group->shm && !tow_coll_tag(plan->coll));
    if (plan->shm_step_count == TOW_PLAN_SHM_STEPS)
        abort();
    plan->shm_steps[plan->shm_step_count] = *shm_step;
    add(plan, (tow_step){TOW_STEP_SHM, .target = plan->shm_step_count++});
}

void tow_plan_call(tow_plan *plan, void (*call)(tow_group *group))
{
    add(plan, (tow_step){TOW_STEP_CALL, .call = call});
}

void tow_plan_continue(tow_plan *plan, void (*planner)(tow_plan *plan))
{
    add(plan, (tow_step){TOW_STEP_CONTINUE, .planner = planner});
}
