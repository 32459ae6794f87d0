/* Claiming a name in the store, renewing its lease and releasing it. */
#include "discovery/lease.h"

#include "discovery/members.h"
#include "peer/conn_manager.h"
#include "peer/connect.h"
#include "store/store.h"

#define PROBE_PAUSE (250 * TOW_MS)
#define RETRY_PAUSE (250 * TOW_MS)

/* What a joining member knows of the member that holds the name it wants. */
typedef struct holder {
    uint64_t incarnation;
    uint64_t lease_ends; /* A holder that is still listed after this time has renewed its lease. */
    uint64_t probed_at;
    bool inconclusive; /* The probe has failed in a way that proves nothing. */
    tow_op *probe;     /* A connect to the holder, which shows whether it is alive. */
} holder;

static tow_status read_ours(const tow_lease *lease, tow_store *store, tow_bytes *bytes,
                            tow_record *record)
{
    return tow_record_read(store, lease->self->scope, lease->self->name, bytes, record);
}

static bool is_ours(const tow_lease *lease, const tow_record *record)
{
    return tow_record_incarnation(record) == tow_record_incarnation(&lease->self->record);
}

static const char *make_marker(const tow_identity *self, tow_key_kind kind, tow_key key)
{
    return tow_marker_key(self->scope, kind, self->name, tow_record_incarnation(&self->record),
                          key);
}

static tow_status set_marker(tow_store *store, const char *key)
{
    return tow_store_set(store, key, (tow_bytes){0}, tow_to_seconds(TOW_MARKER_TTL));
}

/* Tells watches that the store now holds the record of that `version`, unless they have been told.
 * The marker replaces the previous one, so that frequent updates do not lengthen the listing. If it
 * cannot be set, the next renewal tries again. */
static tow_status announce(tow_lease *lease, tow_store *store, uint64_t version)
{
    tow_engine *engine = lease->self->cm->engine;
    tow_key marker, previous;
    tow_engine_lock(engine);
    bool due = version > lease->announced;
    tow_engine_unlock(engine);
    tow_status status =
        due ? set_marker(store, make_marker(lease->self, TOW_UPDATED_MARKER, marker)) : TOW_OK;
    if (!due || status != TOW_OK)
        return status;
    tow_engine_lock(engine);
    lease->announced = TOW_MAX(lease->announced, version);
    stpcpy(previous, lease->marker);
    stpcpy(lease->marker, marker);
    tow_engine_unlock(engine);
    return *previous && strcmp(previous, marker) != 0 ? tow_store_delete(store, previous) : TOW_OK;
}

/* Replaces `found` with this member's record. The record is copied after `found` was read, so when
 * two threads write, an older record never replaces a newer one. */
