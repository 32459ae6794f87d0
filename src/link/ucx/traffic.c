/* Frames and bulk data on a UCX link, as active messages.
 *
 * A frame is copied into a packet and sent eagerly. Bulk data goes in chunks by UCX's rendezvous,
 * straight from buffer to buffer; where either buffer is in small pieces, it goes in frames. Only a
 * few of each are pending in UCX at a time, so that a control frame never queues behind much. */
#include "link/ucx/state.h"

enum { PACKETS_MAX = 16, CHUNKS_MAX = 4, CHUNK_MAX = 4 << 20, SENDS_PER_POLL = 8 };

/* A rendezvous costs round trips, which are not worth it for fewer contiguous bytes. */
enum { CHUNK_MIN = 128 << 10 };

typedef struct tow_ucx_packet {
    tow_ucx_link *link;
    tow_ucx_label label;
    char payload[TOW_PAYLOAD_MAX];
} tow_ucx_packet;

typedef struct chunk {
    tow_ucx_link *link;
    tow_transfer *transfer;
    size_t size;
    ucp_dt_iov_t into;
    tow_ucx_label label; /* UCX reads it until the send ends. */
} chunk;

static bool usable(const tow_ucx_link *link)
{
    return link->endpoint && !link->link.broken && !link->link.closing;
}

static void out_of_memory(tow_ucx_link *link)
{
    tow_link_break(&link->link, TOW_OUT_OF_MEMORY_TEXT);
}

static void on_packet_sent(void *request, ucs_status_t status, void *user)
{
    tow_ucx_packet *packet = user;
    tow_ucx_link *link = packet->link;
    tow_ucx_api.ucp_request_free(request);
    free(packet);
    link->packets--;
    if (status != UCS_OK)
        tow_ucx_link_fail(link, status);
    tow_ucx_link_activate(link);
}

static void *send_message(tow_ucx_link *link, unsigned id, const tow_ucx_label *header,
                          const void *data, size_t size, ucp_send_nbx_callback_t sent, void *user)
{
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                      UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .flags = header ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER,
                                  .cb.send = sent,
                                  .user_data = user,
                                  .memory_type = UCS_MEMORY_TYPE_HOST};
    void *request = tow_ucx_api.ucp_am_send_nbx(link->endpoint, id, header,
                                                header ? sizeof *header : 0, data, size, &params);
    if (UCS_PTR_IS_ERR(request))
        tow_ucx_link_fail(link, UCS_PTR_STATUS(request));
    /* Even a send that has ended may have left bytes in UCX's buffers. */
    tow_poller_disarm(link->link.engine, link->link.poller);
    return request;
}

static bool has_room(const tow_ucx_link *link)
{
    return usable(link) && !link->failed && link->packets < PACKETS_MAX;
}

static bool put(tow_ucx_link *link, const tow_frame *frame, const tow_span *span, size_t offset,
                size_t size)
{
    tow_ucx_worker *worker = link->worker;
    if (!has_room(link))
        return false;
    tow_ucx_packet *packet = worker->spare ? worker->spare : malloc(sizeof *packet);
    if (!packet) {
        out_of_memory(link);
        return false;
    }
    packet->link = link;
    packet->label = (tow_ucx_label){link->their_key, link->sent++, *frame};
    tow_span_read(span, offset, packet->payload, size);
    void *request = send_message(link, TOW_UCX_AM_FRAME, NULL, &packet->label,
                                 sizeof packet->label + size, on_packet_sent, packet);
    /* If the send is pending, its callback frees the packet. */
    worker->spare = UCS_PTR_IS_PTR(request) ? NULL : packet;
    link->packets += UCS_PTR_IS_PTR(request);
    return !UCS_PTR_IS_ERR(request);
}

bool tow_ucx_send(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    if (put((tow_ucx_link *)link, frame, payload, 0, payload->size))
        return true;
    link->wants_room = true;
    return false;
}

