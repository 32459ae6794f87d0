/* The system calls of a TCP link. */
#include "link/tcp/state.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

enum { SCAN_MAX = 256 };

ssize_t tow_tcp_write(tow_tcp_socket *socket, const struct iovec *vectors, size_t count)
{
    if (socket->tls)
        return tow_tls_write(socket->tls, vectors, count);
    if (count == 1)
        return send(socket->source.fd, vectors->iov_base, vectors->iov_len, MSG_NOSIGNAL);
    struct msghdr message = {.msg_iov = (struct iovec *)vectors, .msg_iovlen = count};
    return sendmsg(socket->source.fd, &message, MSG_NOSIGNAL);
}

ssize_t tow_tcp_read(tow_tcp_socket *socket, const struct iovec *vectors, size_t count)
{
    if (socket->tls)
        return tow_tls_read(socket->tls, vectors, count);
    if (count == 1)
        return recv(socket->source.fd, vectors->iov_base, vectors->iov_len, 0);
    struct msghdr message = {.msg_iov = (struct iovec *)vectors, .msg_iovlen = count};
    return recvmsg(socket->source.fd, &message, 0);
}

void tow_tcp_configure(int socket, const char *interface)
{
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* Loopback has no queue to keep short, and BBR would pace bursts there at half their speed. */
    if (!strcmp(interface, "lo"))
        setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

bool tow_tcp_uses_bbr(const tow_tcp_socket *socket)
{
    char name[3] = "";
    getsockopt(socket->source.fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name});
    return !memcmp(name, "bbr", sizeof name);
}

void tow_tcp_limit_unsent(const tow_tcp_socket *socket, size_t size)
{
    setsockopt(socket->source.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){(int)size}, sizeof(int));
}

void tow_tcp_fail(tow_tcp_socket *socket, int error)
{
    tow_link *link = &socket->link->link;
    if (error == EFAULT)
        tow_link_break(link, "a buffer on this side is not in memory: was it freed too soon?");
    else if (socket->tls && error == EBADMSG)
        tow_link_break(link, "a TLS record was altered on the way. Check the network, and any "
                             "proxy between the hosts");
    else if (socket->securing && error == EPROTO)
        tow_link_break(link, "the TLS handshake failed (%.60s). Check any proxy between the hosts",
                       tow_tls_reason(socket->tls));
    else if (error == ENOMEM)
        tow_link_break(link, TOW_OUT_OF_MEMORY_TEXT);
    else if (error && error != ECONNRESET && error != EPIPE)
        tow_link_break(link, "the connection broke: %s", strerror(error));
    else if (socket != &socket->link->control)
        tow_tcp_end_data_socket(socket);
    else
        tow_link_break(link, TOW_HUNG_UP_TEXT);
}

typedef struct scan {
    size_t count;
    struct pollfd asked[SCAN_MAX];
    tow_tcp_socket *sockets[SCAN_MAX];
} scan;

static void finish_scan(scan *batch)
{
    if (poll(batch->asked, batch->count, 0) > 0) {
        for (size_t i = 0; i < batch->count; i++) {
            batch->sockets[i]->in.ready |= (batch->asked[i].revents & ~POLLOUT) != 0;
            batch->sockets[i]->out.ready |= (batch->asked[i].revents & ~POLLIN) != 0;
        }
    }
    batch->count = 0;
}

void tow_tcp_scan(tow_tcp *tcp)
{
    scan batch;
    batch.count = 0;
    TOW_LIST_EACH (entry, &tcp->polling) {
        tow_tcp_link *link = TOW_CONTAINER_OF(entry, tow_tcp_link, polling);
        link->scanned = true;
        for (size_t i = 0; i < link->socket_count; i++) {
            tow_tcp_socket *socket = link->sockets[i];
            short events =
                (short)((socket->in.ready ? 0 : POLLIN) | (socket->out.ready ? 0 : POLLOUT));
            if (!events)
                continue;
            batch.asked[batch.count] = (struct pollfd){socket->source.fd, events, 0};
            batch.sockets[batch.count++] = socket;
            if (batch.count == SCAN_MAX)
                finish_scan(&batch);
        }
    }
    if (batch.count)
        finish_scan(&batch);
}
