/* Claiming a name in the store, renewing its lease and releasing it. */
#include "discovery/directory.h"

#define PROBE_PAUSE (250 * TOW_MS)

/* What a joining member knows of the member that holds the name it wants. */
typedef struct holder {
    uint64_t incarnation;
    uint64_t lease_ends; /* A holder that is still listed after this time has renewed its lease. */
    uint64_t probed_at;
    bool inconclusive; /* The probe has failed in a way that proves nothing. */
    tow_op *probe;     /* A connect to the holder, which shows whether it is alive. */
} holder;

tow_status tow_record_read(tow_store *store, const char *scope, const char *name, tow_bytes *bytes,
                           tow_record *record)
{
    tow_key key;
    *bytes = (tow_bytes){0};
    tow_status status =
        tow_store_get(store, tow_key_of(scope, TOW_MEMBER_KEYS, name, key), 0, bytes);
    return status == TOW_OK ? tow_record_decode(name, *bytes, record) : status;
}

static tow_status read_ours(const tow_directory *directory, tow_store *store, tow_bytes *bytes,
                            tow_record *record)
{
    return tow_record_read(store, directory->scope, directory->name, bytes, record);
}

static bool is_ours(const tow_directory *directory, const tow_record *record)
{
    return tow_record_incarnation(record) == tow_record_incarnation(&directory->own);
}

/* Replaces `found` with this member's record. The record is copied after `found` was read, so when
 * two threads write, an older record never replaces a newer one. */
static tow_status write_record(tow_directory *directory, tow_store *store, tow_bytes found,
                               bool *swapped)
{
    tow_key key;
    tow_bytes record;
    tow_engine_lock(directory->engine);
    tow_status status = directory->state < TOW_LEAVING
                            ? tow_bytes_copy(directory->record, &record)
                            : tow_fail(TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    tow_engine_unlock(directory->engine);
    if (status != TOW_OK)
        return status;
    tow_key_of(directory->scope, TOW_MEMBER_KEYS, directory->name, key);
    status = tow_store_compare_set(store, key, found.data ? &found : NULL, &record,
                                   tow_to_seconds(directory->own.lease), swapped);
    free(record.data);
    return status;
}

static void end_probe(holder *other)
{
    if (!other->probe)
        return;
    tow_op_cancel(other->probe);
    if (tow_op_peer(other->probe))
        tow_op_put_back(other->probe);
    tow_op_release(other->probe);
    other->probe = NULL;
}

static tow_status start_probe(tow_directory *directory, const tow_record *record, holder *other)
{
    end_probe(other);
    other->probed_at = tow_now();
    tow_conn_private_data private_data = {.key = record->id, .hidden = true};
    tow_engine_lock(directory->engine);
    other->probe = tow_cm_connect(directory->cm, NULL, &record->address, &private_data,
                                  &(tow_op_settings){.timeout = TOW_NEVER});
    tow_engine_unlock(directory->engine);
    return other->probe ? TOW_OK : tow_fail_memory();
}

/* A refused connection proves that the holder is dead only if it was on this host. Between hosts, a
 * firewall may have refused it. */
static bool is_local_peer(const tow_directory *directory, const tow_record *record)
{
    return record->address.host == directory->own.address.host &&
           (record->transports & directory->own.transports & (TOW_USE_SHM | TOW_USE_TCP));
}

static tow_status name_is_taken(const tow_directory *directory)
{
    return tow_fail(TOW_ACCESS_DENIED,
                    "a live member of the scope \"%.200s\" has the name \"%.200s\". Close that one "
                    "first, or choose another name",
                    directory->scope, directory->name);
}

/* Returns TOW_OK if the holder is dead, and TOW_PENDING while that is not known. An inconclusive
 * probe is repeated, since the holder may die meanwhile. */
static tow_status check_holder(tow_directory *directory, const tow_record *record, uint64_t read_at,
                               holder *other)
{
    bool is_new = !other->probe || other->incarnation != tow_record_incarnation(record);
    if (is_new) {
        other->incarnation = tow_record_incarnation(record);
        other->lease_ends = tow_now() + record->lease + record->lease / 8;
    }
    if (is_new || (other->inconclusive && tow_now() > other->probed_at + PROBE_PAUSE)) {
        tow_status status = start_probe(directory, record, other);
        if (status != TOW_OK)
            return status;
    }
    tow_status answer = tow_op_wait_for(other->probe, tow_to_seconds(TOW_STORE_SLICE / 2));
    if (answer == TOW_CONNECT_ERROR && tow_connect_found_nobody(other->probe) &&
        is_local_peer(directory, record))
        return TOW_OK;
    if (answer == TOW_CLOSED)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    if (answer == TOW_OK || answer == TOW_AUTH_ERROR || read_at > other->lease_ends)
        return name_is_taken(directory);
    other->inconclusive = answer != TOW_PENDING;
    return TOW_PENDING;
}

static tow_status try_to_claim(tow_directory *directory, holder *other)
{
    tow_bytes found;
    tow_record record;
    bool swapped = false;
    uint64_t now = tow_now();
    tow_status status = read_ours(directory, directory->store, &found, &record);
    if (status == TOW_OK)
        status = check_holder(directory, &record, now, other);
    directory->renew_at = tow_now() + directory->own.lease / 3;
    if (status == TOW_OK || status == TOW_NOT_FOUND)
        status = write_record(directory, directory->store, found, &swapped);
    free(found.data);
    return status == TOW_OK && !swapped ? TOW_PENDING : status;
}

tow_status tow_lease_claim(tow_directory *directory)
{
    holder other = {0};
    tow_status status;
    for (uint64_t pause = 0; (status = try_to_claim(directory, &other)) == TOW_PENDING;) {
        status = tow_store_pause(&pause, TOW_NEVER);
        if (status != TOW_OK)
            break;
    }
    char why[TOW_TEXT_MAX];
    tow_format(why, sizeof why, "%s", tow_last_error());
    end_probe(&other);
    if (status != TOW_OK)
        return tow_fail(status, "%s", why);
    tow_key key;
    tow_joined_key(directory->scope, directory->name, tow_record_incarnation(&directory->own), key);
    return tow_store_set(directory->store, key, (tow_bytes){0}, tow_to_seconds(TOW_MARKER_TTL));
}

tow_status tow_lease_renew(tow_directory *directory, tow_store *store, bool *lapsed)
{
    for (uint64_t pause = 0;;) {
        tow_bytes found;
        tow_record record;
        bool swapped = false;
        tow_status status = read_ours(directory, store, &found, &record);
        *lapsed |= status == TOW_NOT_FOUND;
        if (status == TOW_OK && !is_ours(directory, &record))
            status = tow_fail(TOW_ACCESS_DENIED,
                              "another member took the name \"%.200s\" while this one was not "
                              "listed. If such pauses are normal, raise the lease",
                              directory->name);
        if (status == TOW_OK || status == TOW_NOT_FOUND)
            status = write_record(directory, store, found, &swapped);
        free(found.data);
        if (status != TOW_OK || swapped)
            return status;
        status = tow_store_pause(&pause, TOW_NEVER);
        if (status != TOW_OK)
            return status;
    }
}

void tow_lease_release(tow_directory *directory)
{
    tow_key key;
    tow_bytes found;
    tow_record record;
    tow_key_of(directory->scope, TOW_MEMBER_KEYS, directory->name, key);
    if (read_ours(directory, directory->store, &found, &record) == TOW_OK &&
        is_ours(directory, &record))
        tow_store_compare_set(directory->store, key, &found, NULL, TOW_FOREVER, &(bool){false});
    free(found.data);
}
