/* A directory is one node's membership of a scope. directory.c joins and leaves, and owns four
 * parts, each of which keeps its state to itself:
 *
 *     lease.h         The member's record in the store.
 *     connect.h       Connections to other members, by name.
 *     changes.h       Watches, which report who joins and leaves.
 *     lease_thread.h  The thread that makes the store calls of those three.
 *
 * The node's lock guards them all, but is never held across a store call. No connection waits for
 * the lease thread, since the store may be away. */
#ifndef TOW_DISCOVERY_DIRECTORY_H
#define TOW_DISCOVERY_DIRECTORY_H

#include "peer/peer.h"

#include <towline/directory.h>

/* Takes the lock. */
tow_status tow_directory_join(tow_conn_manager *cm, tow_store *store,
                              const tow_join_options *options, tow_directory **directory);

#endif
