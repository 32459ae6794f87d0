/* What the files of this folder share.
 *
 * A small request is one REQUEST frame, and a small reply one REPLY. A large one of either is a
 * bulk (bulk/bulk.h), which opens with an RTS and is pulled at once, into memory of towline's. No
 * later call of its queue leaves before that bulk has ended, so the callee keeps order by doing
 * nothing.
 *
 * Every request is answered exactly once, by a reply or a REFUSAL, even if it was cancelled or
 * wants no reply. The caller keeps its record until then, though the op may have ended: that is
 * what drops a late reply, and what frees the call's place in the windows. The callee frees its own
 * count no later than the caller does, so a caller that overruns it is at fault. */
#ifndef TOW_RPC_STATE_H
#define TOW_RPC_STATE_H

#include "bulk/bulk.h"
#include "bulk/gpu/pipeline.h"
#include "bulk/gpu/tail.h"
#include "core/index.h"
#include "rpc/rpc.h"

#include <towline/call.h>

enum { TOW_CALL_QUEUES_IN_WINDOW = 4, TOW_REFUSAL_MAX = 400 };

#define TOW_CALL_ID_MAX (TOW_BULK_NUMBER_MAX >> 1)

/* Our requests and our replies move in the same direction, and are numbered by different sides. */
static inline uint64_t tow_rpc_bulk_id(uint64_t call, bool is_reply)
{
    return TOW_BULK_ID(TOW_RPC_FRAMES, call << 1 | is_reply);
}

/* Unanswered calls, and the bytes of their requests. */
typedef struct tow_call_window {
    uint64_t calls, small, large;
} tow_call_window;

static inline bool tow_call_window_admits(const tow_call_window *window, uint64_t size,
                                          uint64_t call_queues)
{
    return window->calls < call_queues * TOW_CALLS_IN_FLIGHT &&
           (size <= TOW_PAYLOAD_MAX ? window->small < call_queues * TOW_SMALL_CALL_BYTES
                                    : window->large < call_queues * TOW_LARGE_CALL_BYTES);
}

static inline void tow_call_window_enter(tow_call_window *window, uint64_t size)
{
    window->calls++;
    *(size <= TOW_PAYLOAD_MAX ? &window->small : &window->large) += size;
}

static inline void tow_call_window_leave(tow_call_window *window, uint64_t size)
{
    window->calls--;
    *(size <= TOW_PAYLOAD_MAX ? &window->small : &window->large) -= size;
}

/* A node's state. */
typedef struct tow_rpc_node {
    tow_conn_manager *cm;
    tow_list served;
    tow_index names;       /* By key. */
    tow_index call_queues; /* By peer, and name and tag. */
    tow_index calls;       /* By peer and id. */
    tow_index requests;    /* By peer and id. */
    uint64_t left_behind;  /* The cost of one-way requests whose peers have gone. */
    void *spare;           /* The huge block that was freed last: see block.c. */
    uint64_t spare_size;
    tow_timer spare_deadline;
} tow_rpc_node;

/* A peer's state. */
typedef struct tow_rpc_peer {
    tow_peer *peer;
    tow_rpc_node *rpc_node;

    /* This side's calls: see caller.c. */
    struct {
        tow_list calls;   /* Calls that have been sent, until they are answered. */
        tow_list waiting; /* Call queues with calls that have not been sent. */
        tow_call_window asked;
        uint64_t last_id;
    } caller;

    /* The peer's calls: see callee.c. */
    struct {
        size_t offered_replies;
        tow_list requests; /* The peer's calls, until the answer has been sent. */
        tow_list replies;  /* Those whose replies wait for room. */
        tow_call_window owed;
        bool dropped_tell; /* A dropped tell has been reported. */
    } callee;
} tow_rpc_peer;

/* protocol.c; the first two give NULL if memory ran out. */
tow_rpc_node *tow_rpc_node_of(tow_conn_manager *cm);
tow_rpc_peer *tow_rpc_peer_of(tow_peer *peer);

/* Names travel as 64-bit hashes. Fails with TOW_INVALID. */
tow_status tow_name_key(const char *name, uint64_t *key);

#endif
