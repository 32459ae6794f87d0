/* Waiting for what no descriptor announces, such as a GPU.
 *
 * A lookout is a poller. Once cold, it has a timer warm it again, after ever longer pauses. */
#ifndef TOW_CORE_LOOKOUT_H
#define TOW_CORE_LOOKOUT_H

#include "core/engine.h"

/* Looked at once; it may then ask to be again. `look` returns whether anything has happened.
 * Removing `link` from its list calls it off. */
typedef struct tow_vigil {
    tow_list link;
    bool (*look)(struct tow_vigil *vigil);
} tow_vigil;

typedef struct tow_lookout {
    tow_engine *engine;
    tow_poller poller;
    tow_timer timer;
    tow_list vigils;
    uint64_t pause;
} tow_lookout;

void tow_lookout_init(tow_lookout *lookout, tow_engine *engine);

static inline void tow_vigil_init(tow_vigil *vigil, bool (*look)(tow_vigil *))
{
    tow_list_init(&vigil->link);
    vigil->look = look;
}

void tow_vigil_keep(tow_vigil *vigil, tow_lookout *lookout);

#endif
