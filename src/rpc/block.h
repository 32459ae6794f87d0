/* Memory for requests and replies. */
#ifndef TOW_RPC_BLOCK_H
#define TOW_RPC_BLOCK_H

#include "rpc/state.h"

/* The first gives NULL if memory ran out. */
void *tow_block_take(tow_rpc_node *rpc_node, uint64_t size);
void tow_block_give(tow_rpc_node *rpc_node, void *block, uint64_t size);
void tow_block_drop_spare(tow_rpc_node *rpc_node);

#endif
