/* The asking side of an access that its owner serves: cutting it into legs, and their answers. */
#include "region/state.h"

/* Enough to keep a link busy, and little enough that a large message does not wait long behind. */
enum { BYTES_IN_FLIGHT = 4 * TOW_LEG_BYTES };

typedef struct leg {
    tow_haul haul;
    tow_list link;
    tow_access *access; /* NULL once given up. */
    enum { SMALL, ASKED, MOVED, ANSWERED } stage;
} leg;

/* Takes the next blocks of the batch, into the leg's span and into `rows`. Returns their number, or
 * 0 if memory ran out. */
static size_t cut(leg *one, tow_batch *batch, tow_row *rows)
{
    tow_span *view = &one->haul.transfer.span;
    size_t count = 0, capacity = 0;
    while (batch->at < batch->count && count < TOW_LEG_ROWS && view->size < TOW_LEG_BYTES) {
        const tow_block *block = &batch->blocks[batch->at];
        uint64_t length = TOW_MIN(block->length, TOW_LEG_BYTES - view->size);
        if (!tow_span_append(view, &capacity, &batch->local, block->local_offset, length))
            return 0;
        if (count && rows[count - 1].offset + rows[count - 1].length == block->remote_offset)
            rows[count - 1].length += length;
        else
            rows[count++] = (tow_row){block->remote_offset, length};
        tow_batch_advance(batch, length);
    }
    one->haul.transfer.size = view->size;
    return count;
}

static void ask_atomic(tow_side *side, leg *one, tow_batch *batch)
{
    tow_frame frame = {TOW_FRAME_ATOMIC, batch->verb, one->haul.id, one->access->remote->id,
                       batch->blocks->remote_offset};
    batch->at = batch->count;
    tow_peer_signal(side->peer, &frame, batch->operands, sizeof batch->operands);
}

static bool ask(tow_side *side, leg *one, tow_batch *batch)
{
    tow_row rows[TOW_PAYLOAD_MAX / sizeof(tow_row)];
    tow_transfer *transfer = &one->haul.transfer;
    size_t count = cut(one, batch, rows), more = 0;
    if (!count)
        return false;
    bool on_gpu = one->access->remote->on_gpu || tow_span_on_gpu(&transfer->span);
    uint32_t channel = (uint32_t)count + (on_gpu ? TOW_LEG_ON_GPU : 0);
    one->stage = tow_leg_is_small(batch->verb, channel, transfer->size) ? SMALL : ASKED;
    if (one->stage == SMALL && batch->verb == TOW_WRITE) {
        more = transfer->size;
        tow_span_read(&transfer->span, 0, rows + count, more);
    } else if (one->stage == ASKED && batch->verb == TOW_READ) {
        tow_ticket ticket;
        tow_transfer_expect(side->peer, transfer, &ticket);
        one->haul.moving = true;
        more = ticket.count * sizeof *ticket.pieces;
        memcpy(rows + count, ticket.pieces, more);
    }
    tow_frame frame = {batch->verb == TOW_READ ? TOW_FRAME_READ : TOW_FRAME_WRITE, channel,
                       one->haul.id, one->access->remote->id, transfer->size};
    tow_peer_signal(side->peer, &frame, rows, count * sizeof *rows + more);
    return true;
}

static bool send_leg(tow_side *side, tow_access *access)
{
    tow_batch *batch = &access->batch;
    leg *one = malloc(sizeof *one);
    if (!one)
        return false;
    *one = (leg){.access = access};
    tow_haul_init(&one->haul, ++side->last_id, batch->verb, false);
    if (batch->verb > TOW_WRITE) {
        ask_atomic(side, one, batch);
    } else if (!ask(side, one, batch)) {
        tow_haul_free(&one->haul);
        return false;
    }
    tow_list_append(&side->legs, &one->link);
    side->leg_count++;
    side->leg_bytes += one->haul.transfer.size;
    access->legs++;
    return true;
}

/* Accesses take turns, so that a small one does not wait for the whole of a large one.
 * While a frame waits for room, no more are added, so that other layers get their turn. */
void tow_legs_send(tow_side *side)
{
    while (!tow_list_empty(&side->queue) && !side->peer->backlog_count &&
           side->leg_count < TOW_LEGS_MAX && side->leg_bytes < BYTES_IN_FLIGHT) {
        tow_access *access = TOW_OWNER(side->queue.next, tow_access, turn);
        if (!send_leg(side, access)) {
            access->failure = TOW_NO_MEMORY;
            tow_access_review(access);
        } else if (access->batch.at == access->batch.count) {
            tow_list_remove(&access->turn);
        } else {
            tow_list_move(&side->queue, &access->turn);
        }
    }
}

