/* The op of a split or a shrink, which makes a child group out of a parent.
 *
 * The child exists from the call on, so that it can accept the connections of ranks that learn its
 * members sooner. Once this rank knows them too, the child forms, and the op ends with it.
 *
 * If the forming fails, the child's members agree on the parent's connections (agree.h) whether all
 * of them that live have the child. If so, it is handed out broken, since it may have formed for
 * one of them, and all can then shrink it. Otherwise a death could part the living: a rank with a
 * broken child would shrink that, while one that never learnt its members would shrink the parent.
 * - In a shrink, a rank joins this agreement only once it has the survivors. Until then the others
 *   stay in the parent, and can send them.
 * - In a split, a rank that missed the colors knows the decision: the split fails on all. */
#ifndef TOW_COLLECTIVE_CREATE_H
#define TOW_COLLECTIVE_CREATE_H

#include "collective/agree.h"

typedef struct tow_create_op {
    tow_op op;
    tow_group *parent, *child;
    tow_op *inner; /* While a split gathers the colors, or the child forms. */
    tow_watch inner_watch, own_watch;
    struct tow_split_entry *split_entries; /* NULL in a shrink. */
    tow_agreement_id id;
    tow_agreement *agreement; /* Until the op ends. It starts if the forming fails. */
} tow_create_op;

_Static_assert(sizeof(tow_create_op) <= TOW_OP_SIZE, "it fits an op");

/* NULL if memory ran out. */
tow_create_op *tow_create_op_begin(tow_group *parent, tow_agreement_id id,
                                   const tow_op_settings *settings);
/* Replaces a child that has no ranks yet. Returns false if that failed, and the op with it. */
bool tow_create_op_start_over(tow_create_op *create_op);
/* Makes the parent's rank `origin` the child's rank `rank`. */
void tow_create_op_enrol(tow_create_op *create_op, int rank, int origin);
/* Starts to form the child, once all its members are enrolled. */
void tow_create_op_set_ranks(tow_create_op *create_op, int rank, int size);
/* Closes the child, so that no rank waits for it to form. Returns the op, for the caller to fail.
 */
tow_op *tow_create_op_abandon(tow_create_op *create_op);

/* The `recall` of tow_agreements. */
const uint8_t *tow_create_op_recall(tow_group *group, const tow_agreement_id *id);

#endif
