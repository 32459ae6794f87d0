/* A node's answer to `towline inspect`.
 *
 * Each node listens on the abstract Unix socket "towline-inspect-PID-INSTANCE". A caller of the
 * same user gets one byte, with a memfd that holds the node's state as JSON. The node reads nothing
 * from a caller and never waits for one. Whichever thread drives the node answers, so the program
 * may be busy or stuck. */
#ifndef TOW_NODE_INSPECT_H
#define TOW_NODE_INSPECT_H

#include "core/engine.h"

#include <towline/node.h>

/* It starts as zeros. */
typedef struct tow_inspector {
    tow_node *node; /* NULL unless it listens. */
    tow_source source;
    tow_timer retry_timer;
} tow_inspector;

/* A node works without one, so a failure is only logged. */
void tow_inspector_open(tow_inspector *inspector, tow_node *node);
void tow_inspector_close(tow_inspector *inspector);

#endif
