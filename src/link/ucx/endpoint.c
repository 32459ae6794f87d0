/* Connecting and closing a UCX link.
 *
 * An endpoint is always closed by force, since nothing else stops a transfer. In an orderly close,
 * both sides have acknowledged everything by then. */
#include "link/ucx/state.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>

/* The socket's end-of-file can overtake the peer's last frames. */
#define LAST_FRAMES_WAIT (100 * TOW_MS)

/* A link address is this header, and then the worker's address. UCX does not check an address, and
 * can crash on a damaged one, so it has a checksum. */
typedef struct link_address_head {
    uint32_t major, minor;
    uint64_t key, checksum;
} link_address_head;

void tow_ucx_link_activate(tow_ucx_link *link)
{
    if (tow_list_empty(&link->active))
        tow_list_append(&link->worker->active, &link->active);
    tow_poller_disarm(link->link.engine, link->link.poller);
}

static void attend(tow_link *link)
{
    tow_ucx_link_activate((tow_ucx_link *)link);
}

static void on_timer(tow_timer *timer)
{
    tow_ucx_link *link = TOW_CONTAINER_OF(timer, tow_ucx_link, timer);
    if (!link->link.closing && link->heard != link->heard_at_timer) {
        link->heard_at_timer = link->heard;
        tow_timer_start(link->link.engine, timer, link->timeout, on_timer);
        return;
    }
    tow_link_break(&link->link, "%s", link->ending_why);
    tow_ucx_link_activate(link);
}

/* Breaks the link once nothing has come for `timeout`. */
static void begin_ending(tow_ucx_link *link, uint64_t timeout, const char *why)
{
    if (link->link.closing || (link->timeout && link->timeout <= timeout))
        return;
    if (!link->timeout)
        tow_format(link->ending_why, sizeof link->ending_why, "%s", why);
    link->timeout = timeout;
    link->heard_at_timer = link->heard;
    tow_timer_start(link->link.engine, &link->timer, timeout, on_timer);
}

void tow_ucx_link_fail(tow_ucx_link *link, ucs_status_t status)
{
    char why[sizeof link->ending_why];
    tow_format(why, sizeof why, "its process ended, or the connection broke (UCX: %s)",
               tow_ucx_api.ucs_status_string(status));
    link->failed = true;
    begin_ending(link, TOW_MS, why);
}

static void on_endpoint_error(void *link, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    tow_ucx_link_fail(link, status);
}

/* Nothing is sent on the socket, so it becomes readable only at its end-of-file. */
static void on_socket(tow_source *source)
{
    tow_ucx_link *link = TOW_CONTAINER_OF(source, tow_ucx_link, socket);
    if (recv(source->fd, &(char){0}, 1, MSG_DONTWAIT) < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    tow_source_stop(link->link.engine, source);
    begin_ending(link, LAST_FRAMES_WAIT, TOW_HUNG_UP_TEXT);
}

tow_status tow_ucx_take_socket(tow_link *base, int socket)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    /* It may be idle for hours, and firewalls forget such connections. */
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){60}, sizeof(int));
    link->socket = (tow_source){socket, on_socket};
    tow_status status = tow_source_watch(base->engine, &link->socket, EPOLLIN);
    if (status != TOW_OK)
        link->socket.fd = -1;
    return status;
}

static void discard(tow_link *base)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    tow_ucx_worker *worker = link->worker;
    tow_link_free(base);
    tow_list_remove(&link->active);
    tow_index_remove(&worker->links, &link->keyed);
    free(link);
    tow_ucx_worker_release(worker);
}

static void close_link(tow_link *base)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    base->closing = true;
    tow_source_stop(base->engine, &link->socket);
    tow_socket_close(&link->socket.fd);
    tow_ucx_link_activate(link);
}

/* Returns UCX's request, if it made one. */
static void *close_endpoint(tow_ucx_link *link)
{
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = tow_ucx_api.ucp_ep_close_nbx(link->endpoint, &params);
    link->endpoint = NULL;
    return UCS_PTR_IS_PTR(request) ? request : NULL;
}

static bool done_with_endpoint(tow_ucx_link *link)
{
    if (link->endpoint) {
        link->close_request = close_endpoint(link);
        /* An idle queue pair takes the peer's accesses until the worker's next progress. */
        tow_ucx_link_activate(link);
        return false;
    }
    if (link->close_request &&
        tow_ucx_api.ucp_request_check_status(link->close_request) != UCS_INPROGRESS) {
        tow_ucx_api.ucp_request_free(link->close_request);
        link->close_request = NULL;
    }
    return !link->close_request;
}

