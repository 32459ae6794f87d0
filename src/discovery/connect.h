/* A member's connections to other members, and its pending connects by name. The lock is held. */
#ifndef TOW_DISCOVERY_CONNECT_H
#define TOW_DISCOVERY_CONNECT_H

#include "discovery/identity.h"

#include <semaphore.h>

/* Only connect.c uses the fields. */
typedef struct tow_connects {
    const tow_identity *self;
    sem_t *wakeup; /* Posted when tow_connects_step() has new work. */
    tow_list member_conns, pending;
    bool closed;
} tow_connects;

void tow_connects_init(tow_connects *connects, const tow_identity *self, sem_t *wakeup);

/* Gives the op of tow_directory_connect(), or NULL if memory ran out. */
tow_op *tow_connects_begin(tow_connects *connects, const char *name, tow_op_settings settings);

/* For the `admits` and `opened` of the member's acceptor. */
tow_accept_decision tow_connects_admit(tow_connects *connects, const tow_peer *peer);
void tow_connects_opened(tow_connects *connects, tow_peer *peer);

/* Looks up one name that is due, with the lock released meanwhile, and returns 0. If none is due,
 * it returns when the next will be. */
uint64_t tow_connects_step(tow_connects *connects, tow_store *store);

/* Ends pending and later connects with TOW_CLOSED. Peers stay. */
void tow_connects_close(tow_connects *connects);

#endif
