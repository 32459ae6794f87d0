/* Filling a collective's plan. */
#ifndef TOW_COLLECTIVE_CHOICE_H
#define TOW_COLLECTIVE_CHOICE_H

#include "collective/coll_op.h"

/* choice.c */
void tow_choose(tow_plan *plan, const tow_coll_op *coll);
/* Adds the steps of `kind` on the given buffers, with the plan's arithmetic. */
void tow_choose_algorithm(tow_plan *plan, tow_coll_kind kind, const tow_shares *data,
                          const tow_shares *out);

/* average.c. `data` is the collective's, or a copy of it. */
void tow_average_plan(tow_plan *plan, tow_run data);

#endif
