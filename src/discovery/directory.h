/* The state of a directory.
 *
 * The node's lock guards it, but is never held across a store call. Store calls are made by the
 * user's thread, or by the lease thread, which renews the lease, looks names up for connects and
 * polls for changes. No connection waits for the lease thread, since the store may be away.
 *
 * A record is only ever written by compare-and-set, so no member overwrites its successor. */
#ifndef TOW_DISCOVERY_DIRECTORY_H
#define TOW_DISCOVERY_DIRECTORY_H

#include "discovery/record.h"
#include "peer/peer.h"
#include "store/store.h"

#include <semaphore.h>

/* How long the store shows that a member has joined, whatever becomes of it. */
#define TOW_MARKER_TTL (10 * TOW_SECOND)
#define TOW_LEAVING_TIMEOUT (2 * TOW_SECOND)
#define TOW_DIRECTORY_CLOSED_TEXT "this directory or its node was closed: join again"

typedef enum tow_membership {
    TOW_JOINING,
    TOW_JOINED,
    TOW_LEAVING, /* The lease thread is freeing the name, and a close waits for that. */
    TOW_LEFT,
} tow_membership;

struct tow_directory {
    tow_engine *engine;
    tow_conn_manager *cm;
    tow_store *store; /* NULL once the lease thread has ended. */
    size_t references;
    _Atomic tow_membership state;
    char scope[TOW_MEMBER_NAME_MAX + 1], name[TOW_MEMBER_NAME_MAX + 1];
    tow_record own; /* Constant, and without metadata. It owns its topology. */
    tow_bytes record;

    tow_acceptor acceptor;
    tow_list member_conns; /* To other members. */
    tow_list connects;     /* Pending. */
    tow_list watches;      /* Of changes. */
    tow_list closers;
    tow_timer leaving;

    sem_t news; /* For the lease thread. */
    /* Only the lease thread uses these. */
    uint64_t renew_at, tried_at; /* The next renewal, and the end of the last. */
    bool failing;                /* Keeps an outage to one warning. */
    uint64_t outage_at; /* When the store was last seen to have failed, or to have forgotten us. */
};

/* directory.c */

/* Takes the lock. */
tow_status tow_directory_join(tow_conn_manager *cm, tow_store *store,
                              const tow_join_options *options, tow_directory **directory);
void tow_directory_unref(tow_directory *directory);
void tow_directory_left(tow_directory *directory);

/* For a blocking call: gives a reference to the store, unless the directory is closed. Takes the
 * lock. */
tow_status tow_directory_store(tow_directory *directory, tow_store **store);

/* lease.c; these take the lock when they need it. */

/* Reads a member's record, which borrows from `*bytes`. Free those, also after a failure. */
tow_status tow_record_read(tow_store *store, const char *scope, const char *name, tow_bytes *bytes,
                           tow_record *record);
tow_status tow_lease_claim(tow_directory *directory);

/* `*lapsed` says that the record had gone. Fails with TOW_ACCESS_DENIED if it is another's. */
tow_status tow_lease_renew(tow_directory *directory, tow_store *store, bool *lapsed);
void tow_lease_release(tow_directory *directory);

/* lease_thread.c */
void *tow_lease_thread_run(void *directory);

/* For the lease thread, between the store calls of a long job: does what cannot wait. Takes the
 * lock. */
void tow_lease_thread_run_urgent(tow_directory *directory);

/* connect.c and changes.c. A `step` does one job that is due, with the lock released meanwhile, and
 * returns 0; or else it returns when the next will be. */
tow_accept_decision tow_member_conns_admit(tow_acceptor *acceptor, const tow_peer *peer);
void tow_member_conns_opened(tow_acceptor *acceptor, tow_peer *peer);
uint64_t tow_connects_step(tow_directory *directory);
void tow_connects_close(tow_directory *directory);
uint64_t tow_directory_watches_step(tow_directory *directory);
void tow_directory_watches_close(tow_directory *directory);

/* topology.c: describes this host as JSON. `sysfs` is "/sys". Takes no lock. */
tow_status tow_topology_describe(const char *sysfs, const tow_config *config, tow_bytes *json);

#endif
