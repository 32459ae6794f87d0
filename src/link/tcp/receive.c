/* What a TCP link receives: it cuts the stream into records, and trusts none of them. */
#include "link/tcp/state.h"

#include <errno.h>

enum {
    RECORDS_PER_POLL = 256,
    READ_AHEAD_MAX = 128 << 10,
    /* While a chunk may come next. Each byte of it that is read ahead is copied once more. */
    READ_AHEAD_MIN = 2 << 10,
};

/* Returns the bytes that came. */
static size_t account(tow_tcp_socket *socket, ssize_t result, int error, size_t asked)
{
    socket->in.ready = result == (ssize_t)asked;
    if (socket->tls && result > 0) {
        tow_tcp_note_verified(socket);
        socket->in.ready |= tow_tls_has_input(socket->tls);
        tow_tcp_note_tls_traffic(socket->link, (size_t)result);
    }
    if (result == 0 || (result < 0 && error != EAGAIN && error != EINTR))
        tow_tcp_fail(socket, result ? error : 0);
    return (size_t)TOW_MAX(result, 0);
}

static void advance_chunk(tow_tcp_socket *socket, size_t size)
{
    tow_tcp_flow *in = &socket->in;
    tow_link *link = &socket->link->link;
    tow_transfer *transfer = in->transfer;
    in->offset += size;
    in->left -= size;
    link->heard |= size != 0;
    if (!transfer)
        return;
    if (!in->left || transfer->stopped)
        tow_tcp_leave_transfer(in);
    tow_link_arrived(link, transfer, size);
}

/* The read that ends a chunk also takes the start of the next record, into the empty buffer. */
static void run_read(tow_io *io)
{
    tow_tcp_socket *socket = TOW_CONTAINER_OF(io, tow_tcp_socket, in.io);
    tow_tcp_flow *in = &socket->in;
    struct iovec vectors[TOW_TCP_VECTORS + 1];
    in->asked = in->left;
    size_t count =
        tow_span_slice(&in->transfer->span, in->offset, &in->asked, vectors, TOW_TCP_VECTORS);
    if (in->asked == in->left) {
        vectors[count++] = (struct iovec){in->buffer.bytes, READ_AHEAD_MIN};
        in->asked += READ_AHEAD_MIN;
    }
    in->result = tow_tcp_read(socket, vectors, count);
    in->error = errno;
}

static void on_read(tow_io *io)
{
    tow_tcp_socket *socket = TOW_CONTAINER_OF(io, tow_tcp_socket, in.io);
    tow_tcp_flow *in = &socket->in;
    tow_poller_disarm(socket->link->link.engine, &socket->link->poller);
    if (socket->link->link.closing)
        return;
    size_t size = account(socket, in->result, in->error, in->asked);
    in->buffer.end = size - TOW_MIN(size, in->left);
    advance_chunk(socket, TOW_MIN(size, in->left));
}

static void start_read(tow_tcp_socket *socket)
{
    tow_tcp_flow *in = &socket->in;
    if (!tow_tcp_reserve(socket->link, &in->buffer, READ_AHEAD_MIN))
        return;
    in->io = (tow_io){.run = run_read, .done = on_read};
    tow_io_start(socket->link->link.engine, &in->io, in->left);
}

/* How many bytes the buffer must hold for the next step. A DATA record needs only its header, and
 * so does a frame that is too long, which breaks the link. */
static size_t bytes_needed(const tow_tcp_socket *socket, tow_tcp_header *header)
{
    const tow_tcp_buffer *buffer = &socket->in.buffer;
    if (socket->in.left)
        return 1;
    if (tow_tcp_buffered(buffer) < sizeof *header)
        return sizeof *header;
    memcpy(header, buffer->bytes + buffer->start, sizeof *header);
    bool is_frame = header->frame.kind != TOW_FRAME_DATA && header->size <= TOW_TCP_PAYLOAD_MAX &&
                    socket == &socket->link->control;
    return tow_tcp_header_size(header) + (is_frame ? header->size : 0);
}

