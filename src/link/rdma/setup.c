/* A link that stands in for another while RDMA is tested. It refuses every frame, so the peer's
 * first frames wait in its backlog for the link that replaces it.
 *
 * 1. In the handshake, each side sends its UCX address, or else the reason why it has none.
 * 2. The caller sends a PROBE frame over RDMA, and the callee sends one back.
 * 3. The caller alone decides, so the two sides cannot disagree. If the PROBE comes back, it goes
 *    on over RDMA, which the callee learns from the next frame. After any failure or a timeout, it
 *    writes the reason on the socket. Both sides then close their UCX links, and attach the
 *    fallback to the socket.
 *
 * The poller runs only when this link is broken or closing, and the link is replaced only when it
 * is neither. So it may be freed inside the UCX link's poll. */
#include "link/rdma/setup.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/* This leaves most of a connect's default timeout for the fallback. */
#define PROBE_TIMEOUT_MAX (10 * TOW_SECOND)

/* It fills whole packets of any MTU, so that a switch with a smaller MTU fails the probe too. */
enum { PROBE_SIZE = 8 << 10 };

/* A link address is a word that holds one of these, and then the address or the text. */
enum { UCX_ADDRESS = 1, REASON = 2 };

typedef struct setup {
    tow_link link;
    tow_poller poller;
    tow_ucx *ucx;
    tow_rdma_terms terms;
    tow_link *rdma, *fallback; /* Either may be NULL. */
    tow_source socket;
    tow_timer timer;
    bool falls_back;           /* The caller has decided so. */
    size_t reason_read;        /* By the callee, from the socket. */
    char reason[TOW_TEXT_MAX]; /* The caller writes all of these bytes. */
    uint64_t address[TOW_LINK_ADDRESS_MAX / sizeof(uint64_t)];
} setup;

static void set_address(setup *self, uint64_t kind, const void *bytes, size_t size)
{
    self->address[0] = kind;
    memcpy(self->address + 1, bytes, size);
    self->link.link_address = self->address;
    self->link.link_address_size = sizeof kind + size;
}

static void discard_if_any(tow_link **link)
{
    if (*link)
        (*link)->methods->discard(*link);
    *link = NULL;
}

static void discard(tow_link *link)
{
    setup *self = (setup *)link;
    tow_timer_stop(link->engine, &self->timer);
    tow_source_stop(link->engine, &self->socket);
    tow_poller_remove(&self->poller);
    discard_if_any(&self->rdma);
    discard_if_any(&self->fallback);
    tow_link_free(link);
    free(self);
}

/* Stops the test. The UCX link reports `closed` later. */
static void stop_probing(setup *self)
{
    tow_timer_stop(self->link.engine, &self->timer);
    tow_source_stop(self->link.engine, &self->socket);
    if (self->rdma && !self->rdma->closing)
        self->rdma->methods->close(self->rdma);
}

/* `*chosen` has taken the socket, unless `status` is a failure. Returns whether `self` is freed. */
static bool replace(setup *self, tow_link **chosen, tow_status status)
{
    if (status != TOW_OK) {
        tow_link_break(&self->link, "%s", tow_last_error());
        return false;
    }
    tow_link *link = *chosen;
    *chosen = NULL;
    self->socket.fd = -1; /* It is no longer watched. */
    self->link.events->replaced(self->link.user, link, self->falls_back ? self->reason : NULL);
    discard(&self->link);
    return true;
}

static bool use_rdma(setup *self)
{
    tow_source_stop(self->link.engine, &self->socket);
    return replace(self, &self->rdma, tow_ucx_take_socket(self->rdma, self->socket.fd));
}

/* The UCX link must have closed by now, or the node could shut UCX down under it. */
static void use_fallback(setup *self)
{
    replace(self, &self->fallback,
            self->fallback->methods->attach(self->fallback, self->socket.fd, "", 0));
}

static void fall_back(setup *self)
{
    self->falls_back = true;
    stop_probing(self);
    if (!self->rdma)
        use_fallback(self);
}

/* The caller gives RDMA up, for `reason`. The socket is idle, so it has room for that. */
static void give_up(setup *self)
{
    if (!self->fallback)
        tow_link_break(&self->link, "%s", self->reason);
    else if (send(self->socket.fd, self->reason, sizeof self->reason, MSG_NOSIGNAL) !=
             (ssize_t)sizeof self->reason)
        tow_link_break(&self->link, TOW_HUNG_UP_TEXT);
    else
        fall_back(self);
}

