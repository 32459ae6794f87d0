/* A host's NICs, NUMA nodes and GPUs, as the JSON that docs/discovery.md describes. What the system
 * does not say is null. */
#include "discovery/topology.h"

#include "core/status.h"
#include "core/text.h"
#include "peer/net.h"
#include "store/store.h"

#include <ctype.h>
#include <fnmatch.h>
#include <glob.h>
#include <ifaddrs.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <unistd.h>

enum { LINE_MAX_SIZE = 256, TOPOLOGY_MAX = 256 << 10 };

typedef struct json_writer {
    FILE *json;
    const char *sysfs;
    const tow_config *config;
    bool first; /* The next item is the first of its list. */
} json_writer;

/* The first line of a file, or NULL. */
static const char *read_line(const char *folder, const char *name, char text[LINE_MAX_SIZE])
{
    char path[PATH_MAX];
    tow_format(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return NULL;
    bool read = fgets(text, LINE_MAX_SIZE, file) != NULL;
    fclose(file);
    return read ? tow_trim(text) : NULL;
}

static void put_text(FILE *json, const char *before, const char *text)
{
    fputs(before, json);
    fputs(text ? "\"" : "null", json);
    for (const char *each = text; each && *each; each++) {
        unsigned char code = (unsigned char)*each;
        if (code < ' ' || code == '"' || code == '\\')
            fprintf(json, "\\u%04x", code);
        else
            fputc(code, json);
    }
    fputs(text ? "\"" : "", json);
}

static void begin_item(json_writer *host)
{
    fputs(host->first ? "{" : ",{", host->json);
    host->first = false;
}

/* Ends an item with the PCI address and NUMA node of its device. It searches upwards, since a
 * virtio device is a child of the PCI device. */
static void end_with_location(FILE *json, const char *device)
{
    char path[PATH_MAX], text[LINE_MAX_SIZE];
    const char *pci = NULL, *node = NULL;
    char *slash = realpath(device, path) ? strrchr(path, '/') : NULL;
    for (; slash && !pci; slash = strrchr(path, '/')) {
        if (fnmatch("*:??:??.?", slash + 1, 0) == 0) {
            pci = slash + 1;
            node = read_line(path, "numa_node", text);
        }
        *slash = 0;
    }
    put_text(json, ",\"pci\":", pci);
    if (node && isdigit((unsigned char)*node))
        fprintf(json, ",\"numa_node\":%ld}", strtol(node, NULL, 10));
    else
        fputs(",\"numa_node\":null}", json);
}

static void each_folder(json_writer *host, const char *pattern,
                        void (*describe)(json_writer *host, char *folder))
{
    char path[PATH_MAX];
    glob_t found;
    tow_format(path, sizeof path, "%s/%s", host->sysfs, pattern);
    if (glob(path, 0, NULL, &found) == 0)
        for (size_t i = 0; i < found.gl_pathc; i++)
            describe(host, found.gl_pathv[i]);
    globfree(&found);
}

/* Link-local addresses do not count, since a host of containers has hundreds of interfaces with no
 * other. */
static bool has_address(const struct ifaddrs *each, const char *name)
{
    int family = each->ifa_addr ? each->ifa_addr->sa_family : AF_UNSPEC;
    const tow_sockaddr *address = (const tow_sockaddr *)each->ifa_addr;
    return (family == AF_INET ||
            (family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr))) &&
           strcmp(each->ifa_name, name) == 0;
}

static void describe_interface(json_writer *host, const struct ifaddrs *first)
{
    char text[PATH_MAX];
    unsigned flags = first->ifa_flags;
    begin_item(host);
    put_text(host->json, "\"name\":", first->ifa_name);
    put_text(host->json, ",\"kind\":", flags & IFF_LOOPBACK ? "loopback" : "ip");
    put_text(host->json, ",\"state\":", (flags & IFF_UP) && (flags & IFF_RUNNING) ? "up" : "down");
    fputs(",\"addresses\":[", host->json);
    for (const struct ifaddrs *each = first; each; each = each->ifa_next) {
        if (!has_address(each, first->ifa_name))
            continue;
        tow_sockaddr_host((const tow_sockaddr *)each->ifa_addr, text);
        put_text(host->json, each == first ? "" : ",", text);
    }
    fputc(']', host->json);
    tow_format(text, sizeof text, "%s/class/net/%s/device", host->sysfs, first->ifa_name);
    end_with_location(host->json, text);
}

