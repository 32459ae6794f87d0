/* A door is a listening socket. A listener has one; the node's address has one for each interface;
 * and both share one Unix socket for neighbours. A visitor is a connection that has come through a
 * door and is not a peer yet. */
#ifndef TOW_PEER_DOOR_H
#define TOW_PEER_DOOR_H

#include "peer/peer.h"

typedef struct tow_door {
    tow_list link;
    tow_source source;
    tow_roster *roster;
    tow_listener *listener; /* With a reference, or NULL. */
    bool local, loopback;
} tow_door;

/* The source of every door. */
void tow_door_admit(tow_source *source);

/* Stops watching the doors for a moment. The kernel keeps callers waiting meanwhile. */
void tow_doors_pause(tow_roster *roster);

tow_listener *tow_doors_find_listener(const tow_roster *roster, uint64_t id);
void tow_doors_keep_spare(tow_roster *roster);
void tow_visitors_dismiss(tow_roster *roster);

#endif
