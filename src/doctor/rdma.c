/* What stands between a node and RDMA: the host's ports, and UCX. */
#include "doctor/doctor.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

/* A node that cannot use RDMA uses TCP, if that is allowed. */
static tow_verdict verdict_without_rdma(const tow_doctor *doctor)
{
    return (doctor->config.transports & TOW_USE_NETWORK) == TOW_USE_RDMA ? TOW_VERDICT_FAILED
                                                                         : TOW_VERDICT_WARNING;
}

static void report_ports(tow_doctor *doctor)
{
    const tow_rdma_ports *ports = &doctor->ports;
    tow_verdict verdict = verdict_without_rdma(doctor);
    /* Many cards have a second port with no cable. */
    if (*ports->others)
        tow_doctor_report(doctor, *ports->active ? TOW_VERDICT_NOTE : verdict, "rdma-ports",
                          "`rdma link` shows each port. For DOWN, check the cable, and on RoCE "
                          "bring its interface up; for INIT, start a subnet manager (opensm)",
                          "%s, so RDMA has %s", ports->others,
                          *ports->active ? ports->active : "no port to use");
    else if (!*ports->active && verdict == TOW_VERDICT_FAILED)
        tow_doctor_report(doctor, verdict, "rdma-ports", "Add tcp to the transports",
                          "this host has no RDMA port that a node may use");
}

static void report_library(tow_doctor *doctor, const tow_ucx_survey *seen)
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

/* TOW_UNSUPPORTED means that loading was refused. Any other status is a crash or a hang. */
static void report_no_library(tow_doctor *doctor, tow_status status, const char *why)
{
    const char *chosen = doctor->config.ucx_library;
    tow_verdict verdict = verdict_without_rdma(doctor);
    if (status != TOW_UNSUPPORTED)
        tow_doctor_report(doctor, verdict, "ucx",
                          "Reinstall UCX, or point TOWLINE_UCX_LIBRARY at a libucp that works. "
                          "TOWLINE_TRANSPORTS=shm,tcp needs none",
                          "while loading %s, %s", chosen ? chosen : "libucp.so.0", why);
    else if (chosen || *doctor->ports.active)
        tow_doctor_report(doctor, verdict, "ucx",
                          "Do that for RDMA. TOWLINE_TRANSPORTS=shm,tcp needs no UCX", "%s", why);
    else
        tow_doctor_report(doctor, TOW_VERDICT_OK, "ucx", NULL,
                          "not used, and only RDMA and GPUs would gain from it (%s)", why);
}

static bool has_verbs_module(const char *library)
{
    char path[PATH_MAX];
    tow_format(path, sizeof path, "%.*s/ucx/libuct_ib.so.0", (int)(strrchr(library, '/') - library),
               library);
    return access(path, F_OK) == 0;
}

static bool has_verbs_device(const char *devices)
{
    for (char word[TOW_WORD_MAX]; tow_next_word(&devices, word, sizeof word);)
        if (!strncmp(word, "rc_", 3) || !strncmp(word, "dc_", 3) || !strncmp(word, "ud_", 3) ||
            !strncmp(word, "srd/", 4))
            return true;
    return false;
}

static void explain_unused_ports(tow_doctor *doctor, const tow_ucx_survey *seen, const char *why)
{
    const char *cure = "Install the card's driver for verbs (Debian: ibverbs-providers), and try "
                       "without the UCX_ variables. UCX_LOG_LEVEL=debug shows UCX's reasons";
    const char *cause = NULL;
    if (seen->signal == SIGSYS) {
        cause = "a seccomp filter kills a process that starts UCX";
        cure = "Set UCX_MODULES=^cma, since that module tries process_vm_writev, or loosen the "
               "filter";
    } else if (!has_verbs_module(seen->path)) {
        cause = "this UCX was built without verbs";
        cure = "The libucx-cu12 wheel has none. Install a UCX with verbs (Debian: libucx0; "
               "conda-forge: ucx), and name its libucp in TOWLINE_UCX_LIBRARY if the loader does "
               "not find it";
    } else if (!tow_rdma_may_lock()) {
        cause = TOW_LOCK_SHORTAGE;
        cure = TOW_LOCK_CURE;
    } else if (access("/dev/infiniband", F_OK) != 0) {
        cause = "/dev/infiniband is missing";
        cure = "Run `modprobe ib_uverbs`, and give a container the devices (Docker: --device "
               "/dev/infiniband)";
    }
    tow_doctor_report(doctor, verdict_without_rdma(doctor), "rdma", cure, "the host has %s, but %s",
                      doctor->ports.active, cause ? cause : why);
}

void tow_examine_rdma(tow_doctor *doctor)
{
    tow_ucx_survey seen;
    char why[TOW_TEXT_MAX];
    if (doctor->config.transports & TOW_USE_RDMA)
        tow_rdma_list_ports(&doctor->config, &doctor->ports);
    report_ports(doctor);
    tow_status status = tow_doctor_survey_ucx(doctor, &seen);
    tow_format(why, sizeof why, "%s", status == TOW_OK ? "UCX does not use it" : tow_last_error());
    if (!seen.loaded) {
        report_no_library(doctor, status, why);
        return;
    }
    report_library(doctor, &seen);
    if (status == TOW_OK && has_verbs_device(seen.devices))
        stpcpy(doctor->rdma_devices, seen.devices);
    else if (*doctor->ports.active)
        explain_unused_ports(doctor, &seen, why);
}