static void disown(leg *one)
{
    one->access->legs--;
    one->access->cut_short = true;
    one->access = NULL;
}

/* A read changes nothing at its owner, so it need not wait for an answer. */
void tow_legs_give_up(tow_access *access)
{
    tow_peer *peer = access->remote->peer;
    tow_list_remove(&access->turn);
    if (access->batch.verb != TOW_READ || !access->legs || !access->op.stopping)
        return;
    TOW_LIST_EACH (entry, &tow_side_of(peer)->legs) {
        leg *one = TOW_OWNER(entry, leg, link);
        if (one->access == access && tow_haul_divert(&one->haul, peer))
            disown(one);
    }
}

static void drop(tow_side *side, leg *one)
{
    tow_list_remove(&one->link);
    side->leg_count--;
    side->leg_bytes -= one->haul.transfer.size;
    tow_haul_free(&one->haul);
}

void tow_legs_on_gone(tow_side *side)
{
    TOW_LIST_EACH (entry, &side->legs) {
        leg *one = TOW_OWNER(entry, leg, link);
        if (one->access)
            disown(one);
        drop(side, one);
    }
}

static void conclude(tow_side *side, leg *one)
{
    tow_access *access = one->access;
    if (access && one->haul.scratch)
        access->cut_short = true;
    drop(side, one);
    if (access) {
        access->legs--;
        tow_access_review(access);
    }
    tow_access_pump(side);
}

void tow_legs_on_moved(tow_side *side, tow_haul *haul)
{
    leg *one = (leg *)haul;
    if (one->stage == ANSWERED) {
        conclude(side, one);
        return;
    }
    one->stage = MOVED;
    tow_side_say(side, TOW_FRAME_READ_DONE, haul->id, 0);
}

static bool answer_fits(const leg *one, uint64_t status, size_t size)
{
    const tow_haul *haul = &one->haul;
    bool begun = haul->verb == TOW_READ && haul->moving && haul->transfer.started;
    if (status != TOW_OK)
        return !begun && (status == TOW_NOT_FOUND || status == TOW_ACCESS_DENIED ||
                          status == TOW_OUT_OF_BOUNDS || status == TOW_NO_MEMORY);
    if (haul->verb == TOW_READ)
        return one->stage == SMALL ? size == haul->transfer.size : one->stage == MOVED;
    return one->stage == SMALL || haul->moving;
}

static void on_answer(tow_side *side, leg *one, const tow_frame *frame, const void *payload)
{
    tow_access *access = one->access;
    tow_transfer *transfer = &one->haul.transfer;
    if (access && frame->tag != TOW_OK && !access->failure)
        access->failure = (tow_status)frame->tag;
    if (access && frame->tag == TOW_OK && one->stage == SMALL && one->haul.verb == TOW_READ)
        tow_span_write(&transfer->span, 0, payload, transfer->size);
    if (access && one->haul.verb > TOW_WRITE)
        access->batch.operands[0] = frame->size;
    one->stage = ANSWERED;
    if (!one->haul.moving || tow_transfer_drop(side->peer, transfer))
        conclude(side, one);
}

static leg *find_leg(const tow_side *side, uint64_t id)
{
    TOW_LIST_EACH (entry, &side->legs) {
        leg *one = TOW_OWNER(entry, leg, link);
        if (one->haul.id == id && one->stage != ANSWERED)
            return one;
    }
    return NULL;
}

void tow_legs_on_frame(tow_side *side, const tow_frame *frame, const void *payload, size_t size)
{
    leg *one = find_leg(side, frame->id);
    if (one && frame->kind == TOW_FRAME_ANSWER && answer_fits(one, frame->tag, size)) {
        on_answer(side, one, frame, payload);
    } else if (one && frame->kind == TOW_FRAME_GO && one->haul.verb == TOW_WRITE &&
               one->stage == ASKED && !one->haul.moving) {
        one->haul.moving = true;
        tow_transfer_deliver(side->peer, &one->haul.transfer, payload, size);
    } else {
        tow_peer_lose(side->peer, "it answered an access out of turn");
    }
}
