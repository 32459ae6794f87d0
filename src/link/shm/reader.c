#include "link/shm/mapping.h"
#include "link/shm/state.h"

#include <errno.h>

/* Below this, a second system call in the sender costs more than it saves. */
enum { SHARED_MIN = 32 << 10 };

typedef struct mapped_source {
    tow_list link;
    uint64_t transfer_id;
    tow_mapping mapping;
    const char *data; /* In the mapping, or NULL if the sender has described it wrongly. */
} mapped_source;

void tow_shm_reader_init(tow_shm_reader *reader)
{
    tow_list_init(&reader->reading);
    tow_list_init(&reader->mapped);
}

/* After a failure the kernel copies, as it does for any other memory. */
static void map_source(tow_shm_link *shm, const tow_transfer *transfer, const tow_backing *backing)
{
    mapped_source *source = malloc(sizeof *source);
    if (!source || !tow_mapping_open(&source->mapping, shm->local_peer.pid, backing)) {
        free(source);
        return;
    }
    source->transfer_id = transfer->id;
    source->data = tow_mapping_at(&source->mapping, backing->offset, transfer->size);
    tow_list_append(&shm->reader.mapped, &source->link);
}

static const char *mapped_data_of(const tow_shm_reader *reader, const tow_transfer *transfer)
{
    TOW_LIST_EACH (entry, &reader->mapped) {
        const mapped_source *source = TOW_CONTAINER_OF(entry, mapped_source, link);
        if (source->transfer_id == transfer->id)
            return source->data;
    }
    return NULL;
}

static void unmap_source(mapped_source *source)
{
    tow_list_remove(&source->link);
    tow_mapping_close(&source->mapping);
    free(source);
}

/* A read that is running may be using one, and this is called again when that has ended. */
void tow_shm_reader_unmap_unused(tow_shm_link *shm)
{
    if (tow_shm_reader_busy(&shm->reader))
        return;
    TOW_LIST_EACH (entry, &shm->reader.mapped) {
        mapped_source *source = TOW_CONTAINER_OF(entry, mapped_source, link);
        if (shm->denied || !tow_index_find(&shm->link.inbound, NULL, source->transfer_id))
            unmap_source(source);
    }
}

void tow_shm_reader_free(tow_shm_reader *reader)
{
    TOW_LIST_EACH (entry, &reader->mapped)
        unmap_source(TOW_CONTAINER_OF(entry, mapped_source, link));
}

void tow_shm_reader_expect(tow_link *link, tow_transfer *transfer,
                           tow_buffer_descriptor *descriptor)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    tow_link_add_inbound(link, transfer);
    descriptor->count = 0;
    if (shm->local_peer.readable && !shm->denied)
        tow_buffer_descriptor_fill(descriptor, &transfer->span, transfer->size);
    /* A buffer at no address asks the sender to publish its own, but not to write to ours. */
    if (descriptor->count && !shm->local_peer.watchable) {
        descriptor->count = 1;
        descriptor->pieces[0] = (struct iovec){NULL, transfer->size};
    }
}

void tow_shm_reader_on_start(tow_shm_link *shm, const tow_frame *frame, const void *pieces,
                             size_t size)
{
    tow_transfer *transfer = tow_link_destination(&shm->link, frame->copy.transfer, 0, 0);
    if (!transfer)
        return;
    tow_backed_piece piece = {0};
    if (frame->copy.backed && size == sizeof piece) {
        memcpy(&piece, pieces, sizeof piece);
        pieces = &piece.place;
        size = sizeof piece.place;
    }
    bool fresh = !transfer->done && !transfer->remote.size && shm->local_peer.readable;
    tow_status status =
        fresh ? tow_span_from_wire(&transfer->remote, pieces, size, transfer->size) : TOW_INVALID;
    if (status != TOW_OK) {
        tow_link_break(&shm->link, status == TOW_INVALID ? "it described its buffer wrongly"
                                                         : TOW_OUT_OF_MEMORY_TEXT);
        return;
    }
    if (piece.backing.inode && !shm->denied)
        map_source(shm, transfer, &piece.backing);
    transfer->serial = tow_copy_next_serial(frame->copy.serial - 1);
    tow_list_append(&shm->reader.reading, &transfer->link);
}

/* The `slot_owner` holds one of its `requests` for as long as it has the slot. */
static void leave_slot(tow_shm_link *shm)
{
    shm->reader.slot_owner->requests--;
    shm->reader.slot_owner = NULL;
    shm->reader.slot_revoked = false;
}

static void revoke_slot(tow_shm_link *shm)
{
    shm->reader.slot_revoked = true;
    tow_copy_revoke(&shm->ours->slot);
    if (tow_copy_quiet(&shm->ours->slot, &shm->local_peer))
        leave_slot(shm);
    else
        tow_shm_recheck_later(shm);
}

void tow_shm_reader_stop(tow_shm_link *shm, const tow_transfer *transfer)
{
    if (transfer == shm->reader.slot_owner)
        revoke_slot(shm);
}

/* A sender that has stopped in mid-write tells nobody, so this looks every millisecond. */
static void recheck_revoked_slot(tow_shm_link *shm)
{
    tow_transfer *transfer = shm->reader.slot_owner;
    if (!tow_copy_quiet(&shm->ours->slot, &shm->local_peer)) {
        tow_shm_recheck_later(shm);
        return;
    }
    leave_slot(shm);
    if (transfer->stopped || transfer->fault)
        tow_link_arrived(&shm->link, transfer, 0);
}