static tow_status write_record(tow_lease *lease, tow_store *store, tow_bytes found, bool *swapped)
{
    tow_key key;
    tow_bytes record;
    tow_engine_lock(lease->self->cm->engine);
    uint64_t version = lease->version;
    tow_status status = !lease->stopped ? tow_bytes_copy(lease->record, &record)
                                        : tow_fail(TOW_CLOSED, TOW_DIRECTORY_CLOSED_TEXT);
    tow_engine_unlock(lease->self->cm->engine);
    if (status != TOW_OK)
        return status;
    tow_key_of(lease->self->scope, TOW_MEMBER_KEYS, lease->self->name, key);
    status = tow_store_compare_set(store, key, found.data ? &found : NULL, &record,
                                   tow_to_seconds(lease->self->record.lease), swapped);
    free(record.data);
    return status == TOW_OK && *swapped ? announce(lease, store, version) : status;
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

static tow_status start_probe(tow_lease *lease, const tow_record *record, holder *other)
{
    end_probe(other);
    other->probed_at = tow_now();
    tow_conn_private_data private_data = {.key = record->id, .hidden = true};
    tow_engine_lock(lease->self->cm->engine);
    other->probe = tow_cm_connect(lease->self->cm, NULL, &record->address, &private_data,
                                  &(tow_op_settings){.timeout = TOW_NEVER});
    tow_engine_unlock(lease->self->cm->engine);
    return other->probe ? TOW_OK : tow_fail_memory();
}

/* A refused connection proves that the holder is dead only if it was on this host. Between hosts, a
 * firewall may have refused it. */
static bool is_local_peer(const tow_lease *lease, const tow_record *record)
{
    return record->address.host == lease->self->record.address.host &&
           (record->transports & lease->self->record.transports & (TOW_USE_SHM | TOW_USE_TCP));
}

static tow_status name_is_taken(const tow_lease *lease)
{
    return tow_fail(TOW_ACCESS_DENIED,
                    "a live member of the scope \"%.200s\" has the name \"%.200s\". Close that one "
                    "first, or choose another name",
                    lease->self->scope, lease->self->name);
}

/* Returns TOW_OK if the holder is dead, and TOW_PENDING while that is not known. An inconclusive
 * probe is repeated, since the holder may die meanwhile. */
static tow_status check_holder(tow_lease *lease, const tow_record *record, uint64_t read_at,
                               holder *other)
{
    bool is_new = !other->probe || other->incarnation != tow_record_incarnation(record);
    if (is_new) {
        other->incarnation = tow_record_incarnation(record);
        other->lease_ends = tow_now() + record->lease + record->lease / 8;
    }
    if (is_new || (other->inconclusive && tow_now() > other->probed_at + PROBE_PAUSE)) {
        tow_status status = start_probe(lease, record, other);
        if (status != TOW_OK)
            return status;
    }
    tow_status answer = tow_op_wait_for(other->probe, tow_to_seconds(TOW_STORE_SLICE / 2));
    if (answer == TOW_CONNECT_ERROR && tow_connect_found_nobody(other->probe) &&
        is_local_peer(lease, record))
        return TOW_OK;
    if (answer == TOW_CLOSED)
        return tow_fail(TOW_CLOSED, TOW_NODE_CLOSED_TEXT);
    if (answer == TOW_OK || answer == TOW_AUTH_ERROR || read_at > other->lease_ends)
        return name_is_taken(lease);
    other->inconclusive = answer != TOW_PENDING;
    return TOW_PENDING;
}

static tow_status try_to_claim(tow_lease *lease, tow_store *store, holder *other)
{
    tow_bytes found;
    tow_record record;
    bool swapped = false;
    uint64_t now = tow_now();
    tow_status status = read_ours(lease, store, &found, &record);
    if (status == TOW_OK)
        status = check_holder(lease, &record, now, other);
    lease->renew_at = tow_now() + lease->self->record.lease / 3;
    if (status == TOW_OK || status == TOW_NOT_FOUND)
        status = write_record(lease, store, found, &swapped);
    free(found.data);
    return status == TOW_OK && !swapped ? TOW_PENDING : status;
}

tow_status tow_lease_claim(tow_lease *lease, tow_store *store)
{
    holder other = {0};
    tow_status status;
    for (uint64_t pause = 0; (status = try_to_claim(lease, store, &other)) == TOW_PENDING;) {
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
    return set_marker(store, make_marker(lease->self, TOW_JOINED_MARKER, key));
}

/* `*lapsed` is set if the record had gone. */
static tow_status renew(tow_lease *lease, tow_store *store, bool *lapsed)
{
    for (uint64_t pause = 0;;) {
        tow_bytes found;
        tow_record record;
        bool swapped = false;
        tow_status status = read_ours(lease, store, &found, &record);
        *lapsed |= status == TOW_NOT_FOUND;
        if (status == TOW_OK && !is_ours(lease, &record))
            status = tow_fail(TOW_ACCESS_DENIED,
                              "another member took the name \"%.200s\" while this one was not "
                              "listed. If such pauses are normal, raise the lease",
                              lease->self->name);
        if (status == TOW_OK || status == TOW_NOT_FOUND)
            status = write_record(lease, store, found, &swapped);
        free(found.data);
        if (status != TOW_OK || swapped)
            return status;
        status = tow_store_pause(&pause, TOW_NEVER);
        if (status != TOW_OK)
            return status;
    }
}

uint64_t tow_lease_step(tow_lease *lease, tow_store *store, uint64_t *outage_at)
{
    const tow_identity *self = lease->self;
    tow_engine *engine = self->cm->engine;
    uint64_t began = tow_now(), period = self->record.lease / 3;
    if (began < lease->renew_at && *outage_at <= lease->tried_at)
        return lease->renew_at;
    bool lapsed = false;
    tow_engine_unlock(engine);
    tow_status status = renew(lease, store, &lapsed);
    tow_engine_lock(engine);
    bool failed = status != TOW_OK;
    if (lapsed || (failed && status != TOW_ACCESS_DENIED))
        *outage_at = tow_now();
    lease->tried_at = tow_now();
    lease->renew_at = began + (failed ? TOW_MIN(period, RETRY_PAUSE) : period);
    if (failed && !lease->failing && !lease->stopped)
        tow_log(engine, TOW_LOG_WARNING, "cannot renew the lease of \"%s\", and keeps trying: %s",
                self->name, tow_last_error());
    else if (!failed && (lapsed || lease->failing))
        tow_log(engine, TOW_LOG_INFO, "the member \"%s\" is listed again", self->name);
    lease->failing = failed;
    return lease->renew_at;
}

static tow_status encode(const tow_identity *self, tow_bytes metadata, tow_bytes *bytes)
{
    tow_record record = self->record;
    record.metadata = metadata;
    return tow_record_encode(&record, bytes);
}

tow_status tow_lease_init(tow_lease *lease, const tow_identity *self, tow_bytes metadata)
{
    lease->self = self;
    return encode(self, metadata, &lease->record);
}

void tow_lease_free(tow_lease *lease)
{
    free(lease->record.data);
}

tow_status tow_lease_update(tow_lease *lease, tow_store *store, tow_bytes metadata)
{
    tow_engine *engine = lease->self->cm->engine;
    tow_bytes record;
    tow_status status = encode(lease->self, metadata, &record);
    if (status != TOW_OK)
        return status;
    tow_engine_lock(engine);
    free(lease->record.data);
    lease->record = record;
    lease->version++;
    tow_engine_unlock(engine);
    return renew(lease, store, &(bool){false});
}

void tow_lease_stop(tow_lease *lease)
{
    lease->stopped = true;
}

void tow_lease_release(tow_lease *lease, tow_store *store)
{
    tow_key key;
    tow_bytes found;
    tow_record record;
    tow_key_of(lease->self->scope, TOW_MEMBER_KEYS, lease->self->name, key);
    if (read_ours(lease, store, &found, &record) == TOW_OK && is_ours(lease, &record))
        tow_store_compare_set(store, key, &found, NULL, TOW_FOREVER, &(bool){false});
    free(found.data);
}