static unsigned finish_closing(tow_ucx_link *link)
{
    tow_link *base = &link->link;
    if (!done_with_endpoint(link) || link->packets || link->chunks || link->receives ||
        link->accesses || base->holds) {
        tow_timer_start(base->engine, &link->timer, TOW_MS / 10, on_timer);
        return TOW_IDLE;
    }
    tow_timer_stop(base->engine, &link->timer);
    base->events->closed(base->user);
    discard(base);
    return TOW_WORKED;
}

unsigned tow_ucx_link_progress(tow_ucx_link *link)
{
    unsigned found = tow_ucx_pump(link);
    tow_link_report(&link->link);
    return link->link.closing ? finish_closing(link) : found;
}

static void add_transport(tow_link *link, const char *name, const char *device)
{
    tow_transport entry = {0};
    tow_format(entry.name, sizeof entry.name, "%s", name);
    tow_format(entry.device, sizeof entry.device, "%s", device);
    for (size_t i = 0; i < link->transport_count; i++)
        if (!memcmp(&link->transports[i], &entry, sizeof entry))
            return;
    if (link->transport_count < TOW_TRANSPORTS_MAX)
        link->transports[link->transport_count++] = entry;
}

/* The start of a newer UCX's ucp_ep_attr_t, which the headers of 1.13 lack. */
typedef struct endpoint_attributes {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local, remote;
    struct transport_entry {
        const char *transport, *device;
    } *entries;
    unsigned count;
    size_t entry_size;
} endpoint_attributes;

enum { FIELD_TRANSPORTS = 1 << 3, LANES_MAX = 64 };

#if UCP_API_MINOR >= 16
_Static_assert(offsetof(endpoint_attributes, entry_size) ==
                       offsetof(ucp_ep_attr_t, transports.entry_size) &&
                   sizeof(struct transport_entry) <= sizeof(ucp_transport_entry_t) &&
                   (int)FIELD_TRANSPORTS == (int)UCP_EP_ATTR_FIELD_TRANSPORTS,
               "as UCX declares it");
#endif

static void query_transports(tow_ucx_link *link)
{
    struct transport_entry entries[LANES_MAX] = {0};
    union {
        endpoint_attributes ours;
        ucp_ep_attr_t theirs;
    } attributes = {.ours = {FIELD_TRANSPORTS, .entries = entries, LANES_MAX, sizeof *entries}};
    if (tow_ucx_api.ucp_ep_query(link->endpoint, &attributes.theirs) != UCS_OK)
        return;
    for (unsigned i = 0; i < attributes.ours.count; i++)
        add_transport(&link->link, entries[i].transport, entries[i].device);
}

/* Older versions only print an endpoint's lanes, as "lane[0]:  1:rc_verbs/mlx5_0:1.0 md[1] ...". */
static void parse_transports(tow_ucx_link *link)
{
    char text[8192] = "";
    FILE *stream = fmemopen(text, sizeof text - 1, "w");
    if (!stream)
        return;
    tow_ucx_api.ucp_ep_print_info(link->endpoint, stream);
    (void)fclose(stream);
    for (const char *lane = text; (lane = strstr(lane + 1, " lane["));) {
        char name[32], device[40];
        if (sscanf(lane, " lane[%*[0-9]]: %*[0-9]:%31[^/]/%39s", name, device) != 2)
            continue;
        char *path = strrchr(device, '.');
        if (path)
            *path = '\0';
        add_transport(&link->link, name, device);
    }
}

static double ask_time(const tow_ucx_link *link, size_t size, double otherwise)
{
    ucp_ep_evaluate_perf_param_t params = {.field_mask = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE,
                                           .message_size = size};
    ucp_ep_evaluate_perf_attr_t answer = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    bool known = tow_ucx_api.ucp_ep_evaluate_perf(link->endpoint, &params, &answer) == UCS_OK;
    return known && answer.estimated_time > 0 ? answer.estimated_time : otherwise;
}

/* UCX's figures come from the devices' nominal speeds. */
static void learn_speed(tow_ucx_link *link)
{
    const size_t large = 1 << 30;
    link->link.latency = ask_time(link, 1, 10e-6);
    link->link.bandwidth = (double)large / ask_time(link, large, 1);
}

