/* A window reaches one region, and one thread at a time copies a batch. So a segment that suits its
 * region's window is a batch of its own, and several of those move at once. The blocks of all other
 * segments go back to the access's own batch, region by region, and none of them crosses the end of
 * a region. Fragments then carry them, and one fragment can name many regions.
 *
 * `window_segments` counts the segments that wait for their turn or go through a window. The access
 * cannot end before it is 0. */
#include "region/segments.h"
#include "gpu/span.h"
#include "region/concat.h"
#include "region/steps.h"

enum { RUNNING_MAX = 32 };

/* A thread's part of a read has at least this many bytes, which take far longer than its waking. */
enum { PART_MIN = 8 << 20 };

typedef struct segment {
    tow_batch batch; /* Its remote offsets count from the start of its region. */
    tow_concat_member member;
    tow_access *access;
    tow_list link; /* In `waiting` or `running`. */
    tow_task step;
} segment;

typedef struct tow_segments {
    tow_block *blocks; /* Those of every segment. */
    tow_list waiting, running;
    size_t count, running_count;
    const tow_remote *closed; /* A window may tell of that before the owner's REVOKE does. */
    segment each[];
} tow_segments;

/* Cuts the part that lies in its first region off a block, and returns that region's index. */
static size_t cut(const tow_remote *concat, tow_block *rest, tow_block *part)
{
    size_t index = tow_concat_member_at(concat, rest->remote_offset);
    const tow_concat_member *member = &concat->members[index];
    uint64_t offset = rest->remote_offset - member->start;
    uint64_t length = TOW_MIN(rest->length, member->remote->size - offset);
    *part = (tow_block){rest->local_offset, offset, length};
    *rest = (tow_block){rest->local_offset + length, rest->remote_offset + length,
                        rest->length - length};
    return index;
}

/* Counts the blocks of each region, and the regions that have some. Returns the number of blocks,
 * but stops once that is past the limit. */
static size_t count_blocks(const tow_access *access, uint32_t *counts, size_t *regions)
{
    size_t total = 0;
    for (size_t i = 0; i < access->batch.count && total <= TOW_BLOCKS_MAX; i++)
        for (tow_block rest = access->batch.blocks[i], part; rest.length; total++)
            *regions += !counts[cut(access->remote, &rest, &part)]++;
    return total;
}

/* A counting sort. Each count is replaced by the index of its region's segment. */
static void sort_blocks(tow_access *access, uint32_t *counts, size_t total)
{
    const tow_remote *concat = access->remote;
    tow_segments *segments = access->segments;
    tow_block *place = segments->blocks;
    for (size_t i = 0; i < concat->member_count; i++) {
        if (!counts[i])
            continue;
        segments->each[segments->count] = (segment){.batch = {.local = access->batch.local,
                                                              .blocks = place,
                                                              .elsewhere = total - counts[i],
                                                              .opcode = access->batch.opcode},
                                                    .member = concat->members[i]};
        place += counts[i];
        counts[i] = (uint32_t)segments->count++;
    }
    for (size_t i = 0; i < access->batch.count; i++) {
        for (tow_block rest = access->batch.blocks[i], part; rest.length;) {
            tow_batch *batch = &segments->each[counts[cut(concat, &rest, &part)]].batch;
            batch->blocks[batch->count++] = part;
            batch->size += part.length;
        }
    }
}

/* Cuts the blocks, in their order, into `parts` segments of about as many bytes. */
static void divide_blocks(tow_access *access, size_t parts)
{
    tow_batch *whole = &access->batch;
    tow_segments *segments = access->segments;
    tow_block *place = segments->blocks;
    for (uint64_t left = whole->size; segments->count < parts; segments->count++) {
        uint64_t size = left / (parts - segments->count);
        tow_batch batch = {
            .local = whole->local, .blocks = place, .size = size, .opcode = TOW_READ};
        for (left -= size; size; place++, batch.count++) {
            *place = whole->blocks[whole->at];
            place->length = TOW_MIN(place->length, size);
            tow_batch_advance(whole, place->length);
            size -= place->length;
        }
        segments->each[segments->count] =
            (segment){.batch = batch, .member.remote = access->remote};
    }
}

/* `counts` are those of a concatenation's regions, or NULL. The access's batch is left empty, with
 * room for every block to come back. */
static tow_status make_segments(tow_access *access, uint32_t *counts, size_t parts, size_t total)
{
    tow_segments *made = malloc(sizeof *made + parts * sizeof *made->each);
    tow_block *blocks = malloc(total * sizeof *blocks), *room = malloc(total * sizeof *room);
    if (!made || !blocks || !room)
        goto free_all;
    *made = (tow_segments){.blocks = blocks};
    tow_list_init(&made->waiting);
    tow_list_init(&made->running);
    access->segments = made;
    if (counts)
        sort_blocks(access, counts, total);
    else
        divide_blocks(access, parts);
    if (access->batch.blocks != &access->only_block)
        free(access->batch.blocks);
    access->batch.blocks = room;
    access->batch.count = access->batch.at = 0;
    return TOW_OK;
free_all:
    free(room);
    free(blocks);
    free(made);
    return tow_fail_memory();
}