static void on_timer(tow_timer *timer)
{
    setup *self = TOW_CONTAINER_OF(timer, setup, timer);
    if (!*self->reason)
        tow_format(self->reason, sizeof self->reason,
                   "nothing came back over RDMA on %s. " TOW_UNREACHABLE_CURE,
                   self->rdma->transports[0].device);
    if (tow_link_usable(&self->link))
        give_up(self);
}

/* The callee writes nothing here before it has the caller's decision. */
static void on_socket(tow_source *source)
{
    setup *self = TOW_CONTAINER_OF(source, setup, socket);
    ssize_t count = recv(source->fd, self->reason + self->reason_read,
                         sizeof self->reason - self->reason_read, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (count <= 0 || self->terms.caller || !self->fallback) {
        stop_probing(self);
        tow_link_break(&self->link, count <= 0 ? TOW_HUNG_UP_TEXT : "it sent bytes out of turn");
        return;
    }
    self->reason_read += (size_t)count;
    if (self->reason_read < sizeof self->reason || !tow_link_usable(&self->link))
        return;
    self->reason[sizeof self->reason - 1] = '\0';
    tow_scrub(self->reason);
    fall_back(self);
}

/* A new link has room for it. If the link has failed, it reports `broken`. */
static void send_probe(setup *self)
{
    static char zeros[PROBE_SIZE];
    tow_span payload = tow_span_of(zeros, sizeof zeros);
    self->rdma->methods->send(self->rdma, &(tow_frame){.kind = TOW_FRAME_PROBE}, &payload);
}

static void on_rdma_frame(void *user, const tow_frame *frame, const void *payload, size_t size)
{
    setup *self = user;
    tow_link *rdma = self->rdma;
    bool probe = frame->kind == TOW_FRAME_PROBE;
    if (!tow_link_usable(&self->link))
        return;
    if (probe && !self->terms.caller)
        send_probe(self);
    else if (use_rdma(self) && !probe)
        rdma->events->frame(rdma->user, frame, payload, size);
}

static void on_rdma_room(void *user)
{
    (void)user;
}

/* The callee goes on waiting for the caller, whose probe now times out. */
static void on_rdma_broken(void *user, const char *why)
{
    setup *self = user;
    self->rdma->methods->close(self->rdma);
    if (!self->terms.caller || !tow_link_usable(&self->link))
        return;
    tow_format(self->reason, sizeof self->reason, "RDMA failed on %s: %s. " TOW_UNREACHABLE_CURE,
               self->rdma->transports[0].device, why);
    give_up(self);
}

static void on_rdma_closed(void *user)
{
    setup *self = user;
    self->rdma = NULL;
    if (!tow_link_usable(&self->link))
        tow_poller_disarm(self->link.engine, &self->poller);
    else if (self->falls_back)
        use_fallback(self);
}

/* Offers the other side this thread's last error in place of an address. */
static void note_failure(setup *self)
{
    discard_if_any(&self->rdma);
    tow_format(self->reason, sizeof self->reason, "on the node that %s, %s",
               self->terms.caller ? "connects" : "accepts", tow_last_error());
    set_address(self, REASON, self->reason, strlen(self->reason));
}

static tow_status prepare_rdma(setup *self)
{
    static const tow_link_events events = {.frame = on_rdma_frame,
                                           .room = on_rdma_room,
                                           .broken = on_rdma_broken,
                                           .closed = on_rdma_closed};
    tow_status status = tow_ucx_prepare(self->ucx, self->terms.instance, &self->rdma);
    if (status != TOW_OK)
        return status;
    if (self->rdma->link_address_size > sizeof self->address - sizeof *self->address)
        return tow_fail(TOW_LIMIT_EXCEEDED, "UCX has too many devices: name some in interfaces");
    self->rdma->events = &events;
    self->rdma->user = self;
    set_address(self, UCX_ADDRESS, self->rdma->link_address, self->rdma->link_address_size);
    return TOW_OK;
}

/* The callee starts UCX only now, when it knows that the caller has an address. */
static tow_status connect_rdma(setup *self, const char *address, size_t size)
{
    tow_status status = self->terms.caller ? TOW_OK : prepare_rdma(self);
    if (status == TOW_OK)
        status = self->rdma->methods->attach(self->rdma, -1, address, size);
    if (status == TOW_OK || !self->fallback)
        return status;
    note_failure(self);
    return TOW_OK;
}

static tow_status read_address(setup *self, const char *address, size_t size)
{
    uint64_t kind = 0;
    if (size > sizeof kind)
        memcpy(&kind, address, sizeof kind);
    if (kind == UCX_ADDRESS && !*self->reason)
        return connect_rdma(self, address + sizeof kind, size - sizeof kind);
    if (kind != REASON || !self->fallback || !address[sizeof kind])
        return tow_fail(TOW_CONNECT_ERROR, "the other side's handshake is malformed");
    /* The callee passes the caller's own reason back to it. */
    discard_if_any(&self->rdma);
    tow_format(self->reason, sizeof self->reason, "%.*s", (int)(size - sizeof kind),
               address + sizeof kind);
    tow_scrub(self->reason);
    set_address(self, REASON, self->reason, strlen(self->reason));
    return TOW_OK;
}

/* It ends before either side's peer_timeout does, with time to spare if there is a fallback. */
static uint64_t probe_timeout(const setup *self)
{
    uint64_t shorter = TOW_MIN(self->ucx->config->peer_timeout, self->terms.peer_timeout);
    return self->fallback ? TOW_MIN(shorter / 2, PROBE_TIMEOUT_MAX) : shorter / 4 * 3;
}

static tow_status attach(tow_link *link, int socket, const void *link_address, size_t size)
{
    setup *self = (setup *)link;
    self->socket.fd = socket;
    tow_status status = tow_source_watch(link->engine, &self->socket, EPOLLIN);
    if (status == TOW_OK)
        status = read_address(self, link_address, size);
    if (status != TOW_OK || !self->terms.caller)
        return status;
    if (self->rdma)
        send_probe(self);
    /* A link may not call up from a method, so even a known failure waits for the timer. */
    tow_timer_start(link->engine, &self->timer, self->rdma ? probe_timeout(self) : 0, on_timer);
    return TOW_OK;
}

static bool refuse_frame(tow_link *link, const tow_frame *frame, const tow_span *payload)
{
    (void)link, (void)frame, (void)payload;
    return false;
}

static void close_link(tow_link *link)
{
    setup *self = (setup *)link;
    link->closing = true;
    stop_probing(self);
    tow_socket_close(&self->socket.fd);
    tow_poller_disarm(link->engine, &self->poller);
}

static unsigned poll_link(tow_poller *poller)
{
    setup *self = TOW_CONTAINER_OF(poller, setup, poller);
    tow_link *link = &self->link;
    tow_link_report(link);
    if (!link->closing || self->rdma)
        return TOW_IDLE;
    link->events->closed(link->user);
    discard(link);
    return TOW_WORKED;
}

static bool arm(tow_poller *poller)
{
    const setup *self = TOW_CONTAINER_OF(poller, setup, poller);
    return self->link.closing ? self->rdma != NULL : !self->link.broken;
}

tow_status tow_rdma_prepare(tow_ucx *ucx, const tow_rdma_terms *terms, tow_link *fallback,
                            tow_link **link)
{
    /* A peer starts no transfer until it has opened, so the methods for transfers are not needed.
     */
    static const tow_link_methods methods = {
        .attach = attach, .discard = discard, .send = refuse_frame, .close = close_link};
    setup *self = calloc(1, sizeof *self);
    if (!self) {
        discard_if_any(&fallback);
        return tow_fail_memory();
    }
    tow_link_init(&self->link, &methods, ucx->engine, &self->poller);
    self->link.transports[self->link.transport_count++] = (tow_transport){"rdma", ""};
    self->poller = (tow_poller){.poll = poll_link, .arm = arm};
    self->socket = (tow_source){-1, on_socket};
    self->ucx = ucx;
    self->terms = *terms;
    self->fallback = fallback;
    tow_status status = terms->caller ? prepare_rdma(self) : TOW_OK;
    if (status != TOW_OK && !fallback) {
        discard(&self->link);
        return status;
    }
    if (status != TOW_OK)
        note_failure(self);
    *link = &self->link;
    return TOW_OK;
}
