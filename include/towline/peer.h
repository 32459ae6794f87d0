/* A peer: one connection to another node. It lasts until either side closes it or is lost, whether
 * or not the program keeps a reference. */
#ifndef TOWLINE_PEER_H
#define TOWLINE_PEER_H

#include <towline/op.h>

/* Starts closing. The op ends once the peer has every message whose send had ended, and transfers
 * that were moving have finished; with TOW_ABORT, as soon as the peer cannot touch our memory.
 *
 * Pending receives, large sends that nothing has matched and sends that the peer has no room for
 * end with TOW_CLOSED. Messages from the peer that were not received are dropped; with TOW_KEEP,
 * those whose send has ended stay, as if the peer had left.
 * It waits for as long as bytes move, and may be called again. If a message whose send had ended is
 * not known to have arrived, or a transfer is cut short, the op ends with TOW_PEER_LOST, also for
 * a peer that was lost before the call, or with TOW_TIMEOUT once nothing has moved for the node's
 * peer_timeout. The peer is closed either way. */
TOW_API tow_status tow_peer_close(tow_peer *peer, const tow_op_options *options, tow_op **op);

/* Gives an op that ends, with TOW_OK, when the peer has gone, by whichever way. */
TOW_API tow_status tow_peer_closed(tow_peer *peer, const tow_op_options *options, tow_op **op);

/* False once either side has begun to close, or the peer is lost. */
TOW_API bool tow_peer_alive(const tow_peer *peer);

/* Whether the peer has proved this node's token, or, if neither side was given one, is the same
 * user on shared memory, as the kernel reports. Run code for no other peer. */
TOW_API bool tow_peer_trusted(const tow_peer *peer);

/* The same as an op, which has ended: with TOW_OK, or with TOW_AUTH_ERROR and the cure. */
TOW_API tow_status tow_peer_check_trust(tow_peer *peer, tow_op **op);

/* Whether its traffic goes over TLS. A peer on shared memory needs none, and has none. */
TOW_API bool tow_peer_encrypted(const tow_peer *peer);

/* What errors and logs call this peer. */
TOW_API const char *tow_peer_name(const tow_peer *peer);

/* The two ends of the connection to the listener, as "host:port". NULL for a peer that came by a
 * node's address. */
TOW_API const char *tow_peer_local_address(const tow_peer *peer);
TOW_API const char *tow_peer_remote_address(const tow_peer *peer);

/* The listener of ours that the peer came through, or NULL. */
TOW_API tow_listener *tow_peer_listener(const tow_peer *peer);

typedef struct tow_transport {
    char name[32];   /* "shm", "tcp", or UCX's name for an RDMA transport: "rc_verbs", ... */
    char device[32]; /* "memory", "eth0", "mlx5_0:1", ... */
} tow_transport;

/* Points `*transports` at those that carry this peer's data, and returns their number. */
TOW_API size_t tow_peer_transports(const tow_peer *peer, const tow_transport **transports);

/* Roughly how many seconds a message of `size` bytes takes. Sends nothing. */
TOW_API double tow_peer_estimate(const tow_peer *peer, uint64_t size);

/* Returns the number of counters, and stores up to `capacity` of them. */
TOW_API size_t tow_peer_stats(tow_peer *peer, tow_counter *counters, size_t capacity);

/* One pointer for the program's own use, NULL at first. The program orders its uses of it. */
TOW_API void tow_peer_set_context(tow_peer *peer, void *context);
TOW_API void *tow_peer_context(const tow_peer *peer);

TOW_API tow_peer *tow_peer_retain(tow_peer *peer);
TOW_API void tow_peer_release(tow_peer *peer);

#endif
