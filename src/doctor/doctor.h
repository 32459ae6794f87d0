/* What the files of this folder share.
 *
 * The examining process loads no UCX and makes no node. It leaves that to child processes, which
 * may crash or hang without ending the report. */
#ifndef TOW_DOCTOR_DOCTOR_H
#define TOW_DOCTOR_DOCTOR_H

#include "core/config.h"
#include "core/status.h"
#include "link/rdma/ports.h"

#include <limits.h>
#include <towline/doctor.h>

enum { TOW_DEVICE_LIST_MAX = 1536 };

typedef struct tow_doctor {
    const tow_node_options *options;
    tow_config config;
    tow_finding_handler handler;
    void *context;
    bool failed;
    tow_rdma_ports ports;                   /* Empty if the transports leave RDMA out. */
    char rdma_devices[TOW_DEVICE_LIST_MAX]; /* What UCX can use of them, or empty. */
} tow_doctor;

void tow_doctor_report(tow_doctor *doctor, tow_verdict verdict, const char *topic, const char *cure,
                       const char *format, ...) TOW_PRINTF(5);

/* Runs in a child, which exits afterwards and so need not free anything. `socket` leads to the
 * check's other child. */
typedef tow_status (*tow_role)(const tow_doctor *doctor, int socket, void *notes);

typedef struct tow_subprocess_check {
    tow_role lead;
    tow_role partner; /* Optional. A sibling of the lead, and killed when that has ended. */
    void *notes;      /* Shared by both, and copied back however they end. */
    size_t notes_size;
    int signal; /* Set to the one that ended a child, if any did. */
} tow_subprocess_check;

/* Gives the first failure of either child. A crash is TOW_SYSTEM, and a hang TOW_TIMEOUT. */
tow_status tow_subprocess_check_run(const tow_doctor *doctor, tow_subprocess_check *check);

/* The partner says that it has filled in the notes; the lead waits for that. */
void tow_subprocess_check_ready(int socket);
tow_status tow_subprocess_check_await(int socket);

/* What a child has found out about UCX. */
typedef struct tow_ucx_survey {
    bool loaded;
    bool shared; /* Another library had loaded this very UCX. */
    char version[40], path[PATH_MAX];
    char other[PATH_MAX]; /* A part of another UCX in the process. */
    char devices[TOW_DEVICE_LIST_MAX];
    int signal; /* That ended the child, or 0. */
} tow_ucx_survey;

/* Loads UCX in a child, and starts it there if a port is active. */
tow_status tow_doctor_survey_ucx(const tow_doctor *doctor, tow_ucx_survey *survey);

/* It fills in `ports` and `rdma_devices`, which the other examinations read. */
void tow_examine_rdma(tow_doctor *doctor);
void tow_examine_devices(tow_doctor *doctor);
void tow_examine_copies(tow_doctor *doctor);
void tow_examine_limits(tow_doctor *doctor);

/* `transport` is TOW_USE_SHM or TOW_USE_TCP. */
void tow_examine_link(tow_doctor *doctor, unsigned transport);

#endif
