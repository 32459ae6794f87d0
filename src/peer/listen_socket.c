/* Opens and closes listening sockets, and chooses their ports. */
#include "peer/listen_socket.h"
#include "peer/conn_manager.h"
#include "peer/listener.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#define PAUSE (10 * TOW_MS)

void tow_listen_sockets_keep_spare(tow_conn_manager *cm)
{
    if (cm->listening.spare < 0)
        cm->listening.spare = eventfd(0, EFD_CLOEXEC);
}

static void watch_listen_sockets(tow_conn_manager *cm, uint32_t events)
{
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets)
        tow_source_watch(cm->engine, &TOW_CONTAINER_OF(entry, tow_listen_socket, link)->source,
                         events);
}

static void resume(tow_timer *timer)
{
    tow_conn_manager *cm = TOW_CONTAINER_OF(timer, tow_conn_manager, listening.reopen);
    tow_listen_sockets_keep_spare(cm);
    watch_listen_sockets(cm, EPOLLIN);
}

void tow_listen_sockets_pause(tow_conn_manager *cm)
{
    watch_listen_sockets(cm, 0);
    tow_timer_start(cm->engine, &cm->listening.reopen, PAUSE, resume);
}

/* The path may have passed to another listener meanwhile. */
static void remove_file(const tow_listen_socket *listen_socket)
{
    struct sockaddr_un name = {0};
    struct stat file;
    if (getsockname(listen_socket->source.fd, (struct sockaddr *)&name,
                    &(socklen_t){sizeof name}) == 0 &&
        lstat(name.sun_path, &file) == 0 && file.st_ino == listen_socket->inode)
        unlink(name.sun_path);
}

static void close_listen_socket(tow_listen_socket *listen_socket)
{
    if (listen_socket->inode)
        remove_file(listen_socket);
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

void tow_listen_socket_close_if_unused(tow_listen_socket *listen_socket)
{
    if (!listen_socket->listener && !listen_socket->for_address)
        close_listen_socket(listen_socket);
}

void tow_listen_sockets_close(tow_conn_manager *cm)
{
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets)
        close_listen_socket(TOW_CONTAINER_OF(entry, tow_listen_socket, link));
    tow_pending_conns_close(cm);
    tow_timer_stop(cm->engine, &cm->listening.reopen);
    tow_socket_close(&cm->listening.spare);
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
    tow_list_append(&cm->listening.listen_sockets, &listen_socket->link);
    tow_status status = tow_source_watch(cm->engine, &listen_socket->source, EPOLLIN);
    if (status != TOW_OK) {
        close_listen_socket(listen_socket);
        return status;
    }
    tow_listen_sockets_keep_spare(cm);
    *added = listen_socket;
    return TOW_OK;
}

/* Returns a listening socket, or -1 with errno set. Accepted sockets inherit SO_REUSEADDR, without
 * which they would keep a later listener from the port. */
static int bind_and_listen(const struct sockaddr *address, socklen_t size, bool exclusive)
{
    int fd = tow_socket_open(address->sa_family), on = 1, off = 0;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, exclusive ? &off : &on, sizeof on);
    if (address->sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, address, size) == 0 && listen(fd, SOMAXCONN) == 0) {
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        return fd;
    }
    int error = errno;
    tow_socket_close(&fd);
    errno = error;
    return -1;
}

static tow_status open_abstract_socket(tow_conn_manager *cm)
{
    if (!(cm->config->transports & TOW_USE_SHM))
        return TOW_OK;
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets) {
        const tow_listen_socket *open = TOW_CONTAINER_OF(entry, tow_listen_socket, link);
        if (open->local && !open->listener)
            return TOW_OK;
    }
    struct sockaddr_un name;
    socklen_t size = tow_unix_name(cm->instance, &name);
    int fd = bind_and_listen((struct sockaddr *)&name, size, false);
    /* A sandbox that forbids Unix sockets leaves TCP. */
    if (fd < 0 && (errno == EAFNOSUPPORT || errno == EPERM || errno == EACCES) &&
        (cm->config->transports & TOW_USE_NETWORK))
        return TOW_OK;
    tow_listen_socket *listen_socket;
    tow_status status =
        fd < 0 ? tow_fail_errno("listen") : add_listen_socket(cm, fd, &listen_socket);
    if (status == TOW_OK)
        listen_socket->local = true;
    return status;
}

