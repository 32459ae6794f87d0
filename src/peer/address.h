/* A node's address, and its bytes:
 *
 *     "TOWA"  version  count  length   instance  host  secret   count x sockaddr   text   checksum
 *        4       1       1      2         8       8      16      count x 20       length     8
 *
 * A sockaddr is its IP version, a zero, its port and its address. The text is the "host:port" that
 * the node advertises, and an address that has one has no sockaddrs. The checksum is the start of
 * the SHA-256 of all that comes before it. */
#ifndef TOW_PEER_ADDRESS_H
#define TOW_PEER_ADDRESS_H

#include "peer/net.h"

enum {
    TOW_ADDRESS_VERSION = 1,
    TOW_SECRET_SIZE = 16,
    TOW_ADDRESS_MAX = 48 + 20 * TOW_SOCKADDRS_MAX
};

/* What names a node in texts, as eight hexadecimal digits. */
static inline uint32_t tow_short_id(uint64_t instance)
{
    return (uint32_t)(instance >> 32);
}

typedef struct tow_address {
    uint64_t instance, host;
    uint8_t secret[TOW_SECRET_SIZE];
    tow_sockaddrs sockaddrs;
    tow_host_port advertised; /* Its host is empty if the node advertises nothing. */
} tow_address;

size_t tow_address_encode(const tow_address *address, uint8_t bytes[TOW_ADDRESS_MAX]);
tow_status tow_address_decode(const void *bytes, size_t size, tow_address *address);

#endif
