#include "peer/net.h"

#include "core/list.h"
#include "core/process.h"
#include "core/status.h"
#include "peer/hmac.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool read_port(char *text, uint16_t *port)
{
    text = tow_trim(text);
    size_t digits = strspn(text, "0123456789");
    unsigned long value = strtoul(text, NULL, 10);
    *port = (uint16_t)value;
    return digits && !text[digits] && value <= UINT16_MAX;
}

tow_status tow_host_port_parse(const char *text, tow_host_port *target)
{
    char copy[sizeof target->host];
    if (strlen(text) >= sizeof copy)
        return tow_fail(TOW_INVALID, "the address is too long: write \"host:port\"");
    memcpy(copy, text, strlen(text) + 1);
    char *host = tow_trim(copy), *colon = strrchr(host, ':');
    bool valid = *host && !strchr(host, '/');
    if (*host == '[') {
        char *end = strchr(++host, ']');
        valid = valid && end && end != host && (!end[1] || colon == end + 1);
        colon = valid && end[1] ? colon : NULL;
        if (valid)
            *end = '\0';
    } else if (colon != strchr(host, ':')) {
        /* A bare IPv6 address has no port. */
        valid = inet_pton(AF_INET6, host, &(struct in6_addr){0}) == 1;
        colon = NULL;
    }
    if (!valid)
        return tow_fail(TOW_INVALID,
                        "\"%s\" is not an address: write \"host:port\", or \"[::1]:port\" for IPv6",
                        text);
    target->port = 0;
    if (colon && !read_port(colon + 1, &target->port))
        return tow_fail(TOW_INVALID,
                        "\"%s\" has no valid port: write \"host:port\", with a port up to 65535",
                        text);
    if (colon)
        *colon = '\0';
    tow_format(target->host, sizeof target->host, "%s", tow_trim(host));
    return TOW_OK;
}

static bool same_host(const tow_sockaddr *a, const tow_sockaddr *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    return a->any.sa_family == AF_INET ? a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr
                                       : IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

static bool take(const struct sockaddr *address, tow_sockaddr *sockaddr)
{
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
        return false;
    memset(sockaddr, 0, sizeof *sockaddr);
    memcpy(sockaddr, address,
           address->sa_family == AF_INET ? sizeof sockaddr->v4 : sizeof sockaddr->v6);
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&sockaddr->v6.sin6_addr)) {
        struct sockaddr_in plain = {.sin_family = AF_INET, .sin_port = sockaddr->v6.sin6_port};
        memcpy(&plain.sin_addr, sockaddr->v6.sin6_addr.s6_addr + 12, sizeof plain.sin_addr);
        sockaddr->v4 = plain;
    }
    return true;
}

static void add(tow_sockaddrs *sockaddrs, const tow_sockaddr *sockaddr)
{
    for (size_t i = 0; i < sockaddrs->count; i++)
        if (same_host(&sockaddrs->at[i], sockaddr))
            return;
    if (sockaddrs->count < TOW_SOCKADDRS_MAX)
        sockaddrs->at[sockaddrs->count++] = *sockaddr;
}

tow_status tow_host_port_resolve(const tow_host_port *target, bool numeric,
                                 tow_sockaddrs *sockaddrs)
{
    struct addrinfo *found,
        hints = {.ai_socktype = SOCK_STREAM, .ai_flags = numeric ? AI_NUMERICHOST : 0};
    int error = getaddrinfo(target->host, NULL, &hints, &found);
    if (error == EAI_MEMORY)
        return tow_fail_memory();
    if (error == EAI_SYSTEM && errno == EMFILE)
        return tow_fail_errno("look a host up");
    if (error)
        return tow_fail(TOW_CONNECT_ERROR,
                        "the host \"%s\" is not known (%s). Check the name, or give an IP address",
                        target->host, gai_strerror(error));
    sockaddrs->count = 0;
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        tow_sockaddr sockaddr;
        if (!take(each->ai_addr, &sockaddr))
            continue;
        sockaddr.v4.sin_port = htons(target->port);
        add(sockaddrs, &sockaddr);
    }
    freeaddrinfo(found);
    return TOW_OK;
}

bool tow_sockaddr_is_loopback(const tow_sockaddr *sockaddr)
{
    return sockaddr->any.sa_family == AF_INET ? ntohl(sockaddr->v4.sin_addr.s_addr) >> 24 == 127
                                              : IN6_IS_ADDR_LOOPBACK(&sockaddr->v6.sin6_addr);
}

bool tow_sockaddr_is_wildcard(const tow_sockaddr *sockaddr)
{
    return sockaddr->any.sa_family == AF_INET ? !sockaddr->v4.sin_addr.s_addr
                                              : IN6_IS_ADDR_UNSPECIFIED(&sockaddr->v6.sin6_addr);
}

