/* Opens and closes the listening sockets of listeners and of the node's address. */
#include "peer/listen_socket.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define PAUSE (10 * TOW_MS)

void tow_listen_sockets_keep_spare(tow_conn_manager *cm)
{
    if (cm->spare < 0)
        cm->spare = eventfd(0, EFD_CLOEXEC);
}

static void watch_listen_sockets(tow_conn_manager *cm, uint32_t events)
{
    TOW_LIST_EACH (entry, &cm->listen_sockets)
        tow_source_watch(cm->engine, &TOW_CONTAINER_OF(entry, tow_listen_socket, link)->source,
                         events);
}

static void resume(tow_timer *timer)
{
    tow_conn_manager *cm = TOW_CONTAINER_OF(timer, tow_conn_manager, reopen);
    tow_listen_sockets_keep_spare(cm);
    watch_listen_sockets(cm, EPOLLIN);
}

void tow_listen_sockets_pause(tow_conn_manager *cm)
{
    watch_listen_sockets(cm, 0);
    tow_timer_start(cm->engine, &cm->reopen, PAUSE, resume);
}

static void close_listen_socket(tow_listen_socket *listen_socket)
{
    tow_list_remove(&listen_socket->link);
    tow_source_stop(listen_socket->cm->engine, &listen_socket->source);
    /* A child that is between its fork and its exec would keep the port. */
    shutdown(listen_socket->source.fd, SHUT_RDWR);
    tow_socket_close(&listen_socket->source.fd);
    if (listen_socket->listener) {
        listen_socket->listener->listen_socket = NULL;
        tow_listener_unref(listen_socket->listener);
    }
    free(listen_socket);
}

void tow_listen_sockets_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &cm->listen_sockets)
        close_listen_socket(TOW_CONTAINER_OF(entry, tow_listen_socket, link));
    tow_pending_conns_close(cm);
    tow_timer_stop(cm->engine, &cm->reopen);
    tow_socket_close(&cm->spare);
}

/* Takes the socket over. */
static tow_status add_listen_socket(tow_conn_manager *cm, int socket, tow_listen_socket **added)
{
    tow_listen_socket *listen_socket = malloc(sizeof *listen_socket);
    if (!listen_socket) {
        tow_socket_close(&socket);
        return tow_fail_memory();
    }
    *listen_socket = (tow_listen_socket){.source = {socket, tow_listen_socket_accept}, .cm = cm};
    tow_list_append(&cm->listen_sockets, &listen_socket->link);
    tow_status status = tow_source_watch(cm->engine, &listen_socket->source, EPOLLIN);
    if (status != TOW_OK) {
        close_listen_socket(listen_socket);
        return status;
    }
    tow_listen_sockets_keep_spare(cm);
    *added = listen_socket;
    return TOW_OK;
}

/* Returns a listening socket, or -1 with errno set. */
static int bind_and_listen(const struct sockaddr *address, socklen_t size)
{
    int fd = tow_socket_open(address->sa_family), on = 1, off = 0;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int error = errno;
    tow_socket_close(&fd);
    errno = error;
    return -1;
}

static tow_status open_local_listen_socket(tow_conn_manager *cm)
{
    if (!(cm->config->transports & TOW_USE_SHM))
        return TOW_OK;
    TOW_LIST_EACH (entry, &cm->listen_sockets)
        if (TOW_CONTAINER_OF(entry, tow_listen_socket, link)->local)
            return TOW_OK;
    struct sockaddr_un name;
    socklen_t size = tow_unix_name(cm->instance, &name);
    int fd = bind_and_listen((struct sockaddr *)&name, size);
    tow_listen_socket *listen_socket;
    tow_status status =
        fd < 0 ? tow_fail_errno("listen") : add_listen_socket(cm, fd, &listen_socket);
    if (status == TOW_OK)
        listen_socket->local = true;
    return status;
}

/* What a listener and the node's address both need. */
static tow_status prepare_for_callers(tow_conn_manager *cm)
{
    if (cm->closed)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    tow_status status = tow_auth_prepare(&cm->auth, cm->config);
    return status == TOW_OK ? open_local_listen_socket(cm) : status;
}

