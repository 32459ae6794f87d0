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
#ifndef TOW_BULK_COMMIT_H
#define TOW_BULK_COMMIT_H

#include "link/link.h"

/* It begins as zeros. */
typedef struct tow_commits {
    uint32_t commits_made, aborts_seen; /* Of inbound transfers. */
    uint32_t aborts_made, commits_seen; /* Of outbound ones. */
} tow_commits;

/* Each returns whether this side may go ahead. */
bool tow_commit_receipt(tow_commits *commits, const tow_link *link);
bool tow_commit_abort(tow_commits *commits, const tow_link *link);

/* Each follows the arrival of a frame that the other side has counted. */
void tow_commit_on_receipt(tow_commits *commits);
void tow_commit_on_abort(tow_commits *commits);

#endif
