/* Agreement among some of a group's ranks, which survives the failure of any of them, like
 * MPIX_Comm_agree() in ULFM. It runs on the group's connections, also once the group is revoked.
 *
 * A participant is present until it has gone or has abstained. The leader is the lowest one.
 *
 * 1. Each participant sends JOIN to its leader. The leader sends JOIN to each that has not joined:
 *    that opens a connection, which shows whether the rank is there.
 * 2. Once all that are present have joined, the leader makes the decision.
 * 3. Whoever has the decision sends it to all with whom it has exchanged a JOIN, now or later. So a
 *    new leader learns of a decision that any living rank has, and makes no other.
 * 4. A rank takes no decision from one that is not present, since it may have joined the next
 *    leader already.
 * 5. A rank for which the agreement has ended answers JOIN with ABSTAIN, or with the decision if
 *    that follows from what it knows.
 *
 * So the ranks that live get the same decision, provided that only dead ranks are taken for gone.
 * When a connection breaks between two living ranks there may be two decisions, but no rank waits
 * for ever, since a rank abstains towards a leader that it takes for gone. tests/models/agree.pml
 * checks these claims. A decision also goes to the ranks that have gone, where a connection is
 * left, so that one which had only paused learns that it was left out. */
#ifndef TOW_COLLECTIVE_AGREE_H
#define TOW_COLLECTIVE_AGREE_H

#include "collective/conn.h"

typedef enum tow_agreement_kind {
    TOW_AGREE_SURVIVORS,    /* shrink.c: which ranks are in the new group. */
    TOW_AGREE_SHRINK_CHILD, /* create.c: whether all have a new group that failed to form. */
    TOW_AGREE_SPLIT_CHILD,
} tow_agreement_kind;

typedef struct tow_agreement_id {
    uint32_t kind;
    uint64_t tag, number; /* Of a split's collective; otherwise 0. */
} tow_agreement_id;

typedef struct tow_agreement tow_agreement;

typedef struct tow_agreement_methods {
    /* The leader writes its decision over zeros. After false, it is asked again within a tick.
     * Without this method, the decision is zeros. */
    bool (*decide)(void *owner, void *decision);
    /* Called once after the start. `decision` is NULL if the group has closed. It may end the
     * agreement, which frees `decision`. */
    void (*finished)(void *owner, const void *decision);
} tow_agreement_methods;

typedef struct tow_agreements {
    tow_list list;
    /* For rule 5: the one-byte decision of an agreement that is not in the list, or NULL. */
    const uint8_t *(*recall)(tow_group *group, const tow_agreement_id *id);
} tow_agreements;

/* Makes an agreement with no participants and a decision of `size` bytes, or returns NULL. It must
 * exist before any other rank starts it, since from now on it records their frames. */
tow_agreement *tow_agreement_new(tow_group *group, tow_agreement_id id, size_t size,
                                 const tow_agreement_methods *methods, void *owner);
void tow_agreement_include(tow_agreement *agreement, int rank);
void tow_agreement_start(tow_agreement *agreement);

/* Frees it, unless it is NULL. If it has not finished, this rank abstains. */
void tow_agreement_end(tow_agreement *agreement);

bool tow_agreement_present(const tow_agreement *agreement, int rank);
int tow_agreement_leader(const tow_agreement *agreement);
/* The rank that it waits for, or -1 if the leader waits for its own `decide`. */
int tow_agreement_awaits(const tow_agreement *agreement);

void tow_agreements_progress(tow_group *group);
/* Returns whether any agreement has started and not finished. */
bool tow_agreements_tick(tow_group *group);
void tow_agreements_on_frame(tow_conn *conn, const tow_frame *frame, const void *payload,
                             size_t size);

#endif
