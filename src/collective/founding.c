/* Ops that make a group out of another, and the split.
 *
 * The child exists from the call on, so that it can take the calls of ranks that learn the outcome
 * sooner. The op ends once the child has formed. If that fails, and every member that lives has
 * the child (canvass.c), it is handed out broken: it may have formed for one of them, and all can
 * then shrink it. */
#include "collective/state.h"

typedef struct tow_wish {
    int64_t color, key, rank;
} tow_wish;

static void stop(tow_op *op)
{
    tow_founding *founding = (tow_founding *)op;
    if (founding->canvassing) {
        tow_canvass_stop(founding);
        return;
    }
    if (!founding->inner) {
        tow_shrink_stop(founding);
        return;
    }
    founding->inner->timeout = op->timeout;
    tow_op_stop(founding->inner, op->stopping);
}

static void dispose(tow_op *op)
{
    tow_founding *founding = (tow_founding *)op;
    free(founding->wishes);
    if (founding->child)
        tow_group_unref(founding->child);
    tow_group_unref(founding->parent);
}

static const tow_op_kind kinds[] = {{.name = "shrink", .stop = stop, .dispose = dispose},
                                    {.name = "split", .stop = stop, .dispose = dispose}};

static void starve(tow_founding *founding)
{
    tow_op_fail(&founding->op, TOW_NO_MEMORY, "there is no memory for the group: free some");
}

static void follow(tow_founding *founding, tow_op *inner, void (*ended)(tow_watch *, tow_op *))
{
    founding->inner = inner;
    if (inner)
        tow_op_watch(inner, &founding->watch, ended);
    else
        starve(founding);
}

void tow_founding_hand_out(tow_founding *founding)
{
    founding->child->formed = true;
    tow_op_finish(&founding->op, TOW_OK);
}

static void on_formed(tow_watch *watch, tow_op *inner)
{
    tow_founding *founding = TOW_OWNER(watch, tow_founding, watch);
    if (inner->status != TOW_OK && inner->status != TOW_CLOSED && !founding->op.stopping) {
        tow_canvass_begin(founding);
    } else {
        tow_list_remove(&founding->link);
        if (inner->status == TOW_OK) {
            founding->child->absentees = (tow_absentees){0};
            founding->child->formed_generation = founding->child->generation;
            tow_founding_hand_out(founding);
        } else {
            tow_op_fail(&founding->op, inner->status, "%s", tow_op_error(inner));
        }
    }
    tow_op_unref(inner);
}

void tow_founding_enrol(tow_founding *founding, int rank, int origin)
{
    founding->child->members[rank].card = founding->parent->members[origin].card;
    founding->child->members[rank].origin = origin;
}

void tow_founding_seat(tow_founding *founding, int rank, int size)
{
    tow_op *forming =
        tow_group_seat(founding->child, founding->parent->book, rank, size, TOW_NEVER);
    if (forming)
        tow_list_append(&founding->parent->foundings, &founding->link);
    follow(founding, forming, on_formed);
}

bool tow_founding_start_over(tow_founding *founding)
{
    tow_group *old = founding->child;
    tow_group_leave(old, true);
    founding->child = tow_group_new(old->mailbox, old->id, old->nonce, old->capacity, old->timeout);
    tow_group_unref(old);
    if (founding->child)
        return true;
    starve(founding);
    return false;
}

tow_founding *tow_founding_begin(tow_group *parent, bool splits, uint64_t id,
                                 const tow_op_settings *settings)
{
    tow_group *child = tow_group_new(parent->mailbox, tow_mix(parent->id, id) | 1, parent->nonce,
                                     parent->size, parent->timeout);
    tow_founding *founding =
        child ? (tow_founding *)tow_op_begin(parent->engine, &kinds[splits], settings) : NULL;
    if (!founding) {
        if (child)
            tow_group_unref(child);
        return NULL;
    }
    founding->parent = parent;
    founding->child = child;
    founding->inner = NULL;
    founding->wishes = NULL;
    founding->tag = founding->number = 0;
    founding->canvassing = founding->settled = founding->missed = false;
    tow_list_init(&founding->link);
    parent->references++;
    return founding;
}

static int compare_wishes(const void *left, const void *right)
{
    const tow_wish *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static void grant_wishes(tow_founding *founding)
{
    const tow_group *parent = founding->parent;
    tow_wish *wishes = founding->wishes;
    int64_t color = wishes[parent->rank].color;
    int rank = 0, size = 0;
    if (color < 0) {
        tow_group_unref(founding->child);
        founding->child = NULL;
        tow_op_finish(&founding->op, TOW_OK);
        return;
    }
    for (int other = 0; other < parent->size; other++)
        if (wishes[other].color == color)
            wishes[size++] = (tow_wish){color, wishes[other].key, other};
    qsort(wishes, (size_t)size, sizeof *wishes, compare_wishes);
    for (int i = 0; i < size; i++) {
        tow_founding_enrol(founding, i, (int)wishes[i].rank);
        rank = wishes[i].rank == parent->rank ? i : rank;
    }
    tow_founding_seat(founding, rank, size);
}

static void on_gathered(tow_watch *watch, tow_op *inner)
{
    tow_founding *founding = TOW_OWNER(watch, tow_founding, watch);
    if (inner->status == TOW_OK) {
        grant_wishes(founding);
    } else {
        /* Others may be forming it, and must not wait for as long as this op is kept. */
        tow_group_leave(founding->child, false);
        tow_op_fail(&founding->op, inner->status, "%s", tow_op_error(inner));
    }
    tow_op_unref(inner);
}

static void gather_wishes(tow_founding *founding, uint64_t tag, tow_wish ours)
{
    static const tow_signature signature = {TOW_SPLIT, TOW_INT64, .root = 0};
    static const tow_op_settings settings = {.timeout = TOW_NEVER};
    tow_group *group = founding->parent;
    size_t size = (size_t)group->size * sizeof ours;
    founding->wishes = malloc(size);
    tow_job *job = founding->wishes ? tow_job_begin(group, tag, &signature, &settings) : NULL;
    if (job) {
        founding->tag = tag;
        founding->number = job->number;
        founding->wishes[group->rank] = ours;
        job->out = (tow_shares){(char *)founding->wishes, size, NULL, sizeof ours, group->size};
        job->data = (tow_shares){tow_share(&job->out, group->rank).data, sizeof ours, NULL, 1, 1};
    }
    follow(founding, job ? &job->op : NULL, on_gathered);
    tow_group_stir(group);
    tow_group_advance(group);
}

tow_status tow_group_split(tow_group *group, int64_t color, int64_t key,
                           const tow_collective_options *options, tow_op **op)
{
    tow_collective_options asked;
    tow_op_settings settings;
    tow_status status = tow_group_enter(group, options, &asked, &settings);
    if (status != TOW_OK)
        return status;
    const tow_track *track = tow_track_find(group, asked.tag);
    uint64_t id = tow_mix(tow_mix(asked.tag, 0), track ? track->started : 0);
    tow_founding *founding = tow_founding_begin(group, true, id, &settings);
    if (founding)
        gather_wishes(founding, asked.tag, (tow_wish){color, key, group->rank});
    return tow_op_leave(group->engine, founding ? &founding->op : NULL, op);
}

tow_group *tow_op_group(const tow_op *op)
{
    bool founded = (op->kind == &kinds[0] || op->kind == &kinds[1]) && tow_op_status(op) == TOW_OK;
    return founded ? ((const tow_founding *)op)->child : NULL;
}
