/* Connecting to another node. dial.c does it. */
#ifndef TOW_PEER_CONNECT_H
#define TOW_PEER_CONNECT_H

#include "peer/address.h"
#include "peer/peer.h"

/* The default of the connects that a program starts. Those of the library follow peer_timeout. */
#define TOW_CONNECT_TIMEOUT (30 * TOW_SECOND)

/* One of `target` and `address` is NULL, and `private_data` may be. */
tow_op *tow_cm_connect(tow_conn_manager *cm, const tow_host_port *target,
                       const tow_address *address, const tow_conn_private_data *private_data,
                       const tow_op_settings *settings);
void tow_dials_close(tow_conn_manager *cm);

/* Whether a connect by address has failed since nobody is there to take it: the call was refused,
 * reached another node, or was turned away. Other failures may be this side's own. */
bool tow_connect_found_nobody(const tow_op *op);

/* Gives a pending connect another key. Once its handshake has ended, that comes too late. */
void tow_connect_redirect(tow_op *op, uint64_t key);

/* The peer of a pending connect that only waits to hear whether it was accepted, or NULL. The other
 * side may have it open already. */
tow_peer *tow_connect_opening_peer(const tow_op *op);

#endif
