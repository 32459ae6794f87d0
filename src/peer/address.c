#include "peer/address.h"

#include "core/status.h"
#include "peer/hmac.h"

#include <string.h>

enum { CHECKSUM = 8 };

typedef struct wire_sockaddr {
    uint8_t version, unused;
    uint16_t port;
    uint8_t host[16];
} wire_sockaddr;

typedef struct wire_address {
    char magic[4];
    uint8_t version, count;
    uint16_t length;
    uint64_t instance, host;
    uint8_t secret[TOW_SECRET_SIZE];
    union {
        wire_sockaddr sockaddrs[TOW_SOCKADDRS_MAX];
        char text[TOW_HOST_PORT_TEXT];
    };
} wire_address;

_Static_assert(sizeof(wire_address) + CHECKSUM == TOW_ADDRESS_MAX, "the layout has no padding");

static size_t checked_size(size_t count)
{
    return offsetof(wire_address, sockaddrs) + count * sizeof(wire_sockaddr);
}

size_t tow_address_encode(const tow_address *address, uint8_t bytes[TOW_ADDRESS_MAX])
{
    wire_address wire = {.magic = {'T', 'O', 'W', 'A'},
                         .version = TOW_ADDRESS_VERSION,
                         .count = (uint8_t)address->sockaddrs.count,
                         .instance = address->instance,
                         .host = address->host};
    memcpy(wire.secret, address->secret, sizeof wire.secret);
    for (size_t i = 0; i < wire.count; i++) {
        const tow_sockaddr *sockaddr = &address->sockaddrs.at[i];
        bool v4 = sockaddr->any.sa_family == AF_INET;
        wire.sockaddrs[i] =
            (wire_sockaddr){.version = v4 ? 4 : 6, .port = tow_sockaddr_port(sockaddr)};
        if (v4)
            memcpy(wire.sockaddrs[i].host, &sockaddr->v4.sin_addr, 4);
        else
            memcpy(wire.sockaddrs[i].host, &sockaddr->v6.sin6_addr, 16);
    }
    if (!wire.count && *address->advertised.host) {
        tow_host_port_format(&address->advertised, wire.text);
        wire.length = (uint16_t)strlen(wire.text);
    }
    size_t size = checked_size(wire.count) + wire.length;
    tow_digest checksum = tow_sha256(&wire, size);
    memcpy(bytes, &wire, size);
    memcpy(bytes + size, &checksum, CHECKSUM);
    return size + CHECKSUM;
}

static bool intact(const uint8_t *bytes, size_t size)
{
    if (!bytes || size < checked_size(0) + CHECKSUM || memcmp(bytes, "TOWA", 4) != 0)
        return false;
    tow_digest checksum = tow_sha256(bytes, size - CHECKSUM);
    return memcmp(&checksum, bytes + size - CHECKSUM, CHECKSUM) == 0;
}

static tow_status refuse(void)
{
    return tow_fail(TOW_INVALID, "these bytes are not a node's address, or were cut or altered on "
                                 "the way. Pass them on whole; write a host and port as text");
}

/* Only the text that tow_address_encode() would write is taken. */
static tow_status decode_text(wire_address *wire, tow_host_port *advertised)
{
    char again[TOW_HOST_PORT_TEXT];
    wire->text[wire->length] = '\0';
    if (tow_host_port_parse(wire->text, advertised) != TOW_OK || advertised->is_path ||
        !*advertised->host)
        return refuse();
    tow_host_port_format(advertised, again);
    return strlen(again) == wire->length && !strcmp(again, wire->text) ? TOW_OK : refuse();
}

tow_status tow_address_decode(const void *bytes, size_t size, tow_address *address)
{
    wire_address wire;
    if (!intact(bytes, size))
        return refuse();
    memcpy(&wire, bytes, checked_size(0));
    if (wire.version != TOW_ADDRESS_VERSION)
        return tow_fail(TOW_INVALID,
                        "the address has format %u, and this towline reads %d. Install the same "
                        "version on both sides",
                        wire.version, TOW_ADDRESS_VERSION);
    if (wire.count > (wire.length ? 0 : TOW_SOCKADDRS_MAX) || wire.length >= sizeof wire.text ||
        size != checked_size(wire.count) + wire.length + CHECKSUM)
        return refuse();
    memcpy(&wire, bytes, size - CHECKSUM);
    *address = (tow_address){wire.instance, wire.host, .sockaddrs.count = wire.count};
    memcpy(address->secret, wire.secret, sizeof wire.secret);
    for (size_t i = 0; i < wire.count; i++) {
        tow_sockaddr *sockaddr = &address->sockaddrs.at[i];
        bool v4 = wire.sockaddrs[i].version == 4;
        memset(sockaddr, 0, sizeof *sockaddr);
        sockaddr->any.sa_family = v4 ? AF_INET : AF_INET6;
        sockaddr->v4.sin_port = htons(wire.sockaddrs[i].port);
        if (v4)
            memcpy(&sockaddr->v4.sin_addr, wire.sockaddrs[i].host, 4);
        else
            memcpy(&sockaddr->v6.sin6_addr, wire.sockaddrs[i].host, 16);
    }
    return wire.length ? decode_text(&wire, &address->advertised) : TOW_OK;
}
