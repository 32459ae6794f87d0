/* Heartbeats, and giving up on a peer that is silent or whose close stands still.
 *
 * Time is counted in beats rather than by the clock, so that a process that was itself stopped does
 * not blame its peers. */
#ifndef TOW_PEER_LIVENESS_H
#define TOW_PEER_LIVENESS_H

#include "link/link.h"

typedef struct tow_liveness {
    uint64_t progress; /* Counts what has come from the peer, but for heartbeats. */
    uint64_t beat, progress_at_beat, progress_at_exit_timer;
    uint64_t silence, standstill; /* Time in which nothing has come; in which nothing has moved. */
    bool heard_heartbeat, heard_of_progress; /* Since our last beat. */
    tow_timer heartbeat, exit_timer;
} tow_liveness;

static inline void tow_liveness_count(tow_liveness *liveness, bool is_progress)
{
    liveness->progress += is_progress;
}

/* `their_timeout` is the other side's peer_timeout. */
void tow_liveness_start(tow_peer *peer, uint64_t their_timeout);
void tow_liveness_stop(tow_peer *peer);
void tow_liveness_on_heartbeat(tow_peer *peer, const tow_frame *frame);

/* The standstill of a close is counted from this call. */
void tow_liveness_on_closing(tow_peer *peer);

/* Has a closing peer dropped soon if it falls silent with no traffic. */
void tow_peer_prepare_exit(tow_peer *peer);

/* Whether a peer that is lost was lost because nothing came from it for peer_timeout. The answer no
 * longer changes, so this needs no lock. */
bool tow_peer_fell_silent(const tow_peer *peer);

#endif
