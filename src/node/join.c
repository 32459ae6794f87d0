/* Gives a directory the node's roster. */
#include "node/node.h"
#include "store/directory/directory.h"

tow_status tow_node_join(tow_node *node, tow_store *store, const tow_join_options *options,
                         tow_directory **directory)
{
    return tow_directory_join(&node->mailbox.roster, store, options, directory);
}
