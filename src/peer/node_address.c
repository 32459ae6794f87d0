/* The node's own address, and the sockets that listen behind it. */
#include "peer/conn_manager.h"
#include "peer/listen_socket.h"
#include "peer/listener.h"

#include <errno.h>

/* A port that the kernel picks for one interface may be in use on another. */
enum { PICKS_MAX = 64 };

typedef struct binding {
    tow_conn_manager *cm;
    tow_sockaddrs wanted, bound;
    bool wildcard; /* One socket may take every interface, also those that come later. */
    uint16_t port;
} binding;

static bool listens_on_loopback_alone(const tow_conn_manager *cm)
{
    bool any = false;
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets) {
        const tow_listener *listener = TOW_CONTAINER_OF(entry, tow_listen_socket, link)->listener;
        if (listener && !listener->host_only && !tow_sockaddr_is_loopback(&listener->bound))
            return false;
        any |= listener && !(listener->host_only && *cm->advertise.host);
    }
    return any;
}

static void unbind(tow_conn_manager *cm)
{
    int error = errno;
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets) {
        tow_listen_socket *listen_socket = TOW_CONTAINER_OF(entry, tow_listen_socket, link);
        if (listen_socket->for_address) {
            listen_socket->for_address = false;
            tow_listen_socket_close_if_unused(listen_socket);
        }
    }
    errno = error;
}

static tow_status bind_one(binding *all, tow_sockaddr *sockaddr, bool exclusive)
{
    sockaddr->v4.sin_port = htons(all->port);
    tow_listen_socket *listen_socket = tow_listen_socket_find(all->cm, sockaddr);
    tow_status status = listen_socket
                            ? TOW_OK
                            : tow_listen_socket_open(all->cm, sockaddr, exclusive, &listen_socket);
    if (status != TOW_OK)
        return status;
    listen_socket->for_address = true;
    all->port = tow_sockaddr_port(&listen_socket->bound);
    sockaddr->v4.sin_port = htons(all->port);
    return TOW_OK;
}

static tow_status bind_all(binding *all, uint16_t port, bool exclusive)
{
    all->port = port;
    all->bound.count = 0;
    /* If this fails, the interfaces are bound one by one. */
    if (all->wildcard)
        (void)bind_one(all, &(tow_sockaddr){.v6.sin6_family = AF_INET6}, exclusive);
    tow_status status = TOW_OK;
    for (size_t i = 0; i < all->wanted.count; i++) {
        status = bind_one(all, &all->wanted.at[i], exclusive);
        if (status == TOW_OK) {
            tow_sockaddrs_add(&all->bound, &all->wanted.at[i]);
        } else if (status == TOW_CONNECT_ERROR && errno != EADDRINUSE && errno != EACCES) {
            status = TOW_OK; /* An IPv6 address is listed before it can be used. */
        } else {
            unbind(all->cm);
            break;
        }
    }
    return status;
}

static tow_status try_port(void *context, uint16_t port, bool exclusive)
{
    for (int picks = 1;; picks++) {
        tow_status status = bind_all(context, port, exclusive);
        if (port || status != TOW_CONNECT_ERROR || errno != EADDRINUSE || picks == PICKS_MAX)
            return status;
    }
}

static tow_status listen_on_network(tow_conn_manager *cm, tow_address *address)
{
    bool loopback_alone = listens_on_loopback_alone(cm), advertises = *cm->advertise.host;
    binding all = {cm, .wildcard = !loopback_alone && !cm->config->interfaces &&
                                   (advertises || cm->ports.first)};
    tow_status status = tow_host_sockaddrs(cm->config, &all.wanted);
    if (status == TOW_SYSTEM && !(all.wildcard && advertises))
        return tow_fail(status, "%s. With advertise= or TOWLINE_ADVERTISE, a node needs no list",
                        tow_last_error());
    if (status == TOW_SYSTEM) {
        all.wanted = (tow_sockaddrs){1, {{.v4.sin_family = AF_INET}}};
        status = TOW_OK;
    }
    if (loopback_alone && all.wanted.count)
        all.wanted.count = tow_sockaddr_is_loopback(all.wanted.at);
    if (status == TOW_OK)
        status = tow_listen_in_range(cm, try_port, &all);
    if (status == TOW_OK && advertises)
        address->advertised = tow_advertised_for(cm, all.port);
    else
        address->sockaddrs = all.bound;
    return status;
}

static tow_status make_address(tow_conn_manager *cm)
{
    tow_address address = {.instance = cm->instance};
    memcpy(address.secret, cm->secret, sizeof address.secret);
    tow_status status = tow_listen_sockets_prepare(cm);
    if (status == TOW_OK)
        status = tow_host_id(&address.host);
    if (status == TOW_OK && (cm->config->transports & TOW_USE_NETWORK))
        status = listen_on_network(cm, &address);
    if (status == TOW_OK)
        cm->listening.address_size = tow_address_encode(&address, cm->listening.address);
    return status;
}

tow_status tow_cm_address(tow_conn_manager *cm, const void **address, size_t *size)
{
    tow_status status = tow_engine_enter(cm->engine);
    if (status != TOW_OK)
        return status;
    if (!cm->listening.address_size || cm->closed)
        status = make_address(cm);
    if (status == TOW_OK) {
        *address = cm->listening.address;
        *size = cm->listening.address_size;
    }
    tow_engine_unlock(cm->engine);
    return status;
}
