/* Hosts, ports and socket addresses. Nothing here needs a lock. */
#ifndef TOW_PEER_NET_H
#define TOW_PEER_NET_H

#include "core/config.h"

#include <netinet/in.h>
#include <sys/un.h>

enum { TOW_SOCKADDRS_MAX = 16, TOW_SOCKADDR_TEXT = 64, TOW_HOST_PORT_TEXT = 272 };

/* An IP address and a port. */
typedef union tow_sockaddr {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} tow_sockaddr;

typedef struct tow_sockaddrs {
    size_t count;
    tow_sockaddr at[TOW_SOCKADDRS_MAX];
} tow_sockaddrs;

/* What a user typed. An empty host is every interface; a missing port is 0. */
typedef struct tow_host_port {
    char host[256];
    uint16_t port;
    bool is_path; /* It was "unix:/path", and `host` is the path. */
} tow_host_port;

tow_status tow_host_port_parse(const char *text, tow_host_port *target);
void tow_host_port_format(const tow_host_port *target, char text[TOW_HOST_PORT_TEXT]);

/* May wait for a name server, unless `numeric`. Fails with TOW_CONNECT_ERROR. */
tow_status tow_host_port_resolve(const tow_host_port *target, bool numeric,
                                 tow_sockaddrs *sockaddrs);

static inline socklen_t tow_sockaddr_size(const tow_sockaddr *sockaddr)
{
    return sockaddr->any.sa_family == AF_INET ? sizeof sockaddr->v4 : sizeof sockaddr->v6;
}

static inline uint16_t tow_sockaddr_port(const tow_sockaddr *sockaddr)
{
    return ntohs(sockaddr->v4.sin_port);
}

bool tow_sockaddr_same_host(const tow_sockaddr *a, const tow_sockaddr *b);

/* Whether a socket that is bound to `bound` takes the connections to `sockaddr`. */
bool tow_sockaddr_covers(const tow_sockaddr *bound, const tow_sockaddr *sockaddr);

bool tow_sockaddr_is_loopback(const tow_sockaddr *sockaddr);
bool tow_sockaddr_is_wildcard(const tow_sockaddr *sockaddr);
void tow_sockaddr_host(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT]);
void tow_sockaddr_format(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT]);

/* False unless `address` is an IP address. It may be NULL. */
bool tow_sockaddr_from(const struct sockaddr *address, tow_sockaddr *sockaddr);

/* Does nothing if the list has that host, or is full. */
void tow_sockaddrs_add(tow_sockaddrs *sockaddrs, const tow_sockaddr *sockaddr);

/* Our end of a socket, or the other. IPv4 is IPv4, also on an IPv6 socket. */
bool tow_socket_end(int socket, bool ours, tow_sockaddr *sockaddr);

/* Equal for two processes that share a kernel and a network namespace. */
tow_status tow_host_id(uint64_t *id);

/* The abstract socket on which a node listens for peers on its host. */
socklen_t tow_unix_name(uint64_t instance, struct sockaddr_un *name);

socklen_t tow_unix_path(const char *path, struct sockaddr_un *name);

/* Whether this process's user is at the other end of a Unix socket. */
bool tow_socket_is_same_user(int socket);

/* A non-blocking stream socket that a fork closes, or -1. */
int tow_socket_open(int family);

#endif
