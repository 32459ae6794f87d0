/* What stands between UCX and the host's RDMA ports. */
#include "doctor/doctor.h"
#include "link/ucx/survey.h"

#include <limits.h>
#include <unistd.h>

static void report_idle_ports(tow_doctor *doctor, const tow_rdma_ports *ports)
{
    /* Many cards have a second port with no cable. */
    tow_doctor_report(
        doctor, *ports->active ? TOW_VERDICT_NOTE : TOW_VERDICT_WARNING, "rdma-ports",
        "`rdma link` shows each port. For DOWN, check the cable, and on RoCE bring its "
        "interface up; for INIT, start a subnet manager (opensm)",
        "%s, so RDMA has %s", ports->others, *ports->active ? ports->active : "no port to use");
}

static bool has_verbs_module(const char *library)
{
    char path[PATH_MAX];
    tow_format(path, sizeof path, "%.*s/ucx/libuct_ib.so.0", (int)(strrchr(library, '/') - library),
               library);
    return access(path, F_OK) == 0;
}

static void explain_unused_ports(tow_doctor *doctor, const char *library, const char *ports)
{
    if (!has_verbs_module(library))
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "rdma",
                          "The libucx-cu12 wheel has none. Install a UCX with verbs (Debian: "
                          "libucx0; conda-forge: ucx), and name "
                          "its libucp in TOWLINE_UCX_LIBRARY if the loader does not find it",
                          "the host has %s, but this UCX was built without verbs", ports);
    else if (!tow_ucx_may_lock())
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "rdma", TOW_LOCK_CURE,
                          "the host has %s, but " TOW_LOCK_SHORTAGE, ports);
    else if (access("/dev/infiniband", F_OK) != 0)
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "rdma",
                          "Run `modprobe ib_uverbs`, and give a container the devices (Docker: "
                          "--device /dev/infiniband)",
                          "the host has %s, but /dev/infiniband is missing", ports);
    else
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "rdma",
                          "Install the card's driver for verbs (Debian: ibverbs-providers), "
                          "and let UCX_TLS and UCX_NET_DEVICES allow it",
                          "the host has %s, but this UCX cannot use it", ports);
}

void tow_examine_rdma(tow_doctor *doctor, const char *library)
{
    tow_rdma_ports ports;
    tow_ucx_list_ports(&doctor->config, &ports);
    doctor->has_ports = *ports.active;
    if (*ports.others)
        report_idle_ports(doctor, &ports);
    if (*ports.active && !doctor->has_rdma)
        explain_unused_ports(doctor, library, ports.active);
}
