#include "collective/group.h"

#include "node/node.h"

tow_status tow_group_create(tow_node *node, tow_store *store, int rank, int size,
                            const tow_group_options *options, tow_group **group)
{
    return tow_group_form(&node->mailbox, store, rank, size, options, group);
}
