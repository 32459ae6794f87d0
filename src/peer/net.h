/* Hosts, ports and interfaces. Nothing here needs a lock. */
#ifndef TOW_PEER_NET_H
#define TOW_PEER_NET_H

#include "core/config.h"

#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

enum { TOW_SOCKADDRS_MAX = 16, TOW_SOCKADDR_TEXT = 64 };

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
} tow_host_port;

tow_status tow_host_port_parse(const char *text, tow_host_port *target);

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

bool tow_sockaddr_is_loopback(const tow_sockaddr *sockaddr);
bool tow_sockaddr_is_wildcard(const tow_sockaddr *sockaddr);
void tow_sockaddr_host(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT]);
void tow_sockaddr_format(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT]);

/* Our end of a socket, or the other. IPv4 is IPv4, also on an IPv6 socket. */
bool tow_socket_end(int socket, bool ours, tow_sockaddr *sockaddr);

/* The name of the interface that has this address. */
tow_status tow_sockaddr_interface(const tow_sockaddr *sockaddr, char name[IF_NAMESIZE]);

/* This host's addresses: one on loopback, then those of the interfaces that `config` allows, with
 * the default route's first. */
tow_status tow_host_sockaddrs(const tow_config *config, tow_sockaddrs *sockaddrs);

/* Equal for two processes that share a kernel and a network namespace. */
tow_status tow_host_id(uint64_t *id);

/* The abstract socket on which a node listens for peers on its host. */
socklen_t tow_unix_name(uint64_t instance, struct sockaddr_un *name);

/* A non-blocking stream socket that a fork closes, or -1. */
int tow_socket_open(int family);

#endif
