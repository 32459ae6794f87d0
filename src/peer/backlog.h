/* The control frames that a peer's link had no room for. They leave in order, before any other. */
#ifndef TOW_PEER_BACKLOG_H
#define TOW_PEER_BACKLOG_H

#include "link/link.h"

typedef struct tow_backlog {
    tow_list frames;
    size_t count;
} tow_backlog;

static inline bool tow_backlog_pending(const tow_backlog *backlog)
{
    return backlog->count != 0;
}

void tow_backlog_init(tow_peer *peer);
void tow_backlog_clear(tow_peer *peer);

/* Sends what the link has room for. Returns whether that was all. */
bool tow_backlog_flush(tow_peer *peer);

/* Sends a control frame, now or as soon as there is room. A failure breaks the link, so that no
 * caller sees the peer change under it. */
void tow_peer_signal(tow_peer *peer, const tow_frame *frame, const void *payload, size_t size);

#endif
