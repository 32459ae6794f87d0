/* Bulk transfers on a local link.
 *
 * If the receiver can read the sender's memory, the sender lends its buffer with a START frame, and
 * the two copy it between them, one transfer at a time. Otherwise the bytes go through the ring. */
#include "link/shm/state.h"

#include <errno.h>

enum { CHUNK = TOW_PAYLOAD_MAX, CHUNKS_PER_POLL = 8 };

static tow_transfer *first_of(const tow_list *list)
{
    return tow_list_empty(list) ? NULL : TOW_CONTAINER_OF(list->next, tow_transfer, link);
}

void tow_shm_bulk_expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    tow_shm_link *local = (tow_shm_link *)link;
    tow_link_enlist(&link->inbound, transfer);
    descriptor->count = 0;
    if (local->local_peer.readable && !local->denied)
        tow_buffer_descriptor_fill(descriptor, &transfer->span, transfer->size);
    /* A buffer at no address says: lend me yours, but do not write to mine. */
    if (descriptor->count && !local->local_peer.watchable) {
        descriptor->count = 1;
        descriptor->pieces[0] = (struct iovec){NULL, transfer->size};
    }
}

static bool publish(tow_shm_link *local, tow_transfer *transfer)
{
    tow_buffer_descriptor source;
    tow_buffer_descriptor_fill(&source, &transfer->span, transfer->size);
    if (!source.count) {
        tow_span_free(&transfer->remote);
        return true;
    }
    tow_frame frame = {.kind = TOW_FRAME_START, .id = transfer->id};
    tow_span pieces = tow_span_of(source.pieces, source.count * sizeof *source.pieces);
    if (!tow_shm_put(local, &frame, &pieces, 0, pieces.size))
        return false;
    transfer->serial = local->published_serial = tow_copy_next_serial(local->published_serial);
    transfer->started = true;
    tow_list_move(&local->published, &transfer->link);
    return true;
}

static bool stream(tow_shm_link *local, tow_transfer *transfer)
{
    tow_frame frame = {.kind = TOW_FRAME_DATA, .id = transfer->id, .tag = transfer->done};
    size_t size = TOW_MIN(transfer->size - transfer->done, CHUNK);
    if (!tow_shm_put(local, &frame, &transfer->span, transfer->done, size))
        return false;
    transfer->done += size;
    if (transfer->done == transfer->size)
        tow_list_move(&local->published, &transfer->link);
    return true;
}

/* While frames from above wait for room, bulk data takes turns with them, a frame at a time. So
 * neither can keep the other out of the ring. */
static bool may_push(const tow_shm_link *local)
{
    return !tow_list_empty(&local->link.outbound) && !local->refused &&
           (!local->link.wants_room || local->bulk_turn);
}

static unsigned push(tow_shm_link *local)
{
    unsigned found = TOW_IDLE;
    for (int i = 0; i < CHUNKS_PER_POLL && may_push(local); i++) {
        tow_transfer *transfer = first_of(&local->link.outbound);
        bool publishes = transfer->remote.size && !transfer->divertible;
        if (publishes ? publish(local, transfer) : stream(local, transfer)) {
            local->bulk_turn = false;
            found = TOW_WORKED | TOW_COPIED;
        }
    }
    return found;
}

void tow_shm_bulk_deliver(tow_link *link)
{
    tow_poller_disarm(link->engine, link->poller);
}

bool tow_shm_bulk_drop(tow_link *link, tow_transfer *transfer)
{
    (void)link;
    tow_link_unlist(transfer);
    return true;
}

/* Once reading is denied, the slot stays open for a transfer that has left `reading`. */
bool tow_shm_bulk_divert(tow_link *link, tow_transfer *transfer)
{
    tow_shm_link *local = (tow_shm_link *)link;
    transfer->diverted = true;
    if (!local->slot_open || !(local->denied || transfer == first_of(&local->reading)))
        return true;
    tow_copy_revoke(&local->ours->slot);
    return tow_copy_quiet(&local->ours->slot, &local->local_peer);
}

void tow_shm_bulk_start(tow_shm_link *local, const tow_frame *frame, const void *pieces,
                        size_t size)
{
    tow_transfer *transfer = tow_link_destination(&local->link, frame->id, 0, 0);
    if (!transfer)
        return;
    tow_status status = local->local_peer.readable && !transfer->done
                            ? tow_span_from_wire(&transfer->remote, pieces, size, transfer->size)
                            : TOW_INVALID;
    if (status == TOW_OK)
        tow_list_move(&local->reading, &transfer->link);
    else
        tow_link_break(&local->link, status == TOW_INVALID ? "it described its buffer wrongly"
                                                           : "memory ran out on this side");
}

static void start_over(tow_list *list, tow_transfer *transfer)
{
    tow_span_free(&transfer->remote);
    tow_list_move(list, &transfer->link);
}

void tow_shm_bulk_restart(tow_shm_link *local, uint64_t id)
{
    TOW_LIST_EACH (entry, &local->published) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer->id == id && transfer->started) {
            transfer->started = false;
            start_over(&local->link.outbound, transfer);
            return;
        }
    }
    tow_link_break(&local->link, "it asked for data that it was not lent");
}

