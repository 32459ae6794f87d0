/* What the files of this folder share.
 *
 * The examining process loads no UCX and makes no node. It leaves that to trials, whose children
 * may crash or hang without taking the report with them. */
#ifndef TOW_DOCTOR_DOCTOR_H
#define TOW_DOCTOR_DOCTOR_H

#include "core/config.h"
#include "core/status.h"

#include <towline/doctor.h>

typedef struct tow_doctor {
    const tow_node_options *options;
    tow_config config;
    tow_finding_handler handler;
    void *context;
    bool failed;
    bool has_ports, has_rdma; /* An RDMA port is active; UCX can use one. */
} tow_doctor;

void tow_doctor_report(tow_doctor *doctor, tow_verdict verdict, const char *topic, const char *cure,
                       const char *format, ...) TOW_PRINTF(5);

/* Runs in a child, which exits afterwards and so need not free anything. `socket` leads to the
 * trial's other child. */
typedef tow_status (*tow_role)(const tow_doctor *doctor, int socket, void *notes);

typedef struct tow_subprocess_check {
    tow_role lead;
    tow_role partner; /* Optional. A sibling of the lead, and killed when that has ended. */
    void *notes;      /* Shared by both, and copied back however they end. */
    size_t notes_size;
    int signal; /* Set to the one that ended a child, if any did. */
} tow_subprocess_check;

/* Gives the first failure of either child. A crash is TOW_SYSTEM, and a hang TOW_TIMEOUT. */
tow_status tow_subprocess_check_run(const tow_doctor *doctor,
                                    tow_subprocess_check *subprocess_check);

/* The partner says that it has filled in the notes; the lead waits for that. */
void tow_subprocess_check_ready(int socket);
tow_status tow_subprocess_check_await(int socket);

/* Returns whether a link could start UCX. */
bool tow_examine_ucx(tow_doctor *doctor);
void tow_examine_rdma(tow_doctor *doctor, const char *library);
void tow_examine_copies(tow_doctor *doctor);
void tow_examine_limits(tow_doctor *doctor);

/* `transport` is TOW_USE_SHM or TOW_USE_TCP. */
void tow_examine_link(tow_doctor *doctor, unsigned transport);

#endif
