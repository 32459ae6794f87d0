/* Ops that make a group out of another, and the split.
 *
 * The child exists from the call on, so that it can take the calls of ranks that learn the outcome
 * sooner. The op ends once the child has formed. If that fails, and every member that lives has
 * the child (agree.c), it is handed out broken: it may have formed for one of them, and all can
 * then shrink it. */
#include "collective/state.h"

typedef struct tow_split_entry {
    int64_t color, key, rank;
} tow_split_entry;

static void stop(tow_op *op)
{
    tow_group_create_op *create_op = (tow_group_create_op *)op;
    if (create_op->agreeing) {
        tow_agree_stop(create_op);
        return;
    }
    if (!create_op->inner) {
        tow_shrink_stop(create_op);
        return;
    }
    create_op->inner->timeout = op->timeout;
    tow_op_stop(create_op->inner, op->stopping);
}

static void dispose(tow_op *op)
{
    tow_group_create_op *create_op = (tow_group_create_op *)op;
    free(create_op->split_entries);
    if (create_op->child)
        tow_group_unref(create_op->child);
    tow_group_unref(create_op->parent);
}

static const tow_op_kind kinds[] = {{.name = "shrink", .stop = stop, .dispose = dispose},
                                    {.name = "split", .stop = stop, .dispose = dispose}};

static void starve(tow_group_create_op *create_op)
{
    tow_op_fail(&create_op->op, TOW_NO_MEMORY, "there is no memory for the group: free some");
}

static void follow(tow_group_create_op *create_op, tow_op *inner,
                   void (*ended)(tow_watch *, tow_op *))
{
    create_op->inner = inner;
    if (inner)
        tow_op_watch(inner, &create_op->watch, ended);
    else
        starve(create_op);
}

void tow_create_op_hand_out(tow_group_create_op *create_op)
{
    create_op->child->formed = true;
    tow_op_finish(&create_op->op, TOW_OK);
}

static void on_formed(tow_watch *watch, tow_op *inner)
{
    tow_group_create_op *create_op = TOW_CONTAINER_OF(watch, tow_group_create_op, watch);
    if (inner->status != TOW_OK && inner->status != TOW_CLOSED && !create_op->op.stopping) {
        tow_agree_begin(create_op);
    } else {
        tow_list_remove(&create_op->link);
        if (inner->status == TOW_OK) {
            create_op->child->absentees = (tow_absentees){0};
            create_op->child->formed_generation = create_op->child->generation;
            tow_create_op_hand_out(create_op);
        } else {
            tow_op_fail(&create_op->op, inner->status, "%s", tow_op_error(inner));
        }
    }
    tow_op_unref(inner);
}

void tow_create_op_enrol(tow_group_create_op *create_op, int rank, int origin)
{
    create_op->child->members[rank].rank_info = create_op->parent->members[origin].rank_info;
    create_op->child->members[rank].origin = origin;
}

void tow_create_op_set_ranks(tow_group_create_op *create_op, int rank, int size)
{
    tow_op *forming = tow_group_set_ranks(create_op->child, create_op->parent->address_table, rank,
                                          size, TOW_NEVER);
    if (forming)
        tow_list_append(&create_op->parent->create_ops, &create_op->link);
    follow(create_op, forming, on_formed);
}

bool tow_create_op_start_over(tow_group_create_op *create_op)
{
    tow_group *old = create_op->child;
    tow_group_leave(old, true);
    create_op->child =
        tow_group_new(old->mailbox, old->id, old->nonce, old->capacity, old->timeout);
    tow_group_unref(old);
    if (create_op->child)
        return true;
    starve(create_op);
    return false;
}

