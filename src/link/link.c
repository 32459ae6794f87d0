/* What both links do alike: failures, lists of transfers, and bulk data that comes in frames. */
#include "link/link.h"

#include "core/copy.h"

#include <stdarg.h>
#include <stdio.h>

/* Below this, handling a piece on its own costs more than copying it into a frame. */
enum { PIECE_MIN = 4096 };

/* A message of this size would push its own start out of the cache. */
enum { PAST_CACHE = 32 << 20 };

void tow_link_init(tow_link *link, const tow_link_methods *methods, tow_engine *engine,
                   tow_poller *poller)
{
    *link = (tow_link){.methods = methods, .engine = engine, .poller = poller};
    tow_list_init(&link->inbound);
    tow_list_init(&link->outbound);
}

void tow_link_break(tow_link *link, const char *format, ...)
{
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

void tow_link_enlist(tow_list *list, tow_transfer *transfer)
{
    transfer->remote = tow_span_of(NULL, 0);
    transfer->done = transfer->requests = 0;
    transfer->started = transfer->dropped = transfer->divertible = transfer->diverted = false;
    tow_list_append(list, &transfer->link);
}

void tow_link_unlist(tow_transfer *transfer)
{
    tow_list_remove(&transfer->link);
    tow_span_free(&transfer->remote);
}

void tow_link_unlist_all(tow_link *link)
{
    TOW_LIST_EACH (entry, &link->inbound)
        tow_link_unlist(TOW_CONTAINER_OF(entry, tow_transfer, link));
    TOW_LIST_EACH (entry, &link->outbound)
        tow_link_unlist(TOW_CONTAINER_OF(entry, tow_transfer, link));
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
    tow_link_enlist(&link->outbound, transfer);
    /* Without memory for the ticket, the bytes go in frames. */
    if (size &&
        tow_span_from_wire(&transfer->remote, descriptor, size, transfer->size) == TOW_INVALID)
        tow_link_break(link, "it described its buffer wrongly");
    link->methods->deliver(link);
}

tow_transfer *tow_link_destination(tow_link *link, uint64_t id, uint64_t offset, uint64_t size)
{
    TOW_LIST_EACH (entry, &link->inbound) {
        tow_transfer *transfer = TOW_CONTAINER_OF(entry, tow_transfer, link);
        if (transfer->id != id)
            continue;
        if (size > transfer->size - transfer->done || offset > transfer->size - size)
            break;
        transfer->started = true;
        return transfer;
    }
    tow_link_break(link, "it sent data that was not asked for");
    return NULL;
}

void tow_link_arrived(tow_link *link, tow_transfer *transfer, uint64_t size)
{
    transfer->done += size;
    link->heard |= size != 0;
    if (transfer->done < transfer->size || transfer->requests)
        return;
    tow_link_unlist(transfer);
    link->events->moved(link->user, transfer);
}

void tow_link_dispatch(tow_link *link, const tow_frame *frame, const void *payload, size_t size)
{
    if (frame->kind != TOW_FRAME_DATA) {
        link->events->frame(link->user, frame, payload, size);
        return;
    }
    tow_transfer *transfer = tow_link_destination(link, frame->id, frame->tag, size);
    if (!transfer)
        return;
    if (transfer->size >= PAST_CACHE && !transfer->span.pieces) {
        tow_copy_past_cache(transfer->span.data + frame->tag, payload, size);
        tow_copy_fence();
    } else {
        tow_span_write(&transfer->span, frame->tag, payload, size);
    }
    tow_link_arrived(link, transfer, size);
}
