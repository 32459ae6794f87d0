/* Directories: nodes that find each other by name, through a store.
 *
 * A member holds its name by a lease, which a thread of the directory renews. Connections do not
 * depend on the store, and a member that the store has forgotten lists itself again. The calls that
 * give no op block, and may fail like those of store.h. */
#ifndef TOWLINE_DIRECTORY_H
#define TOWLINE_DIRECTORY_H

#include <towline/store.h>

#define TOW_MEMBER_NAME_MAX 255
#define TOW_METADATA_MAX ((size_t)256 << 10)

typedef struct tow_directory tow_directory;
typedef struct tow_changes tow_changes;

typedef struct tow_join_options {
    size_t size;
    const char *scope;  /* Members see only their own. NULL is "default". */
    const char *name;   /* NULL makes a unique one. */
    tow_bytes metadata; /* For other members to read. Python reads it as JSON. */
    double lease;       /* Seconds for which a dead member stays listed; 0 is 10. */
    const char
        *url; /* If the store is NULL: one to open, with the node's token and peer_timeout. */
} tow_join_options;

#define TOW_JOIN_OPTIONS_INIT {sizeof(tow_join_options), NULL, NULL, {NULL, 0}, 0, NULL}

/* Lists the node in `store`, and makes it reachable as tow_node_address() does. It stays a member
 * until the directory or the node is closed, whether or not the directory is released.
 *
 * Fails with TOW_ACCESS_DENIED if a live member has the name. A holder that does not answer is
 * waited for until its lease ends, unless it was on this host and is gone. */
TOW_API tow_status tow_node_join(tow_node *node, tow_store *store, const tow_join_options *options,
                                 tow_directory **directory);

TOW_API const char *tow_directory_name(const tow_directory *directory);

/* Gives a reference to the store that it joined, such as for joining another scope there. Fails
 * with TOW_CLOSED. */
TOW_API tow_status tow_directory_store(tow_directory *directory, tow_store **store);

/* Replaces this member's metadata. If the store fails the call, that is done once it is back. */
TOW_API tow_status tow_directory_update(tow_directory *directory, tow_bytes metadata);

typedef struct tow_member {
    const char *scope, *name;
    tow_bytes metadata;   /* Followed by a null byte. */
    const char *topology; /* JSON: the member's host, NICs, NUMA nodes and GPUs. */
} tow_member;

/* Gives the members of the directory's scope, sorted by name, in an array that ends with NULL. */
TOW_API tow_status tow_directory_members(tow_directory *directory, tow_member ***members);

/* The same without joining. A `scope` of NULL is every scope. */
TOW_API tow_status tow_store_members(tow_store *store, const char *scope, tow_member ***members);

TOW_API void tow_members_free(tow_member **members);

/* Starts waiting for a member of that name, and connecting to it; tow_op_peer() gives the peer.
 *
 * Two members share one connection, whichever of them asks and however often, until it ends. If the
 * other member is not asking at the time, its node can also accept the peer. The op may end like
 * that of tow_node_connect(), but cannot be put back. */
TOW_API tow_status tow_directory_connect(tow_directory *directory, const char *name,
                                         const tow_op_options *options, tow_op **op);

/* With neither `joined` nor `updated`, the member left. A restart is a leave and then a join. */
typedef struct tow_change {
    bool joined;
    char name[TOW_MEMBER_NAME_MAX + 1];
    bool updated;
} tow_change;

/* Notes who is a member now, and follows who joins and leaves from then on. */
TOW_API tow_status tow_directory_changes(tow_directory *directory, tow_changes **changes);

/* The same, and a change of a member's metadata is reported as `updated`. Updates that follow each
 * other quickly may be reported as one. */
TOW_API tow_status tow_directory_changes_with_updates(tow_directory *directory,
                                                      tow_changes **changes);

/* Starts waiting for the next change. tow_op_data() gives it, as a tow_change, and
 * tow_op_put_back() undoes it. Once the directory has closed, the op ends with TOW_CLOSED. */
TOW_API tow_status tow_changes_next(tow_changes *changes, const tow_op_options *options,
                                    tow_op **op);

/* Ends its pending ops with TOW_CLOSED. */
TOW_API void tow_changes_destroy(tow_changes *changes);

/* Leaves. Pending connects end with TOW_CLOSED, and peers stay. The op ends when the name is free,
 * or after two seconds if the store does not answer; the lease then frees it. May be called again.
 */
TOW_API tow_status tow_directory_close(tow_directory *directory, const tow_op_options *options,
                                       tow_op **op);

TOW_API void tow_directory_release(tow_directory *directory);

#endif
