/* What a TCP link does at each heartbeat: it rides out outages, and watches its data sockets.
 *
 * After an outage nothing moves until the kernel retransmits, and it doubles its wait each time. So
 * a link that has lost packets shortens that wait where the kernel allows it, and asks its user for
 * the time that the next retransmission needs. A frozen peer gets no such time, since its kernel
 * still acknowledges.
 *
 * Each data socket carries an empty chunk at every beat, so that no firewall or proxy takes it for
 * idle. One that stays silent while the control socket is heard breaks the link. Its end-of-file
 * counts only as silence, because it may overtake the last frames on the control socket. */
#include "link/tcp/state.h"

#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Since Linux 6.15. */
#endif

#define RTO_MIN (200 * TOW_MS)
#define RTO_HURRIED TOW_SECOND /* The least that TCP_RTO_MAX_MS takes. */
#define RTO_MAX (120 * TOW_SECOND)

static struct tcp_info read_info(const tow_tcp_socket *socket)
{
    struct tcp_info info = {0};
    getsockopt(socket->source.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

static bool is_losing_packets(const struct tcp_info *info)
{
    return info->tcpi_retransmits || info->tcpi_probes > 1;
}

static bool was_heard(const struct tcp_info *info, uint64_t beat)
{
    return info->tcpi_last_data_recv * TOW_MS <= beat + beat / 2 + 10 * TOW_MS;
}

static bool set_milliseconds(const tow_tcp_socket *socket, int option, uint64_t time)
{
    int value = (int)TOW_MIN(time / TOW_MS, INT_MAX);
    return setsockopt(socket->source.fd, IPPROTO_TCP, option, &value, sizeof value) == 0;
}

/* Quick retransmissions would use up the kernel's count of them, so a time limit replaces that. It
 * is set only while packets are lost, since it would also end a connection to a stopped process. */
static void pace_retransmissions(tow_tcp_socket *socket, bool hurry, uint64_t timeout)
{
    if (hurry == socket->health.hurried)
        return;
    uint64_t limit = 3 * TOW_MIN(timeout, INT_MAX * TOW_MS) + RTO_MAX;
    set_milliseconds(socket, TCP_USER_TIMEOUT, hurry ? limit : 0);
    set_milliseconds(socket, TCP_RTO_MAX_MS, hurry ? RTO_HURRIED : RTO_MAX);
    socket->health.hurried = hurry;
}

static bool kernel_can_hurry(const tow_tcp_socket *socket)
{
    int value;
    return getsockopt(socket->source.fd, IPPROTO_TCP, TCP_RTO_MAX_MS, &value,
                      &(socklen_t){sizeof value}) == 0;
}

/* From a lost packet to its first retransmission that comes after `timeout`. The kernel's timers
 * may be an eighth late. The peer's kernel is taken to be like ours. */
static uint64_t time_to_recover(const tow_tcp_socket *socket, uint64_t round_trip, uint64_t timeout)
{
    uint64_t step = RTO_MIN + round_trip, total = step;
    uint64_t longest = kernel_can_hurry(socket) ? RTO_HURRIED : RTO_MAX;
    while (total < timeout && 2 * step <= longest)
        total += step *= 2;
    return round_trip + (total < timeout ? timeout + longest + longest / 8 : total + total / 8);
}

static void send_keepalive(tow_tcp_socket *socket)
{
    static const tow_tcp_header empty = {.frame.kind = TOW_FRAME_DATA};
    tow_tcp_buffer *buffer = &socket->out.buffer;
    if (socket->out.left || tow_tcp_buffered(buffer) ||
        !tow_tcp_reserve(socket->link, buffer, sizeof empty))
        return;
    memcpy(buffer->bytes + buffer->end, &empty, sizeof empty);
    buffer->end += sizeof empty;
    tow_tcp_flush(socket);
    if (tow_tcp_has_output(socket))
        tow_poller_disarm(socket->link->link.engine, &socket->link->poller);
}

void tow_tcp_note_verified(tow_tcp_socket *socket)
{
    socket->health.verified = true;
}

void tow_tcp_end_data_socket(tow_tcp_socket *socket)
{
    socket->ended = socket->send_failed = true;
    tow_source_stop(socket->link->link.engine, &socket->source);
}

static void watch_data_socket(tow_tcp_socket *socket, bool control_heard, uint64_t beat,
                              uint64_t timeout)
{
    struct tcp_info info = read_info(socket);
    pace_retransmissions(socket, is_losing_packets(&info), timeout);
    /* A TLS record whose length was altered would swallow keepalives for a long time. */
    bool heard = !socket->ended && (socket->tls ? socket->health.verified : was_heard(&info, beat));
    socket->health.verified = false;
    socket->health.silence = heard || !control_heard ? 0 : socket->health.silence + beat;
    if (socket->health.silence > timeout && socket->health.silence - timeout > RTO_HURRIED)
        tow_link_break(&socket->link->link,
                       "a data socket %s while heartbeats still come. Check the firewalls and "
                       "proxies on the way",
                       socket->ended ? "was closed" : "has passed nothing for peer_timeout");
    else
        send_keepalive(socket);
}

uint64_t tow_tcp_on_beat(tow_link *base, uint64_t beat, uint64_t timeout)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    struct tcp_info info = read_info(&link->control);
    bool heard = was_heard(&info, beat), losing = is_losing_packets(&info);
    pace_retransmissions(&link->control, losing, timeout);
    link->control.health.in_outage = losing || (link->control.health.in_outage && !heard);
    for (size_t i = 1; i < link->socket_count; i++)
        watch_data_socket(link->sockets[i], heard && !losing, beat, timeout);
    if (!link->control.health.in_outage || timeout > UINT32_MAX * TOW_MS)
        return 0;
    /* The peer's first lost packet left within a beat of the last one that came. */
    uint64_t due = beat + time_to_recover(&link->control, info.tcpi_rtt * TOW_US, timeout);
    uint64_t passed = info.tcpi_last_data_recv * TOW_MS;
    return heard || passed >= due ? 0 : due - passed;
}
