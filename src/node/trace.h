/* TOWLINE_TRACE: each op that ends becomes a slice in the process's trace file.
 *
 * The file is in the Trace Event format: a JSON array with one event on each line, which may lack
 * its closing bracket. So it is valid at any time. The nodes of a process append whole lines to the
 * same file, each from a buffer of its own. */
#ifndef TOW_NODE_TRACE_H
#define TOW_NODE_TRACE_H

#include "core/engine.h"

/* Gives a new engine its tracer. Takes no lock. */
tow_status tow_trace_start(tow_engine *engine, const char *folder, uint64_t instance);

/* Both do nothing without a tracer. The first is for a node that closes, and so has no timers any
 * more. The second takes no lock. */
void tow_trace_stop_buffering(tow_engine *engine);
void tow_trace_free(tow_engine *engine);

#endif
