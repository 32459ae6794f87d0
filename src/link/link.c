/* What all links do alike: failures, lists of transfers, and bulk data that comes in frames. */
#include "link/link.h"

#include "core/copy.h"

#include <stdarg.h>
#include <stdio.h>

/* Below this, handling a piece on its own costs more than copying it into a frame. */
enum { PIECE_MIN = 4096 };

/* A message of this size would push its own start out of the cache. */
enum { PAST_CACHE = 32 << 20 };

/* A transfer gives way to the next after about this many bytes. */
enum { TURN = 1 << 20 };

void tow_link_init(tow_link *link, const tow_link_methods *methods, tow_engine *engine,
                   tow_poller *poller)
{
    *link = (tow_link){
        .methods = methods, .engine = engine, .poller = poller, .payload_max = TOW_PAYLOAD_MAX};
    tow_list_init(&link->outbound);
    tow_index_init(&link->inbound);
}

void tow_link_free(tow_link *link)
{
    tow_index_free(&link->inbound);
}

void tow_link_break(tow_link *link, const char *format, ...)
{
    TOW_ASSERT_LOCKED(link->engine);
    if (link->broken)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(link->why, sizeof link->why, format, arguments);
    va_end(arguments);
    link->broken = true;
    tow_poller_disarm(link->engine, link->poller);
    if (link->methods->attend)
        link->methods->attend(link);
}

void tow_link_report(tow_link *link)
{
    if (!link->broken || link->reported || link->closing)
        return;
    link->reported = true;
    link->events->broken(link->user, link->why);
}

void tow_buffer_descriptor_fill(tow_buffer_descriptor *descriptor, const tow_span *span,
                                size_t size)
{
    size_t covered = size;
    descriptor->count =
        tow_span_slice(span, 0, &covered, descriptor->pieces, TOW_DESCRIPTOR_PIECES);
    if (covered < size || (descriptor->count > 1 && size / descriptor->count < PIECE_MIN))
        descriptor->count = 0;
}

void tow_link_deliver(tow_link *link, tow_transfer *transfer, const void *descriptor, size_t size)
{
    TOW_ASSERT_LOCKED(link->engine);
    tow_list_append(&link->outbound, &transfer->link);
    /* Without memory for the descriptor, the bytes go in frames. */
    if (size &&
        tow_span_from_wire(&transfer->remote, descriptor, size, transfer->size) == TOW_INVALID)
        tow_link_break(link, "it described its buffer wrongly");
    link->methods->deliver(link, transfer);
}

void tow_link_add_inbound(tow_link *link, tow_transfer *transfer)
{
    tow_index_add(&link->inbound, &transfer->by_id, NULL, transfer->id, 0);
    transfer->indexed = true;
}

static void unlist(tow_link *link, tow_transfer *transfer)
{
    tow_list_remove(&transfer->link);
    if (transfer->indexed)
        tow_index_remove(&link->inbound, &transfer->by_id);
    transfer->indexed = false;
}

tow_transfer *tow_link_destination(tow_link *link, uint64_t id, uint64_t offset, uint64_t size)
{
    tow_keyed *found = tow_index_find(&link->inbound, NULL, id);
    if (!found && id <= link->last_transfer_id)
        return NULL;
    tow_transfer *transfer = found ? TOW_CONTAINER_OF(found, tow_transfer, by_id) : NULL;
    if (!transfer || size > transfer->size || offset > transfer->size - size) {
        tow_link_break(link, "it sent data that was not asked for");
        return NULL;
    }
    transfer->started = true;
    return transfer;
}

void tow_link_arrived(tow_link *link, tow_transfer *transfer, uint64_t size)
{
    transfer->done += size;
    link->heard |= size != 0;
    if ((transfer->done < transfer->size && !transfer->stopped) || transfer->requests ||
        link->closing)
        return;
    unlist(link, transfer);
    link->events->released(link->user, transfer);
}

void tow_link_sent(tow_list *queue, tow_transfer *transfer, uint64_t size)
{
    uint64_t turn = transfer->done / TURN;
    transfer->done += size;
    if (transfer->done == transfer->size)
        tow_list_remove(&transfer->link);
    else if (transfer->done / TURN != turn)
        tow_list_move(queue, &transfer->link);
}

bool tow_link_stop(tow_link *link, tow_transfer *transfer)
{
    TOW_ASSERT_LOCKED(link->engine);
    transfer->stopped = true;
    unlist(link, transfer);
    return !transfer->requests;
}

void tow_link_release_if_stopped(tow_link *link, tow_transfer *transfer)
{
    if (transfer->stopped && !transfer->requests && !link->closing)
        link->events->released(link->user, transfer);
}

void tow_link_dispatch(tow_link *link, const tow_frame *frame, const void *payload, size_t size)
{
    if (frame->kind != TOW_FRAME_DATA) {
        link->events->frame(link->user, frame, payload, size);
        return;
    }
    tow_transfer *transfer =
        tow_link_destination(link, frame->data.transfer, frame->data.offset, size);
    if (!transfer)
        return;
    if (transfer->size >= PAST_CACHE && !transfer->span.pieces) {
        tow_copy_past_cache(transfer->span.data + frame->data.offset, payload, size);
        tow_copy_fence();
    } else {
        tow_span_write(&transfer->span, frame->data.offset, payload, size);
    }
    tow_link_arrived(link, transfer, size);
}
