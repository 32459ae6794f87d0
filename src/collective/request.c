/* The public collectives. Each checks what one rank can check, and starts a tow_coll_op. */
#include "collective/coll_op.h"
#include "collective/host_staging.h"
#include "gpu/span.h"

/* A larger collective is left to the next poll, so that the call returns at once. */
enum { AT_ONCE_MAX = 64 << 10 };

typedef struct request {
    tow_group *group;
    tow_signature signature;
    tow_shares data, out;
    size_t *starts;
    tow_status status; /* The first failure. */
    tow_host_staging *host_staging;
} request;

tow_status tow_group_enter(tow_group *group, const tow_collective_options *options,
                           tow_collective_options *asked, tow_op_settings *settings)
{
    if (options && options->size < offsetof(tow_collective_options, label))
        return tow_fail(TOW_INVALID,
                        "the options have no size: start from TOW_COLLECTIVE_OPTIONS_INIT");
    *asked = (tow_collective_options)TOW_COLLECTIVE_OPTIONS_INIT;
    if (options && options->size >= sizeof *options)
        *asked = *options;
    else if (options)
        memcpy(asked, options, options->size);
    if ((unsigned)asked->algorithm > TOW_HALVING)
        return tow_fail(TOW_INVALID, "there is no algorithm %d: pass a tow_algorithm",
                        (int)asked->algorithm);
    tow_op_options timed = TOW_OP_OPTIONS_INIT;
    timed.timeout = asked->timeout;
    tow_status status = tow_op_enter(group->engine, &timed, settings);
    if (!settings->has_timeout)
        settings->timeout = group->timeout;
    return status;
}

#define REFUSE(r, ...) ((r)->status = tow_fail(TOW_INVALID, __VA_ARGS__))

static const char *name_of(const request *r)
{
    return tow_coll_kind_name(r->signature.kind);
}

static tow_shares no_buffer(void)
{
    static char nothing;
    return (tow_shares){&nothing, 0, NULL, 1, 1};
}

static request begin(tow_group *group, tow_coll_kind kind, tow_type type, tow_operator how,
                     int root)
{
    request r = {group, {kind, type, how, .root = root}, no_buffer(), no_buffer(), NULL, TOW_OK,
                 NULL};
    if ((unsigned)type >= TOW_TYPES)
        REFUSE(&r, "there is no type %d: pass a tow_type", (int)type);
    else if (root < 0 || root >= group->size)
        REFUSE(&r, "the root is %d: give a rank from 0 to %d", root, group->size - 1);
    else
        r.status = tow_operator_check(type, how);
    return r;
}

TOW_NOINLINE static tow_status host_staging(request *r, tow_shares *shares,
                                            const tow_buffer *buffer)
{
    bool written = r->signature.kind == TOW_BROADCAST ? r->group->rank != r->signature.root
                                                      : shares == &r->out;
    return tow_host_staging_add(&r->host_staging, buffer, written, &shares->data);
}

static void take(request *r, tow_shares *shares, const tow_buffer *buffer)
{
    if (r->status != TOW_OK)
        return;
    tow_span span;
    uint32_t unit = (uint32_t)tow_type_size(r->signature.type);
    if (buffer->size)
        *shares = (tow_shares){buffer->data, buffer->size, NULL, unit, 1};
    if (buffer->size && buffer->memory != TOW_MEMORY_HOST)
        r->status = host_staging(r, shares, buffer);
    else if (buffer->size)
        r->status = tow_span_init(&span, buffer, 1);
    if (r->status == TOW_OK && buffer->size & (unit - 1))
        REFUSE(r, "a buffer of %zu bytes does not hold whole elements of %s", buffer->size,
               tow_type_name(r->signature.type));
    shares->unit = unit;
}

static size_t count_of(const tow_shares *shares, size_t size)
{
    return size >> __builtin_ctz(shares->unit);
}

static const char *argument_of(const request *r, const tow_shares *shares)
{
    return shares == &r->data ? "data" : "out";
}

