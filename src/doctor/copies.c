/* Whether one process may copy from and to another's memory, and if not, who forbids it.
 *
 * The two are siblings, as a job's processes are: Yama would let a parent through. */
#include "doctor/doctor.h"
#include "link/shm/copy.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define TOPIC "single-copy"
#define TWICE ", so large messages on this host are copied twice"
#define ALLOW_THE_CALLS                                                                            \
    "Allow process_vm_readv and process_vm_writev in the seccomp profile (Docker: --cap-add "      \
    "SYS_PTRACE; systemd: add them to SystemCallFilter)"

/* The kernel gives the first PID namespace this inode. */
#define HOST_PID_NAMESPACE 0xEFFFFFFCU

typedef struct probe {
    tow_identity owner;
    int error;      /* Of a copy between the two; 0 if both directions worked. */
    int own_error;  /* Of a copy within one process, which only a filter or the kernel refuses. */
    bool watchable; /* See tow_local_peer. */
} probe;

/* At the same address in both children. */
static char target;

static tow_status own_memory(const tow_doctor *doctor, int socket, void *notes)
{
    ((probe *)notes)->owner = tow_identity_get(&doctor->config);
    tow_subprocess_check_ready(socket);
    tow_subprocess_check_await(socket);
    return TOW_OK;
}

static int try_copies(pid_t pid)
{
    char byte;
    struct iovec local = {&byte, 1}, remote = {&target, 1};
    bool worked = process_vm_readv(pid, &local, 1, &remote, 1, 0) == 1 &&
                  process_vm_writev(pid, &local, 1, &remote, 1, 0) == 1;
    return worked ? 0 : errno;
}

static tow_status reach_memory(const tow_doctor *doctor, int socket, void *notes)
{
    probe *seen = notes;
    tow_status status = tow_subprocess_check_await(socket);
    if (status != TOW_OK)
        return status;
    tow_identity ours = tow_identity_get(&doctor->config);
    tow_local_peer local_peer;
    seen->own_error = try_copies(getpid());
    seen->error = try_copies((pid_t)seen->owner.pid);
    tow_local_peer_probe(&local_peer, (pid_t)seen->owner.pid, &ours, &seen->owner);
    seen->watchable = local_peer.watchable;
    return TOW_OK;
}

static void warn(tow_doctor *doctor, const char *who, int error, const char *cure)
{
    tow_doctor_report(doctor, TOW_VERDICT_WARNING, TOPIC, cure,
                      "%s forbids copies between processes (%s)" TWICE, who, strerror(error));
}

static void explain_yama(tow_doctor *doctor)
{
    tow_doctor_report(
        doctor, TOW_VERDICT_NOTE, TOPIC,
        "TOWLINE_SINGLE_COPY=on makes large messages about a quarter faster, but lets "
        "every process of this user trace this one and read its memory",
        "Yama's ptrace_scope 1 forbids copies between processes" TWICE "%s",
        doctor->config.single_copy == TOW_SINGLE_COPY_AUTO
            ? ", except among the ranks of `towline run` and the processes of a pool"
            : "");
}

static void explain_refusal(tow_doctor *doctor, const probe *seen)
{
    int scope = tow_yama_scope(), error = seen->error;
    if (seen->own_error && prctl(PR_GET_SECCOMP) != 0)
        warn(doctor, "a seccomp filter", error, ALLOW_THE_CALLS);
    else if (seen->own_error)
        warn(doctor, "the kernel", error, "Use one that was built with CONFIG_CROSS_MEMORY_ATTACH");
    else if (scope >= 3)
        warn(doctor, "Yama's ptrace_scope 3", error,
             "Set kernel.yama.ptrace_scope to 1 in /etc/sysctl.d, and reboot");
    else if (scope == 2)
        warn(doctor, "Yama's ptrace_scope 2", error,
             "Run `sysctl kernel.yama.ptrace_scope=1`, or give the processes CAP_SYS_PTRACE");
    else if (scope == 1 && doctor->config.single_copy != TOW_SINGLE_COPY_ON)
        explain_yama(doctor);
    else if (prctl(PR_GET_DUMPABLE) != 1)
        warn(doctor, "not being dumpable", error,
             "A process loses that flag when it changes its user or has file capabilities. Start "
             "it as its final user, or call prctl(PR_SET_DUMPABLE, 1)");
    else
        warn(doctor, "a security policy", error,
             "Allow ptrace between these processes in AppArmor or SELinux");
}

static void report_namespace(tow_doctor *doctor)
{
    struct stat namespace;
    if (stat("/proc/self/ns/pid", &namespace) == 0 && namespace.st_ino != HOST_PID_NAMESPACE)
        tow_doctor_report(
            doctor, TOW_VERDICT_NOTE, "container",
            "Share it among containers that talk (Docker: --pid; Kubernetes: "
            "shareProcessNamespace). Without one network namespace too, they use TCP",
            "this is a PID namespace of its own, so large messages from outside it are "
            "copied twice");
}

void tow_examine_copies(tow_doctor *doctor)
{
    if (doctor->config.single_copy == TOW_SINGLE_COPY_OFF) {
        tow_doctor_report(doctor, TOW_VERDICT_NOTE, TOPIC, "Unset TOWLINE_SINGLE_COPY",
                          "turned off" TWICE);
        return;
    }
    probe seen = {0};
    tow_subprocess_check check = {reach_memory, own_memory, &seen, sizeof seen, 0};
    tow_status status = tow_subprocess_check_run(doctor, &check);
    if (check.signal == SIGSYS)
        tow_doctor_report(doctor, TOW_VERDICT_FAILED, TOPIC,
                          ALLOW_THE_CALLS ", or set TOWLINE_SINGLE_COPY=off",
                          "a seccomp filter kills a process that tries to copy from or to another");
    else if (status != TOW_OK)
        tow_doctor_report(doctor, TOW_VERDICT_FAILED, TOPIC,
                          "Check `ulimit -a`, or set TOWLINE_SINGLE_COPY=off",
                          "could not be tried: %s", tow_last_error());
    else if (seen.error)
        explain_refusal(doctor, &seen);
    else if (!seen.watchable)
        tow_doctor_report(
            doctor, TOW_VERDICT_WARNING, TOPIC, "Mount a /proc that belongs to this PID namespace",
            "allowed, but /proc does not show these processes, so a sender cannot help "
            "its receiver to copy");
    else
        tow_doctor_report(doctor, TOW_VERDICT_OK, TOPIC, NULL,
                          "allowed between this user's processes%s",
                          tow_yama_scope() == 1 && doctor->config.single_copy == TOW_SINGLE_COPY_ON
                              ? ", since TOWLINE_SINGLE_COPY=on lets each of them trace this one"
                              : "");
    report_namespace(doctor);
}