static tow_status describe_interfaces(json_writer *host)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return tow_fail_errno("list the network interfaces");
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        const struct ifaddrs *first = all;
        while (first && !has_address(first, each->ifa_name))
            first = first->ifa_next;
        if (first == each &&
            ((each->ifa_flags & IFF_LOOPBACK) || tow_config_allows(host->config, each->ifa_name)))
            describe_interface(host, each);
    }
    freeifaddrs(all);
    return TOW_OK;
}

/* `folder` is .../DEVICE/ports/NUMBER. */
static void describe_rdma_port(json_writer *host, char *folder)
{
    char texts[2][LINE_MAX_SIZE], name[LINE_MAX_SIZE], device[PATH_MAX];
    const char *state = read_line(folder, "state", texts[0]);
    const char *layer = read_line(folder, "link_layer", texts[1]);
    char *port = strrchr(folder, '/');
    *(port - strlen("/ports")) = 0;
    tow_format(name, sizeof name, "%s:%s", strrchr(folder, '/') + 1, port + 1);
    if (!tow_config_allows(host->config, name))
        return;
    begin_item(host);
    put_text(host->json, "\"name\":", name);
    put_text(host->json, ",\"kind\":", layer && !strcmp(layer, "Ethernet") ? "roce" : "infiniband");
    put_text(host->json, ",\"state\":", state && strstr(state, "ACTIVE") ? "up" : "down");
    fputs(",\"addresses\":[]", host->json);
    tow_format(device, sizeof device, "%s/device", folder);
    end_with_location(host->json, device);
}

static void describe_numa_node(json_writer *host, char *folder)
{
    char text[LINE_MAX_SIZE];
    begin_item(host);
    fprintf(host->json, "\"id\":%ld", strtol(strrchr(folder, '/') + strlen("/node"), NULL, 10));
    put_text(host->json, ",\"cpus\":", read_line(folder, "cpulist", text));
    fputc('}', host->json);
}

/* Describes a display controller or accelerator of NVIDIA or AMD. That leaves out the display of a
 * server's management chip. */
static void describe_gpu(json_writer *host, char *folder)
{
    char text[LINE_MAX_SIZE];
    const char *kind = read_line(folder, "class", text);
    if (!kind || (strncmp(kind, "0x03", 4) != 0 && strncmp(kind, "0x12", 4) != 0))
        return;
    const char *code = read_line(folder, "vendor", text);
    long number = code ? strtol(code, NULL, 16) : 0;
    const char *vendor = number == 0x10de ? "nvidia" : number == 0x1002 ? "amd" : NULL;
    if (!vendor)
        return;
    begin_item(host);
    put_text(host->json, "\"vendor\":", vendor);
    end_with_location(host->json, folder);
}

static void begin_list(json_writer *host, const char *text)
{
    fputs(text, host->json);
    host->first = true;
}

static tow_status describe_host(json_writer *host)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    put_text(host->json, "{\"host\":", name);
    begin_list(host, ",\"nics\":[");
    each_folder(host, "class/infiniband/*/ports/*", describe_rdma_port);
    tow_status status = describe_interfaces(host);
    begin_list(host, "],\"numa_nodes\":[");
    each_folder(host, "devices/system/node/node[0-9]*", describe_numa_node);
    begin_list(host, "],\"gpus\":[");
    each_folder(host, "bus/pci/devices/*", describe_gpu);
    fputs("]}", host->json);
    if (status == TOW_OK && (fflush(host->json) != 0 || ferror(host->json)))
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "describing this host takes more than %d KiB. Name the interfaces to use",
                        TOPOLOGY_MAX >> 10);
    return status;
}

tow_status tow_topology_describe(const char *sysfs, const tow_config *config, tow_bytes *json)
{
    char *text = malloc(TOPOLOGY_MAX);
    json_writer host = {text ? fmemopen(text, TOPOLOGY_MAX, "w") : NULL, sysfs, config, true};
    tow_status status = host.json ? describe_host(&host) : tow_fail_memory();
    if (status == TOW_OK)
        status = tow_bytes_copy((tow_bytes){text, (size_t)ftell(host.json)}, json);
    if (host.json)
        fclose(host.json);
    free(text);
    return status;
}
