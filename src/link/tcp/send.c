/* What a TCP link sends: frames, alone or in batches, and the chunks of transfers.
 *
 * A lone frame leaves at once. The frames of a burst, and those sent while the link is polled, are
 * corked: they gather in the buffer and leave in one system call. */
#include "core/progress.h"
#include "link/tcp/state.h"

#include <errno.h>

/* A burst is more than BURST_MIN frames, each within BURST_GAP of the last, with no poll between.
 * After one, the next is taken to begin with its second frame. */
#define BURST_GAP (10 * TOW_US)
#define CORK_MAX (100 * TOW_US)
#define CHUNK_TIME (2 * TOW_MS)

enum {
    BURST_MIN = 3,
    BATCH = 64 << 10, /* With this much in the buffer, it is written, or takes no further frame. */
    COPIED_MAX = 4 << 10, /* A longer payload is not copied if it can leave at once. */
    CHUNK_MIN = 16 << 10,
    UNSENT_MIN = 32 << 10,
    IN_CACHE = 1 << 20, /* A transfer of up to this size stays there, and gains by larger steps. */
    UNSENT_IN_CACHE = 128 << 10,
    UNPACED_MAX = 512 << 10, /* Up to this size, short writes cost more than BBR's pacing. */
    FAST_CHUNK = 1 << 20,    /* Chunks grow to this size from about 0.5 GB/s on. */
};

void tow_tcp_sender_init(tow_tcp_sender *sender)
{
    tow_list_init(&sender->small);
}

/* Returns the bytes that the socket took. */
static size_t account(tow_tcp_socket *socket, ssize_t result, int error, size_t asked)
{
    if (result >= 0 || error == EAGAIN || error == EINTR) {
        socket->out.ready = result == (ssize_t)asked && !tow_tcp_has_records(socket);
        if (socket->tls && result > 0)
            tow_tcp_note_tls_traffic(socket->link, (size_t)result);
        return (size_t)TOW_MAX(result, 0);
    }
    if (error != EPIPE && error != ECONNRESET)
        tow_tcp_fail(socket, error);
    socket->send_failed = socket->in.ready = true;
    tow_poller_disarm(socket->link->link.engine, &socket->link->poller);
    return 0;
}

static bool may_write_frames(const tow_tcp_socket *socket)
{
    return socket->out.ready && !socket->out.left && !socket->send_failed && !socket->securing;
}

void tow_tcp_flush(tow_tcp_socket *socket)
{
    tow_tcp_buffer *buffer = &socket->out.buffer;
    size_t size = tow_tcp_buffered(buffer);
    if (!may_write_frames(socket) || (!size && !tow_tcp_has_records(socket)))
        return;
    struct iovec all = {size ? buffer->bytes + buffer->start : NULL, size};
    ssize_t result = tow_tcp_write(socket, &all, 1);
    tow_tcp_consume(buffer, account(socket, result, errno, all.iov_len));
    socket->link->sender.corked_at = 0;
}

/* Adds a record to the buffer, but for its first `sent` bytes. */
static void append(tow_tcp_link *link, const tow_tcp_header *header, const tow_span *payload,
                   size_t sent)
{
    tow_tcp_buffer *buffer = &link->control.out.buffer;
    size_t header_size = tow_tcp_header_size(header), size = header_size + payload->size;
    if (sent == size || !tow_tcp_reserve(link, buffer, tow_tcp_buffered(buffer) + size))
        return;
    char *record = buffer->bytes + buffer->end;
    memcpy(record, header, sizeof *header);
    if (header_size > sizeof *header)
        memset(record + sizeof *header, 0, header_size - sizeof *header);
    tow_span_read(payload, 0, record + header_size, payload->size);
    buffer->end += size;
    buffer->start += sent;
}

/* The buffer's frames, if it has any, leave in the same call. */
TOW_NOINLINE static void send_uncopied(tow_tcp_link *link, const tow_tcp_header *header,
                                       const tow_span *payload)
{
    tow_tcp_socket *socket = &link->control;
    tow_tcp_buffer *buffer = &socket->out.buffer;
    tow_tcp_padded_header padded = {.header = *header};
    size_t earlier = tow_tcp_buffered(buffer), header_size = tow_tcp_header_size(header);
    struct iovec vectors[] = {{earlier ? buffer->bytes + buffer->start : NULL, earlier},
                              {&padded, header_size},
                              {payload->data, payload->size}};
    ssize_t result = tow_tcp_write(socket, vectors, TOW_COUNT(vectors));
    size_t sent = account(socket, result, errno, earlier + header_size + payload->size);
    tow_tcp_consume(buffer, TOW_MIN(sent, earlier));
    append(link, header, payload, sent - TOW_MIN(sent, earlier));
    link->sender.corked_at = 0;
}

void tow_tcp_cork(tow_tcp_sender *sender, bool corked)
{
    sender->corked = corked;
    if (corked && sender->burst) {
        sender->bursting = sender->burst > BURST_MIN;
        sender->burst = 0;
    }
}

