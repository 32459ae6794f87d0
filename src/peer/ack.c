/* Acknowledgements: which of our small messages, tells and replies the peer is known to have.
 *
 * Their ops end as soon as the link has copied the frame, so both sides count such frames. On a
 * link with shared memory the receiver keeps its count where the sender can read it. On any other
 * it sends the count: beside its own messages and replies, and otherwise in an ACK frame. As in
 * TCP, the first frames after a pause are acknowledged at once, and those of a steady stream once
 * in each ACK_DELAY, so that a stream pays almost nothing. */
#include "peer/peer.h"

#define ACK_DELAY (2 * TOW_MS)

enum { QUICK_ACKS = 16 };

static void send_ack(tow_peer *peer)
{
    tow_frame frame = {.ack = {TOW_FRAME_ACK, .count = peer->acks.received}};
    peer->acks.announced = frame.ack.count;
    tow_peer_signal(peer, &frame, NULL, 0);
}

void tow_ack_now(tow_peer *peer)
{
    if (peer->link && !peer->link->our_count && peer->acks.announced != peer->acks.received)
        send_ack(peer);
}

static void on_delay(tow_timer *timer)
{
    tow_peer *peer = TOW_CONTAINER_OF(timer, tow_peer, acks.timer);
    tow_acks *acks = &peer->acks;
    if (acks->received == acks->received_at_tick)
        return;
    acks->received_at_tick = acks->received;
    tow_ack_now(peer);
    tow_timer_start(peer->engine, timer, ACK_DELAY, on_delay);
}

TOW_NOINLINE void tow_ack_schedule(tow_peer *peer)
{
    tow_acks *acks = &peer->acks;
    if (!acks->timer.due) {
        /* The ranks of a group learn of a death from their collectives, and need no haste. */
        acks->quick_left = peer->private_data.hidden ? 0 : QUICK_ACKS;
        tow_timer_start(peer->engine, &acks->timer, ACK_DELAY, on_delay);
    }
    if (acks->quick_left) {
        acks->quick_left--;
        send_ack(peer);
    }
}

uint64_t tow_ack_count(const tow_peer *peer)
{
    const _Atomic uint64_t *shared = peer->link ? peer->link->their_count : NULL;
    return shared ? *shared : peer->acks.acknowledged;
}
