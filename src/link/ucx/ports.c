/* What the kernel allows of RDMA: the host's ports, and locked memory. */
#include "link/ucx/survey.h"

#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>

#define FOLDER "/sys/class/infiniband/"

static void note_port(const tow_config *config, const char *path, tow_rdma_ports *ports)
{
    char name[96], state[32] = "";
    const char *device = path + strlen(FOLDER);
    int length = (int)strcspn(device, "/");
    const char *number = device + length + strlen("/ports/");
    tow_format(name, sizeof name, "%.*s:%.*s", length, device, (int)strcspn(number, "/"), number);
    FILE *file = tow_config_allows(config, name) ? fopen(path, "re") : NULL;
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

bool tow_ucx_host_has_ports(void)
{
    glob_t found;
    if (glob(FOLDER "*/ports/*", 0, NULL, &found) != 0)
        return false;
    globfree(&found);
    return true;
}

void tow_ucx_list_ports(const tow_config *config, tow_rdma_ports *ports)
{
    glob_t found;
    *ports->active = *ports->others = '\0';
    if (glob(FOLDER "*/ports/*/state", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++)
        note_port(config, found.gl_pathv[i], ports);
    globfree(&found);
}

/* Trying also covers the capability that lifts the limit. No page is touched. */
bool tow_ucx_may_lock(void)
{
    const size_t size = 128 << 20; /* With its default queues, UCX takes 75 MiB. */
    void *trial = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    if (trial == MAP_FAILED)
        return errno != EAGAIN && errno != EPERM;
    munmap(trial, size);
    return true;
}
