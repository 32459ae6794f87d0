/* The devices through which a node could reach other hosts. */
#include "doctor/doctor.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

enum { INTERFACE_LIST_MAX = 480 };

static bool listed(const char *list, const char *name)
{
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);)
        if (!strcmp(word, name))
            return true;
    return false;
}

/* Lists them as "tcp/lo, tcp/eth0". A node may always use loopback. */
static tow_status list_interfaces(const tow_config *config, char list[INTERFACE_LIST_MAX])
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    stpcpy(list, "tcp/lo");
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
        char name[IF_NAMESIZE + 4];
        size_t length = strlen(list);
        tow_format(name, sizeof name, "tcp/%s", each->ifa_name);
        if ((family == AF_INET || family == AF_INET6) && (each->ifa_flags & IFF_UP) &&
            tow_config_allows(config, each->ifa_name) && !listed(list, name))
            tow_format(list + length, INTERFACE_LIST_MAX - length, ", %s", name);
    }
    freeifaddrs(all);
    return TOW_OK;
}

void tow_examine_devices(tow_doctor *doctor)
{
    char tcp[INTERFACE_LIST_MAX] = "";
    const char *rdma = doctor->rdma_devices;
    if ((doctor->config.transports & TOW_USE_TCP) &&
        list_interfaces(&doctor->config, tcp) != TOW_OK)
        tow_doctor_report(doctor, TOW_VERDICT_FAILED, "devices",
                          "Check `ulimit -n`, and let any sandbox allow netlink sockets", "%s",
                          tow_last_error());
    else if (*rdma || strchr(tcp, ','))
        tow_doctor_report(doctor, TOW_VERDICT_OK, "devices", NULL, "%s%s%s", tcp,
                          *tcp && *rdma ? ", " : "", rdma);
    else
        tow_doctor_report(doctor, TOW_VERDICT_NOTE, "devices",
                          "To reach other hosts, bring an interface up, and let TOWLINE_INTERFACES "
                          "and TOWLINE_TRANSPORTS allow it",
                          "%s%snone leads to another host", tcp, *tcp ? ": " : "");
}