/* How many frames leave one by one before any is corked. */
static unsigned lone_frames(const tow_tcp_sender *sender)
{
    return sender->bursting ? 1 : BURST_MIN;
}

/* Whether the frame that was just added may wait for those that follow it. */
static bool cork(tow_tcp_link *link)
{
    if (tow_tcp_buffered(&link->control.out.buffer) >= BATCH)
        return false;
    if (link->sender.corked)
        return true;
    if (++link->sender.burst <= lone_frames(&link->sender))
        return false;
    uint64_t now = tow_now(), gap = now - link->sender.sent_at;
    link->sender.sent_at = now;
    if (gap > BURST_GAP || (link->sender.corked_at && now - link->sender.corked_at > CORK_MAX))
        return false;
    if (!link->sender.corked_at) {
        link->sender.corked_at = now;
        tow_poller_disarm_soon(link->link.engine, &link->poller, 2 * CORK_MAX);
    }
    return true;
}

bool tow_tcp_has_room(const tow_tcp_link *link)
{
    return tow_tcp_buffered(&link->control.out.buffer) < BATCH && !link->control.send_failed;
}

TOW_HOT bool tow_tcp_send(tow_link *base, const tow_frame *frame, const tow_span *payload)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    tow_tcp_socket *socket = &link->control;
    tow_tcp_header header = {payload->size, *frame};
    if (!tow_tcp_has_room(link) || !tow_link_usable(base)) {
        base->wants_room = true;
        return false;
    }
    if (payload->size > COPIED_MAX && !payload->pieces && may_write_frames(socket)) {
        send_uncopied(link, &header, payload);
    } else {
        append(link, &header, payload, 0);
        if (cork(link))
            return true;
        tow_tcp_flush(socket);
    }
    if (link->sender.burst >= lone_frames(&link->sender))
        link->sender.sent_at = tow_now();
    if (tow_tcp_buffered(&socket->out.buffer) || !socket->out.ready)
        tow_poller_disarm(base->engine, &link->poller);
    return true;
}

void tow_tcp_deliver(tow_link *base, tow_transfer *transfer)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    if (transfer->size <= TOW_TCP_SMALL_TRANSFER)
        tow_list_move(&link->sender.small, &transfer->link);
    tow_poller_disarm(base->engine, &link->poller);
}

/* The queue that this socket's next chunk comes from, or NULL. */
static tow_list *next_queue(const tow_tcp_socket *socket)
{
    tow_tcp_link *link = socket->link;
    bool is_control = socket == &link->control;
    bool large = !tow_list_empty(&link->link.outbound) && (!is_control || link->socket_count == 1);
    if (is_control && !tow_list_empty(&link->sender.small) &&
        !(large && link->sender.small_went_last))
        return &link->sender.small;
    return large ? &link->link.outbound : NULL;
}

static void resize_chunks(tow_tcp_socket *socket, size_t size)
{
    socket->chunking.size = TOW_MIN(TOW_MAX(size, CHUNK_MIN), TOW_TCP_CHUNK_MAX);
}

/* Bytes that wait in the kernel leave the cache before they are sent. So a thread that is waiting
 * anyway feeds the socket in small steps. The node's thread does that only on a fast link, and
 * while it has a core. Otherwise it gives the kernel a whole chunk to go on with, and can sleep. */
static void limit_unsent(tow_tcp_socket *socket, const tow_transfer *transfer)
{
    const tow_engine *engine = socket->link->link.engine;
    size_t limit = TOW_MAX(socket->chunking.size, UNSENT_MIN);
    if (tow_engine_awaited(engine) || (limit >= FAST_CHUNK && !tow_background_lacks_core(engine)))
        limit = transfer->size <= IN_CACHE ? TOW_MIN(limit, UNSENT_IN_CACHE) : UNSENT_MIN;
    if (limit != socket->chunking.unsent_limit)
        tow_tcp_limit_unsent(socket, limit);
    socket->chunking.unsent_limit = limit;
}

/* The kernel asks at each write whether the sender or the network is the limit. Within a longer
 * write than one packet of segmentation offload, BBR takes the sender's speed for the network's,
 * and then paces later transfers at that or less: at half their speed between containers. */
static size_t longest_write(const tow_tcp_socket *socket, const tow_transfer *transfer)
{
    bool large = transfer->size > UNPACED_MAX;
    return large && socket->chunking.under_bbr ? TOW_TCP_ONE_PACKET : SIZE_MAX;
}

static void begin_chunk(tow_tcp_socket *socket, tow_list *queue)
{
    tow_transfer *transfer = tow_transfer_first(queue);
    tow_tcp_flow *out = &socket->out;
    if (!socket->chunking.size) {
        resize_chunks(socket, TOW_TCP_SMALL_TRANSFER);
        socket->chunking.under_bbr = tow_tcp_uses_bbr(socket);
    }
    limit_unsent(socket, transfer);
    socket->chunking.write_max = longest_write(socket, transfer);
    out->transfer = transfer;
    out->offset = transfer->done;
    out->left = TOW_MIN(transfer->size - transfer->done, socket->chunking.size);
    socket->chunking.padded.header = (tow_tcp_header){
        out->left, {.data = {TOW_FRAME_DATA, .transfer = transfer->id, .offset = transfer->done}}};
    socket->chunking.header_left = tow_tcp_header_size(&socket->chunking.padded.header);
    socket->chunking.began_at = tow_now();
    socket->link->sender.small_went_last = queue == &socket->link->sender.small;
    transfer->requests++;
    tow_link_sent(queue, transfer, out->left);
}

