/* Hosts, ports and interfaces. Nothing here needs a lock. */
#ifndef TOW_PEER_NET_H
#define TOW_PEER_NET_H

#include "core/config.h"

#include <net/if.h>
#include <netinet/in.h>
#include <sys/un.h>

enum { TOW_PLACES_MAX = 16, TOW_PLACE_TEXT = 64 };

/* An IP address and a port. */
typedef union tow_place {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} tow_place;

typedef struct tow_places {
    size_t count;
    tow_place at[TOW_PLACES_MAX];
} tow_places;

/* What a user typed. An empty host is every interface; a missing port is 0. */
typedef struct tow_target {
    char host[256];
    uint16_t port;
} tow_target;

tow_status tow_target_parse(const char *text, tow_target *target);

/* May wait for a name server, unless `numeric`. Fails with TOW_CONNECT_ERROR. */
tow_status tow_target_resolve(const tow_target *target, bool numeric, tow_places *places);

static inline socklen_t tow_place_size(const tow_place *place)
{
    return place->any.sa_family == AF_INET ? sizeof place->v4 : sizeof place->v6;
}

static inline uint16_t tow_place_port(const tow_place *place)
{
    return ntohs(place->v4.sin_port);
}

bool tow_place_is_loopback(const tow_place *place);
bool tow_place_is_wildcard(const tow_place *place);
void tow_place_host(const tow_place *place, char text[TOW_PLACE_TEXT]);
void tow_place_format(const tow_place *place, char text[TOW_PLACE_TEXT]);

/* Our end of a socket, or the other. IPv4 is IPv4, also on an IPv6 socket. */
bool tow_socket_end(int socket, bool ours, tow_place *place);

/* The name of the interface that has this address. */
tow_status tow_place_interface(const tow_place *place, char name[IF_NAMESIZE]);

/* This host's addresses: one on loopback, then those of the interfaces that `config` allows, with
 * the default route's first. */
tow_status tow_host_places(const tow_config *config, tow_places *places);

/* Equal for two processes that share a kernel and a network namespace. */
tow_status tow_host_id(uint64_t *id);

/* The abstract socket on which a node meets its neighbours. */
socklen_t tow_unix_name(uint64_t instance, struct sockaddr_un *name);

/* A non-blocking stream socket that a fork closes, or -1. */
int tow_socket_open(int family);

#endif
