#include "collective/create.h"

#include "collective/agree.h"
#include "collective/coll_op.h"
#include "collective/probe.h"
#include "collective/revoke.h"
#include "collective/shrink.h"

typedef struct tow_split_entry {
    int64_t color, key, rank;
} tow_split_entry;

/* The decision of the agreement is one byte. Zero hands the child out. */
static const uint8_t split_fails = 1;

tow_op *tow_create_op_abandon(tow_create_op *create_op)
{
    tow_group_leave(create_op->child, false);
    return &create_op->op;
}

static void stop_agreeing(tow_create_op *create_op)
{
    int awaited = tow_agreement_awaits(create_op->agreement);
    tow_op *op = tow_create_op_abandon(create_op);
    if (op->stopping == TOW_CANCELLED || awaited < 0)
        tow_op_stopped(op);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the %s did not end within %g s: it waits for rank %d. Check that every rank "
                    "does its part, or allow more time",
                    op->kind->name, tow_to_seconds(op->timeout), awaited);
}

static void stop(tow_op *op)
{
    tow_create_op *create_op = (tow_create_op *)op;
    if (create_op->inner) {
        create_op->inner->timeout = op->timeout;
        tow_op_stop(create_op->inner, op->stopping);
    } else if (create_op->child->size) {
        stop_agreeing(create_op);
    } else {
        tow_shrink_stop(create_op->parent);
    }
}

static void dispose(tow_op *op)
{
    tow_create_op *create_op = (tow_create_op *)op;
    free(create_op->split_entries);
    if (create_op->child)
        tow_group_unref(create_op->child);
    tow_group_unref(create_op->parent);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    const tow_create_op *create_op = (const tow_create_op *)op;
    const tow_op *inner = create_op->inner;
    if (inner) {
        if (tow_op_pending(inner))
            inner->kind->awaits(inner, text, capacity);
        return;
    }
    int rank = create_op->child->size ? tow_agreement_awaits(create_op->agreement)
                                      : tow_shrink_awaits(create_op->parent);
    if (rank >= 0)
        tow_format(text, capacity, "rank %d", rank);
}

static const tow_op_kind kinds[] = {{"shrink", stop, dispose, NULL, awaits},
                                    {"split", stop, dispose, NULL, awaits}};

static void fail_for_memory(tow_create_op *create_op)
{
    tow_op_fail(&create_op->op, TOW_NO_MEMORY, "there is no memory for the group: free some");
}

static void follow(tow_create_op *create_op, tow_op *inner, void (*ended)(tow_watch *, tow_op *))
{
    create_op->inner = inner;
    if (inner)
        tow_op_watch(inner, &create_op->inner_watch, ended);
    else
        fail_for_memory(create_op);
}

static void hand_out(tow_create_op *create_op)
{
    create_op->child->formed = true;
    tow_op_finish(&create_op->op, TOW_OK);
}

const uint8_t *tow_create_op_recall(tow_group *group, const tow_agreement_id *id)
{
    const tow_tag_queue *tag_queue = tow_tag_queue_find(group, id->tag);
    bool failed = id->kind == TOW_AGREE_SPLIT_CHILD && tag_queue && id->number >= tag_queue->failed;
    return failed ? &split_fails : NULL;
}

static void on_agreed(void *owner, const void *decision)
{
    tow_create_op *create_op = owner;
    tow_group *parent = create_op->parent;
    /* The revoke that made a rank miss the colors has come ahead of the decision. */
    bool fails =
        decision && *(const uint8_t *)decision && create_op->split_entries && parent->error;
    if (fails) {
        tow_tag_queue *tag_queue = tow_tag_queue_find(parent, create_op->id.tag);
        tag_queue->failed = TOW_MIN(tag_queue->failed, create_op->id.number);
    }
    if (decision && !fails)
        hand_out(create_op);
    else
        tow_group_fail(parent, tow_create_op_abandon(create_op));
}

static void on_formed(tow_watch *watch, tow_op *inner)
{
    tow_create_op *create_op = TOW_CONTAINER_OF(watch, tow_create_op, inner_watch);
    create_op->inner = NULL;
    if (inner->status == TOW_OK) {
        tow_lineage_formed(create_op->child->lineage);
        hand_out(create_op);
    } else if (inner->status == TOW_CLOSED || create_op->op.stopping) {
        tow_op_fail(&create_op->op, inner->status, "%s", tow_op_error(inner));
    } else {
        tow_agreement_start(create_op->agreement);
    }
    tow_op_unref(inner);
}

