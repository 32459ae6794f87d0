/* What the handshake found out about who a peer is. */
#include "call/state.h"

bool tow_peer_trusted(const tow_peer *peer)
{
    return peer->trusted;
}

tow_status tow_peer_check_trust(tow_peer *peer, tow_op **op)
{
    static const tow_op_kind kind = {.name = "check"};
    tow_op_settings settings;
    tow_status status = tow_op_enter(peer->engine, NULL, &settings);
    if (status != TOW_OK)
        return status;
    tow_op *check = peer->trusted ? &tow_op_done : tow_op_begin(peer->engine, &kind, &settings);
    if (check && !peer->trusted)
        tow_op_fail(check, TOW_AUTH_ERROR,
                    "the peer %s is not trusted to run code here: it has proved no token, and is "
                    "not the same user connected by shared memory. Give both nodes the same token",
                    peer->party.name);
    return tow_op_leave(peer->engine, check, op);
}
