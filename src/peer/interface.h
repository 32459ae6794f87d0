/* This host's network interfaces. */
#ifndef TOW_PEER_INTERFACE_H
#define TOW_PEER_INTERFACE_H

#include "peer/net.h"

#include <net/if.h>

typedef struct tow_interface {
    tow_sockaddr sockaddr;
    uint64_t found_at;
    char name[IF_NAMESIZE]; /* "unknown" if no interface has the address, or none can be listed. */
    double bandwidth;       /* Bytes a second, or 0 if its driver does not say. */
} tow_interface;

/* Describes the interface that has a socket's own address. It cannot fail. `interface` starts as
 * zeros, and is also a cache, since listing many interfaces takes longer than a handshake. */
void tow_interface_find(int socket, tow_interface *interface);

/* This host's addresses: one on loopback, then those of the interfaces that `config` allows, with
 * the default route's first. */
tow_status tow_host_sockaddrs(const tow_config *config, tow_sockaddrs *sockaddrs);

#endif
