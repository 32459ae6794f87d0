/* An op whose work the program does itself. See tow_node_custom_op(). */
#ifndef TOW_CORE_CUSTOM_OP_H
#define TOW_CORE_CUSTOM_OP_H

#include "core/op.h"

/* Like tow_op_begin(). `*stopping` is set unless it returns NULL. */
tow_op *tow_custom_op_begin(tow_engine *engine, const char *name, const tow_op_settings *settings,
                            tow_op **stopping);

#endif
