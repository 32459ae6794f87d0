/* The asking side of an access that its owner serves: cutting it into fragments, and their answers.
 */
#include "region/fragments.h"
#include "region/access.h"
#include "region/concat.h"

/* Enough to keep a link busy, and little enough that a large message does not wait long behind. */
enum { BYTES_IN_FLIGHT = 4 * TOW_FRAGMENT_BYTES };

typedef struct fragment {
    tow_bulk bulk; /* Its span is the fragment's part of the local buffer. */
    tow_list link;
    tow_region_peer *region_peer;
    tow_access *access; /* NULL once given up. */
    uint64_t id;
    tow_access_opcode opcode;
    bool large, moving; /* It has a bulk; that has not ended. */
    bool moved, answered;
} fragment;

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result);

static bool same_device(const tow_remote *a, const tow_remote *b)
{
    return a->on_gpu == b->on_gpu && a->device == b->device;
}

/* Takes the next blocks of the batch, which begin in `region`, into the fragment's span and into
 * `rows`. Returns the number of rows, or 0 if memory ran out. */
static size_t cut(fragment *one, tow_batch *batch, const tow_remote *region, tow_row *rows)
{
    tow_span *view = &one->bulk.span;
    size_t count = 0, capacity = 0;
    while (batch->at < batch->count && count < TOW_FRAGMENT_ROWS &&
           view->size < TOW_FRAGMENT_BYTES) {
        const tow_block *block = &batch->blocks[batch->at];
        uint64_t offset = block->remote_offset;
        const tow_remote *next = tow_remote_locate(one->access->remote, &offset);
        if (next != region && (count + 2 > TOW_FRAGMENT_ROWS || !same_device(next, region)))
            break;
        if (next != region)
            rows[count++] = (tow_row){next->id, 0};
        region = next;
        uint64_t length = TOW_MIN(block->length, TOW_FRAGMENT_BYTES - view->size);
        if (!tow_span_append(view, &capacity, &batch->local, block->local_offset, length))
            return 0;
        if (count && rows[count - 1].length &&
            rows[count - 1].offset + rows[count - 1].length == offset)
            rows[count - 1].length += length;
        else
            rows[count++] = (tow_row){offset, length};
        tow_batch_advance(batch, length);
    }
    one->bulk.size = view->size;
    return count;
}

static void ask_atomic(tow_region_peer *region_peer, fragment *one, tow_batch *batch)
{
    tow_frame frame = {.atomic = {TOW_FRAME_ATOMIC, .opcode = batch->opcode, .fragment = one->id,
                                  .region = one->access->remote->id,
                                  .offset = batch->blocks->remote_offset}};
    batch->at = batch->count;
    tow_peer_signal(region_peer->peer, &frame, batch->operands, sizeof batch->operands);
}

static bool ask(tow_region_peer *region_peer, fragment *one, tow_batch *batch)
{
    static const tow_bulk_kind kind = {.ended = on_bulk_ended};
    tow_row rows[TOW_PAYLOAD_MAX / sizeof(tow_row)];
    tow_peer *peer = region_peer->peer;
    tow_bulk *bulk = &one->bulk;
    const tow_remote *region =
        tow_remote_locate(one->access->remote, &(uint64_t){batch->blocks[batch->at].remote_offset});
    size_t count = cut(one, batch, region, rows), bytes = 0;
    if (!count)
        return false;
    bool on_gpu = region->on_gpu || tow_span_on_gpu(&bulk->span);
    uint32_t arg = (uint32_t)count + (on_gpu ? TOW_FRAGMENT_ON_GPU : 0);
    bool reads = batch->opcode == TOW_READ;
    one->large = one->moving = !tow_fragment_is_small(batch->opcode, arg, bulk->size);
    if (!one->large && !reads) {
        bytes = bulk->size;
        tow_span_read(&bulk->span, 0, rows + count, bytes);
    }
    tow_frame frame = {.access = {reads ? TOW_FRAME_READ : TOW_FRAME_WRITE, .rows = arg,
                                  .fragment = one->id, .region = region->id, .size = bulk->size}};
    tow_peer_signal(peer, &frame, rows, count * sizeof *rows + bytes);
    if (one->large)
        (reads ? tow_bulk_pull
               : tow_bulk_offer)(peer, bulk, tow_fragment_bulk_id(one->id, batch->opcode), &kind);
    return true;
}

static void free_fragment(fragment *one)
{
    tow_span_free(&one->bulk.span);
    free(one);
}

static bool send_fragment(tow_region_peer *region_peer, tow_access *access)
{
    tow_batch *batch = &access->batch;
    fragment *one = malloc(sizeof *one);
    if (!one)
        return false;
    *one = (fragment){.region_peer = region_peer,
                      .access = access,
                      .id = ++region_peer->initiator.last_id,
                      .opcode = batch->opcode};
    if (batch->opcode > TOW_WRITE) {
        ask_atomic(region_peer, one, batch);
    } else if (!ask(region_peer, one, batch)) {
        free_fragment(one);
        return false;
    }
    tow_list_append(&region_peer->initiator.fragments, &one->link);
    region_peer->initiator.fragment_count++;
    region_peer->initiator.fragment_bytes += one->bulk.size;
    access->fragments++;
    return true;
}

