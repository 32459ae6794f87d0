/* The names that a node serves. */
#ifndef TOW_RPC_NAMES_H
#define TOW_RPC_NAMES_H

#include "rpc/callee.h"
#include "rpc/state.h"

bool tow_names_serve(const tow_rpc_node *rpc_node, uint64_t key);
bool tow_names_take_gpu_tails(const tow_rpc_node *rpc_node, uint64_t key);

/* Hands a whole request to a take, has it wait for one, or refuses it. */
void tow_names_deliver(tow_request *request);
void tow_names_close(tow_rpc_node *rpc_node);

#endif
