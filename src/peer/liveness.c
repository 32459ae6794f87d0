#include "peer/conn_manager.h"

/* How long an exit waits for a silent peer with no traffic. It leaves the rest of a second. */
#define EXIT_TIMEOUT (800 * TOW_MS)

enum { BEATS_PER_TIMEOUT = 4 };

/* Counts one beat towards the silence and the standstill. Returns whether anything but heartbeats
 * has come. The sender of a long transfer hears only heartbeats, which tell it that bytes move. */
static bool count_beat(tow_liveness *state, tow_link *link)
{
    bool progressed = state->progress != state->progress_at_beat || link->heard;
    state->silence = progressed || state->heard_heartbeat ? 0 : state->silence + state->beat;
    state->standstill =
        progressed || state->heard_of_progress ? 0 : state->standstill + state->beat;
    state->progress_at_beat = state->progress;
    state->heard_heartbeat = state->heard_of_progress = link->heard = false;
    return progressed;
}

static void on_beat(tow_timer *timer)
{
    tow_peer *peer = TOW_CONTAINER_OF(timer, tow_peer, liveness.heartbeat);
    tow_liveness *state = &peer->liveness;
    tow_link *link = peer->link;
    uint64_t allowed = peer->cm->config->peer_timeout;
    tow_frame heartbeat = {
        .heartbeat = {TOW_FRAME_HEARTBEAT, .progressed = count_beat(state, link)}};
    uint64_t recovery =
        link->methods->on_beat ? link->methods->on_beat(link, state->beat, allowed) : 0;
    if (recovery && state->silence >= allowed) {
        tow_timer_start(peer->engine, timer, TOW_MIN(recovery + TOW_MS, state->beat), on_beat);
    } else if (peer->closed_here && !recovery &&
               TOW_MAX(state->silence, state->standstill) >= allowed) {
        tow_peer_time_out(peer);
    } else if (state->silence < allowed) {
        if (peer->state != TOW_PEER_OPENING && !tow_backlog_pending(&peer->backlog))
            tow_peer_signal(peer, &heartbeat, NULL, 0);
        tow_timer_start(peer->engine, timer, state->beat, on_beat);
    } else {
        char why[sizeof peer->why];
        tow_format(why, sizeof why,
                   "nothing came from it for %g s, so it is frozen or cut off. If such pauses are "
                   "normal, raise peer_timeout",
                   tow_to_seconds(allowed));
        tow_peer_lose(peer, why);
    }
}

void tow_liveness_start(tow_peer *peer, uint64_t their_timeout)
{
    tow_liveness *state = &peer->liveness;
    uint64_t shorter = TOW_MIN(peer->cm->config->peer_timeout, their_timeout);
    state->beat = TOW_MAX((shorter + BEATS_PER_TIMEOUT - 1) / BEATS_PER_TIMEOUT, TOW_MS);
    tow_timer_start(peer->engine, &state->heartbeat, state->beat, on_beat);
}

void tow_liveness_stop(tow_peer *peer)
{
    tow_timer_stop(peer->engine, &peer->liveness.heartbeat);
    tow_timer_stop(peer->engine, &peer->liveness.exit_timer);
}

void tow_liveness_on_heartbeat(tow_peer *peer, const tow_frame *frame)
{
    peer->liveness.heard_heartbeat = true;
    peer->liveness.heard_of_progress |= frame->heartbeat.progressed != 0;
}

void tow_liveness_on_closing(tow_peer *peer)
{
    peer->liveness.heard_of_progress = true;
}

static void on_exit_timer(tow_timer *timer)
{
    tow_peer *peer = TOW_CONTAINER_OF(timer, tow_peer, liveness.exit_timer);
    if (peer->liveness.progress != peer->liveness.progress_at_exit_timer ||
        tow_peer_has_traffic(peer))
        tow_peer_prepare_exit(peer);
    else
        tow_peer_time_out(peer);
}

void tow_peer_prepare_exit(tow_peer *peer)
{
    tow_liveness *state = &peer->liveness;
    if (peer->state >= TOW_PEER_ENDING || state->exit_timer.due)
        return;
    state->progress_at_exit_timer = state->progress;
    tow_timer_start(peer->engine, &state->exit_timer, EXIT_TIMEOUT, on_exit_timer);
}

bool tow_peer_fell_silent(const tow_peer *peer)
{
    return peer->liveness.silence >= peer->cm->config->peer_timeout;
}