void tow_sockaddr_host(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT])
{
    if (getnameinfo(&sockaddr->any, tow_sockaddr_size(sockaddr), text, TOW_SOCKADDR_TEXT, NULL, 0,
                    NI_NUMERICHOST) != 0)
        tow_format(text, TOW_SOCKADDR_TEXT, "?");
}

void tow_sockaddr_format(const tow_sockaddr *sockaddr, char text[TOW_SOCKADDR_TEXT])
{
    char host[TOW_SOCKADDR_TEXT];
    tow_sockaddr_host(sockaddr, host);
    tow_format(text, TOW_SOCKADDR_TEXT, sockaddr->any.sa_family == AF_INET ? "%s:%u" : "[%s]:%u",
               host, tow_sockaddr_port(sockaddr));
}

bool tow_socket_end(int socket, bool ours, tow_sockaddr *sockaddr)
{
    tow_sockaddr raw = {0};
    socklen_t size = sizeof raw;
    int result = ours ? getsockname(socket, &raw.any, &size) : getpeername(socket, &raw.any, &size);
    return result == 0 && take(&raw.any, sockaddr);
}

tow_status tow_sockaddr_interface(const tow_sockaddr *sockaddr, char name[IF_NAMESIZE])
{
    struct ifaddrs *all;
    tow_format(name, IF_NAMESIZE, "lo");
    if (tow_sockaddr_is_loopback(sockaddr))
        return TOW_OK;
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        tow_sockaddr own;
        if (take(each->ifa_addr, &own) && same_host(&own, sockaddr))
            tow_format(name, IF_NAMESIZE, "%.*s", (int)strcspn(each->ifa_name, ":"),
                       each->ifa_name);
    }
    freeifaddrs(all);
    return TOW_OK;
}

/* The interface of the first default route: IPv4's, or else IPv6's. Empty if there is none. */
static void find_default_route(char name[IF_NAMESIZE])
{
    char line[256], to[33], prefix[9];
    for (int v6 = 0; v6 < 2; v6++) {
        FILE *table =
            fopen(v6 ? "/proc/thread-self/net/ipv6_route" : "/proc/thread-self/net/route", "re");
        bool found = false;
        while (table && !found && fgets(line, sizeof line, table)) {
            int fields =
                v6 ? sscanf(line, "%32s %8s %*s %*s %*s %*s %*s %*s %*s %15s", to, prefix, name)
                   : sscanf(line, "%15s %32s %*s %*s %*s %*s %*s %8s", name, to, prefix);
            found = fields == 3 && !prefix[strspn(prefix, "0")] && strcmp(name, "lo") != 0;
        }
        if (table)
            (void)fclose(table);
        if (found)
            return;
    }
    *name = '\0';
}

/* Lower is better; -1 is of no use. */
static int rank_of(const tow_config *config, const struct ifaddrs *interface, const char *routed,
                   tow_sockaddr *sockaddr)
{
    if (!(interface->ifa_flags & IFF_UP) || !take(interface->ifa_addr, sockaddr))
        return -1;
    if (tow_sockaddr_is_loopback(sockaddr))
        return 0;
    bool v6 = sockaddr->any.sa_family == AF_INET6;
    if (!tow_config_allows(config, interface->ifa_name) ||
        (v6 && IN6_IS_ADDR_LINKLOCAL(&sockaddr->v6.sin6_addr)))
        return -1;
    if (!strcmp(interface->ifa_name, routed))
        return 1 + v6;
    return interface->ifa_flags & IFF_RUNNING ? 3 + v6 : 5;
}

tow_status tow_host_sockaddrs(const tow_config *config, tow_sockaddrs *sockaddrs)
{
    struct ifaddrs *all;
    char routed[IF_NAMESIZE];
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    find_default_route(routed);
    sockaddrs->count = 0;
    for (int rank = 0; rank <= 5; rank++) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            tow_sockaddr sockaddr;
            if (rank_of(config, each, routed, &sockaddr) == rank && (rank || !sockaddrs->count))
                add(sockaddrs, &sockaddr);
        }
    }
    freeifaddrs(all);
    return TOW_OK;
}

tow_status tow_host_id(uint64_t *id)
{
    struct {
        char boot[40];
        uint64_t network;
    } facts = {0};
    struct stat network;
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        return tow_fail_errno("learn which host this is");
    if (fd < 0 || read(fd, facts.boot, sizeof facts.boot) <= 0)
        gethostname(facts.boot, sizeof facts.boot);
    if (fd >= 0)
        close(fd);
    if (stat("/proc/thread-self/ns/net", &network) == 0)
        facts.network = network.st_ino;
    tow_digest digest = tow_sha256(&facts, sizeof facts);
    memcpy(id, &digest, sizeof *id);
    return TOW_OK;
}

socklen_t tow_unix_name(uint64_t instance, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    tow_format(name->sun_path + 1, sizeof name->sun_path - 1, "towline-%016llx",
               (unsigned long long)instance);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1));
}

int tow_socket_open(int family)
{
    return tow_socket_adopt(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}
