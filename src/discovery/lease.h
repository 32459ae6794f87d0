/* A member's hold on its name: its record in the store, which expires unless it is renewed.
 *
 * A record is only ever written by compare-and-set, so no member overwrites its successor. */
#ifndef TOW_DISCOVERY_LEASE_H
#define TOW_DISCOVERY_LEASE_H

#include "discovery/identity.h"

/* Only lease.c uses the fields. */
typedef struct tow_lease {
    const tow_identity *self;
    /* The node's lock guards these. */
    tow_bytes record;            /* Encoded, with the latest metadata. */
    uint64_t version, announced; /* Count the updates, and those for which a marker was written. */
    tow_key marker;              /* The latest "updated/" marker, or "". */
    bool stopped;
    /* Only the thread that claims, and then the lease thread, uses these. */
    uint64_t renew_at, tried_at; /* When the next renewal is due, and when the last one ended. */
    bool failing;                /* Keeps an outage to one warning. */
} tow_lease;

/* `*lease` begins as zeros, and may be freed even if this fails. */
tow_status tow_lease_init(tow_lease *lease, const tow_identity *self, tow_bytes metadata);
void tow_lease_free(tow_lease *lease);

/* These three block in the store, and are called without the lock. The first two fail with
 * TOW_ACCESS_DENIED if another member has the name. */
tow_status tow_lease_claim(tow_lease *lease, tow_store *store);
tow_status tow_lease_update(tow_lease *lease, tow_store *store, tow_bytes metadata);
void tow_lease_release(tow_lease *lease, tow_store *store);

/* Renews the lease if that is due, with the lock released meanwhile, and returns when the next
 * renewal is. It sets `*outage_at` to the present if the store has failed or has lost the record.
 * If someone else has done so since the last renewal, the next is due at once. */
uint64_t tow_lease_step(tow_lease *lease, tow_store *store, uint64_t *outage_at);

/* From now on the record is not written again. The lock is held. */
void tow_lease_stop(tow_lease *lease);

#endif