/* Chunks grow by steps, since an empty socket takes one at any rate, but shrink at once. */
static void adapt_chunk_size(tow_tcp_socket *socket)
{
    uint64_t took = tow_now() - socket->chunking.began_at;
    uint64_t size = socket->chunking.padded.header.size;
    if (took > 4 * CHUNK_TIME)
        resize_chunks(socket, size * CHUNK_TIME / took);
    else if (took < CHUNK_TIME / 2 && size == socket->chunking.size)
        resize_chunks(socket, 2 * size);
}

static size_t list_zeros(size_t *size, struct iovec *vectors)
{
    static const char zeros[4096];
    size_t count = 0, covered = 0;
    for (; covered < *size && count < TOW_TCP_VECTORS; covered += vectors[count++].iov_len)
        vectors[count] = (struct iovec){(void *)zeros, TOW_MIN(*size - covered, sizeof zeros)};
    *size = covered;
    return count;
}

/* Writes on from the bytes that this request has sent, and adds to its counts. Returns whether the
 * write was as long as one may be, and the socket took all of it. */
static bool write_more(tow_tcp_socket *socket)
{
    tow_tcp_flow *out = &socket->out;
    tow_tcp_chunking *chunking = &socket->chunking;
    struct iovec vectors[1 + TOW_TCP_VECTORS];
    char *header_end = (char *)&chunking->padded + tow_tcp_header_size(&chunking->padded.header);
    size_t header = out->asked ? 0 : chunking->header_left;
    size_t sent = out->asked + header - chunking->header_left;
    size_t size = TOW_MIN(out->left - sent, chunking->write_max);
    vectors[0] = (struct iovec){header_end - header, header};
    size_t count = out->transfer ? tow_span_slice(&out->transfer->span, out->offset + sent, &size,
                                                  vectors + 1, TOW_TCP_VECTORS)
                                 : list_zeros(&size, vectors + 1);
    ssize_t result = tow_tcp_write(socket, vectors, 1 + count);
    out->error = errno;
    out->asked += header + size;
    if (result >= 0)
        out->result += result;
    else if (errno != EAGAIN && errno != EINTR)
        out->result = -1;
    return size == chunking->write_max && out->result == (ssize_t)out->asked;
}

static void run_write(tow_io *io)
{
    tow_tcp_socket *socket = TOW_CONTAINER_OF(io, tow_tcp_socket, out.io);
    tow_tcp_flow *out = &socket->out;
    out->asked = 0;
    out->result = 0;
    while (write_more(socket) && out->asked < socket->chunking.header_left + out->left) {
    }
}

static void on_written(tow_io *io)
{
    tow_tcp_socket *socket = TOW_CONTAINER_OF(io, tow_tcp_socket, out.io);
    tow_tcp_link *link = socket->link;
    tow_tcp_flow *out = &socket->out;
    tow_poller_disarm(link->link.engine, &link->poller);
    if (link->link.closing)
        return;
    size_t sent = account(socket, out->result, out->error, out->asked);
    size_t of_header = TOW_MIN(sent, socket->chunking.header_left);
    socket->chunking.header_left -= of_header;
    out->offset += sent - of_header;
    out->left -= sent - of_header;
    if (!out->left)
        adapt_chunk_size(socket);
    if (out->transfer && (!out->left || out->transfer->stopped))
        tow_link_release_if_stopped(&link->link, tow_tcp_leave_transfer(out));
}

bool tow_tcp_has_output(const tow_tcp_socket *socket)
{
    return !socket->out.io.busy && !socket->send_failed && !socket->securing &&
           (socket->out.left || tow_tcp_buffered(&socket->out.buffer) ||
            tow_tcp_has_records(socket) || next_queue(socket));
}

/* Frames go before the next chunk, but only those that are in the buffer by then. */
unsigned tow_tcp_send_poll(tow_tcp_socket *socket)
{
    tow_tcp_flow *out = &socket->out;
    if (!tow_tcp_has_output(socket))
        return TOW_IDLE;
    if (!out->ready)
        return TOW_EXPECTING;
    tow_tcp_flush(socket);
    tow_list *queue = may_write_frames(socket) ? next_queue(socket) : NULL;
    if (queue)
        begin_chunk(socket, queue);
    if (!out->left)
        return TOW_WORKED;
    out->io = (tow_io){.run = run_write, .done = on_written};
    tow_io_start(socket->link->link.engine, &out->io, out->left);
    return TOW_WORKED | TOW_COPIED;
}
