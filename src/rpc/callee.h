/* A peer's calls. */
#ifndef TOW_RPC_CALLEE_H
#define TOW_RPC_CALLEE_H

#include "rpc/state.h"

typedef enum tow_request_state {
    TOW_REQUEST_ARRIVING,
    TOW_REQUEST_WAITING, /* For a take. */
    TOW_REQUEST_TAKEN,
    TOW_REQUEST_REPLYING, /* The reply waits for room. */
    TOW_REQUEST_OFFERED,  /* The reply is a bulk that has not ended. */
    TOW_REQUEST_OVER,
} tow_request_state;

/* A peer's call. It holds a reference to the peer, and lasts until it is over and no take has it.
 */
typedef struct tow_request {
    tow_rpc_peer *rpc_peer;
    tow_request_state state;
    bool one_way, abandoned;
    bool owed; /* It is in the peer's index and window. */
    uint64_t id, name, tag, size;
    void *data; /* Until it is taken, like the next. */
    tow_gpu_tail *gpu_tail;
    tow_list member;
    tow_list queued; /* For a take, or for room. */
    tow_keyed by_id;
    tow_op *take, *reply, *watch;
    tow_bulk bulk; /* Its own bytes, and later those of its reply. */
} tow_request;

void tow_callee_pump(tow_rpc_peer *rpc_peer);
void tow_callee_on_frame(tow_rpc_peer *rpc_peer, const tow_frame *frame, const void *payload,
                         size_t size);
void tow_callee_on_change(tow_rpc_peer *rpc_peer);
void tow_request_unqueue(tow_request *request);
void tow_request_refuse(tow_request *request, tow_status status, const char *why);

/* Gives an op that has the span, or NULL. */
tow_op *tow_request_reply(tow_request *request, tow_span *span);

/* Its take is being freed. */
void tow_request_let_go(tow_request *request);

#endif
