#include "link/shm/allocation.h"
#include "link/shm/state.h"

enum { CHUNK = TOW_PAYLOAD_MAX, CHUNKS_PER_POLL = 8 };

/* From this size on, allocated memory is worth mapping for one transfer, and the bytes would not
 * stay in the receiver's cache. */
enum { MAPPED_MIN = 8 << 20 };

void tow_shm_sender_init(tow_shm_sender *sender)
{
    tow_list_init(&sender->published);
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
    uint32_t serial = tow_copy_next_serial(shm->sender.serial);
    tow_backed_piece backed = {.place = source.pieces[0]};
    if (source.count == 1 && transfer->size >= MAPPED_MIN)
        backed.backing = tow_backing_of(backed.place.iov_base, backed.place.iov_len);
    tow_frame frame = {.copy = {TOW_FRAME_START, .serial = serial, .transfer = transfer->id,
                                .backed = backed.backing.inode != 0}};
    tow_span payload = frame.copy.backed
                           ? tow_span_of(&backed, sizeof backed)
                           : tow_span_of(source.pieces, source.count * sizeof *source.pieces);
    if (!tow_shm_put(shm, &frame, &payload, 0, payload.size))
        return false;
    transfer->serial = shm->sender.serial = serial;
    transfer->done = transfer->size;
    tow_list_move(&shm->sender.published, &transfer->link);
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
           (!shm->link.wants_room || shm->sender.bulk_turn);
}

/* A revocable buffer is not published, since the receiver could read it after its revocation. */
unsigned tow_shm_sender_push(tow_shm_link *shm)
{
    unsigned found = TOW_IDLE;
    for (int i = 0; i < CHUNKS_PER_POLL && may_push(shm); i++) {
        tow_transfer *transfer = tow_transfer_first(&shm->link.outbound);
        bool publishes = transfer->remote.size && !transfer->revocable;
        if (publishes ? publish(shm, transfer) : stream(shm, transfer)) {
            shm->sender.bulk_turn = false;
            found = TOW_WORKED | TOW_COPIED;
        }
    }
    return found;
}

void tow_shm_sender_deliver(tow_link *link, tow_transfer *transfer)
{
    (void)transfer;
    tow_poller_disarm(link->engine, link->poller);
}

/* The transfer starts again from its first byte, in DATA frames. A write of ours
 * may still be using `remote`, so that is not freed. Setting `revocable` keeps it from
 * being published again. */
void tow_shm_sender_on_denied(tow_shm_link *shm, uint64_t id)
{
    TOW_LIST_EACH (entry, &shm->sender.published) {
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
bool tow_shm_sender_would_share(const tow_shm_link *shm)
{
    return !tow_list_empty(&shm->sender.published) && shm->local_peer.readable &&
           !shm->sender.write_failed && tow_engine_awaited(shm->link.engine);
}

static tow_transfer *transfer_to_share(const tow_shm_link *shm)
{
    uint32_t serial;
    if (shm->sender.write.io.busy || tow_shm_reader_busy(&shm->reader) ||
        !tow_shm_sender_would_share(shm) || !tow_copy_wanted(&shm->theirs->slot, &serial))
        return NULL;
    TOW_LIST_EACH (entry, &shm->sender.published) {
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
    tow_transfer *transfer = shm->sender.write.transfer;
    shm->link.single_copy_bytes += shm->sender.write.copied;
    shm->sender.write_failed = shm->sender.write.result == TOW_COPY_FAILED;
    tow_poller_disarm(shm->link.engine, &shm->poller);
    if (shm->sender.write.result == TOW_COPY_NOTHING)
        tow_span_free(&transfer->remote);
    else if (!shm->link.closing)
        tow_shm_notify(shm, TOW_DOORBELL_WORK);
    transfer->requests--;
    tow_link_release_if_stopped(&shm->link, transfer);
}

static void share(tow_shm_link *shm, tow_transfer *transfer)
{
    shm->sender.write =
        (tow_shm_copy){.io = {.run = run_write, .done = on_written},
                       .shm = shm,
                       .transfer = transfer,
                       .copy = {&shm->local_peer, &shm->theirs->slot, transfer->serial,
                                &transfer->span, &transfer->remote, transfer->size, NULL}};
    transfer->requests++;
    tow_io_start(shm->link.engine, &shm->sender.write.io, transfer->size);
}

unsigned tow_shm_sender_share(tow_shm_link *shm)
{
    tow_transfer *transfer = transfer_to_share(shm);
    if (!transfer)
        return TOW_IDLE;
    share(shm, transfer);
    return TOW_WORKED | TOW_COPIED;
}

bool tow_shm_sender_has_work(const tow_shm_link *shm)
{
    return may_push(shm) || transfer_to_share(shm);
}