static tow_status plan_by_region(tow_access *access)
{
    uint32_t *counts = calloc(access->remote->member_count, sizeof *counts);
    if (!counts)
        return tow_fail_memory();
    size_t regions = 0, total = count_blocks(access, counts, &regions);
    tow_status status = TOW_OK;
    if (total > TOW_BLOCKS_MAX)
        status = tow_fail(TOW_LIMIT_EXCEEDED,
                          "a batch has at most %d blocks, and a block counts once for each region "
                          "that it lies in: split it",
                          TOW_BLOCKS_MAX);
    else if (total)
        status = make_segments(access, counts, regions, total);
    free(counts);
    return status;
}

tow_status tow_segments_plan(tow_access *access)
{
    const tow_batch *batch = &access->batch;
    if (access->remote->members)
        return plan_by_region(access);
    size_t parts = TOW_MIN(access->remote->threads, batch->size / PART_MIN);
    if (parts < 2 || batch->opcode != TOW_READ || tow_span_on_gpu(&batch->local))
        return TOW_OK;
    return make_segments(access, NULL, parts, batch->count + parts);
}

void tow_segments_free(tow_access *access)
{
    free(access->segments->blocks);
    free(access->segments);
}

const tow_remote *tow_segments_obstacle(const tow_access *access)
{
    const tow_remote *read_only = NULL;
    for (size_t i = 0; i < access->segments->count; i++) {
        const tow_remote *remote = access->segments->each[i].member.remote;
        if (remote->revoked || remote == access->segments->closed)
            return remote;
        if (!read_only && !remote->writable && access->batch.opcode != TOW_READ)
            read_only = remote;
    }
    return read_only;
}

static void give_back(segment *one)
{
    tow_batch *whole = &one->access->batch;
    for (size_t i = one->batch.at; i < one->batch.count; i++) {
        tow_block block = one->batch.blocks[i];
        block.remote_offset += one->member.start;
        whole->blocks[whole->count++] = block;
    }
}

static void resume(tow_batch *batch)
{
    segment *one = TOW_CONTAINER_OF(batch, segment, batch);
    tow_steps_schedule(tow_region_peer_of(one->access->remote->peer)->regions, &one->step);
}

/* Returns whether the segment has left its window. */
static bool take_step(segment *one, bool halt)
{
    tow_access *access = one->access;
    tow_remote *remote = one->member.remote;
    tow_batch_result step = tow_remote_step(remote, &one->batch, halt || remote->revoked);
    tow_list_remove(&one->step.link);
    if (step == TOW_BATCH_AGAIN)
        resume(&one->batch);
    if (step == TOW_BATCH_AGAIN || step == TOW_BATCH_WAIT)
        return false;
    tow_list_remove(&one->link);
    access->segments->running_count--;
    access->window_segments--;
    if (step == TOW_BATCH_REFUSED)
        give_back(one);
    if (step == TOW_BATCH_REVOKED)
        access->segments->closed = remote;
    tow_access_leave_window(access, remote, &one->batch,
                            step == TOW_BATCH_HALTED && !halt ? TOW_BATCH_REVOKED : step);
    return true;
}

/* A region that has closed while its segment waited may have no window any more. */
static void start_next(tow_access *access)
{
    tow_segments *segments = access->segments;
    while (segments->running_count < RUNNING_MAX && !tow_list_empty(&segments->waiting)) {
        segment *one = TOW_CONTAINER_OF(segments->waiting.next, segment, link);
        tow_remote *remote = one->member.remote;
        if (remote->revoked) {
            access->failure = TOW_NOT_FOUND;
            return;
        }
        tow_list_move(&segments->running, &one->link);
        segments->running_count++;
        one->batch.window = remote->window;
        remote->users++;
        resume(&one->batch);
    }
}

static void run_step(tow_task *step)
{
    segment *one = TOW_CONTAINER_OF(step, segment, step);
    tow_access *access = one->access;
    if (take_step(one, tow_access_must_halt(access)) && !tow_access_must_halt(access))
        start_next(access);
    tow_access_move_on(access);
}

void tow_segments_launch(tow_access *access)
{
    tow_segments *segments = access->segments;
    for (segment *one = segments->each; one < segments->each + segments->count; one++) {
        one->access = access;
        one->batch.resume = resume;
        one->step.run = run_step;
        tow_list_init(&one->step.link);
        if (tow_remote_window_suits(one->member.remote, &one->batch)) {
            tow_list_append(&segments->waiting, &one->link);
            access->window_segments++;
        } else {
            give_back(one);
        }
    }
    start_next(access);
    if (access->batch.size <= TOW_ACCESS_AT_ONCE)
        TOW_LIST_EACH (entry, &segments->running)
            take_step(TOW_CONTAINER_OF(entry, segment, link), false);
    start_next(access);
}

void tow_segments_halt(tow_access *access)
{
    while (tow_list_pop(&access->segments->waiting)) {
        access->window_segments--;
        access->cut_short = true;
    }
    TOW_LIST_EACH (entry, &access->segments->running)
        take_step(TOW_CONTAINER_OF(entry, segment, link), true);
}
