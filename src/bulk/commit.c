/* Deciding between a receiver that completes a transfer and a sender that aborts it.
 *
 * On most links the sender decides alone, since it knows whether it has held a byte back. On shared
 * memory the receiver copies by itself, and the sender must be able to abort while the receiver is
 * frozen. So each direction has a shared word with two counts. The receiver counts a commit before
 * each BULK_FIN with TOW_FIN_RECEIVED. The sender counts an abort before each ABORT of a transfer
 * that the receiver could complete, and marks that frame as `counted`.
 *
 * A side adds to its count by compare-and-swap, which succeeds only if it has processed every frame
 * that the other side has counted. Otherwise such a frame is on its way, and may be about this very
 * transfer. The bulk then waits in `awaiting_abort` or `awaiting_fin`, and tries again after that
 * frame. */
#include "bulk/state.h"

static uint64_t word_of(uint32_t aborts, uint32_t commits)
{
    return (uint64_t)aborts << 32 | commits;
}

bool tow_commit_receipt(tow_bulk_peer *state)
{
    _Atomic uint64_t *word = state->peer->link->inbound_commits;
    uint64_t expected = word_of(state->aborts_seen, state->commits_made);
    if (word && !atomic_compare_exchange_strong(
                    word, &expected, word_of(state->aborts_seen, state->commits_made + 1)))
        return false;
    state->commits_made++;
    return true;
}

bool tow_commit_abort(tow_bulk_peer *state)
{
    _Atomic uint64_t *word = state->peer->link->outbound_commits;
    uint64_t expected = word_of(state->aborts_made, state->commits_seen);
    if (!word || !atomic_compare_exchange_strong(
                     word, &expected, word_of(state->aborts_made + 1, state->commits_seen)))
        return false;
    state->aborts_made++;
    return true;
}
