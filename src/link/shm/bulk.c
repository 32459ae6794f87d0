/* Transfers on a shared-memory link, as the sender sees them.
 *
 * If the receiver can read the sender's memory, the sender publishes its buffer in a START frame.
 * The receiver copies it (reader.c), and a sender that is waiting anyway writes a share. Otherwise
 * the bytes go through the ring, in DATA frames. */
#include "link/shm/state.h"

enum { CHUNK = TOW_PAYLOAD_MAX, CHUNKS_PER_POLL = 8 };

void tow_shm_bulk_expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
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

/* False if the ring has no room. A buffer in too many pieces goes in DATA frames instead. */
static bool publish(tow_shm_link *shm, tow_transfer *transfer)
{
    tow_buffer_descriptor source;
    tow_buffer_descriptor_fill(&source, &transfer->span, transfer->size);
    if (!source.count) {
        tow_span_free(&transfer->remote);
        return true;
    }
    uint32_t serial = tow_copy_next_serial(shm->published_serial);
    tow_frame frame = {.copy = {TOW_FRAME_START, .serial = serial, .transfer = transfer->id}};
    tow_span pieces = tow_span_of(source.pieces, source.count * sizeof *source.pieces);
    if (!tow_shm_put(shm, &frame, &pieces, 0, pieces.size))
        return false;
    transfer->serial = shm->published_serial = serial;
    transfer->done = transfer->size;
    tow_list_move(&shm->published, &transfer->link);
    return true;
}

static bool stream(tow_shm_link *shm, tow_transfer *transfer)
{
    tow_frame frame = {
        .data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}};
    size_t size = TOW_MIN(transfer->size - transfer->done, CHUNK);
    if (!tow_shm_put(shm, &frame, &transfer->span, transfer->done, size))
        return false;
    tow_link_sent(&shm->link.outbound, transfer, size);
    return true;
}

/* While frames from above wait for room, bulk data takes turns with them, a frame at a time. So
 * neither can keep the other out of the ring. */
static bool may_push(const tow_shm_link *shm)
{
    return !tow_list_empty(&shm->link.outbound) && !shm->refused &&
           (!shm->link.wants_room || shm->bulk_turn);
}

/* A revocable buffer is not published, since the receiver could read it after its revocation. */
static unsigned push(tow_shm_link *shm)
{
    unsigned found = TOW_IDLE;
    for (int i = 0; i < CHUNKS_PER_POLL && may_push(shm); i++) {
        tow_transfer *transfer = tow_transfer_first(&shm->link.outbound);
        bool publishes = transfer->remote.size && !transfer->revocable;
        if (publishes ? publish(shm, transfer) : stream(shm, transfer)) {
            shm->bulk_turn = false;
            found = TOW_WORKED | TOW_COPIED;
        }
    }
    return found;
}

void tow_shm_bulk_deliver(tow_link *link, tow_transfer *transfer)
{
    (void)transfer;
    tow_poller_disarm(link->engine, link->poller);
}

bool tow_shm_bulk_stop(tow_link *link, tow_transfer *transfer)
{
    tow_shm_link *shm = (tow_shm_link *)link;
    if (transfer == shm->slot_owner)
        tow_shm_reader_revoke_slot(shm);
    return tow_link_stop(link, transfer);
}

/* Handles DENIED: the transfer starts again from its first byte, in DATA frames. A write of ours
 * may still be using `remote`, so that is not freed. Setting `revocable` keeps push() from
 * publishing the buffer again. */
void tow_shm_bulk_restart(tow_shm_link *shm, uint64_t id)
{
    TOW_LIST_EACH (entry, &shm->published) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer->id == id) {
            transfer->done = 0;
            transfer->revocable = true;
            tow_list_move(&shm->link.outbound, entry);
            return;
        }
    }
}

/* A sender that computes keeps its core: only one that waits takes a share. */
bool tow_shm_bulk_would_share(const tow_shm_link *shm)
{
    return !tow_list_empty(&shm->published) && shm->shares_writes &&
           tow_engine_awaited(shm->link.engine);
}

static tow_transfer *transfer_to_share(const tow_shm_link *shm)
{
    uint32_t serial;
    if (shm->write.io.busy || !tow_shm_bulk_would_share(shm) ||
        !tow_copy_wanted(&shm->theirs->slot, &serial))
        return NULL;
    TOW_LIST_EACH (entry, &shm->published) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer->serial == serial)
            return transfer->remote.data || transfer->remote.pieces ? transfer : NULL;
    }
    return NULL;
}

static void run_write(tow_io *io)
{
    tow_shm_copy *write = (tow_shm_copy *)io;
    write->result = tow_copy_write(&write->copy, &write->copied);
}

static void on_written(tow_io *io)
{
    tow_shm_link *shm = ((tow_shm_copy *)io)->shm;
    tow_transfer *transfer = shm->write.transfer;
    shm->link.single_copy_bytes += shm->write.copied;
    shm->shares_writes = shm->write.result != TOW_COPY_FAILED;
    tow_poller_disarm(shm->link.engine, &shm->poller);
    if (shm->write.result == TOW_COPY_NOTHING)
        tow_span_free(&transfer->remote);
    else if (!shm->link.closing)
        tow_shm_notify(shm, TOW_DOORBELL_WORK);
    transfer->requests--;
    tow_link_release_if_stopped(&shm->link, transfer);
}

static void share(tow_shm_link *shm, tow_transfer *transfer)
{
    shm->write = (tow_shm_copy){.io = {.run = run_write, .done = on_written},
                                .shm = shm,
                                .transfer = transfer,
                                .copy = {&shm->local_peer, &shm->theirs->slot, transfer->serial,
                                         &transfer->span, &transfer->remote, transfer->size}};
    transfer->requests++;
    tow_io_start(shm->link.engine, &shm->write.io, transfer->size);
}

/* The other side needs this one's reads more than it needs this one's help. */
TOW_NOINLINE unsigned tow_shm_bulk_poll(tow_shm_link *shm)
{
    unsigned found = push(shm);
    if (!tow_engine_satisfied(shm->link.engine))
        found |= tow_shm_reader_poll(shm);
    tow_transfer *transfer = found || shm->read.io.busy ? NULL : transfer_to_share(shm);
    if (transfer) {
        share(shm, transfer);
        found = TOW_WORKED | TOW_COPIED;
    }
    return found | TOW_EXPECTING;
}

bool tow_shm_bulk_has_work(const tow_shm_link *shm)
{
    return may_push(shm) || (!shm->read.io.busy && transfer_to_share(shm)) ||
           tow_shm_reader_has_work(shm);
}
