/* Waiting for what no descriptor announces, such as a GPU.
 *
 * A tow_backoff_poller is a poller. While it is armed, a timer disarms it after ever longer pauses.
 */
#ifndef TOW_CORE_BACKOFF_POLLER_H
#define TOW_CORE_BACKOFF_POLLER_H

#include "core/engine.h"

/* Each tow_poll_entry_keep() leads to one call of `look`, which returns whether anything has
 * happened. Removing `link` from its list cancels that call. */
typedef struct tow_poll_entry {
    tow_list link;
    bool (*look)(struct tow_poll_entry *poll_entry);
} tow_poll_entry;

typedef struct tow_backoff_poller {
    tow_engine *engine;
    tow_poller poller;
    tow_timer timer;
    tow_list poll_entries;
    uint64_t pause;
} tow_backoff_poller;

void tow_backoff_poller_init(tow_backoff_poller *backoff_poller, tow_engine *engine);

static inline void tow_poll_entry_init(tow_poll_entry *poll_entry, bool (*look)(tow_poll_entry *))
{
    tow_list_init(&poll_entry->link);
    poll_entry->look = look;
}

void tow_poll_entry_keep(tow_poll_entry *poll_entry, tow_backoff_poller *backoff_poller);

#endif
