/* Which UCX a node would load, and what that can use. */
#include "doctor/doctor.h"
#include "link/ucx/survey.h"
#include "node/node.h"

#include <ifaddrs.h>
#include <limits.h>
#include <link.h>
#include <net/if.h>
#include <signal.h>

typedef struct survey {
    bool loaded;
    bool shared; /* Another library had loaded this very UCX. */
    char version[40], path[PATH_MAX];
    char other[PATH_MAX]; /* A part of another UCX in the process. */
    char devices[1536];
} survey;

static size_t folder_length(const char *path)
{
    return (size_t)(strrchr(path, '/') - path);
}

/* Every UCX has a libucs. A wheel that bundles one renames it, so the loader would not find it. */
static int note_copy(struct dl_phdr_info *object, size_t size, void *notes)
{
    (void)size;
    survey *seen = notes;
    char path[PATH_MAX];
    const char *name = strrchr(object->dlpi_name, '/');
    if (!name || strncmp(name, "/libucs", 7) != 0 || !strchr(".-", name[7]) ||
        !realpath(object->dlpi_name, path))
        return 0;
    if (!seen->loaded)
        seen->shared = true;
    else if (folder_length(path) != folder_length(seen->path) ||
             strncmp(path, seen->path, folder_length(path)) != 0)
        tow_format(seen->other, sizeof seen->other, "%s", path);
    return 0;
}

static bool listed(const char *list, const char *name)
{
    for (char word[IF_NAMESIZE]; tow_next_word(&list, word, sizeof word);)
        if (!strcmp(word, name))
            return true;
    return false;
}

/* Those through which a peer could come. A node may always use loopback. */
static tow_status list_interfaces(const tow_config *config, char *list, size_t capacity)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    tow_format(list, capacity, "lo");
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
        size_t length = strlen(list);
        if ((family == AF_INET || family == AF_INET6) && (each->ifa_flags & IFF_UP) &&
            tow_config_allows(config, each->ifa_name) && !listed(list, each->ifa_name) &&
            length + IF_NAMESIZE < capacity)
            tow_format(list + length, capacity - length, ",%s", each->ifa_name);
    }
    freeifaddrs(all);
    return TOW_OK;
}

static tow_status list_devices(const tow_doctor *doctor, survey *seen)
{
    char interfaces[512];
    tow_node *node;
    tow_status status = list_interfaces(&doctor->config, interfaces, sizeof interfaces);
    if (status == TOW_OK)
        status = tow_node_create(doctor->options, &node);
    if (status != TOW_OK)
        return status;
    /* A route's interfaces are taken as they are if it claims to be loopback. */
    tow_route route = {interfaces, .loopback = true, .transports = doctor->config.transports};
    tow_engine_lock(&node->engine);
    status = tow_ucx_list_devices(&node->cm.ucx, &route, seen->devices, sizeof seen->devices);
    tow_engine_unlock(&node->engine);
    return status;
}

static tow_status take_survey(const tow_doctor *doctor, int socket, void *notes)
{
    (void)socket;
    survey *seen = notes;
    tow_ucx_release release;
    dl_iterate_phdr(note_copy, seen);
    tow_status status = tow_ucx_identify(&doctor->config, &release);
    if (status != TOW_OK)
        return status;
    if (!realpath(release.path, seen->path))
        return tow_fail_errno("find the file that UCX was loaded from");
    tow_format(seen->version, sizeof seen->version, "%u.%u.%u", release.major, release.minor,
               release.patch);
    seen->loaded = true;
    dl_iterate_phdr(note_copy, seen);
    return list_devices(doctor, seen);
}

static void report_library(tow_doctor *doctor, const survey *seen)
{
    if (*seen->other)
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "ucx",
                          "Two copies can disturb each other's memory hooks. Give both libraries "
                          "the same UCX: TOWLINE_UCX_LIBRARY chooses towline's",
                          "UCX %s from %s, while the process also holds the UCX of %s",
                          seen->version, seen->path, seen->other);
    else
        tow_doctor_report(doctor, TOW_VERDICT_OK, "ucx", NULL, "UCX %s from %s%s", seen->version,
                          seen->path, seen->shared ? ", which another library had loaded" : "");
}

static void report_devices(tow_doctor *doctor, const char *devices)
{
    bool leaves_host = false;
    const char *rest = devices;
    for (char word[96]; tow_next_word(&rest, word, sizeof word);) {
        bool rdma = !strncmp(word, "rc_", 3) || !strncmp(word, "dc_", 3) ||
                    !strncmp(word, "ud_", 3) || !strncmp(word, "srd/", 4);
        doctor->has_rdma |= rdma;
        leaves_host |= rdma || (!strncmp(word, "tcp/", 4) && strcmp(word, "tcp/lo") != 0);
    }
    tow_doctor_report(doctor, leaves_host ? TOW_VERDICT_OK : TOW_VERDICT_NOTE, "devices",
                      "To reach other hosts, bring an interface up, and let TOWLINE_INTERFACES, "
                      "UCX_NET_DEVICES and UCX_TLS allow it",
                      "%s%s", devices, leaves_host ? "" : ": none leads to another host");
}

bool tow_examine_ucx(tow_doctor *doctor)
{
    survey seen = {0};
    tow_subprocess_check subprocess_check = {take_survey, NULL, &seen, sizeof seen, 0};
    tow_status status = tow_subprocess_check_run(doctor, &subprocess_check);
    if (!seen.loaded) {
        const char *chosen = doctor->config.ucx_library;
        bool explained = status == TOW_UNSUPPORTED;
        tow_doctor_report(doctor, TOW_VERDICT_FAILED, "ucx",
                          "Point TOWLINE_UCX_LIBRARY at a libucp that works, or unset it and "
                          "reinstall UCX. On one host, TOWLINE_TRANSPORTS=shm needs none",
                          "%s%s%s%s", explained ? "" : "while loading ",
                          explained ? "" : (chosen ? chosen : "libucp.so.0"), explained ? "" : ", ",
                          tow_last_error());
        return false;
    }
    char why[TOW_TEXT_MAX];
    tow_format(why, sizeof why, "%s", tow_last_error());
    report_library(doctor, &seen);
    if (status == TOW_OK)
        report_devices(doctor, seen.devices);
    else if (subprocess_check.signal == SIGSYS)
        tow_doctor_report(doctor, TOW_VERDICT_FAILED, "devices",
                          "Set UCX_MODULES=^cma, since that module tries process_vm_writev, or "
                          "loosen the filter",
                          "a seccomp filter kills a process that starts UCX");
    else
        tow_doctor_report(
            doctor, TOW_VERDICT_FAILED, "devices",
            "Check that an interface is up (`ip link`), then try without the UCX_ and "
            "TOWLINE_ variables. UCX_LOG_LEVEL=debug shows UCX's reasons",
            "%s", why);
    if (doctor->config.transports & TOW_USE_RDMA)
        tow_examine_rdma(doctor, seen.path);
    return status == TOW_OK;
}
