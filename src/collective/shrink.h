/* Making a group of the ranks that have survived. */
#ifndef TOW_COLLECTIVE_SHRINK_H
#define TOW_COLLECTIVE_SHRINK_H

#include "collective/state.h"

typedef struct tow_shrink {
    struct tow_agreement *agreement; /* NULL once this rank has given up. */
    struct tow_create_op *op;        /* From the call until the decision, like `quorum`. */
    struct tow_quorum *quorum;
    bool decided;
} tow_shrink;

/* Call it once the group has its ranks. Returns false if memory ran out. */
bool tow_shrink_init(tow_group *group);
void tow_shrink_free(tow_group *group);

/* The `stop` of the op, and the rank that it waits for or -1, until the decision. */
void tow_shrink_stop(tow_group *group);
int tow_shrink_awaits(const tow_group *group);

#endif
