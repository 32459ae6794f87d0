/* Calls: a request to a name that another node serves, and its one reply.
 *
 * Calls have nothing to do with messages: neither waits for the other, nor matches it. One peer's
 * calls with the same name and tag are taken in the order made; others may overtake them.
 *
 * Of those calls, at most TOW_CALLS_IN_FLIGHT are unanswered at a time. A request of up to 32 KiB
 * also waits while such requests add up to TOW_SMALL_CALL_BYTES, and a larger one while those add
 * up to TOW_LARGE_CALL_BYTES. All of a peer's calls together get four times as much. A call that
 * has to wait does so in the caller, so these limits bound what a peer can make a node hold. */
#ifndef TOWLINE_CALL_H
#define TOWLINE_CALL_H

#include <towline/message.h>

#define TOW_CALL_NAME_MAX 255
#define TOW_CALLS_IN_FLIGHT 4096
#define TOW_SMALL_CALL_BYTES ((uint64_t)16 << 20)
#define TOW_LARGE_CALL_BYTES ((uint64_t)256 << 20)

/* Starts a call. The buffer is borrowed until the op ends; tow_op_data() is then the reply, and
 * tow_op_message() has its size.
 *
 * The op may end like a send, or with TOW_NOT_FOUND (the name is not served), TOW_REMOTE_ERROR or
 * TOW_NO_MEMORY. A cancel or a timeout ends it at once, or like a send if a large request is
 * moving. The other side is told, and a reply that comes later is dropped. A call is never made
 * twice. */
TOW_API tow_status tow_peer_call(tow_peer *peer, const char *name, uint64_t tag,
                                 const tow_buffer *parts, size_t count,
                                 const tow_op_options *options, tow_op **op);

/* The same, for a caller that wants no reply: the op ends when the buffer is free again. From then
 * on the call cannot be cancelled, and it is taken even if this side leaves. A node that
 * drops such calls, as when it closes first, says so on standard error, once for each peer. */
TOW_API tow_status tow_peer_tell(tow_peer *peer, const char *name, uint64_t tag,
                                 const tow_buffer *parts, size_t count,
                                 const tow_op_options *options, tow_op **op);

/* From now on, calls to `name` wait for tow_node_take_call(). Fails with TOW_INVALID (the name is
 * served already, empty or too long), TOW_CLOSED or TOW_NO_MEMORY. */
TOW_API tow_status tow_node_serve(tow_node *node, const char *name);

/* Undoes that, if it was done. Calls that were not taken end with TOW_NOT_FOUND, and pending takes
 * with TOW_CLOSED. Calls that were taken can still be answered. */
TOW_API void tow_node_stop_serving(tow_node *node, const char *name);

/* Gives an op that ends with the next call to `name`: see tow_op_message() and tow_op_data(). It
 * may end with TOW_CLOSED, also if the name is not served.
 *
 * The op then stands for the call. Answer it once, from any thread; releasing it unanswered ends
 * the call with TOW_REMOTE_ERROR. */
TOW_API tow_status tow_node_take_call(tow_node *node, const char *name,
                                      const tow_op_options *options, tow_op **op);

/* Answers a call that was taken. `*op` ends when the buffer is free again, and cannot be cancelled.
 * It may end like a send; if the reply is no longer wanted, or never was, it ends with TOW_OK.
 * Fails with TOW_INVALID if `call` is no taken call, or has been answered. */
TOW_API tow_status tow_call_reply(tow_op *call, const tow_buffer *parts, size_t count, tow_op **op);

/* Answers it with TOW_REMOTE_ERROR, whose text includes the first 400 bytes of `why`. Fails like
 * tow_call_reply(). */
TOW_API tow_status tow_call_refuse(tow_op *call, const char *why);

/* Gives an op that ends with TOW_OK once the caller has cancelled, timed out or left, or else with
 * TOW_CLOSED once the call is answered. Fails with TOW_INVALID if `call` is no taken call, or has
 * such an op pending. */
TOW_API tow_status tow_call_abandoned(tow_op *call, tow_op **op);

/* Whether `op` is a pending call to the node and the name at which `call` was taken, and `call` is
 * unanswered. A program that answers one call at a time must not wait for such an op. Any thread.
 */
TOW_API bool tow_call_follows(tow_op *op, tow_op *call);

#endif