tow_group_create_op *tow_create_op_begin(tow_group *parent, bool splits, uint64_t id,
                                         const tow_op_settings *settings)
{
    tow_group *child = tow_group_new(parent->mailbox, tow_mix(parent->id, id) | 1, parent->nonce,
                                     parent->size, parent->timeout);
    tow_group_create_op *create_op =
        child ? (tow_group_create_op *)tow_op_begin(parent->engine, &kinds[splits], settings)
              : NULL;
    if (!create_op) {
        if (child)
            tow_group_unref(child);
        return NULL;
    }
    create_op->parent = parent;
    create_op->child = child;
    create_op->inner = NULL;
    create_op->split_entries = NULL;
    create_op->tag = create_op->number = 0;
    create_op->agreeing = create_op->settled = create_op->missed = false;
    tow_list_init(&create_op->link);
    parent->references++;
    return create_op;
}

static int compare_split_entries(const void *left, const void *right)
{
    const tow_split_entry *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static void grant_split_entries(tow_group_create_op *create_op)
{
    const tow_group *parent = create_op->parent;
    tow_split_entry *split_entries = create_op->split_entries;
    int64_t color = split_entries[parent->rank].color;
    int rank = 0, size = 0;
    if (color < 0) {
        tow_group_unref(create_op->child);
        create_op->child = NULL;
        tow_op_finish(&create_op->op, TOW_OK);
        return;
    }
    for (int other = 0; other < parent->size; other++)
        if (split_entries[other].color == color)
            split_entries[size++] = (tow_split_entry){color, split_entries[other].key, other};
    qsort(split_entries, (size_t)size, sizeof *split_entries, compare_split_entries);
    for (int i = 0; i < size; i++) {
        tow_create_op_enrol(create_op, i, (int)split_entries[i].rank);
        rank = split_entries[i].rank == parent->rank ? i : rank;
    }
    tow_create_op_set_ranks(create_op, rank, size);
}

static void on_gathered(tow_watch *watch, tow_op *inner)
{
    tow_group_create_op *create_op = TOW_CONTAINER_OF(watch, tow_group_create_op, watch);
    if (inner->status == TOW_OK) {
        grant_split_entries(create_op);
    } else {
        /* Others may be forming it, and must not wait for as long as this op is kept. */
        tow_group_leave(create_op->child, false);
        tow_op_fail(&create_op->op, inner->status, "%s", tow_op_error(inner));
    }
    tow_op_unref(inner);
}

static void gather_split_entries(tow_group_create_op *create_op, uint64_t tag, tow_split_entry ours)
{
    static const tow_signature signature = {TOW_SPLIT, TOW_INT64, .root = 0};
    static const tow_op_settings settings = {.timeout = TOW_NEVER};
    tow_group *group = create_op->parent;
    size_t size = (size_t)group->size * sizeof ours;
    create_op->split_entries = malloc(size);
    tow_coll_op *coll =
        create_op->split_entries ? tow_coll_begin(group, tag, &signature, &settings) : NULL;
    if (coll) {
        create_op->tag = tag;
        create_op->number = coll->number;
        create_op->split_entries[group->rank] = ours;
        coll->out =
            (tow_shares){(char *)create_op->split_entries, size, NULL, sizeof ours, group->size};
        coll->data = (tow_shares){tow_share(&coll->out, group->rank).data, sizeof ours, NULL, 1, 1};
    }
    follow(create_op, coll ? &coll->op : NULL, on_gathered);
    tow_group_schedule(group);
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
    const tow_tag_queue *tag_queue = tow_tag_queue_find(group, asked.tag);
    uint64_t id = tow_mix(tow_mix(asked.tag, 0), tag_queue ? tag_queue->started : 0);
    tow_group_create_op *create_op = tow_create_op_begin(group, true, id, &settings);
    if (create_op)
        gather_split_entries(create_op, asked.tag, (tow_split_entry){color, key, group->rank});
    return tow_op_leave(group->engine, create_op ? &create_op->op : NULL, op);
}

tow_group *tow_op_group(const tow_op *op)
{
    bool founded = (op->kind == &kinds[0] || op->kind == &kinds[1]) && tow_op_status(op) == TOW_OK;
    return founded ? ((const tow_group_create_op *)op)->child : NULL;
}
