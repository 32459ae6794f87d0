/* Calls, as the node sees them. */
#ifndef TOW_RPC_RPC_H
#define TOW_RPC_RPC_H

#include "peer/peer.h"

const tow_protocol *tow_rpc_protocol(void);

/* These take the lock. */
tow_status tow_names_add(tow_conn_manager *cm, const char *name, bool takes_gpu_tails);
void tow_names_remove(tow_conn_manager *cm, const char *name);
tow_status tow_names_take(tow_conn_manager *cm, const char *name, const tow_op_options *options,
                          tow_op **op);

#endif