static tow_status explain_binding(const tow_sockaddr *sockaddr)
{
    int error = errno;
    char text[TOW_SOCKADDR_TEXT];
    tow_sockaddr_format(sockaddr, text);
    errno = error;
    const char *why =
        error == EADDRINUSE ? "the port is in use. Stop what has it, or let port 0 pick a free one"
        : error == EACCES   ? "this user may not. Take a port above 1023"
        : error == EADDRNOTAVAIL || error == EAFNOSUPPORT || error == EINVAL
            ? "no interface of this host has that address. `ip address` lists those that do"
            : NULL;
    return why ? tow_fail(TOW_CONNECT_ERROR, "cannot listen on %s: %s", text, why)
               : tow_fail_errno("listen");
}

/* Sets the port of `sockaddr` to the one that it got. */
static tow_status open_listen_socket(tow_conn_manager *cm, tow_sockaddr *sockaddr,
                                     tow_listen_socket **listen_socket)
{
    int fd = bind_and_listen(&sockaddr->any, tow_sockaddr_size(sockaddr));
    if (fd < 0)
        return explain_binding(sockaddr);
    if (!tow_socket_end(fd, true, sockaddr)) {
        tow_status status = tow_fail_errno("learn a socket's address");
        tow_socket_close(&fd);
        return status;
    }
    tow_status status = add_listen_socket(cm, fd, listen_socket);
    if (status == TOW_OK)
        (*listen_socket)->loopback = tow_sockaddr_is_loopback(sockaddr);
    return status;
}

/* On a wildcard, a listener goes by the address that others are most likely to reach. */
static void name_listener(tow_listener *listener, const tow_sockaddr *bound,
                          const tow_sockaddrs *own)
{
    tow_sockaddr shown = *bound;
    bool settled = !tow_sockaddr_is_wildcard(bound);
    for (size_t i = 0; i < own->count && !settled; i++) {
        if (bound->any.sa_family == AF_INET && own->at[i].any.sa_family != AF_INET)
            continue;
        shown = own->at[i];
        shown.v4.sin_port = bound->v4.sin_port;
        settled = !tow_sockaddr_is_loopback(&shown);
    }
    tow_sockaddr_format(&shown, listener->address);
    tow_sockaddr_host(&shown, listener->host);
    listener->port = tow_sockaddr_port(&shown);
}

/* Where to try to listen, in order. IPv4 goes first for a name, since more callers can reach it. */
static tow_status find_sockaddrs(const char *address, tow_sockaddrs *sockaddrs)
{
    tow_host_port target;
    tow_status status = tow_host_port_parse(address ? address : "127.0.0.1:0", &target);
    if (status != TOW_OK)
        return status;
    if (!*target.host) {
        *sockaddrs =
            (tow_sockaddrs){2,
                            {{.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(target.port)}},
                             {.v4 = {.sin_family = AF_INET, .sin_port = htons(target.port)}}}};
        return TOW_OK;
    }
    status = tow_host_port_resolve(&target, false, sockaddrs);
    for (size_t i = 1; status == TOW_OK && i < sockaddrs->count; i++) {
        tow_sockaddr first = sockaddrs->at[0];
        if (first.any.sa_family != AF_INET && sockaddrs->at[i].any.sa_family == AF_INET) {
            sockaddrs->at[0] = sockaddrs->at[i];
            sockaddrs->at[i] = first;
        }
    }
    return status;
}

static tow_status open_listener(tow_conn_manager *cm, tow_sockaddrs *sockaddrs,
                                const tow_sockaddrs *own, tow_listener *listener)
{
    tow_status status = prepare_for_callers(cm);
    if (status != TOW_OK)
        return status;
    tow_sockaddr *sockaddr = sockaddrs->at;
    /* A port that is taken on one of a name's addresses is taken: callers would reach the other. */
    while ((status = open_listen_socket(cm, sockaddr, &listener->listen_socket)) ==
               TOW_CONNECT_ERROR &&
           errno != EADDRINUSE && sockaddr + 1 < sockaddrs->at + sockaddrs->count)
        sockaddr++;
    if (status != TOW_OK)
        return status;
    listener->listen_socket->listener = listener;
    name_listener(listener, sockaddr, own);
    tow_engine_retain(cm->engine);
    tow_log(cm->engine, TOW_LOG_INFO, "listening on %s", listener->address);
    return TOW_OK;
}

