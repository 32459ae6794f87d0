/* A listener: where it listens, the address that it goes by, and its reference count. */
#include "peer/listener.h"
#include "peer/conn_manager.h"
#include "peer/listen_socket.h"

#include <errno.h>

typedef struct listen_request {
    tow_listener *listener;
    tow_host_port target;
    tow_sockaddrs sockaddrs;
    tow_sockaddrs own; /* This host's, if a wildcard has to be named by one. */
} listen_request;

/* Where to try to listen, in order. IPv4 goes first for a name, since more callers can reach it. */
static tow_status find_sockaddrs(const tow_host_port *target, tow_sockaddrs *sockaddrs)
{
    if (!*target->host) {
        *sockaddrs =
            (tow_sockaddrs){2,
                            {{.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(target->port)}},
                             {.v4 = {.sin_family = AF_INET, .sin_port = htons(target->port)}}}};
        return TOW_OK;
    }
    tow_status status = tow_host_port_resolve(target, false, sockaddrs);
    for (size_t i = 1; status == TOW_OK && i < sockaddrs->count; i++) {
        tow_sockaddr first = sockaddrs->at[0];
        if (first.any.sa_family != AF_INET && sockaddrs->at[i].any.sa_family == AF_INET) {
            sockaddrs->at[0] = sockaddrs->at[i];
            sockaddrs->at[i] = first;
        }
    }
    return status;
}

/* Does what may take long, before the lock is taken. */
static tow_status look_up(const tow_conn_manager *cm, const char *address, listen_request *request)
{
    tow_status status = tow_host_port_parse(address ? address : "127.0.0.1:0", &request->target);
    if (status != TOW_OK || request->target.is_path)
        return status;
    status = find_sockaddrs(&request->target, &request->sockaddrs);
    if (status != TOW_OK || !tow_sockaddr_is_wildcard(request->sockaddrs.at))
        return status;
    /* A sandbox may forbid listing the interfaces. The listener then goes by the host's name. */
    status = tow_host_sockaddrs(cm->config, &request->own);
    return status == TOW_SYSTEM ? TOW_OK : status;
}

/* On a wildcard, a listener goes by the address that others are most likely to reach. */
static tow_host_port find_contact(const tow_sockaddr *bound, const tow_sockaddrs *own)
{
    tow_host_port contact = {.port = tow_sockaddr_port(bound)};
    tow_sockaddr shown = *bound;
    bool settled = !tow_sockaddr_is_wildcard(bound);
    for (size_t i = 0; i < own->count && !settled; i++) {
        if (bound->any.sa_family == AF_INET && own->at[i].any.sa_family != AF_INET)
            continue;
        shown = own->at[i];
        settled = !tow_sockaddr_is_loopback(&shown);
    }
    if (!tow_sockaddr_is_wildcard(&shown) || gethostname(contact.host, sizeof contact.host) != 0)
        tow_sockaddr_host(&shown, contact.host);
    return contact;
}

static tow_status bind_to(tow_listener *listener, const tow_sockaddr *sockaddr, bool exclusive)
{
    tow_listen_socket *shared = tow_listen_socket_find(listener->cm, sockaddr);
    if (shared && !shared->listener) {
        listener->listen_socket = shared;
        listener->bound = *sockaddr;
        return TOW_OK;
    }
    tow_status status =
        tow_listen_socket_open(listener->cm, sockaddr, exclusive, &listener->listen_socket);
    if (status == TOW_OK)
        listener->bound = listener->listen_socket->bound;
    return status;
}

/* A port that is taken on one of a name's addresses is taken: callers would reach the other. */
static tow_status try_port(void *context, uint16_t port, bool exclusive)
{
    listen_request *request = context;
    for (size_t i = 0;; i++) {
        tow_sockaddr sockaddr = request->sockaddrs.at[i];
        sockaddr.v4.sin_port = htons(port);
        tow_status status = bind_to(request->listener, &sockaddr, exclusive);
        if (status != TOW_CONNECT_ERROR || errno == EADDRINUSE || i + 1 >= request->sockaddrs.count)
            return status;
    }
}

