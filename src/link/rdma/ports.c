#include "link/rdma/ports.h"

#include "core/status.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define FOLDER "/sys/class/infiniband/"

/* `list` has the form of UCX's NET_DEVICES: names, "all", or "^" and the names to leave out. */
static bool ucx_list_allows(const char *list, const char *port)
{
    list += strspn(list, TOW_WHITE_SPACE);
    bool excludes = *list == '^';
    list += excludes;
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        size_t length = strlen(word);
        if (tow_text_is(word, "all") ||
            (!strncmp(word, port, length) && (!port[length] || port[length] == ':')))
            return !excludes;
    }
    return excludes;
}

/* NET_DEVICES in the option `ucx` outranks `interfaces`, which outranks UCX_NET_DEVICES. */
static bool is_allowed(const tow_config *config, const char *port)
{
    const char *inherited = getenv("UCX_NET_DEVICES"), *list = config->ucx;
    bool allowed = config->interfaces || !inherited || tow_blank(inherited)
                       ? tow_config_allows(config, port)
                       : ucx_list_allows(inherited, port);
    for (char setting[1024], *value; tow_next_setting(&list, setting, sizeof setting, &value);)
        if (!strcmp(setting, "NET_DEVICES") || !strcmp(setting, "UCX_NET_DEVICES"))
            allowed = ucx_list_allows(value, port);
    return allowed;
}

static void note_port(const tow_config *config, const char *path, tow_rdma_ports *ports)
{
    char name[96], state[32] = "";
    const char *device = path + strlen(FOLDER);
    int length = (int)strcspn(device, "/");
    const char *number = device + length + strlen("/ports/");
    tow_format(name, sizeof name, "%.*s:%.*s", length, device, (int)strcspn(number, "/"), number);
    FILE *file = is_allowed(config, name) ? fopen(path, "re") : NULL;
    if (!file)
        return;
    bool active = fscanf(file, "%*s %31s", state) == 1 && !strcmp(state, "ACTIVE");
    (void)fclose(file);
    char *list = active ? ports->active : ports->others;
    size_t used = strlen(list);
    if (active)
        tow_format(list + used, sizeof ports->active - used, "%s%s", used ? "," : "", name);
    else
        tow_format(list + used, sizeof ports->others - used, "%s%s is %s", used ? ", " : "", name,
                   state);
}

bool tow_rdma_host_has_ports(void)
{
    glob_t found;
    if (glob(FOLDER "*/ports/*", 0, NULL, &found) != 0)
        return false;
    globfree(&found);
    return true;
}

void tow_rdma_list_ports(const tow_config *config, tow_rdma_ports *ports)
{
    glob_t found;
    *ports->active = *ports->others = '\0';
    if (glob(FOLDER "*/ports/*/state", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        note_port(config, found.gl_pathv[i], ports);
    globfree(&found);
}

bool tow_rdma_is_usable(const tow_config *config)
{
    tow_rdma_ports ports = {0};
    if (config->transports & TOW_USE_RDMA)
        tow_rdma_list_ports(config, &ports);
    return *ports.active;
}

/* It tries, since CAP_IPC_LOCK lifts the limit without changing it. No page is touched. */
bool tow_rdma_may_lock(void)
{
    const size_t size = 128 << 20; /* With its default queues, UCX takes 75 MiB. */
    void *trial = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (trial == MAP_FAILED)
        return errno != EAGAIN && errno != EPERM;
    munmap(trial, size);
    return true;
}
