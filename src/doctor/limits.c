/* The system's limits. Those that seldom matter are reported only when they are in the way. */
#include "doctor/doctor.h"
#include "link/shm/state.h"

#include <sched.h>
#include <sys/resource.h>

/* The descriptors that a process with one node may take anyway, and those that a TCP peer adds. */
enum { FILES_AT_REST = 48, FILES_PER_TCP_PEER = 2, FILES_WANTED = 1024 };

enum { PROCESSES_WANTED = 256 };

static struct rlimit limit_of(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit;
}

static void examine_files(tow_doctor *doctor)
{
    char cure[160];
    struct rlimit limit = limit_of(RLIMIT_NOFILE);
    unsigned long long files = limit.rlim_cur;
    unsigned long long spare = files > FILES_AT_REST ? files - FILES_AT_REST : 0;
    if (limit.rlim_max >= FILES_WANTED)
        tow_format(cure, sizeof cure, "Run `ulimit -n %llu` before the program",
                   (unsigned long long)limit.rlim_max);
    else
        tow_format(cure, sizeof cure,
                   "Raise the hard limit (Docker: --ulimit nofile=65536; systemd: LimitNOFILE; "
                   "otherwise /etc/security/limits.conf)");
    tow_doctor_report(doctor, files < FILES_WANTED ? TOW_VERDICT_WARNING : TOW_VERDICT_OK,
                      "open-files", cure,
                      "`ulimit -n` is %llu: about %llu peers on this host, or %llu over TCP", files,
                      spare, spare / FILES_PER_TCP_PEER);
}

static void examine_locked_memory(tow_doctor *doctor)
{
    rlim_t limit = limit_of(RLIMIT_MEMLOCK).rlim_cur;
    if (limit == RLIM_INFINITY)
        tow_doctor_report(doctor, TOW_VERDICT_OK, "locked-memory", NULL,
                          "`ulimit -l` is unlimited");
    else
        tow_doctor_report(doctor, *doctor->ports.active ? TOW_VERDICT_WARNING : TOW_VERDICT_OK,
                          "locked-memory", TOW_LOCK_CURE, "`ulimit -l` is %llu KiB, %s",
                          (unsigned long long)limit >> 10,
                          *doctor->ports.active ? "and RDMA locks the buffers that it moves"
                                                : "which only RDMA would need");
}

static void examine_cores(tow_doctor *doctor)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) == 1)
        tow_doctor_report(doctor, TOW_VERDICT_NOTE, "cores",
                          "Give each process a core (taskset; Docker: --cpuset-cpus)",
                          "this process may use one core, and peers that share it take turns");
}

void tow_examine_limits(tow_doctor *doctor)
{
    unsigned long long processes = limit_of(RLIMIT_NPROC).rlim_cur;
    unsigned long long file_size = limit_of(RLIMIT_FSIZE).rlim_cur;
    unsigned long long space = limit_of(RLIMIT_AS).rlim_cur;
    examine_files(doctor);
    examine_locked_memory(doctor);
    examine_cores(doctor);
    if (processes < PROCESSES_WANTED)
        tow_doctor_report(
            doctor, TOW_VERDICT_WARNING, "threads", "Raise `ulimit -u`",
            "`ulimit -u` is %llu for all of this user's threads, and each node adds one",
            processes);
    if ((doctor->config.transports & TOW_USE_SHM) && file_size < sizeof(tow_segment))
        tow_doctor_report(
            doctor, TOW_VERDICT_FAILED, "file-size", "Run `ulimit -f unlimited`",
            "files may have %llu bytes, and the memory shared with a peer is one of %zu", file_size,
            sizeof(tow_segment));
    if (space != RLIM_INFINITY)
        tow_doctor_report(
            doctor, TOW_VERDICT_NOTE, "address-space", "Run `ulimit -v unlimited`",
            "`ulimit -v` is %llu KiB, for threads, shared memory and messages together",
            space >> 10);
}