static tow_status open_tcp(tow_conn_manager *cm, listen_request *request)
{
    tow_listener *listener = request->listener;
    uint16_t port = request->target.port;
    listener->host_only = !port && tow_sockaddr_is_loopback(request->sockaddrs.at);
    tow_status status = port || listener->host_only ? try_port(request, port, false)
                                                    : tow_listen_in_range(cm, try_port, request);
    if (status != TOW_OK)
        return status;
    tow_sockaddr_format(&listener->bound, listener->local_address);
    listener->contact = *cm->advertise.host && !listener->host_only
                            ? tow_advertised_for(cm, tow_sockaddr_port(&listener->bound))
                            : find_contact(&listener->bound, &request->own);
    return TOW_OK;
}

static tow_status open_path(tow_conn_manager *cm, listen_request *request)
{
    tow_listener *listener = request->listener;
    if (!(cm->config->transports & TOW_USE_SHM))
        return tow_fail(TOW_INVALID, TOW_PATH_NEEDS_SHM_TEXT);
    listener->host_only = true;
    listener->contact = request->target;
    tow_host_port_format(&request->target, listener->local_address);
    return tow_listen_socket_open_path(cm, request->target.host, &listener->listen_socket);
}

static tow_status open_listener(tow_conn_manager *cm, listen_request *request)
{
    tow_listener *listener = request->listener;
    tow_status status = tow_listen_sockets_prepare(cm);
    if (status == TOW_OK)
        status = request->target.is_path ? open_path(cm, request) : open_tcp(cm, request);
    if (status != TOW_OK)
        return status;
    listener->listen_socket->listener = listener;
    tow_host_port_format(&listener->contact, listener->address);
    tow_engine_retain(cm->engine);
    tow_log(cm->engine, TOW_LOG_INFO, "listening on %s", listener->address);
    return TOW_OK;
}

tow_status tow_cm_listen(tow_conn_manager *cm, const char *address, tow_listener **listener)
{
    listen_request request = {0};
    tow_status status = look_up(cm, address, &request);
    if (status != TOW_OK)
        return status;
    tow_listener *made = request.listener = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_listener){.cm = cm, .references = 2};
    status = tow_random(&made->id, sizeof made->id);
    made->id |= 1; /* 0 stands for none. */
    if (status == TOW_OK)
        status = tow_engine_enter(cm->engine);
    if (status == TOW_OK) {
        status = open_listener(cm, &request);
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

tow_status tow_listener_close(tow_listener *listener, const tow_op_options *options, tow_op **op)
{
    tow_engine *engine = listener->cm->engine;
    tow_op_settings settings;
    tow_status status = tow_op_enter(engine, options, &settings);
    if (status != TOW_OK)
        return status;
    tow_listen_socket *listen_socket = listener->listen_socket;
    if (listen_socket) {
        listen_socket->listener = NULL;
        listener->listen_socket = NULL;
        tow_listen_socket_close_if_unused(listen_socket);
        tow_listener_unref(listener);
    }
    return tow_op_leave(engine, &tow_op_done, op);
}

const char *tow_listener_local_address(const tow_listener *listener)
{
    return listener->local_address;
}

const char *tow_listener_address(const tow_listener *listener)
{
    return listener->address;
}

const char *tow_listener_host(const tow_listener *listener)
{
    return listener->contact.host;
}

uint16_t tow_listener_port(const tow_listener *listener)
{
    return listener->contact.port;
}

void tow_listener_set_context(tow_listener *listener, void *context)
{
    listener->context = context;
}

void *tow_listener_context(const tow_listener *listener)
{
    return listener->context;
}

void tow_listener_unref(tow_listener *listener)
{
    if (--listener->references)
        return;
    tow_engine_release(listener->cm->engine);
    free(listener);
}

tow_listener *tow_listener_retain(tow_listener *listener)
{
    tow_engine *engine = listener->cm->engine;
    if (tow_engine_inherited(engine))
        return listener;
    tow_engine_lock(engine);
    listener->references++;
    tow_engine_unlock(engine);
    return listener;
}

void tow_listener_release(tow_listener *listener)
{
    tow_engine *engine = listener ? listener->cm->engine : NULL;
    if (!engine || tow_engine_inherited(engine))
        return;
    tow_engine_lock(engine);
    tow_listener_unref(listener);
    tow_engine_unlock(engine);
}