static tow_ucx_link *find_link(tow_ucx_worker *worker, const void *bytes, tow_ucx_label *label)
{
    memcpy(label, bytes, sizeof *label);
    tow_keyed *keyed = tow_index_find(&worker->links, NULL, label->key);
    tow_ucx_link *link = keyed ? TOW_CONTAINER_OF(keyed, tow_ucx_link, keyed) : NULL;
    if (!link || !usable(link))
        return NULL;
    link->heard++;
    return link;
}

ucs_status_t tow_ucx_on_frame(void *worker, const void *header, size_t header_size, void *data,
                              size_t size, const ucp_am_recv_param_t *info)
{
    (void)header, (void)header_size;
    tow_ucx_label label;
    if ((info->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) || size < sizeof label)
        return UCS_OK;
    tow_ucx_link *link = find_link(worker, data, &label);
    if (!link)
        return UCS_OK;
    if (label.sequence != link->received++ || size - sizeof label > TOW_PAYLOAD_MAX)
        tow_link_break(&link->link, "its frames came damaged or out of order");
    else
        tow_link_dispatch(&link->link, &label.frame, (char *)data + sizeof label,
                          size - sizeof label);
    return UCS_OK;
}

void tow_ucx_expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    tow_link_add_inbound(link, transfer);
    tow_buffer_descriptor_fill(descriptor, &transfer->span, transfer->size);
    /* The sender needs only the pieces' lengths. With all at address 1, it merges none of them. */
    for (size_t i = 0; i < descriptor->count; i++)
        descriptor->pieces[i].iov_base = (void *)(uintptr_t)1;
}

static void chunk_received(chunk *part, ucs_status_t status)
{
    tow_ucx_link *link = part->link;
    link->receives--;
    link->worker->chunks--;
    link->heard++;
    part->transfer->requests--;
    if (status != UCS_OK)
        tow_ucx_link_fail(link, status);
    else if (usable(link))
        tow_link_arrived(&link->link, part->transfer, part->size);
    free(part);
}

static void on_chunk_received(void *request, ucs_status_t status, size_t size, void *part)
{
    (void)size;
    tow_ucx_api.ucp_request_free(request);
    chunk_received(part, status);
}

static void receive_chunk(chunk *part, void *descriptor, void *into, bool pinned)
{
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .cb.recv_am = on_chunk_received,
                                  .user_data = part,
                                  .memory_type = UCS_MEMORY_TYPE_HOST};
    size_t count = part->size;
    /* UCX copies into an iovec, even of one entry, and so does not try to register it. */
    if (!pinned) {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = ucp_dt_make_iov();
        part->into = (ucp_dt_iov_t){into, part->size};
        into = &part->into;
        count = 1;
    }
    part->link->receives++;
    part->link->worker->chunks++;
    part->transfer->requests++;
    void *request = tow_ucx_api.ucp_am_recv_data_nbx(part->link->worker->handle, descriptor, into,
                                                     count, &params);
    if (!UCS_PTR_IS_PTR(request))
        chunk_received(part, UCS_PTR_STATUS(request));
}

