/* Copying published transfers out of the sender's memory.
 *
 * The transfers in `reading` take turns, a share at a time. One of them owns the slot, through
 * which the sender can write shares too (copy.c). The others are read by this side alone.
 *
 * An owner that is stopped, or can no longer be read, revokes the slot. It then holds a request,
 * and so its buffer, until no write can reach it. */
#include "link/shm/state.h"

#include <errno.h>

/* Below this, a second system call in the sender costs more than it saves. */
enum { SHARED_MIN = 32 << 10 };

void tow_shm_reader_on_start(tow_shm_link *local, const tow_frame *frame, const void *pieces,
                             size_t size)
{
    tow_transfer *transfer = tow_link_destination(&local->link, frame->id, 0, 0);
    if (!transfer)
        return;
    bool fresh = !transfer->done && !transfer->remote.size && local->local_peer.readable;
    tow_status status =
        fresh ? tow_span_from_wire(&transfer->remote, pieces, size, transfer->size) : TOW_INVALID;
    if (status != TOW_OK) {
        tow_link_break(&local->link, status == TOW_INVALID ? "it described its buffer wrongly"
                                                           : TOW_OUT_OF_MEMORY_TEXT);
        return;
    }
    transfer->serial = tow_copy_next_serial(frame->arg - 1);
    tow_list_append(&local->reading, &transfer->link);
}

/* The owner holds one request for as long as it has the slot. */
static void leave_slot(tow_shm_link *local)
{
    local->slot_owner->requests--;
    local->slot_owner = NULL;
    local->slot_revoked = false;
}

void tow_shm_reader_revoke_slot(tow_shm_link *local)
{
    local->slot_revoked = true;
    tow_copy_revoke(&local->ours->slot);
    if (tow_copy_quiet(&local->ours->slot, &local->local_peer))
        leave_slot(local);
    else
        tow_shm_recheck_later(local);
}

/* A sender that has stopped in mid-write tells nobody, so this looks every millisecond. */
static void recheck_revoked_slot(tow_shm_link *local)
{
    tow_transfer *transfer = local->slot_owner;
    if (!tow_copy_quiet(&local->ours->slot, &local->local_peer)) {
        tow_shm_recheck_later(local);
        return;
    }
    leave_slot(local);
    if (transfer->stopped || transfer->fault)
        tow_link_arrived(&local->link, transfer, 0);
}

static unsigned ask_for_frames(tow_shm_link *local, tow_transfer *transfer)
{
    tow_frame frame = {.kind = TOW_FRAME_DENIED, .id = transfer->id};
    if (local->refused || !tow_shm_put(local, &frame, &(tow_span){0}, 0, 0))
        return TOW_IDLE;
    transfer->done = 0;
    tow_list_remove(&transfer->link);
    return TOW_WORKED;
}

static void run_read(tow_io *io)
{
    tow_shm_copy *read = (tow_shm_copy *)io;
    read->result = read->in_slot ? tow_copy_read(&read->copy, true, &read->copied)
                                 : tow_copy_read_alone(&read->copy, read->offset, &read->copied);
    read->error = errno;
    atomic_thread_fence(memory_order_seq_cst);
}

/* Returns the bytes by which the transfer has advanced. In the slot, that is all or nothing. */
static uint64_t judge_read(tow_shm_link *local, const tow_shm_copy *read)
{
    tow_transfer *transfer = read->transfer;
    bool failed = read->result == TOW_COPY_FAILED;
    /* The frames that it sent before it left are still to be read; end-of-file ends the link. */
    if (local->theirs->closed || (failed && read->error == ESRCH)) {
        local->hung_up = local->source_gone = true;
        return 0;
    }
    if (failed && (read->error == EPERM || read->error == ENOSYS))
        local->denied = true;
    else if (failed)
        transfer->fault = read->error;
    if (read->result != TOW_COPY_WHOLE && !transfer->fault)
        return read->in_slot ? 0 : read->copied;
    tow_list_remove(&transfer->link);
    if (transfer == local->slot_owner && failed)
        tow_shm_reader_revoke_slot(local);
    else if (transfer == local->slot_owner)
        leave_slot(local);
    return transfer->size - transfer->done;
}

static void on_read(tow_io *io)
{
    tow_shm_link *local = TOW_CONTAINER_OF(io, tow_shm_link, read.io);
    tow_transfer *transfer = local->read.transfer;
    local->link.single_copy_bytes += local->read.copied;
    local->link.heard = true;
    tow_poller_disarm(local->link.engine, &local->poller);
    transfer->requests--;
    if (!local->link.closing)
        tow_link_arrived(&local->link, transfer,
                         transfer->stopped ? 0 : judge_read(local, &local->read));
}

static void start_read(tow_shm_link *local, tow_transfer *transfer)
{
    tow_shm_copy *read = &local->read;
    size_t left = transfer->size - transfer->done;
    *read = (tow_shm_copy){.io = {.run = run_read, .done = on_read},
                           .transfer = transfer,
                           .copy = {&local->local_peer, &local->ours->slot, transfer->serial,
                                    &transfer->span, &transfer->remote, transfer->size},
                           .offset = transfer->done};
    if (!local->slot_owner && left > SHARED_MIN && local->local_peer.watchable &&
        !tow_copy_has_writer(&local->ours->slot)) {
        local->slot_owner = transfer;
        transfer->requests++;
        tow_copy_open(&read->copy, transfer->done);
        tow_shm_notify(local, TOW_DOORBELL_SHARE);
    }
    read->in_slot = transfer == local->slot_owner;
    transfer->requests++;
    tow_io_start(local->link.engine, &read->io, left);
}

/* The slot's owner is passed over while it can only wait for the sender's last share. */
static tow_transfer *next_to_read(const tow_shm_link *local)
{
    if (local->read.io.busy || local->source_gone || (local->denied && local->refused))
        return NULL;
    TOW_LIST_EACH (entry, &local->reading) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer != local->slot_owner ||
            !(local->slot_revoked || tow_copy_waits_for_writer(&local->ours->slot)))
            return transfer;
    }
    return NULL;
}

unsigned tow_shm_reader_poll(tow_shm_link *local)
{
    if (local->slot_revoked && !local->recheck.due)
        recheck_revoked_slot(local);
    tow_transfer *transfer = next_to_read(local);
    if (!transfer || !tow_link_usable(&local->link))
        return TOW_IDLE;
    if (local->denied && transfer == local->slot_owner) {
        tow_shm_reader_revoke_slot(local);
        return TOW_WORKED;
    }
    if (local->denied)
        return ask_for_frames(local, transfer);
    tow_list_move(&local->reading, &transfer->link);
    start_read(local, transfer);
    return TOW_WORKED | TOW_COPIED;
}

bool tow_shm_reader_has_work(const tow_shm_link *local)
{
    return next_to_read(local) || (local->slot_revoked && !local->recheck.due);
}
