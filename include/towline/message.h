/* Tagged messages.
 *
 * A message matches a receive when their tags agree on every bit of the receive's mask. It goes to
 * the oldest such receive, or else waits for one. One peer's messages match in the order sent.
 *
 * A message matches only within its tag space, which is 0 unless the op's options say otherwise. So
 * a library can share a connection with a program that uses every tag, or receives with any.
 * The spaces share the node's unexpected_limit.
 *
 * A buffer is `count` pieces at `parts`. The array is read during the call; the memory that it
 * describes is borrowed until the op has ended. */
#ifndef TOWLINE_MESSAGE_H
#define TOWLINE_MESSAGE_H

#include <towline/op.h>

/* Masks: every bit of the tag counts; none does. */
#define TOW_EXACT_TAG UINT64_MAX
#define TOW_ANY_TAG ((uint64_t)0)

typedef struct tow_message {
    tow_peer *peer;
    uint64_t tag;
    uint64_t size;
} tow_message;

/* Starts sending. The op ends when the buffer is free again: a message of up to 32 KiB as soon as
 * the peer has room for it, a larger one when a receive has taken it. One of up to 128 KiB may end
 * sooner.
 * It may end with TOW_PEER_LOST, TOW_PEER_CLOSED, TOW_CLOSED, TOW_TIMEOUT or TOW_CANCELLED; after
 * the last two, the peer never receives the message. A cancelled large send is abandoned after
 * 0.1 s. It waits for the peer's answer instead if later messages follow it and order is at stake,
 * or if its last chunk has left for another host. */
TOW_API tow_status tow_peer_send(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, const tow_op_options *options, tow_op **op);

/* Starts receiving. With `parts` NULL, towline allocates: see tow_op_data().
 *
 * Messages that arrived before the peer left can still be received. The op may end like a send, or
 * with TOW_TRUNCATED or TOW_NO_MEMORY. Unless the peer was lost, a receive that fails has consumed
 * no message. With TOW_DISCARD, though, TOW_TRUNCATED consumes the message, and its send ends as if
 * it had been received.
 *
 * A large message that either side abandons in mid-transfer may leave bytes in the buffer: of a
 * receive that was cancelled, or past the end of the message that a receive gets instead. */
TOW_API tow_status tow_peer_recv(tow_peer *peer, const tow_buffer *parts, size_t count,
                                 uint64_t tag, uint64_t mask, const tow_op_options *options,
                                 tow_op **op);

/* The same, from any peer, departed ones included. Losing a peer fails the op only if it had
 * matched a large message of that peer. If such a message is taken back too late, after later
 * receives have gone ahead, the op ends with TOW_CANCELLED rather than out of order.
 * With TOW_IF_TRUSTED, the messages of peers that are not trusted stay queued for other receives.
 */
TOW_API tow_status tow_node_recv(tow_node *node, const tow_buffer *parts, size_t count,
                                 uint64_t tag, uint64_t mask, const tow_op_options *options,
                                 tow_op **op);

/* Describes the message that such a receive would take now in that tag space, or returns false.
 * A space that does not exist has none. Does not wait. The caller releases `message->peer`. */
TOW_API bool tow_peer_probe(tow_peer *peer, uint64_t tag, uint64_t mask, uint64_t space,
                            tow_message *message);
TOW_API bool tow_node_probe(tow_node *node, uint64_t tag, uint64_t mask, uint64_t space,
                            tow_message *message);

/* Gives an op that ends when all that was sent before has reached the peer, or is held there for a
 * receive. It ends with TOW_PEER_LOST if the peer is lost, also before the call, and a message or a
 * tell is not known to have arrived. A peer that had everything, or that closed in good order, does
 * not fail it, unless that has failed a send. It may also end with TOW_CLOSED, TOW_TIMEOUT or
 * TOW_CANCELLED.
 *
 * With TOW_KEEP, a later close does not cancel the large sends that are held. It waits for them to
 * be received, and treats them like messages that are not known to have arrived. */
TOW_API tow_status tow_peer_flush(tow_peer *peer, const tow_op_options *options, tow_op **op);

/* The same, for every peer. A loss fails one flush or close of the node, and only if the program
 * has not been told of it by an op of that peer that it held, and has not aborted the peer. */
TOW_API tow_status tow_node_flush(tow_node *node, const tow_op_options *options, tow_op **op);

/* The message of a receive that ended with TOW_OK or TOW_TRUNCATED; otherwise NULL. */
TOW_API const tow_message *tow_op_message(const tow_op *op);

/* The writable bytes of a receive without a buffer that ended with TOW_OK; otherwise NULL. They
 * last until the op is released. */
TOW_API void *tow_op_data(const tow_op *op);

#endif
