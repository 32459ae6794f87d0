/* Who drives an engine.
 *
 * Whoever waits drives: it spins for the budget in its tow_spin_state, and then sleeps. The
 * first thread to sleep is the lead, on the epoll set; later ones follow, each on a futex.
 *
 * The background thread drives when nobody else does. While users' threads come and go it only
 * ticks, since waking it at each of their returns would cost more than a message. When a tick finds
 * that none came, it arms the pollers and watches the epoll set. So at every moment a thread
 * spins, or a lead sleeps, or the background thread ticks or watches. */
#ifndef TOW_CORE_PROGRESS_H
#define TOW_CORE_PROGRESS_H

#include "core/op.h"

/* Drives until `op` ends, `*deadline` passes or there has been no work for the budget of
 * `spin_state`.
 * `*deadline` is 0 until the clock is first read, which then sets it `allowed` ahead. With `op`
 * NULL this is the background thread, which also stops when a user's thread comes. */
void tow_drive(tow_engine *engine, tow_op *op, tow_spin_state *spin_state, uint64_t allowed,
               uint64_t *deadline);

void tow_drive_once(tow_op *op);

/* Adjusts the budget, given that work came after a pause of `idle`. */
void tow_spin_state_learn(tow_spin_state *spin_state, uint64_t idle);

/* Takes in what has arrived, without waiting. `peer_info` is optional. */
void tow_engine_catch_up(tow_engine *engine, const tow_peer_info *peer_info);

/* Takes no lock. */
tow_status tow_background_start(tow_engine *engine);
void tow_background_stop(tow_engine *engine);
/* Takes no lock. */
void tow_background_join(tow_engine *engine);

void tow_background_step_back(tow_engine *engine);
/* Has the poller run, or be armed anew, when a thread next drives, and after `delay` at the latest.
 * Unlike tow_poller_disarm(), it wakes nobody before then. */
void tow_poller_disarm_soon(tow_engine *engine, tow_poller *poller, uint64_t delay);
void tow_background_take_over(tow_engine *engine);

/* Whether the background thread has lately lost its core to a thread that computes. */
bool tow_background_lacks_core(const tow_engine *engine);

#endif
