/* What a node passes down to calls. */
#include "call/call.h"
#include "node/node.h"

#include <towline/call.h>

tow_status tow_node_serve(tow_node *node, const char *name)
{
    return tow_names_add(&node->mailbox.roster, name);
}

void tow_node_stop_serving(tow_node *node, const char *name)
{
    tow_names_remove(&node->mailbox.roster, name);
}

tow_status tow_node_take_call(tow_node *node, const char *name, const tow_op_options *options,
                              tow_op **op)
{
    return tow_names_take(&node->mailbox.roster, name, options, op);
}