/* Accesses take turns, so that a small one does not wait for the whole of a large one.
 * While a frame waits for room, no more are added, so that other layers get their turn. */
void tow_fragments_send(tow_region_peer *region_peer)
{
    while (!tow_list_empty(&region_peer->initiator.queue) &&
           !tow_backlog_pending(&region_peer->peer->backlog) &&
           region_peer->initiator.fragment_count < TOW_FRAGMENTS_MAX &&
           region_peer->initiator.fragment_bytes < BYTES_IN_FLIGHT) {
        tow_access *access =
            TOW_CONTAINER_OF(region_peer->initiator.queue.next, tow_access, queue_link);
        if (!send_fragment(region_peer, access)) {
            access->failure = TOW_NO_MEMORY;
            tow_access_progress(access);
        } else if (access->batch.at == access->batch.count) {
            tow_list_remove(&access->queue_link);
        } else {
            tow_list_move(&region_peer->initiator.queue, &access->queue_link);
        }
    }
}

static void disown(fragment *one)
{
    one->access->fragments--;
    one->access->cut_short = true;
    one->access = NULL;
}

static void abort_bulk(fragment *one)
{
    if (one->moving && tow_bulk_abort(&one->bulk))
        one->moving = false;
}

/* Sends no further fragment. If the op is being stopped, the fragments in flight are abandoned too.
 * A read changes nothing at its owner, so it need not wait for their answers. A write must. */
void tow_fragments_give_up(tow_access *access)
{
    tow_region_peer *region_peer = tow_region_peer_of(access->remote->peer);
    tow_list_remove(&access->queue_link);
    if (!access->fragments || !access->op.stopping)
        return;
    TOW_LIST_EACH (entry, &region_peer->initiator.fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->access != access)
            continue;
        if (one->opcode == TOW_READ)
            abort_bulk(one);
        else if (one->moving)
            tow_bulk_cancel(&one->bulk);
        if (one->opcode == TOW_READ && !one->moving)
            disown(one);
    }
}

static void drop(tow_region_peer *region_peer, fragment *one)
{
    TOW_ASSERT(!one->moving);
    tow_list_remove(&one->link);
    region_peer->initiator.fragment_count--;
    region_peer->initiator.fragment_bytes -= one->bulk.size;
    free_fragment(one);
}

void tow_fragments_on_gone(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->initiator.fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->access)
            disown(one);
        drop(region_peer, one);
    }
}

/* Runs when the fragment's bulk has ended or its ANSWER has come, and drops it once both have
 * happened. A cancelled read does not wait for the ANSWER: see tow_fragments_give_up(). */
static void progress(fragment *one)
{
    tow_region_peer *region_peer = one->region_peer;
    tow_access *access = one->access;
    if (one->answered && !one->moving) {
        if (access) {
            access->cut_short |= one->large && !one->moved;
            access->fragments--;
        }
        drop(region_peer, one);
    }
    if (access)
        tow_access_progress(access);
    tow_access_pump(region_peer);
}

static void on_bulk_ended(tow_bulk *bulk, tow_bulk_result result)
{
    fragment *one = (fragment *)bulk;
    one->moving = false;
    one->moved = result == TOW_BULK_DONE;
    progress(one);
}

/* The owner answers after its side of the bulk has ended, unless it has refused to begin. */
static bool answer_fits(const fragment *one, uint64_t status, size_t size)
{
    if (status == TOW_CANCELLED)
        return !one->access || one->access->op.stopping;
    if (status != TOW_OK)
        return status == TOW_NOT_FOUND || status == TOW_ACCESS_DENIED ||
               status == TOW_OUT_OF_BOUNDS || status == TOW_NO_MEMORY;
    if (!one->large)
        return one->opcode != TOW_READ || size == one->bulk.size;
    return one->moving ? tow_bulk_ending(&one->bulk) : one->moved || !one->access;
}

static void on_answer(fragment *one, const tow_frame *frame, const void *payload)
{
    tow_access *access = one->access;
    tow_status status = (tow_status)frame->answer.status;
    if (access && status == TOW_CANCELLED)
        access->cut_short = true;
    else if (access && !access->failure)
        access->failure = status;
    if (access && status == TOW_OK && !one->large && one->opcode == TOW_READ)
        tow_span_write(&one->bulk.span, 0, payload, one->bulk.size);
    if (access && one->opcode > TOW_WRITE)
        access->batch.operands[0] = frame->answer.old_value;
    one->answered = true;
    abort_bulk(one);
    progress(one);
}

static fragment *find_fragment(const tow_region_peer *region_peer, uint64_t id)
{
    TOW_LIST_EACH (entry, &region_peer->initiator.fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->id == id && !one->answered)
            return one;
    }
    return NULL;
}

void tow_fragments_on_frame(tow_region_peer *region_peer, const tow_frame *frame,
                            const void *payload, size_t size)
{
    fragment *one = find_fragment(region_peer, frame->answer.fragment);
    if (one && answer_fits(one, frame->answer.status, size))
        on_answer(one, frame, payload);
    else
        tow_peer_lose(region_peer->peer, "it answered an access out of turn");
}