void tow_create_op_enrol(tow_create_op *create_op, int rank, int origin)
{
    create_op->child->members[rank].rank_info = create_op->parent->members[origin].rank_info;
    tow_agreement_include(create_op->agreement, origin);
}

void tow_create_op_set_ranks(tow_create_op *create_op, int rank, int size)
{
    tow_address_table *table = tow_group_address_table(create_op->parent);
    follow(create_op, tow_group_set_ranks(create_op->child, table, rank, size, TOW_NEVER),
           on_formed);
}

bool tow_create_op_start_over(tow_create_op *create_op)
{
    TOW_ASSERT(!create_op->child->size);
    tow_group *old = create_op->child;
    tow_group_leave(old, true);
    create_op->child =
        tow_group_new(old->mailbox, old->id, old->nonce, old->capacity, old->timeout);
    if (create_op->child)
        tow_format(create_op->child->name, sizeof old->name, "%s", old->name);
    tow_group_unref(old);
    if (create_op->child)
        return true;
    fail_for_memory(create_op);
    return false;
}

static void on_ended(tow_watch *watch, tow_op *op)
{
    (void)watch;
    tow_agreement_end(((tow_create_op *)op)->agreement);
}

tow_create_op *tow_create_op_begin(tow_group *parent, tow_agreement_id id,
                                   const tow_op_settings *settings)
{
    static const tow_agreement_methods methods = {.finished = on_agreed};
    bool splits = id.kind == TOW_AGREE_SPLIT_CHILD;
    uint64_t salt = splits ? tow_mix(tow_mix(id.tag, 0), id.number) : 0;
    tow_group *child = tow_group_new(parent->mailbox, tow_mix(parent->id, salt) | 1, parent->nonce,
                                     parent->size, parent->timeout);
    if (!child)
        return NULL;
    tow_format(child->name, sizeof child->name, "%s%s", parent->name, splits ? "/split" : "");
    tow_op *op = tow_op_begin(parent->engine, &kinds[splits], settings);
    if (!op) {
        tow_group_unref(child);
        return NULL;
    }
    tow_create_op *create_op = (tow_create_op *)op;
    create_op->parent = parent;
    create_op->child = child;
    create_op->inner = NULL;
    create_op->split_entries = NULL;
    create_op->id = id;
    create_op->agreement = tow_agreement_new(parent, id, sizeof split_fails, &methods, create_op);
    parent->references++;
    tow_op_watch(op, &create_op->own_watch, on_ended);
    if (create_op->agreement)
        return create_op;
    fail_for_memory(create_op);
    tow_op_unref(op);
    return NULL;
}

static int compare_split_entries(const void *left, const void *right)
{
    const tow_split_entry *a = left, *b = right;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static void enrol_our_color(tow_create_op *create_op)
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
    tow_create_op *create_op = TOW_CONTAINER_OF(watch, tow_create_op, inner_watch);
    create_op->inner = NULL;
    if (inner->status == TOW_OK)
        enrol_our_color(create_op);
    else
        tow_op_fail(tow_create_op_abandon(create_op), inner->status, "%s", tow_op_error(inner));
    tow_op_unref(inner);
}

static void gather_split_entries(tow_create_op *create_op, uint64_t tag, tow_split_entry ours)
{
    static const tow_signature signature = {TOW_SPLIT, TOW_INT64, .root = 0};
    static const tow_op_settings settings = {.timeout = TOW_NEVER};
    tow_group *group = create_op->parent;
    size_t size = (size_t)group->size * sizeof ours;
    create_op->split_entries = malloc(size);
    tow_coll_op *coll =
        create_op->split_entries ? tow_coll_begin(group, tag, &signature, &settings) : NULL;
    if (coll) {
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
    tow_agreement_id id = {TOW_AGREE_SPLIT_CHILD, asked.tag, tag_queue ? tag_queue->started : 0};
    tow_create_op *create_op = tow_create_op_begin(group, id, &settings);
    if (create_op)
        gather_split_entries(create_op, asked.tag, (tow_split_entry){color, key, group->rank});
    return tow_op_leave(group->engine, create_op ? &create_op->op : NULL, op);
}

tow_group *tow_op_group(const tow_op *op)
{
    bool created = (op->kind == &kinds[0] || op->kind == &kinds[1]) && tow_op_status(op) == TOW_OK;
    return created ? ((const tow_create_op *)op)->child : NULL;
}
