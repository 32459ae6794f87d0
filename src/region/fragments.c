/* The asking side of an access that its owner serves: cutting it into legs, and their answers. */
#include "region/state.h"

/* Enough to keep a link busy, and little enough that a large message does not wait long behind. */
enum { BYTES_IN_FLIGHT = 4 * TOW_FRAGMENT_BYTES };

typedef struct fragment {
    tow_region_bulk bulk;
    tow_list link;
    tow_access *access; /* NULL once given up. */
    enum { SMALL, ASKED, MOVED, ANSWERED } state;
} fragment;

/* Takes the next blocks of the batch, into the leg's span and into `rows`. Returns their number, or
 * 0 if memory ran out. */
static size_t cut(fragment *one, tow_batch *batch, tow_row *rows)
{
    tow_span *view = &one->bulk.transfer.span;
    size_t count = 0, capacity = 0;
    while (batch->at < batch->count && count < TOW_FRAGMENT_ROWS &&
           view->size < TOW_FRAGMENT_BYTES) {
        const tow_block *block = &batch->blocks[batch->at];
        uint64_t length = TOW_MIN(block->length, TOW_FRAGMENT_BYTES - view->size);
        if (!tow_span_append(view, &capacity, &batch->local, block->local_offset, length))
            return 0;
        if (count && rows[count - 1].offset + rows[count - 1].length == block->remote_offset)
            rows[count - 1].length += length;
        else
            rows[count++] = (tow_row){block->remote_offset, length};
        tow_batch_advance(batch, length);
    }
    one->bulk.transfer.size = view->size;
    return count;
}

static void ask_atomic(tow_region_peer *region_peer, fragment *one, tow_batch *batch)
{
    tow_frame frame = {TOW_FRAME_ATOMIC, batch->opcode, one->bulk.id, one->access->remote->id,
                       batch->blocks->remote_offset};
    batch->at = batch->count;
    tow_peer_signal(region_peer->peer, &frame, batch->operands, sizeof batch->operands);
}

static bool ask(tow_region_peer *region_peer, fragment *one, tow_batch *batch)
{
    tow_row rows[TOW_PAYLOAD_MAX / sizeof(tow_row)];
    tow_transfer *transfer = &one->bulk.transfer;
    size_t count = cut(one, batch, rows), more = 0;
    if (!count)
        return false;
    bool on_gpu = one->access->remote->on_gpu || tow_span_on_gpu(&transfer->span);
    uint32_t arg = (uint32_t)count + (on_gpu ? TOW_FRAGMENT_ON_GPU : 0);
    one->state = tow_fragment_is_small(batch->opcode, arg, transfer->size) ? SMALL : ASKED;
    if (one->state == SMALL && batch->opcode == TOW_WRITE) {
        more = transfer->size;
        tow_span_read(&transfer->span, 0, rows + count, more);
    } else if (one->state == ASKED && batch->opcode == TOW_READ) {
        tow_buffer_descriptor descriptor;
        tow_transfer_expect(region_peer->peer, transfer, &descriptor);
        one->bulk.moving = true;
        more = descriptor.count * sizeof *descriptor.pieces;
        memcpy(rows + count, descriptor.pieces, more);
    }
    tow_frame frame = {batch->opcode == TOW_READ ? TOW_FRAME_READ : TOW_FRAME_WRITE, arg,
                       one->bulk.id, one->access->remote->id, transfer->size};
    tow_peer_signal(region_peer->peer, &frame, rows, count * sizeof *rows + more);
    return true;
}

static bool send_fragment(tow_region_peer *region_peer, tow_access *access)
{
    tow_batch *batch = &access->batch;
    fragment *one = malloc(sizeof *one);
    if (!one)
        return false;
    *one = (fragment){.access = access};
    tow_region_bulk_init(&one->bulk, ++region_peer->last_id, batch->opcode, false);
    if (batch->opcode > TOW_WRITE) {
        ask_atomic(region_peer, one, batch);
    } else if (!ask(region_peer, one, batch)) {
        tow_region_bulk_free(&one->bulk);
        return false;
    }
    tow_list_append(&region_peer->fragments, &one->link);
    region_peer->fragment_count++;
    region_peer->fragment_bytes += one->bulk.transfer.size;
    access->fragments++;
    return true;
}

/* Accesses take turns, so that a small one does not wait for the whole of a large one.
 * While a frame waits for room, no more are added, so that other layers get their turn. */
