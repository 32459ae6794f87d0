/* What each launcher's variables say about a process: its rank, and where the others are. */
#ifndef TOW_NODE_LAUNCHER_H
#define TOW_NODE_LAUNCHER_H

#include <limits.h>
#include <towline/group.h>

enum { TOW_SETTING_MAX = 256 };

/* A text that is empty is not known. */
typedef struct tow_launcher {
    tow_launch launch;
    uint64_t job;                     /* A hash of all that tells it from other jobs. */
    char job_text[TOW_SETTING_MAX];   /* The start of that, for errors. */
    char directory[PATH_MAX];         /* The job's own, on this host. */
    char first_host[TOW_SETTING_MAX]; /* Where rank 0 is. */
    uint64_t port;                    /* On which it may listen, or 0. */
    bool port_taken;                  /* By torchrun. */
} tow_launcher;

tow_status tow_launcher_read(tow_launcher *launcher);

/* Gives the "host:port" at which rank 0 serves a store, as this rank listens on it or calls it. */
tow_status tow_launcher_address(const tow_launcher *launcher, char *address, size_t capacity);

/* hydra.c. Gives a text that the ranks of one mpirun share, or none. */
void tow_hydra_job(bool one_host, char job[TOW_SETTING_MAX]);

#endif
