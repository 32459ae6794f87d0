/* Given a range of TCP ports, a new UCX worker tries them for as long as it takes. A single port
 * it tries only once. */
#include "link/ucx/state.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <unistd.h>

static bool read_range(const char *text, unsigned long *first, unsigned long *last)
{
    char *rest;
    *first = strtoul(text, &rest, 10);
    *last = *rest == '-' ? strtoul(rest + 1, NULL, 10) : 0;
    return *first && *first < *last && *last <= UINT16_MAX;
}

static bool find_range(const char *list, unsigned long *first, unsigned long *last)
{
    const char *inherited = getenv("UCX_TCP_PORT_RANGE");
    bool found = inherited && read_range(inherited, first, last);
    for (char setting[1024], *value; tow_next_setting(&list, setting, sizeof setting, &value);)
        if (!strcmp(setting, "TCP_PORT_RANGE") || !strcmp(setting, "UCX_TCP_PORT_RANGE"))
            found = read_range(value, first, last);
    return found;
}

static bool may_listen_at(const struct ifaddrs *entry, const char *devices)
{
    const struct sockaddr_in6 *v6 = (const void *)entry->ifa_addr;
    bool usable = v6 && (v6->sin6_family == AF_INET ||
                         (v6->sin6_family == AF_INET6 && !IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr) &&
                          !IN6_IS_ADDR_LINKLOCAL(&v6->sin6_addr)));
    for (char name[IF_NAMESIZE]; usable && tow_next_word(&devices, name, sizeof name);)
        if (!strcmp(name, entry->ifa_name))
            return true;
    return false;
}

static tow_status find_free(const struct sockaddr *address, unsigned long first, unsigned long last)
{
    struct sockaddr_in6 place; /* IPv4 has its port at the same offset. */
    socklen_t size = address->sa_family == AF_INET6 ? sizeof place : sizeof(struct sockaddr_in);
    memcpy(&place, address, size);
    int probe = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return tow_fail_errno("make a UCX connection");
    unsigned long port = first;
    for (; port <= last; port++) {
        place.sin6_port = htons((uint16_t)port);
        if (bind(probe, (struct sockaddr *)&place, size) == 0 || errno != EADDRINUSE)
            break;
    }
    close(probe);
    if (port <= last)
        return TOW_OK;
    return tow_fail(TOW_LIMIT_EXCEEDED,
                    "every port from %lu to %lu is taken, and one stays so for up to a minute "
                    "after use: widen UCX_TCP_PORT_RANGE",
                    first, last);
}

tow_status tow_ucx_check_port_range(const tow_config *config, const tow_ucx_context *context)
{
    unsigned long first, last;
    struct ifaddrs *all;
    if (!find_range(config->ucx, &first, &last))
        return TOW_OK;
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    tow_status status = TOW_OK;
    for (const struct ifaddrs *each = all; each && status == TOW_OK; each = each->ifa_next)
        if (may_listen_at(each, context->devices))
            status = find_free(each->ifa_addr, first, last);
    freeifaddrs(all);
    return status;
}
