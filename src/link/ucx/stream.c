/* The TCP socket that a UCX link keeps from its handshake. Its end-of-file reports a death at once,
 * on any transport.
 *
 * Where UCX would only use a second socket over the same interface, bulk data takes this one: each
 * transfer as its id and then its bytes, straight from buffer to buffer. UCX's TCP transport copies
 * them once more, and its way round that can abort a process whose peer leaves in mid-message. The
 * sender chooses; the receiver takes either. */
#include "link/ucx/state.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/* For one system call, during which the node is locked. At 1 MiB, loopback is a quarter slower. */
enum { BYTES_MAX = 8 << 20, PIECES_MAX = 256 };

static tow_ucx_link *link_of(tow_ucx_stream *stream)
{
    return TOW_CONTAINER_OF(stream, tow_ucx_link, stream);
}

/* Returns the bytes that moved, which are none if the socket is not ready or has ended. */
static size_t outcome(tow_ucx_stream *stream, ssize_t result)
{
    if (result > 0) {
        link_of(stream)->heard++;
        return (size_t)result;
    }
    if (result == 0 || (errno != EAGAIN && errno != EINTR)) {
        stream->ended = true;
        tow_source_stop(link_of(stream)->link.engine, &stream->source);
        tow_ucx_link_hung_up(link_of(stream));
    }
    return 0;
}

static bool write_some(tow_ucx_stream *stream, tow_transfer *transfer)
{
    struct iovec pieces[1 + PIECES_MAX] = {
        {(char *)&transfer->id + stream->id_written, sizeof transfer->id - stream->id_written}};
    size_t size = TOW_MIN(transfer->size - transfer->done, BYTES_MAX);
    struct msghdr message = {.msg_iov = pieces};
    message.msg_iovlen =
        1 + tow_span_slice(&transfer->span, transfer->done, &size, pieces + 1, PIECES_MAX);
    size_t count = outcome(stream, sendmsg(stream->source.fd, &message, MSG_NOSIGNAL));
    size_t of_id = TOW_MIN(count, pieces[0].iov_len);
    stream->id_written += of_id;
    transfer->done += count - of_id;
    if (transfer->done == transfer->size)
        stream->id_written = 0;
    return count;
}

static bool read_some(tow_ucx_stream *stream)
{
    tow_link *link = &link_of(stream)->link;
    int fd = stream->source.fd;
    if (stream->id_read < sizeof stream->id)
        stream->id_read += outcome(stream, recv(fd, (char *)&stream->id + stream->id_read,
                                                sizeof stream->id - stream->id_read, 0));
    tow_transfer *transfer =
        stream->id_read == sizeof stream->id ? tow_link_destination(link, stream->id, 0, 0) : NULL;
    if (!transfer)
        return false;
    struct iovec pieces[PIECES_MAX];
    size_t size = TOW_MIN(transfer->size - transfer->done, BYTES_MAX);
    struct msghdr message = {.msg_iov = pieces};
    message.msg_iovlen = tow_span_slice(&transfer->span, transfer->done, &size, pieces, PIECES_MAX);
    size_t count = outcome(stream, recvmsg(fd, &message, 0));
    if (count == transfer->size - transfer->done)
        stream->id_read = 0;
    tow_link_arrived(link, transfer, count);
    return count;
}

static bool usable(tow_ucx_stream *stream)
{
    const tow_link *link = &link_of(stream)->link;
    return !stream->ended && !link->broken && !link->closing;
}

static tow_transfer *next_to_write(tow_ucx_stream *stream)
{
    return stream->carries && usable(stream) ? tow_ucx_next_to_send(&link_of(stream)->link) : NULL;
}

static unsigned poll_stream(tow_poller *poller)
{
    tow_ucx_stream *stream = TOW_CONTAINER_OF(poller, tow_ucx_stream, poller);
    const tow_link *link = &link_of(stream)->link;
    tow_transfer *transfer = next_to_write(stream);
    bool moved = transfer && write_some(stream, transfer);
    bool expecting = stream->carries && !tow_list_empty(&link->inbound);
    if (usable(stream) && (stream->signalled || expecting)) {
        stream->signalled = false;
        moved |= read_some(stream);
    }
    if (!usable(stream)) {
        tow_source_stop(link->engine, &stream->source);
        tow_poller_remove(poller);
    }
    poller->used |= moved;
    if (moved)
        return TOW_WORKED | TOW_COPIED;
    return transfer || expecting ? TOW_EXPECTING : TOW_IDLE;
}

static bool arm(tow_poller *poller)
{
    tow_ucx_stream *stream = TOW_CONTAINER_OF(poller, tow_ucx_stream, poller);
    uint32_t events = EPOLLIN | (next_to_write(stream) ? EPOLLOUT : 0);
    if (stream->signalled && usable(stream))
        return false;
    if (usable(stream) && events != stream->events &&
        tow_source_watch(link_of(stream)->link.engine, &stream->source, events) != TOW_OK)
        return false;
    stream->events = events;
    return true;
}

static void on_ready(tow_source *source)
{
    tow_ucx_stream *stream = TOW_CONTAINER_OF(source, tow_ucx_stream, source);
    tow_engine *engine = link_of(stream)->link.engine;
    if (stream->events != EPOLLIN && tow_source_watch(engine, source, EPOLLIN) == TOW_OK)
        stream->events = EPOLLIN;
    stream->signalled = true;
    tow_poller_disarm(engine, &stream->poller);
}

/* Heartbeats take UCX's socket, so they go on when a firewall forgets this one. TCP_USER_TIMEOUT
 * would also end a transfer between two stopped processes, whose kernels still answer. */
static void check(tow_timer *timer)
{
    tow_ucx_stream *stream = TOW_CONTAINER_OF(timer, tow_ucx_stream, check);
    tow_link *link = &link_of(stream)->link;
    struct tcp_info tcp = {0};
    getsockopt(stream->source.fd, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof tcp});
    bool before = stream->unanswered;
    stream->unanswered = tcp.tcpi_retransmits || tcp.tcpi_probes;
    if (before && stream->unanswered && tcp.tcpi_last_ack_recv * TOW_MS >= stream->check_every) {
        tow_link_break(link, "the connection for large messages passed nothing for peer_timeout. "
                             "Check for a firewall that drops idle connections");
    } else if (stream->unanswered || !tow_list_empty(&link->outbound)) {
        tow_timer_start(link->engine, timer, stream->check_every, check);
    }
}

void tow_ucx_stream_deliver(tow_ucx_stream *stream)
{
    tow_engine *engine = link_of(stream)->link.engine;
    if (!stream->check.due)
        tow_timer_start(engine, &stream->check, stream->check_every, check);
    tow_poller_disarm(engine, &stream->poller);
}

tow_status tow_ucx_stream_open(tow_ucx_stream *stream, int socket)
{
    stream->source = (tow_source){socket, on_ready};
    stream->poller = (tow_poller){.poll = poll_stream, .arm = arm};
    stream->events = EPOLLIN;
    /* It may be idle for hours, and firewalls forget such connections. */
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){60}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Loopback has no queue to keep short, and BBR would pace bursts there at half their speed. */
    if (!strcmp(link_of(stream)->interface, "lo"))
        setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    return tow_source_watch(link_of(stream)->link.engine, &stream->source, EPOLLIN);
}
