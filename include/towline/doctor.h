/* What works on this machine, what is in the way, and how to cure it. */
#ifndef TOWLINE_DOCTOR_H
#define TOWLINE_DOCTOR_H

#include <towline/node.h>

typedef enum tow_verdict {
    TOW_VERDICT_OK,
    TOW_VERDICT_NOTE,    /* It matters for some uses. */
    TOW_VERDICT_WARNING, /* It works, but more slowly or for fewer peers than it could. */
    TOW_VERDICT_FAILED,  /* Something that the options allow does not work. */
} tow_verdict;

/* Each text is one line, valid during the handler's call. */
typedef struct tow_finding {
    tow_verdict verdict;
    const char *topic; /* "ucx", "single-copy", "open-files", "test-tcp", ... */
    const char *text;
    const char *cure; /* NULL if and only if the verdict is TOW_VERDICT_OK. */
} tow_finding;

typedef void (*tow_finding_handler)(const tow_finding *finding, void *context);

/* Examines what a node with `options` would meet, and calls `handler` on this thread for each
 * finding. Returns false if any has TOW_VERDICT_FAILED.
 *
 * Whatever could crash or hang is tried in forked children, which talk only over loopback. UCX does
 * not survive a fork, so call this before anything in the process has started it. */
TOW_API bool tow_doctor_examine(const tow_node_options *options, tow_finding_handler handler,
                                void *context);

/* Tests the path to the listener at `target`, step by step: its name, its port, the handshake, and
 * packets of full size. The program that listens there sees no peer. Each step has peer_timeout.
 * It reports and returns as tow_doctor_examine() does, and forks no child. */
TOW_API bool tow_doctor_connect(const tow_node_options *options, const char *target,
                                tow_finding_handler handler, void *context);

#endif
