/* What a directory keeps in a store. Nothing here waits, or knows of sockets.
 *
 *     towline/LENGTH:SCOPE/member/NAME         The member's record, for as long as its lease.
 *     towline/LENGTH:SCOPE/joined/STAMP/NAME   An empty marker, for a few seconds after its join.
 *     towline/LENGTH:SCOPE/updated/STAMP/NAME  The same, after the latest change of its metadata.
 *
 * LENGTH is the scope's, in decimal, so no scope's keys begin like another's. STAMP is the time and
 * the incarnation, in 16 hexadecimal digits each. A record is, with the three sizes first:
 *
 *     "TOWM"  version  transports  0 0   id  lease   address  topology  metadata  0
 *        4       1         1        2     8    8        4        4         4      4 */
#ifndef TOW_DISCOVERY_RECORD_H
#define TOW_DISCOVERY_RECORD_H

#include "core/clock.h"
#include "peer/address.h"

#include <towline/directory.h>

#define TOW_DIRECTORY_ROOT "towline/"
#define TOW_MEMBER_KEYS "member/"
#define TOW_JOINED_KEYS "joined/"
#define TOW_UPDATED_KEYS "updated/"
/* How long a marker stays in the store, whatever becomes of its member. */
#define TOW_MARKER_TTL (10 * TOW_SECOND)
#define TOW_LEASE_MIN (50 * TOW_MS)
#define TOW_LEASE_MAX (86400 * TOW_SECOND)

enum { TOW_RECORD_VERSION = 1, TOW_STAMP_TEXT = 32, TOW_JOIN_BITS = 16 };

typedef char tow_key[TOW_KEY_MAX + 1];

typedef struct tow_record {
    /* The hash of the name, followed by TOW_JOIN_BITS bits that count the process's joins. Never 0.
     */
    uint64_t id;
    uint64_t lease; /* Nanoseconds. */
    unsigned transports;
    tow_address address;
    tow_bytes topology, metadata; /* Borrowed. */
} tow_record;

/* A number that distinguishes a member from every other that has had its name. */
static inline uint64_t tow_record_incarnation(const tow_record *record)
{
    return record->address.instance ^ record->id;
}

uint64_t tow_name_hash(const char *name);

/* `what` is "name" or "scope"; only a scope may be empty. */
tow_status tow_member_name_check(const char *what, const char *name);

tow_status tow_record_encode(const tow_record *record, tow_bytes *bytes);

/* Fails with TOW_UNSUPPORTED for a later version, and otherwise with TOW_MISMATCH. */
tow_status tow_record_decode(const char *name, tow_bytes bytes, tow_record *record);

typedef enum tow_key_kind { TOW_RECORD_KEY, TOW_JOINED_MARKER, TOW_UPDATED_MARKER } tow_key_kind;

/* These take checked names, and return `key`. `folder` may be empty, for all keys of the scope. */
char *tow_key_of(const char *scope, const char *folder, const char *name, tow_key key);
char *tow_marker_key(const char *scope, tow_key_kind kind, const char *name, uint64_t incarnation,
                     tow_key key);

typedef struct tow_key_parts {
    char scope[TOW_MEMBER_NAME_MAX + 1];
    const char *name;
    tow_key_kind kind;
    uint64_t incarnation; /* A marker's. */
} tow_key_parts;

bool tow_key_parse(const char *key, tow_key_parts *parts);

#endif