static void cut_unevenly(request *r, tow_shares *shares, const size_t *counts)
{
    size_t entries = (size_t)shares->parts + 1, total = count_of(shares, shares->size), sum = 0;
    if (!r->starts)
        r->starts = malloc(2 * entries * sizeof *r->starts);
    if (!r->starts) {
        r->status = tow_fail_memory();
        return;
    }
    size_t *starts = r->starts + (shares == &r->out) * entries;
    for (int rank = 0; rank < shares->parts; rank++) {
        starts[rank] = sum * shares->unit;
        sum = counts[rank] > SIZE_MAX - sum ? SIZE_MAX : sum + counts[rank];
    }
    starts[shares->parts] = shares->size;
    shares->starts = starts;
    if (sum != total)
        REFUSE(r, "the counts of the %s add up to %zu elements, but `%s` has %zu", name_of(r), sum,
               argument_of(r, shares), total);
}

/* Gives a buffer one share for each rank. */
static void cut(request *r, tow_shares *shares, const size_t *counts)
{
    shares->parts = r->group->size;
    if (r->status != TOW_OK)
        return;
    size_t total = count_of(shares, shares->size);
    if (counts)
        cut_unevenly(r, shares, counts);
    else if (total % (size_t)shares->parts)
        REFUSE(r,
               "`%s` of the %s has %zu elements, which %d ranks cannot share equally: pass counts",
               argument_of(r, shares), name_of(r), total, shares->parts);
}

/* Checks that this rank's own part has one size in both buffers. */
static void compare_own(request *r)
{
    if (r->status != TOW_OK)
        return;
    const tow_shares *data = &r->data, *out = &r->out;
    size_t given = data->parts > 1 ? tow_share(data, r->group->rank).size : data->size;
    size_t taken = out->parts > 1 ? tow_share(out, r->group->rank).size : out->size;
    if (given != taken)
        REFUSE(r, "in the %s, %s`data` has %zu elements, but %s`out` has %zu: make them equal",
               name_of(r), data->parts > 1 ? "this rank's share of " : "", count_of(data, given),
               out->parts > 1 ? "this rank's share of " : "", count_of(out, taken));
}

/* Adds a buffer's count and shares to the signature. It must be one that has the same shape on
 * every rank. Counts that are all equal are the same as none. */
static void sign(request *r, const tow_shares *shares)
{
    uint64_t hash = 0;
    bool even = true;
    r->signature.count = count_of(shares, shares->size);
    for (int rank = 0; r->status == TOW_OK && shares->starts && rank < shares->parts; rank++) {
        hash = tow_mix(hash, shares->starts[rank]);
        even &= tow_share(shares, rank).size == shares->starts[1];
    }
    r->signature.counts = even ? 0 : hash | 1;
}

static tow_status submit(request *r, const tow_collective_options *options, tow_op **op)
{
    tow_group *group = r->group;
    tow_collective_options asked;
    tow_op_settings settings;
    tow_status status = r->status ? r->status : tow_group_enter(group, options, &asked, &settings);
    if (status != TOW_OK) {
        free(r->starts);
        tow_host_staging_free(r->host_staging);
        return status;
    }
    r->signature.algorithm = r->signature.kind == TOW_ALLREDUCE ? asked.algorithm : TOW_AUTO;
    char *label = NULL;
    if (asked.label && *asked.label) {
        r->signature.label = tow_hash(asked.label, strlen(asked.label)) | 1;
        label = strndup(asked.label, TOW_LABEL_SHOWN);
    }
    tow_coll_op *coll = label || !r->signature.label
                            ? tow_coll_begin(group, asked.tag, &r->signature, &settings)
                            : NULL;
    if (!coll) {
        free(label);
        free(r->starts);
        tow_host_staging_free(r->host_staging);
        return tow_op_leave(group->engine, NULL, op);
    }
    coll->label = label;
    coll->data = r->data;
    coll->out = r->out;
    coll->starts = r->starts;
    coll->host_staging = r->host_staging;
    coll->op.size = TOW_MAX(r->data.size, r->out.size);
    if (group->error ||
        (coll->op.size <= AT_ONCE_MAX && tow_tag_queue_front(coll->tag_queue) == coll))
        tow_tag_queue_advance(group, coll->tag_queue);
    else
        tow_group_schedule(group);
    return tow_op_leave(group->engine, &coll->op, op);
}