/* The sender has finished any write of its own by the time that it reads this. */
static unsigned ask_for_frames(tow_shm_link *local, tow_transfer *transfer)
{
    tow_frame frame = {.kind = TOW_FRAME_DENIED, .id = transfer->id};
    if (local->refused || !tow_shm_put(local, &frame, &(tow_span){0}, 0, 0))
        return TOW_IDLE;
    start_over(&local->link.inbound, transfer);
    return TOW_WORKED;
}

static tow_copy copy_of(tow_shm_link *local, tow_half *owner, const tow_transfer *transfer)
{
    return (tow_copy){&local->local_peer, &owner->slot,      transfer->serial,
                      &transfer->span,    &transfer->remote, transfer->size};
}

/* The sender knows where the first buffer was, so the slot must not open for it. */
static unsigned pass_over(tow_shm_link *local, tow_transfer *transfer)
{
    if (local->slot_open && tow_copy_waits_for_writer(&local->ours->slot))
        return TOW_IDLE;
    local->slot_open = false;
    tow_link_arrived(&local->link, transfer, transfer->size);
    return TOW_WORKED;
}

static unsigned pull(tow_shm_link *local, tow_transfer *transfer)
{
    tow_link *link = &local->link;
    if (local->denied)
        return ask_for_frames(local, transfer);
    if (!local->slot_open)
        transfer->serial = local->read_serial = tow_copy_next_serial(local->read_serial);
    if (transfer->diverted)
        return pass_over(local, transfer);
    tow_copy copy = copy_of(local, local->ours, transfer);
    if (!local->slot_open) {
        local->slot_open = true;
        tow_copy_open(&copy);
        tow_shm_notify(local, TOW_DOORBELL_SHARE);
    }
    tow_copy_result result =
        tow_copy_read(&copy, local->local_peer.watchable, &link->single_copy_bytes);
    if (result == TOW_COPY_NOTHING)
        return TOW_IDLE;
    int error = errno;
    atomic_thread_fence(memory_order_seq_cst);
    /* The frames that it sent before it left are still to be read; end-of-file ends the link. */
    if (local->theirs->closed || (result == TOW_COPY_FAILED && error == ESRCH)) {
        local->hung_up = local->source_gone = true;
    } else if (result == TOW_COPY_FAILED && (error == EPERM || error == ENOSYS)) {
        local->denied = true;
    } else if (result == TOW_COPY_FAILED) {
        tow_link_break(link, "a copy from its memory failed (%s): was a buffer freed too soon?",
                       strerror(error));
    } else if (result == TOW_COPY_WHOLE) {
        local->slot_open = false;
        tow_link_arrived(link, transfer, transfer->size);
    }
    return TOW_WORKED | TOW_COPIED;
}

/* A sender that computes keeps its core: only one that waits takes a share. */
bool tow_shm_bulk_would_share(const tow_shm_link *local)
{
    return !tow_list_empty(&local->published) && local->shares_writes &&
           tow_engine_awaited(local->link.engine);
}

static tow_transfer *transfer_to_share(const tow_shm_link *local)
{
    uint32_t serial;
    if (!tow_shm_bulk_would_share(local) || !tow_copy_wanted(&local->theirs->slot, &serial))
        return NULL;
    TOW_LIST_EACH (entry, &local->published) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer->started && transfer->serial == serial)
            return transfer->remote.data || transfer->remote.pieces ? transfer : NULL;
    }
    return NULL;
}

static unsigned share(tow_shm_link *local, tow_transfer *transfer)
{
    tow_copy copy = copy_of(local, local->theirs, transfer);
    tow_copy_result result = tow_copy_write(&copy, &local->link.single_copy_bytes);
    if (result == TOW_COPY_NOTHING) {
        tow_span_free(&transfer->remote);
        return TOW_IDLE;
    }
    local->shares_writes = result != TOW_COPY_FAILED;
    tow_shm_notify(local, TOW_DOORBELL_WORK);
    return TOW_WORKED | TOW_COPIED;
}

TOW_NOINLINE unsigned tow_shm_bulk_poll(tow_shm_link *local)
{
    unsigned found = push(local);
    tow_transfer *transfer = first_of(&local->reading);
    if (transfer && !local->source_gone && !tow_engine_satisfied(local->link.engine))
        found |= pull(local, transfer);
    transfer = found ? NULL : transfer_to_share(local);
    if (transfer)
        found = share(local, transfer);
    return found | TOW_EXPECTING;
}

bool tow_shm_bulk_has_work(const tow_shm_link *local)
{
    bool stuck = local->denied ? local->refused : tow_copy_waits_for_writer(&local->ours->slot);
    return may_push(local) || transfer_to_share(local) ||
           (!tow_list_empty(&local->reading) && !stuck);
}

void tow_shm_bulk_clear(tow_shm_link *local)
{
    for (tow_list *entry; (entry = tow_list_pop(&local->reading));)
        tow_list_append(&local->link.inbound, entry);
    for (tow_list *entry; (entry = tow_list_pop(&local->published));)
        tow_list_append(&local->link.outbound, entry);
    tow_link_unlist_all(&local->link);
}
