#include "peer/net.h"

#include "core/list.h"
#include "core/process.h"
#include "core/status.h"
#include "peer/hmac.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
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

static bool starts_with(const char *text, const char *scheme)
{
    return strncasecmp(text, scheme, strlen(scheme)) == 0;
}

static tow_status parse_path(const char *path, tow_host_port *target)
{
    const size_t longest = sizeof((struct sockaddr_un){0}.sun_path) - 1;
    while (starts_with(path, "//"))
        path++;
    if (strlen(path) > longest)
        return tow_fail(TOW_INVALID,
                        "the path of a Unix socket has at most %zu bytes: choose a shorter one, or "
                        "write \"host:port\"",
                        longest);
    *target = (tow_host_port){.is_path = true};
    tow_format(target->host, sizeof target->host, "%s", path);
    return TOW_OK;
}

tow_status tow_host_port_parse(const char *text, tow_host_port *target)
{
    char copy[sizeof target->host];
    if (strlen(text) >= sizeof copy)
        return tow_fail(TOW_INVALID, "the address is too long: write \"host:port\"");
    memcpy(copy, text, strlen(text) + 1);
    char *host = tow_trim(copy);
    if (starts_with(host, "unix:") && strchr(host, '/'))
        return parse_path(host + strlen("unix:"), target);
    if (starts_with(host, "tcp://")) {
        char *last = host + strlen(host) - 1;
        host += strlen("tcp://");
        if (*last == '/')
            *last = '\0';
    }
    char *colon = strrchr(host, ':');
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
    *target = (tow_host_port){0};
    if (colon && !read_port(colon + 1, &target->port))
        return tow_fail(TOW_INVALID,
                        "\"%s\" has no valid port: write \"host:port\", with a port up to 65535",
                        text);
    if (colon)
        *colon = '\0';
    tow_format(target->host, sizeof target->host, "%s", tow_trim(host));
    return TOW_OK;
}

void tow_host_port_format(const tow_host_port *target, char text[TOW_HOST_PORT_TEXT])
{
    if (target->is_path)
        tow_format(text, TOW_HOST_PORT_TEXT, "unix:%s", target->host);
    else
        tow_format(text, TOW_HOST_PORT_TEXT, strchr(target->host, ':') ? "[%s]:%u" : "%s:%u",
                   target->host, target->port);
}

bool tow_sockaddr_same_host(const tow_sockaddr *a, const tow_sockaddr *b)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    return a->any.sa_family == AF_INET ? a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr
                                       : IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

bool tow_sockaddr_from(const struct sockaddr *address, tow_sockaddr *sockaddr)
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

void tow_sockaddrs_add(tow_sockaddrs *sockaddrs, const tow_sockaddr *sockaddr)
{
    for (size_t i = 0; i < sockaddrs->count; i++)
        if (tow_sockaddr_same_host(&sockaddrs->at[i], sockaddr))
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
        if (!tow_sockaddr_from(each->ai_addr, &sockaddr))
            continue;
        sockaddr.v4.sin_port = htons(target->port);
        tow_sockaddrs_add(sockaddrs, &sockaddr);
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

/* IPv6's wildcard takes IPv4 too. */
bool tow_sockaddr_covers(const tow_sockaddr *bound, const tow_sockaddr *sockaddr)
{
    bool takes_family = bound->any.sa_family == AF_INET6 || sockaddr->any.sa_family == AF_INET;
    return tow_sockaddr_port(bound) == tow_sockaddr_port(sockaddr) &&
           (tow_sockaddr_same_host(bound, sockaddr) ||
            (tow_sockaddr_is_wildcard(bound) && takes_family));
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
    return result == 0 && tow_sockaddr_from(&raw.any, sockaddr);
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

socklen_t tow_unix_path(const char *path, struct sockaddr_un *name)
{
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    tow_format(name->sun_path, sizeof name->sun_path, "%s", path);
    return sizeof *name;
}

int tow_socket_open(int family)
{
    return tow_socket_adopt(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

bool tow_socket_is_same_user(int socket)
{
    /* Every user that our user namespace does not map is shown as this one. */
    const uid_t unmapped = 65534;
    struct ucred theirs;
    socklen_t size = sizeof theirs;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &theirs, &size) == 0 &&
           theirs.uid == geteuid() && theirs.uid != unmapped;
}
