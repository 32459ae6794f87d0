/* What each launcher's variables say about a process: its rank, and where the others are. */
#ifndef TOW_NODE_LAUNCHER_H
#define TOW_NODE_LAUNCHER_H

#include <limits.h>
#include <towline/group.h>

enum { TOW_SETTING_MAX = 256 };

/* An empty text means that the launcher does not say. */
typedef struct tow_launcher {
    tow_launch launch;
    uint64_t job;                     /* A hash of the settings that identify the job. */
    char job_text[TOW_SETTING_MAX];   /* Those settings, for error messages. */
    char directory[PATH_MAX];         /* The job's temporary directory on this host. */
    char first_host[TOW_SETTING_MAX]; /* Where rank 0 is. */
    uint64_t port;                    /* The port on which rank 0 may listen, or 0. */
    bool port_taken;                  /* torchrun's own store listens on the port. */
} tow_launcher;

tow_status tow_launcher_read(tow_launcher *launcher);

/* Gives the "host:port" of the store that rank 0 serves: the address to listen on for rank 0, and
 * to connect to for the others. */
tow_status tow_launcher_address(const tow_launcher *launcher, char *address, size_t capacity);

/* hydra.c. Gives a text that the ranks of one mpirun share, or none. */
void tow_hydra_job(bool one_host, char job[TOW_SETTING_MAX]);

/* hydra.c. Returns whether this process's mpirun is seen to have ranks on other hosts as well. */
bool tow_hydra_spans_hosts(void);

#endif