tow_status tow_cm_listen(tow_conn_manager *cm, const char *address, tow_listener **listener)
{
    tow_sockaddrs sockaddrs, own = {0};
    tow_status status = find_sockaddrs(address, &sockaddrs);
    if (status == TOW_OK && tow_sockaddr_is_wildcard(sockaddrs.at))
        status = tow_host_sockaddrs(cm->config, &own);
    if (status != TOW_OK)
        return status;
    tow_listener *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_listener){.cm = cm, .references = 2};
    status = tow_random(&made->id, sizeof made->id);
    made->id |= 1; /* 0 stands for none. */
    if (status == TOW_OK)
        status = tow_engine_enter(cm->engine);
    if (status == TOW_OK) {
        status = open_listener(cm, &sockaddrs, &own, made);
        int error = errno;
        tow_engine_unlock(cm->engine);
        errno = error;
    }
    if (status == TOW_OK)
        *listener = made;
    else
        free(made);
    return status;
}

static bool listens_on_loopback_alone(const tow_conn_manager *cm)
{
    bool any = false;
    TOW_LIST_EACH (entry, &cm->listen_sockets) {
        const tow_listen_socket *listen_socket = TOW_CONTAINER_OF(entry, tow_listen_socket, link);
        if (listen_socket->listener && !listen_socket->loopback)
            return false;
        any |= listen_socket->listener != NULL;
    }
    return any;
}

static void close_address_listen_sockets(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &cm->listen_sockets) {
        tow_listen_socket *listen_socket = TOW_CONTAINER_OF(entry, tow_listen_socket, link);
        if (!listen_socket->local && !listen_socket->listener)
            close_listen_socket(listen_socket);
    }
}

static tow_status make_address(tow_conn_manager *cm)
{
    tow_sockaddrs own = {0};
    tow_status status = prepare_for_callers(cm);
    if (status == TOW_OK && (cm->config->transports & TOW_USE_NETWORK))
        status = tow_host_sockaddrs(cm->config, &own);
    tow_address address = {.instance = cm->instance};
    if (status == TOW_OK)
        status = tow_host_id(&address.host);
    bool loopback_alone = listens_on_loopback_alone(cm);
    for (size_t i = 0; status == TOW_OK && i < own.count; i++) {
        tow_listen_socket *listen_socket;
        if (loopback_alone && !tow_sockaddr_is_loopback(&own.at[i]))
            continue;
        status = open_listen_socket(cm, &own.at[i], &listen_socket);
        if (status == TOW_OK)
            address.sockaddrs.at[address.sockaddrs.count++] = own.at[i];
        else if (status == TOW_CONNECT_ERROR && errno != EADDRINUSE)
            status = TOW_OK; /* An IPv6 address is listed before it can be used. */
    }
    if (status != TOW_OK)
        close_address_listen_sockets(cm);
    memcpy(address.secret, cm->secret, sizeof address.secret);
    if (status == TOW_OK)
        cm->address_size = tow_address_encode(&address, cm->address);
    return status;
}

tow_status tow_cm_address(tow_conn_manager *cm, const void **address, size_t *size)
{
    tow_status status = tow_engine_enter(cm->engine);
    if (status != TOW_OK)
        return status;
    if (!cm->address_size || cm->closed)
        status = make_address(cm);
    if (status == TOW_OK) {
        *address = cm->address;
        *size = cm->address_size;
    }
    tow_engine_unlock(cm->engine);
    return status;
}

tow_listener *tow_listen_sockets_find_listener(const tow_conn_manager *cm, uint64_t id)
{
    TOW_LIST_EACH (entry, &cm->listen_sockets) {
        tow_listener *listener = TOW_CONTAINER_OF(entry, tow_listen_socket, link)->listener;
        if (listener && listener->id == id)
            return listener;
    }
    return NULL;
}

tow_status tow_listener_close(tow_listener *listener, const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = listener->cm->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    if (listener->listen_socket)
        close_listen_socket(listener->listen_socket);
    return tow_op_leave(engine, &tow_op_done, op);
}