bool tow_tcp_has_input(const tow_tcp_socket *socket)
{
    tow_tcp_header header;
    if (socket->securing)
        return socket->in.ready;
    return !socket->in.io.busy &&
           (tow_tcp_buffered(&socket->in.buffer) >= bytes_needed(socket, &header) ||
            (socket->tls && tow_tls_has_input(socket->tls)));
}

/* False if nothing came. A buffer that the last read filled is doubled for the next. */
static bool fill(tow_tcp_socket *socket, size_t needed)
{
    tow_tcp_link *link = socket->link;
    tow_tcp_flow *in = &socket->in;
    tow_tcp_buffer *buffer = &in->buffer;
    size_t had = tow_tcp_buffered(buffer), wanted = needed + READ_AHEAD_MIN;
    bool chunk_may_come = !in->left && (link->link.inbound.keys || socket != &link->control);
    if (!chunk_may_come && socket == &link->control)
        wanted = TOW_MAX(wanted, TOW_MIN(2 * in->asked, READ_AHEAD_MAX));
    if (!tow_tcp_reserve(link, buffer, wanted))
        return false;
    struct iovec room = {buffer->bytes + buffer->end,
                         chunk_may_come ? wanted - had : buffer->capacity - buffer->end};
    ssize_t result = tow_tcp_read(socket, &room, 1);
    size_t size = account(socket, result, errno, room.iov_len);
    if (!size)
        return false;
    in->asked = size;
    buffer->end += size;
    link->link.heard |= needed > sizeof(tow_tcp_header);
    return true;
}

static void take_buffered_chunk(tow_tcp_socket *socket)
{
    tow_tcp_flow *in = &socket->in;
    size_t size = TOW_MIN(in->left, tow_tcp_buffered(&in->buffer));
    if (in->transfer)
        tow_span_write(&in->transfer->span, in->offset, in->buffer.bytes + in->buffer.start, size);
    tow_tcp_consume(&in->buffer, size);
    advance_chunk(socket, size);
}

static void begin_chunk(tow_tcp_socket *socket, const tow_tcp_header *header)
{
    tow_tcp_flow *in = &socket->in;
    in->offset = header->frame.data.offset;
    in->left = header->size;
    in->transfer = tow_link_destination(&socket->link->link, header->frame.data.transfer,
                                        in->offset, in->left);
    if (in->transfer)
        in->transfer->requests++;
}

static void take_record(tow_tcp_socket *socket, const tow_tcp_header *header, size_t size)
{
    tow_link *link = &socket->link->link;
    tow_tcp_buffer *buffer = &socket->in.buffer;
    const char *payload = buffer->bytes + buffer->start + tow_tcp_header_size(header);
    bool is_chunk = header->frame.kind == TOW_FRAME_DATA;
    tow_tcp_consume(buffer, size);
    if (is_chunk && header->size && header->size <= TOW_TCP_CHUNK_MAX)
        begin_chunk(socket, header);
    else if (!is_chunk && socket == &socket->link->control && header->size <= TOW_TCP_PAYLOAD_MAX)
        link->events->frame(link->user, &header->frame, payload, header->size);
    else if (!is_chunk || header->size) /* An empty chunk is a keepalive. */
        tow_link_break(link, "what it sent is damaged");
}

TOW_HOT unsigned tow_tcp_receive_poll(tow_tcp_socket *socket)
{
    tow_link *link = &socket->link->link;
    tow_tcp_flow *in = &socket->in;
    unsigned found = TOW_IDLE;
    if (socket->securing)
        return tow_tcp_secure_poll(socket);
    for (int i = 0; i < RECORDS_PER_POLL && tow_link_usable(link) && !in->io.busy &&
                    !tow_engine_satisfied(link->engine);
         i++) {
        tow_tcp_header header;
        size_t needed = bytes_needed(socket, &header);
        if (tow_tcp_buffered(&in->buffer) < needed) {
            if (!in->ready)
                break;
            if (in->transfer) {
                start_read(socket);
                return TOW_WORKED | TOW_COPIED;
            }
            if (!fill(socket, needed))
                break;
        } else if (in->left) {
            take_buffered_chunk(socket);
        } else {
            take_record(socket, &header, needed);
        }
        found = TOW_WORKED;
    }
    return found | (in->left || link->inbound.keys ? TOW_EXPECTING : TOW_IDLE);
}
