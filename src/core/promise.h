/* An op that stands for another, which starts later. See tow_node_promise(). */
#ifndef TOW_CORE_PROMISE_H
#define TOW_CORE_PROMISE_H

#include "core/op.h"

/* Needs the lock. NULL if memory ran out. */
tow_op *tow_promise_begin(tow_engine *engine, const tow_op_settings *settings);

#endif
