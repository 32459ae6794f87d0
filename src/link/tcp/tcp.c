/* A TCP link's life, its poll and its sleep. */
#include "link/tcp/state.h"

#include <sys/epoll.h>

void tow_tcp_init(tow_tcp *tcp, tow_engine *engine)
{
    tcp->engine = engine;
    tow_list_init(&tcp->polling);
}

static void discard(tow_link *base)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    for (size_t i = 0; i < link->socket_count; i++) {
        tow_tcp_socket *socket = link->sockets[i];
        tow_socket_close(&socket->source.fd);
        tow_tls_free(socket->tls);
        free(socket->in.buffer.bytes);
        free(socket->out.buffer.bytes);
        if (i)
            free(socket);
    }
    explicit_bzero(&link->key, sizeof link->key);
    tow_link_free(base);
    free(link);
}

static bool has_io_running(const tow_tcp_link *link)
{
    for (size_t i = 0; i < link->socket_count; i++)
        if (link->sockets[i]->in.io.busy || link->sockets[i]->out.io.busy)
            return true;
    return false;
}

static void close_link(tow_link *base)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    tow_tcp_flush(&link->control);
    base->closing = true;
    tow_timer_stop(base->engine, &link->trim_timer);
    tow_timer_stop(base->engine, &link->demand_timer);
    for (size_t i = 0; i < link->socket_count; i++)
        tow_source_stop(base->engine, &link->sockets[i]->source);
    tow_poller_disarm(base->engine, &link->poller);
}

/* The sockets stay open while an I/O request has them, or their numbers could pass to others. */
static unsigned finish_closing(tow_tcp_link *link)
{
    if (has_io_running(link) || link->link.holds)
        return TOW_IDLE;
    link->link.events->closed(link->link.user);
    tow_list_remove(&link->polling);
    tow_poller_remove(&link->poller);
    discard(&link->link);
    return TOW_WORKED;
}

/* With one socket to look at, and only for frames, to read it costs no more than to ask. */
static void learn_readiness(tow_tcp_link *link)
{
    const tow_list *polling = &link->tcp->polling;
    tow_tcp_socket *control = &link->control;
    bool only_frames =
        !control->in.left && control->out.ready &&
        (link->socket_count == 1 || !(link->link.inbound.keys || link->data_sockets_busy));
    if (polling->next == polling->prev && only_frames)
        control->in.ready = true;
    else if (!link->scanned && !tow_tcp_has_input(control))
        tow_tcp_scan(link->tcp);
    link->scanned = false;
}

static unsigned poll_link(tow_poller *poller)
{
    tow_tcp_link *link = TOW_CONTAINER_OF(poller, tow_tcp_link, poller);
    tow_link *base = &link->link;
    unsigned found = TOW_IDLE;
    if (tow_link_usable(base) && !tow_engine_satisfied(base->engine)) {
        tow_tcp_flush(&link->control);
        learn_readiness(link);
    }
    tow_tcp_cork(&link->sender, true);
    for (size_t i = 0; i < link->socket_count; i++)
        found |= link->sockets[i]->ended ? TOW_IDLE : tow_tcp_receive_poll(link->sockets[i]);
    if (base->wants_room && tow_tcp_has_room(link) && tow_link_usable(base)) {
        base->wants_room = false;
        base->events->room(base->user);
        found |= TOW_WORKED;
    }
    tow_tcp_cork(&link->sender, false);
    link->data_sockets_busy = false;
    for (size_t i = 0; i < link->socket_count && tow_link_usable(base); i++) {
        tow_tcp_socket *socket = link->sockets[i];
        found |= tow_tcp_send_poll(socket);
        link->data_sockets_busy |=
            i && (socket->in.left || socket->out.left || !socket->out.ready || socket->securing);
    }
    if (!tow_link_usable(base)) {
        tow_link_report(base);
        return finish_closing(link);
    }
    poller->used |= found & TOW_WORKED;
    /* Whether the peer had to be woken cannot be known, and its answer takes a while in any case.
     */
    return found | TOW_PEER_WOKEN;
}

static void on_ready(tow_source *source)
{
    tow_tcp_socket *socket = TOW_CONTAINER_OF(source, tow_tcp_socket, source);
    /* A link that waits to write scans its sockets, which tells the two directions apart. */
    socket->in.ready |= socket->out.ready;
    tow_poller_disarm(socket->link->link.engine, &socket->link->poller);
}

/* A direction that has an I/O request running is not watched: its end has the poller run. */
static bool arm_socket(tow_tcp_socket *socket)
{
    bool has_output = tow_tcp_has_output(socket);
    if (tow_tcp_has_input(socket) || (has_output && socket->out.ready))
        return false;
    uint32_t events = (socket->in.io.busy ? 0 : EPOLLIN) | (has_output ? EPOLLOUT : 0);
    if (events != socket->events &&
        tow_source_watch(socket->link->link.engine, &socket->source, events) != TOW_OK)
        return false;
    socket->events = events;
    return true;
}

static bool has_no_work(tow_tcp_link *link)
{
    tow_link *base = &link->link;
    if (base->closing)
        return has_io_running(link) || base->holds;
    tow_tcp_flush(&link->control);
    if (base->broken || (base->wants_room && tow_tcp_has_room(link)))
        return false;
    for (size_t i = 0; i < link->socket_count; i++)
        if (!link->sockets[i]->ended && !arm_socket(link->sockets[i]))
            return false;
    return true;
}

