/* Which job of MPICH's mpirun, Hydra, a process belongs to.
 *
 * No variable says so. Hydra would answer on PMI_FD, but it then takes the process for an MPI
 * program, and kills the job when that exits without MPI_Finalize(). On each host, though, the
 * ranks descend from a proxy, whose command line has the address at which their mpirun listens. */
#include "core/status.h"
#include "node/launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Reads a file of /proc/PID, whose entries end in `separator`. Finds the first that begins with
 * `start`, and gives the rest of it, or the next entry if there is no rest. False if there is none.
 */
static bool find(long pid, const char *name, char separator, const char *start,
                 char value[TOW_SETTING_MAX])
{
    char path[64], *entry = NULL;
    size_t capacity = 0, length = strlen(start);
    bool found = false;
    tow_format(path, sizeof path, "/proc/%ld/%s", pid, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    while (!found && getdelim(&entry, &capacity, separator, file) > 0)
        found = !strncmp(entry, start, length);
    if (found && !entry[length] && getdelim(&entry, &capacity, separator, file) > 0)
        length = 0;
    if (found)
        (void)snprintf(value, TOW_SETTING_MAX, "%s", entry + length);
    free(entry);
    (void)fclose(file);
    return found;
}

static long parent_of(long pid)
{
    char text[TOW_SETTING_MAX];
    return find(pid, "status", '\n', "PPid:", text) ? strtol(text, NULL, 10) : 0;
}

/* Launchers that derive from Hydra have other command lines. For those, a job on one host is
 * identified by the nearest ancestor that is not itself a rank. */
void tow_hydra_job(bool one_host, char job[TOW_SETTING_MAX])
{
    char text[TOW_SETTING_MAX];
    long launcher = 0;
    for (long pid = getppid(); pid > 0; pid = parent_of(pid)) {
        if (find(pid, "cmdline", '\0', "--proxy-id", text) &&
            find(pid, "cmdline", '\0', "--control-port", job))
            return;
        if (!launcher && !find(pid, "environ", '\0', "MPI_LOCALNRANKS=", text))
            launcher = pid;
    }
    *job = '\0';
    if (one_host && launcher > 1 && gethostname(text, sizeof text) == 0)
        tow_format(job, TOW_SETTING_MAX, "%s/%ld", text, launcher);
}

/* A job is on one host if mpirun itself has started this process's proxy, and nothing else. For
 * another host it would have started a second proxy, or ssh. */
bool tow_hydra_spans_hosts(void)
{
    char text[TOW_SETTING_MAX], children[64], *rest = NULL;
    long proxy = getppid();
    while (proxy > 0 && !find(proxy, "cmdline", '\0', "--proxy-id", text))
        proxy = parent_of(proxy);
    if (proxy <= 0)
        return false;
    long mpirun = parent_of(proxy);
    tow_format(children, sizeof children, "task/%ld/children", mpirun);
    if (!find(mpirun, "comm", '\n', "mpi", text) || !find(mpirun, children, '\n', "", text))
        return true;
    return strtol(text, &rest, 10) != proxy || strtol(rest, NULL, 10) != 0;
}