static unsigned ask_for_frames(tow_shm_link *shm, tow_transfer *transfer)
{
    tow_frame frame = {.copy = {TOW_FRAME_DENIED, .transfer = transfer->id}};
    if (shm->refused || !tow_shm_put(shm, &frame, &(tow_span){0}, 0, 0))
        return TOW_IDLE;
    transfer->done = 0;
    tow_list_remove(&transfer->link);
    return TOW_WORKED;
}

static void run_read(tow_io *io)
{
    tow_shm_copy *read = (tow_shm_copy *)io;
    read->result = read->in_slot ? tow_copy_read(&read->copy, &read->copied)
                                 : tow_copy_read_alone(&read->copy, read->offset, read->briefly,
                                                       &read->copied);
    read->error = errno;
    atomic_thread_fence(memory_order_seq_cst);
}

/* Returns the bytes by which the transfer has advanced. In the slot, that is all or nothing. */
static uint64_t judge_read(tow_shm_link *shm, const tow_shm_copy *read)
{
    tow_transfer *transfer = read->transfer;
    bool failed = read->result == TOW_COPY_FAILED;
    /* The frames that it sent before it left are still to be read; end-of-file ends the link. */
    if (shm->theirs->closed || (failed && read->error == ESRCH)) {
        shm->hung_up = shm->reader.source_gone = true;
        return 0;
    }
    if (failed && tow_local_peer_denies(&shm->local_peer, read->error))
        shm->denied = true;
    else if (failed)
        transfer->fault = read->error;
    if (read->result != TOW_COPY_WHOLE && !transfer->fault)
        return read->in_slot ? 0 : read->copied;
    tow_list_remove(&transfer->link);
    if (transfer == shm->reader.slot_owner && failed)
        revoke_slot(shm);
    else if (transfer == shm->reader.slot_owner)
        leave_slot(shm);
    return transfer->size - transfer->done;
}

static void on_read(tow_io *io)
{
    tow_shm_link *shm = ((tow_shm_copy *)io)->shm;
    tow_transfer *transfer = shm->reader.read.transfer;
    shm->link.single_copy_bytes += shm->reader.read.copied;
    shm->link.heard = true;
    tow_poller_disarm(shm->link.engine, &shm->poller);
    transfer->requests--;
    if (!shm->link.closing)
        tow_link_arrived(&shm->link, transfer,
                         transfer->stopped ? 0 : judge_read(shm, &shm->reader.read));
    tow_shm_reader_unmap_unused(shm);
}

static void start_read(tow_shm_link *shm, tow_transfer *transfer)
{
    tow_shm_copy *read = &shm->reader.read;
    size_t left = transfer->size - transfer->done;
    *read = (tow_shm_copy){.io = {.run = run_read, .done = on_read},
                           .shm = shm,
                           .transfer = transfer,
                           .copy = {&shm->local_peer, &shm->ours->slot, transfer->serial,
                                    &transfer->span, &transfer->remote, transfer->size,
                                    mapped_data_of(&shm->reader, transfer)},
                           .offset = transfer->done};
    if (!shm->reader.slot_owner && left > SHARED_MIN && shm->local_peer.watchable &&
        !tow_copy_has_writer(&shm->ours->slot)) {
        shm->reader.slot_owner = transfer;
        transfer->requests++;
        tow_copy_open(&read->copy, transfer->done);
        tow_shm_notify(shm, TOW_DOORBELL_SHARE);
    }
    read->in_slot = transfer == shm->reader.slot_owner;
    read->briefly = shm->reader.slot_owner != NULL;
    transfer->requests++;
    tow_io_start(shm->link.engine, &read->io, left);
}

/* The slot's owner is passed over while it can only wait for the sender's last share. */
static tow_transfer *next_to_read(const tow_shm_link *shm)
{
    if (shm->reader.read.io.busy || shm->reader.source_gone || (shm->denied && shm->refused))
        return NULL;
    TOW_LIST_EACH (entry, &shm->reader.reading) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer != shm->reader.slot_owner ||
            !(shm->reader.slot_revoked || tow_copy_waits_for_writer(&shm->ours->slot)))
            return transfer;
    }
    return NULL;
}

unsigned tow_shm_reader_poll(tow_shm_link *shm)
{
    if (shm->reader.slot_revoked && !shm->recheck.due)
        recheck_revoked_slot(shm);
    tow_transfer *transfer = next_to_read(shm);
    if (!transfer || !tow_link_usable(&shm->link))
        return TOW_IDLE;
    if (shm->denied && transfer == shm->reader.slot_owner) {
        revoke_slot(shm);
        return TOW_WORKED;
    }
    if (shm->denied)
        return ask_for_frames(shm, transfer);
    tow_list_move(&shm->reader.reading, &transfer->link);
    start_read(shm, transfer);
    return TOW_WORKED | TOW_COPIED;
}

bool tow_shm_reader_has_work(const tow_shm_link *shm)
{
    return next_to_read(shm) || (shm->reader.slot_revoked && !shm->recheck.due);
}