static bool arm(tow_poller *poller)
{
    tow_tcp_link *link = TOW_CONTAINER_OF(poller, tow_tcp_link, poller);
    if (!has_no_work(link))
        return false;
    tow_list_remove(&link->polling);
    return true;
}

static void disarm(tow_poller *poller)
{
    tow_tcp_link *link = TOW_CONTAINER_OF(poller, tow_tcp_link, poller);
    link->scanned = false;
    tow_list_move(&link->tcp->polling, &link->polling);
}

static void report_demand(tow_timer *timer)
{
    tow_tcp_link *link = TOW_CONTAINER_OF(timer, tow_tcp_link, demand_timer);
    void (*on_demand)(void *) = link->on_demand;
    link->on_demand = NULL;
    on_demand(link->link.user);
}

static void note_transfer(tow_link *base, const tow_transfer *transfer)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    if (link->on_demand && transfer->size > TOW_TCP_SMALL_TRANSFER && !link->demand_timer.due &&
        !base->closing)
        tow_timer_start(base->engine, &link->demand_timer, 0, report_demand);
}

static void deliver(tow_link *link, tow_transfer *transfer)
{
    note_transfer(link, transfer);
    tow_tcp_deliver(link, transfer);
}

static void expect(tow_link *link, tow_transfer *transfer, tow_buffer_descriptor *descriptor)
{
    note_transfer(link, transfer);
    tow_link_add_inbound(link, transfer);
    descriptor->count = 0;
    tow_poller_disarm(link->engine, link->poller);
}

static void leave_if_idle(tow_tcp_flow *flow, const tow_transfer *transfer)
{
    if (flow->transfer == transfer && !flow->io.busy)
        tow_tcp_leave_transfer(flow);
}

static bool stop(tow_link *base, tow_transfer *transfer)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    for (size_t i = 0; i < link->socket_count && transfer->requests; i++) {
        leave_if_idle(&link->sockets[i]->in, transfer);
        leave_if_idle(&link->sockets[i]->out, transfer);
    }
    return tow_link_stop(base, transfer);
}

static tow_status add_socket(tow_tcp_link *link, tow_tcp_socket *socket, int fd)
{
    *socket = (tow_tcp_socket){link, {fd, on_ready}, EPOLLIN, .out.ready = true};
    tow_status status = link->link.encrypted ? tow_tcp_start_tls(socket) : TOW_OK;
    if (status == TOW_OK)
        status = tow_source_watch(link->link.engine, &socket->source, EPOLLIN);
    if (status != TOW_OK) {
        tow_tls_free(socket->tls);
        return status;
    }
    tow_tcp_configure(fd, link->link.transports[0].device);
    link->sockets[link->socket_count++] = socket;
    tow_poller_disarm(link->link.engine, &link->poller);
    return TOW_OK;
}

static tow_status attach(tow_link *base, int socket, const void *link_address, size_t size)
{
    (void)link_address, (void)size;
    tow_tcp_link *link = (tow_tcp_link *)base;
    return add_socket(link, &link->control, socket);
}

int tow_tcp_control_socket(const tow_link *link)
{
    return link->methods->attach == attach ? ((const tow_tcp_link *)link)->control.source.fd : -1;
}

void tow_tcp_watch_demand(tow_link *link, void (*on_demand)(void *user))
{
    ((tow_tcp_link *)link)->on_demand = on_demand;
}

tow_status tow_tcp_add_data_socket(tow_link *base, int socket)
{
    tow_tcp_link *link = (tow_tcp_link *)base;
    if (link->socket_count == TOW_COUNT(link->sockets) || !tow_link_usable(base))
        return tow_fail(TOW_LIMIT_EXCEEDED, "the link takes no more sockets");
    tow_tcp_socket *made = malloc(sizeof *made);
    tow_status status = made ? add_socket(link, made, socket) : tow_fail_memory();
    if (status != TOW_OK)
        free(made);
    return status;
}

tow_status tow_tcp_prepare(tow_tcp *tcp, const char *interface, double bandwidth, tow_link **made)
{
    static const tow_link_methods methods = {.attach = attach,
                                             .discard = discard,
                                             .send = tow_tcp_send,
                                             .expect = expect,
                                             .deliver = deliver,
                                             .stop = stop,
                                             .close = close_link,
                                             .on_beat = tow_tcp_on_beat};
    tow_tcp_link *link = calloc(1, sizeof *link);
    if (!link)
        return tow_fail_memory();
    tow_link *base = *made = &link->link;
    tow_link_init(base, &methods, tcp->engine, &link->poller);
    link->tcp = tcp;
    link->poller = (tow_poller){.poll = poll_link, .arm = arm, .disarm = disarm};
    tow_list_init(&link->polling);
    tow_tcp_sender_init(&link->sender);
    base->payload_max = TOW_TCP_PAYLOAD_MAX;
    base->first_chunk = TOW_TCP_ONE_PACKET;
    /* The order of magnitude on loopback, and on a data centre's Ethernet. */
    bool loopback = !strcmp(interface, "lo");
    base->latency = loopback ? 5e-6 : 25e-6;
    base->bandwidth = loopback ? 4e9 : bandwidth > 0 ? bandwidth : 1.25e9;
    tow_transport *transport = &base->transports[base->transport_count++];
    tow_format(transport->name, sizeof transport->name, "tcp");
    tow_format(transport->device, sizeof transport->device, "%s", interface);
    return TOW_OK;
}
