/* Given a range of TCP ports, a new UCX worker tries them for as long as it takes. */
#include "link/ucx/state.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

static bool read_range(const char *text, unsigned long *first, unsigned long *last)
{
    char *rest;
    *first = strtoul(text, &rest, 10);
    *last = *rest == '-' ? strtoul(rest + 1, NULL, 10) : *first;
    return *first && *first <= *last && *last <= UINT16_MAX;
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

tow_status tow_ucx_check_port_range(const tow_config *config, const tow_route *route)
{
    unsigned long first, last;
    if (!route->ours || !find_range(config->ucx, &first, &last))
        return TOW_OK;
    struct sockaddr_in6 place; /* IPv4 has its port at the same offset. */
    socklen_t size = route->ipv6 ? sizeof place : sizeof(struct sockaddr_in);
    memcpy(&place, route->ours, size);
    int probe = socket(route->ours->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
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
    return tow_fail(
        TOW_LIMIT_EXCEEDED,
        "every port from %lu to %lu is taken, and one stays so for up to a minute after "
        "use: widen UCX_TCP_PORT_RANGE",
        first, last);
}
