#include "peer/interface.h"

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#define CACHE_TIME TOW_SECOND

enum { WORST_RANK = 6 };

static void find_name(tow_interface *interface)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        tow_sockaddr own;
        if (tow_sockaddr_from(each->ifa_addr, &own) &&
            tow_sockaddr_same_host(&own, &interface->sockaddr))
            tow_format(interface->name, IF_NAMESIZE, "%.*s", (int)strcspn(each->ifa_name, ":"),
                       each->ifa_name);
    }
    freeifaddrs(all);
}

static double find_bandwidth(int socket, const char name[IF_NAMESIZE])
{
    struct ethtool_cmd settings = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (void *)&settings};
    memcpy(request.ifr_name, name, IF_NAMESIZE);
    if (ioctl(socket, SIOCETHTOOL, &request) != 0)
        return 0;
    uint32_t megabits = (uint32_t)settings.speed_hi << 16 | settings.speed;
    return megabits == (uint32_t)SPEED_UNKNOWN ? 0 : megabits * 1e6 / 8;
}

void tow_interface_find(int socket, tow_interface *interface)
{
    tow_interface found = {.found_at = tow_now(), .name = "unknown"};
    bool has_address = tow_socket_end(socket, true, &found.sockaddr);
    if (has_address && tow_sockaddr_same_host(&found.sockaddr, &interface->sockaddr) &&
        found.found_at - interface->found_at < CACHE_TIME)
        return;
    if (has_address && tow_sockaddr_is_loopback(&found.sockaddr)) {
        tow_format(found.name, IF_NAMESIZE, "lo");
    } else if (has_address) {
        find_name(&found);
        found.bandwidth = find_bandwidth(socket, found.name);
    }
    *interface = found;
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

/* Container runtimes give their bridges the same addresses on every host. */
static bool is_container_bridge(const char *name)
{
    static const char *const prefixes[] = {"docker", "br-",   "virbr", "podman",
                                           "cni",    "lxcbr", "lxdbr"};
    for (size_t i = 0; i < TOW_COUNT(prefixes); i++)
        if (!strncmp(name, prefixes[i], strlen(prefixes[i])))
            return true;
    return false;
}

/* Lower is better; -1 is of no use. */
static int rank_of(const tow_config *config, const struct ifaddrs *interface, const char *routed,
                   tow_sockaddr *sockaddr)
{
    if (!(interface->ifa_flags & IFF_UP) || !tow_sockaddr_from(interface->ifa_addr, sockaddr))
        return -1;
    if (tow_sockaddr_is_loopback(sockaddr))
        return 0;
    bool v6 = sockaddr->any.sa_family == AF_INET6;
    if (!tow_config_allows(config, interface->ifa_name) ||
        (v6 && IN6_IS_ADDR_LINKLOCAL(&sockaddr->v6.sin6_addr)))
        return -1;
    if (!strcmp(interface->ifa_name, routed))
        return 1 + v6;
    if (!(interface->ifa_flags & IFF_RUNNING))
        return WORST_RANK;
    return is_container_bridge(interface->ifa_name) ? 5 : 3 + v6;
}

tow_status tow_host_sockaddrs(const tow_config *config, tow_sockaddrs *sockaddrs)
{
    struct ifaddrs *all;
    char routed[IF_NAMESIZE];
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    find_default_route(routed);
    sockaddrs->count = 0;
    for (int rank = 0; rank <= WORST_RANK; rank++) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            tow_sockaddr sockaddr;
            if (rank_of(config, each, routed, &sockaddr) == rank && (rank || !sockaddrs->count))
                tow_sockaddrs_add(sockaddrs, &sockaddr);
        }
    }
    freeifaddrs(all);
    return TOW_OK;
}