static tow_status read_link_address(const char *link_address, size_t size, link_address_head *head)
{
    if (size > sizeof *head)
        memcpy(head, link_address, sizeof *head);
    if (size <= sizeof *head ||
        head->checksum != tow_hash(link_address + sizeof *head, size - sizeof *head))
        return tow_fail(TOW_CONNECT_ERROR, "the other side's handshake is malformed");
    /* Mixed versions can abort the older process. */
    if (head->major != tow_ucx_api.major || head->minor != tow_ucx_api.minor)
        return tow_fail(
            TOW_CONNECT_ERROR,
            "one side has UCX %u.%u and the other %u.%u, which cannot be mixed. Install "
            "the same on both, or choose it with TOWLINE_UCX_LIBRARY",
            head->major, head->minor, tow_ucx_api.major, tow_ucx_api.minor);
    return TOW_OK;
}

static bool uses(const tow_link *link, const char *prefix)
{
    for (size_t i = 0; i < link->transport_count; i++)
        if (!strncmp(link->transports[i].name, prefix, strlen(prefix)))
            return true;
    return false;
}

/* On EFA, UCX has no completion events, for srd or for ud_verbs, and yet arms its worker. It does
 * not say which cards those are, so ud_verbs counts on any, unless it only assists rc. */
static bool may_lack_events(const tow_link *link)
{
    return uses(link, "srd") || (uses(link, "ud_verbs") && !uses(link, "rc"));
}

/* Closing a reliable connection stops a peer's accesses. With DC, a peer that counts as lost
 * could still write. */
static bool closes_for_good(const tow_link *link)
{
    return uses(link, "rc") && !uses(link, "dc");
}

static tow_status attach(tow_link *base, int socket, const void *link_address, size_t size)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    link_address_head head;
    tow_status status = read_link_address(link_address, size, &head);
    if (status == TOW_OK && socket >= 0)
        status = tow_ucx_take_socket(base, socket);
    if (status != TOW_OK)
        return status;
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)((const char *)link_address + sizeof head),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {on_endpoint_error, link}};
    tow_ucx_clear_warning();
    tow_poller_disarm(base->engine, base->poller);
    ucs_status_t result = tow_ucx_api.ucp_ep_create(link->worker->handle, &params, &link->endpoint);
    if (result != UCS_OK) {
        tow_source_stop(base->engine, &link->socket);
        return tow_fail(
            TOW_CONNECT_ERROR,
            "UCX finds no way from %s to the other side's RDMA ports (%s). " TOW_UNREACHABLE_CURE,
            link->worker->context->devices, tow_ucx_explain(result));
    }
    link->their_key = head.key;
    (tow_ucx_api.minor >= 16 ? query_transports : parse_transports)(link);
    learn_speed(link);
    link->worker->lacks_events |= may_lack_events(base);
    if (closes_for_good(base))
        base->windows = &tow_ucx_windows;
    if (base->windows && tow_ucx_knows_gpus())
        base->direct = &tow_ucx_direct;
    return TOW_OK;
}

static tow_status create(tow_ucx_worker *worker, tow_link **made)
{
    static const tow_link_methods methods = {.attach = attach,
                                             .discard = discard,
                                             .send = tow_ucx_send,
                                             .expect = tow_ucx_expect,
                                             .deliver = tow_ucx_deliver,
                                             .stop = tow_link_stop,
                                             .close = close_link,
                                             .attend = attend};
    link_address_head head = {tow_ucx_api.major, tow_ucx_api.minor, 0,
                              tow_hash((const char *)worker->address, worker->address_size)};
    size_t link_address_size = sizeof head + worker->address_size;
    tow_status status = tow_random(&head.key, sizeof head.key);
    if (status != TOW_OK)
        return status;
    tow_ucx_link *link = calloc(1, sizeof *link + link_address_size);
    if (!link)
        return tow_fail_memory();
    tow_link_init(&link->link, &methods, worker->engine, &worker->poller);
    link->worker = worker;
    link->socket.fd = -1;
    tow_list_init(&link->active);
    tow_list_init(&link->stopped);
    tow_index_add(&worker->links, &link->keyed, NULL, head.key, 0);
    memcpy(link->link_address, &head, sizeof head);
    memcpy(link->link_address + sizeof head, worker->address, worker->address_size);
    link->link.link_address = link->link_address;
    link->link.link_address_size = link_address_size;
    *made = &link->link;
    return TOW_OK;
}

tow_status tow_ucx_prepare(tow_ucx *ucx, uint64_t instance, tow_link **link)
{
    tow_ucx_worker *worker;
    tow_ucx_clear_warning();
    tow_status status = tow_ucx_check_descriptors();
    if (status == TOW_OK)
        status = tow_ucx_worker_get(ucx, instance, &worker);
    if (status != TOW_OK)
        return status;
    status = create(worker, link);
    tow_ucx_worker_release(worker);
    return status;
}