TOW_HOT tow_status tow_group_allreduce(tow_group *group, tow_buffer data, tow_buffer out,
                                       tow_type type, tow_operator how,
                                       const tow_collective_options *options, tow_op **op)
{
    request r = begin(group, TOW_ALLREDUCE, type, how, 0);
    take(&r, &r.data, &data);
    take(&r, &r.out, &out);
    compare_own(&r);
    sign(&r, &r.data);
    return submit(&r, options, op);
}

tow_status tow_group_reduce(tow_group *group, tow_buffer data, tow_buffer out, tow_type type,
                            tow_operator how, int root, const tow_collective_options *options,
                            tow_op **op)
{
    request r = begin(group, TOW_REDUCE, type, how, root);
    take(&r, &r.data, &data);
    if (group->rank == root) {
        take(&r, &r.out, &out);
        compare_own(&r);
    }
    sign(&r, &r.data);
    return submit(&r, options, op);
}

tow_status tow_group_reduce_scatter(tow_group *group, tow_buffer data, tow_buffer out,
                                    tow_type type, tow_operator how, const size_t *counts,
                                    const tow_collective_options *options, tow_op **op)
{
    request r = begin(group, TOW_REDUCE_SCATTER, type, how, 0);
    take(&r, &r.data, &data);
    take(&r, &r.out, &out);
    cut(&r, &r.data, counts);
    compare_own(&r);
    sign(&r, &r.data);
    return submit(&r, options, op);
}

tow_status tow_group_broadcast(tow_group *group, tow_buffer data, tow_type type, int root,
                               const tow_collective_options *options, tow_op **op)
{
    request r = begin(group, TOW_BROADCAST, type, TOW_SUM, root);
    take(&r, &r.data, &data);
    r.out = r.data;
    sign(&r, &r.data);
    return submit(&r, options, op);
}

tow_status tow_group_allgather(tow_group *group, tow_buffer data, tow_buffer out, tow_type type,
                               const size_t *counts, const tow_collective_options *options,
                               tow_op **op)
{
    request r = begin(group, TOW_ALLGATHER, type, TOW_SUM, 0);
    take(&r, &r.data, &data);
    take(&r, &r.out, &out);
    cut(&r, &r.out, counts);
    compare_own(&r);
    sign(&r, &r.out);
    return submit(&r, options, op);
}

tow_status tow_group_gather(tow_group *group, tow_buffer data, tow_buffer out, tow_type type,
                            int root, const size_t *counts, const tow_collective_options *options,
                            tow_op **op)
{
    request r = begin(group, TOW_GATHER, type, TOW_SUM, root);
    take(&r, &r.data, &data);
    if (group->rank == root) {
        take(&r, &r.out, &out);
        cut(&r, &r.out, counts);
        compare_own(&r);
    }
    return submit(&r, options, op);
}

tow_status tow_group_scatter(tow_group *group, tow_buffer data, tow_buffer out, tow_type type,
                             int root, const size_t *counts, const tow_collective_options *options,
                             tow_op **op)
{
    request r = begin(group, TOW_SCATTER, type, TOW_SUM, root);
    take(&r, &r.out, &out);
    if (group->rank == root) {
        take(&r, &r.data, &data);
        cut(&r, &r.data, counts);
        compare_own(&r);
    }
    return submit(&r, options, op);
}

tow_status tow_group_all_to_all(tow_group *group, tow_buffer data, tow_buffer out, tow_type type,
                                const size_t *send_counts, const size_t *recv_counts,
                                const tow_collective_options *options, tow_op **op)
{
    request r = begin(group, TOW_ALL_TO_ALL, type, TOW_SUM, 0);
    take(&r, &r.data, &data);
    take(&r, &r.out, &out);
    cut(&r, &r.data, send_counts);
    cut(&r, &r.out, recv_counts);
    compare_own(&r);
    return submit(&r, options, op);
}

tow_status tow_group_barrier(tow_group *group, const tow_collective_options *options, tow_op **op)
{
    request r = begin(group, TOW_BARRIER, TOW_UINT8, TOW_SUM, 0);
    return submit(&r, options, op);
}