tow_status tow_listen_sockets_prepare(tow_conn_manager *cm)
{
    if (cm->closed)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    tow_status status = tow_auth_prepare(&cm->auth, cm->config);
    return status == TOW_OK ? open_abstract_socket(cm) : status;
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

tow_status tow_listen_socket_open(tow_conn_manager *cm, const tow_sockaddr *sockaddr,
                                  bool exclusive, tow_listen_socket **listen_socket)
{
    tow_sockaddr bound;
    int fd = bind_and_listen(&sockaddr->any, tow_sockaddr_size(sockaddr), exclusive);
    if (fd < 0)
        return explain_binding(sockaddr);
    if (!tow_socket_end(fd, true, &bound)) {
        tow_status status = tow_fail_errno("learn a socket's address");
        tow_socket_close(&fd);
        return status;
    }
    tow_status status = add_listen_socket(cm, fd, listen_socket);
    if (status == TOW_OK)
        (*listen_socket)->bound = bound;
    return status;
}

/* A process that is killed leaves its socket's file behind. */
static void remove_if_stale(const struct sockaddr_un *name)
{
    struct stat file;
    if (lstat(name->sun_path, &file) != 0 || !S_ISSOCK(file.st_mode))
        return;
    int fd = tow_socket_open(AF_UNIX);
    if (fd >= 0 && connect(fd, (const struct sockaddr *)name, sizeof *name) != 0 &&
        errno == ECONNREFUSED)
        unlink(name->sun_path);
    tow_socket_close(&fd);
}

tow_status tow_listen_socket_open_path(tow_conn_manager *cm, const char *path,
                                       tow_listen_socket **listen_socket)
{
    struct sockaddr_un name;
    struct stat file;
    socklen_t size = tow_unix_path(path, &name);
    remove_if_stale(&name);
    int fd = bind_and_listen((struct sockaddr *)&name, size, false);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return tow_fail_errno("listen");
    if (fd < 0 && errno == EADDRINUSE)
        return tow_fail(TOW_CONNECT_ERROR,
                        "cannot listen on unix:%s: a listener or another file is there. Stop or "
                        "remove that, or choose another path",
                        path);
    if (fd < 0)
        return tow_fail(TOW_CONNECT_ERROR,
                        "cannot listen on unix:%s: %m. Choose a folder that this user can write to",
                        path);
    tow_status status = add_listen_socket(cm, fd, listen_socket);
    if (status != TOW_OK)
        return status;
    (*listen_socket)->local = true;
    (*listen_socket)->inode = lstat(path, &file) == 0 ? file.st_ino : 0;
    return TOW_OK;
}

tow_listen_socket *tow_listen_socket_find(const tow_conn_manager *cm, const tow_sockaddr *sockaddr)
{
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets) {
        tow_listen_socket *listen_socket = TOW_CONTAINER_OF(entry, tow_listen_socket, link);
        if (!listen_socket->local && tow_sockaddr_covers(&listen_socket->bound, sockaddr))
            return listen_socket;
    }
    return NULL;
}

/* The first pass leaves alone the ports that a pool has reserved for its processes. */
tow_status tow_listen_in_range(tow_conn_manager *cm, tow_port_trial try_port, void *context)
{
    tow_port_range ports = cm->ports;
    if (!ports.first)
        ports.first = ports.last = cm->advertise.port;
    for (int exclusive = ports.first != ports.last; exclusive >= 0; exclusive--) {
        for (unsigned port = ports.first; port <= ports.last; port++) {
            tow_status status = try_port(context, (uint16_t)port, exclusive);
            if (status != TOW_CONNECT_ERROR || errno != EADDRINUSE || !port)
                return status;
        }
    }
    errno = EADDRINUSE;
    if (ports.first == ports.last)
        return tow_fail(TOW_CONNECT_ERROR,
                        "cannot listen: port %u is in use. Each node on a host needs its own, so "
                        "give a range such as 7000-7015, as port= or TOWLINE_PORT",
                        ports.first);
    return tow_fail(
        TOW_CONNECT_ERROR,
        "cannot listen: all of the ports %u-%u are in use. Give a wider range, as port= "
        "or TOWLINE_PORT",
        ports.first, ports.last);
}

/* Without the `port` option, the advertised port leads to the first that the node listens on. */
tow_host_port tow_advertised_for(tow_conn_manager *cm, uint16_t port)
{
    tow_host_port advertised = cm->advertise;
    if (advertised.port && !cm->ports.first)
        cm->ports = (tow_port_range){port, port};
    bool is_mapped = advertised.port && port >= cm->ports.first && port <= cm->ports.last;
    advertised.port = is_mapped ? (uint16_t)(advertised.port + port - cm->ports.first) : port;
    return advertised;
}

tow_listener *tow_listen_sockets_find_listener(const tow_conn_manager *cm, uint64_t id)
{
    TOW_LIST_EACH (entry, &cm->listening.listen_sockets) {
        tow_listener *listener = TOW_CONTAINER_OF(entry, tow_listen_socket, link)->listener;
        if (listener && listener->id == id)
            return listener;
    }
    return NULL;
}