ucs_status_t tow_ucx_on_chunk(void *worker, const void *header, size_t header_size, void *data,
                              size_t size, const ucp_am_recv_param_t *info)
{
    tow_ucx_label label;
    tow_ucx_link *link = header_size == sizeof label ? find_link(worker, header, &label) : NULL;
    if (!link || !size || !(info->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        return UCS_OK;
    tow_transfer *transfer =
        tow_link_destination(&link->link, label.frame.data.transfer, label.frame.data.offset, size);
    if (!transfer)
        return UCS_OK; /* UCX drops the chunk, and ends its send. */
    struct iovec into;
    size_t fits = size;
    tow_span_slice(&transfer->span, label.frame.data.offset, &fits, &into, 1);
    chunk *part = into.iov_len == size ? malloc(sizeof *part) : NULL;
    if (!part) {
        tow_link_break(&link->link, "a part of its message could not be received");
        return UCS_OK;
    }
    *part = (chunk){.link = link, .transfer = transfer, .size = size};
    receive_chunk(part, data, into.iov_base,
                  tow_ucx_pin(link, &link->pinned_in, transfer, label.frame.data.offset, size));
    return UCS_OK;
}

static void chunk_sent(chunk *part)
{
    tow_ucx_link *link = part->link;
    tow_transfer *transfer = part->transfer;
    free(part);
    link->chunks--;
    link->worker->chunks--;
    tow_ucx_link_activate(link);
    /* A frame that is sent from this callback could overtake those that UCX has pending. */
    if (!--transfer->requests && transfer->stopped)
        tow_list_append(&link->stopped, &transfer->link);
}

static void on_chunk_sent(void *request, ucs_status_t status, void *user)
{
    chunk *part = user;
    tow_ucx_api.ucp_request_free(request);
    if (status != UCS_OK)
        tow_ucx_link_fail(part->link, status);
    chunk_sent(part);
}

static bool send_chunk(tow_ucx_link *link, tow_transfer *transfer, const tow_frame *frame,
                       struct iovec source)
{
    if (link->chunks == CHUNKS_MAX)
        return false;
    chunk *part = malloc(sizeof *part);
    if (!part) {
        out_of_memory(link);
        return false;
    }
    *part = (chunk){link, transfer, source.iov_len, .label = {link->their_key, 0, *frame}};
    link->chunks++;
    link->worker->chunks++;
    transfer->requests++;
    if (!UCS_PTR_IS_PTR(send_message(link, TOW_UCX_AM_CHUNK, &part->label, source.iov_base,
                                     source.iov_len, on_chunk_sent, part)))
        chunk_sent(part);
    return true;
}

/* Sends the next run of bytes, as a chunk if it is long and contiguous on both sides. */
static bool send_next(tow_ucx_link *link, tow_transfer *transfer)
{
    tow_frame frame = {
        .data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}};
    size_t left = transfer->size - transfer->done, size = 0;
    struct iovec source;
    if (transfer->remote.size) {
        size = TOW_MIN(TOW_MIN(left, CHUNK_MAX), tow_ucx_until_gap(transfer->done));
        tow_span_slice(&transfer->remote, transfer->done, &size, &source, 1);
        tow_span_slice(&transfer->span, transfer->done, &size, &source, 1);
    }
    bool direct = size >= CHUNK_MIN;
    if (direct && !tow_ucx_pin(link, &link->pinned_out, transfer, transfer->done, size)) {
        tow_span_free(&transfer->remote);
        direct = false;
    }
    if (!direct)
        size = TOW_MIN(left, TOW_PAYLOAD_MAX);
    if (direct ? !send_chunk(link, transfer, &frame, source)
               : !put(link, &frame, &transfer->span, transfer->done, size))
        return false;
    tow_link_sent(&link->link.outbound, transfer, size);
    return true;
}

static bool send_bulk(tow_ucx_link *link)
{
    tow_transfer *transfer = has_room(link) ? tow_transfer_first(&link->link.outbound) : NULL;
    return transfer && send_next(link, transfer);
}

unsigned tow_ucx_pump(tow_ucx_link *link)
{
    tow_link *base = &link->link;
    for (tow_list *entry; (entry = tow_list_pop(&link->stopped));)
        tow_link_release_if_stopped(base, TOW_CONTAINER_OF(entry, tow_transfer, link));
    /* Bulk data and frames from above take turns to go first, so that neither starves. */
    link->bulk_first = !link->bulk_first;
    bool sent = link->bulk_first && send_bulk(link);
    if (base->wants_room && has_room(link)) {
        base->wants_room = false;
        base->events->room(base->user);
    }
    for (int i = 0; i < SENDS_PER_POLL; i++, sent = true)
        if (!send_bulk(link))
            return sent ? TOW_WORKED | TOW_COPIED : TOW_IDLE;
    tow_ucx_link_activate(link);
    return TOW_WORKED | TOW_COPIED;
}

void tow_ucx_deliver(tow_link *link, tow_transfer *transfer)
{
    (void)transfer;
    tow_ucx_link_activate((tow_ucx_link *)link);
}