void tow_fragments_send(tow_region_peer *region_peer)
{
    while (!tow_list_empty(&region_peer->queue) && !region_peer->peer->backlog_count &&
           region_peer->fragment_count < TOW_FRAGMENTS_MAX &&
           region_peer->fragment_bytes < BYTES_IN_FLIGHT) {
        tow_access *access = TOW_CONTAINER_OF(region_peer->queue.next, tow_access, queue_link);
        if (!send_fragment(region_peer, access)) {
            access->failure = TOW_NO_MEMORY;
            tow_access_progress(access);
        } else if (access->batch.at == access->batch.count) {
            tow_list_remove(&access->queue_link);
        } else {
            tow_list_move(&region_peer->queue, &access->queue_link);
        }
    }
}

static void disown(fragment *one)
{
    one->access->fragments--;
    one->access->cut_short = true;
    one->access = NULL;
}

/* A read changes nothing at its owner, so it need not wait for an answer. */
void tow_fragments_give_up(tow_access *access)
{
    tow_peer *peer = access->remote->peer;
    tow_list_remove(&access->queue_link);
    if (access->batch.opcode != TOW_READ || !access->fragments || !access->op.stopping)
        return;
    TOW_LIST_EACH (entry, &tow_region_peer_of(peer)->fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->access == access && tow_region_bulk_divert(&one->bulk, peer))
            disown(one);
    }
}

static void drop(tow_region_peer *region_peer, fragment *one)
{
    tow_list_remove(&one->link);
    region_peer->fragment_count--;
    region_peer->fragment_bytes -= one->bulk.transfer.size;
    tow_region_bulk_free(&one->bulk);
}

void tow_fragments_on_gone(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->access)
            disown(one);
        drop(region_peer, one);
    }
}

static void complete(tow_region_peer *region_peer, fragment *one)
{
    tow_access *access = one->access;
    if (access && one->bulk.scratch)
        access->cut_short = true;
    drop(region_peer, one);
    if (access) {
        access->fragments--;
        tow_access_progress(access);
    }
    tow_access_pump(region_peer);
}

void tow_fragments_on_moved(tow_region_peer *region_peer, tow_region_bulk *bulk)
{
    fragment *one = (fragment *)bulk;
    if (one->state == ANSWERED) {
        complete(region_peer, one);
        return;
    }
    one->state = MOVED;
    tow_region_peer_say(region_peer, TOW_FRAME_READ_DONE, bulk->id, 0);
}

static bool answer_fits(const fragment *one, uint64_t status, size_t size)
{
    const tow_region_bulk *bulk = &one->bulk;
    bool begun = bulk->opcode == TOW_READ && bulk->moving && bulk->transfer.started;
    if (status != TOW_OK)
        return !begun && (status == TOW_NOT_FOUND || status == TOW_ACCESS_DENIED ||
                          status == TOW_OUT_OF_BOUNDS || status == TOW_NO_MEMORY);
    if (bulk->opcode == TOW_READ)
        return one->state == SMALL ? size == bulk->transfer.size : one->state == MOVED;
    return one->state == SMALL || bulk->moving;
}

static void on_answer(tow_region_peer *region_peer, fragment *one, const tow_frame *frame,
                      const void *payload)
{
    tow_access *access = one->access;
    tow_transfer *transfer = &one->bulk.transfer;
    if (access && frame->tag != TOW_OK && !access->failure)
        access->failure = (tow_status)frame->tag;
    if (access && frame->tag == TOW_OK && one->state == SMALL && one->bulk.opcode == TOW_READ)
        tow_span_write(&transfer->span, 0, payload, transfer->size);
    if (access && one->bulk.opcode > TOW_WRITE)
        access->batch.operands[0] = frame->size;
    one->state = ANSWERED;
    if (!one->bulk.moving || tow_transfer_drop(region_peer->peer, transfer))
        complete(region_peer, one);
}

static fragment *find_fragment(const tow_region_peer *region_peer, uint64_t id)
{
    TOW_LIST_EACH (entry, &region_peer->fragments) {
        fragment *one = TOW_CONTAINER_OF(entry, fragment, link);
        if (one->bulk.id == id && one->state != ANSWERED)
            return one;
    }
    return NULL;
}

void tow_fragments_on_frame(tow_region_peer *region_peer, const tow_frame *frame,
                            const void *payload, size_t size)
{
    fragment *one = find_fragment(region_peer, frame->id);
    if (one && frame->kind == TOW_FRAME_ANSWER && answer_fits(one, frame->tag, size)) {
        on_answer(region_peer, one, frame, payload);
    } else if (one && frame->kind == TOW_FRAME_GO && one->bulk.opcode == TOW_WRITE &&
               one->state == ASKED && !one->bulk.moving) {
        one->bulk.moving = true;
        tow_transfer_deliver(region_peer->peer, &one->bulk.transfer, payload, size);
    } else {
        tow_peer_lose(region_peer->peer, "it answered an access out of turn");
    }
}
