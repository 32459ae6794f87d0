#include "discovery/record.h"

#include "core/status.h"
#include "peer/hmac.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct record_head {
    char magic[4];
    uint8_t version, transports, unused[2];
    uint64_t id, lease;
    uint32_t address_size, topology_size, metadata_size, spare;
} record_head;

_Static_assert(sizeof(record_head) == 40, "the layout has no padding");

uint64_t tow_name_hash(const char *name)
{
    tow_digest digest = tow_sha256(name, strlen(name));
    uint64_t hash;
    memcpy(&hash, digest.bytes, sizeof hash);
    return hash >> TOW_JOIN_BITS | 1;
}

tow_status tow_member_name_check(const char *what, const char *name)
{
    if (!name || (!*name && strcmp(what, "name") == 0))
        return tow_fail(TOW_INVALID, "the %s is empty: give it at least one character", what);
    if (strlen(name) > TOW_MEMBER_NAME_MAX)
        return tow_fail(TOW_INVALID, "the %s has %zu bytes: use at most %d", what, strlen(name),
                        TOW_MEMBER_NAME_MAX);
    return TOW_OK;
}

tow_status tow_record_encode(const tow_record *record, tow_bytes *bytes)
{
    tow_bytes topology = record->topology, metadata = record->metadata;
    if (metadata.size > TOW_METADATA_MAX)
        return tow_fail(TOW_INVALID,
                        "the metadata has %zu bytes: use at most %zu KiB, and send the rest to the "
                        "peers that need it",
                        metadata.size, TOW_METADATA_MAX >> 10);
    if (metadata.size && !metadata.data)
        return tow_fail(TOW_INVALID, "the metadata has a size, but its data is NULL");
    uint8_t address[TOW_ADDRESS_MAX];
    size_t address_size = tow_address_encode(&record->address, address);
    record_head head = {.magic = {'T', 'O', 'W', 'M'},
                        .version = TOW_RECORD_VERSION,
                        .transports = (uint8_t)record->transports,
                        .id = record->id,
                        .lease = record->lease,
                        .address_size = (uint32_t)address_size,
                        .topology_size = (uint32_t)topology.size,
                        .metadata_size = (uint32_t)metadata.size};
    size_t size = sizeof head + address_size + topology.size + metadata.size;
    char *data = malloc(size);
    if (!data)
        return tow_fail_memory();
    char *end = mempcpy(mempcpy(data, &head, sizeof head), address, address_size);
    end = mempcpy(end, topology.data, topology.size);
    if (metadata.size)
        memcpy(end, metadata.data, metadata.size);
    *bytes = (tow_bytes){data, size};
    return TOW_OK;
}

static tow_status damaged(const char *name)
{
    return tow_fail(TOW_MISMATCH,
                    "the store's entry for \"%s\" is not a member's record. Delete it, and leave "
                    "keys that begin with \"" TOW_DIRECTORY_ROOT "\" to towline",
                    name);
}

tow_status tow_record_decode(const char *name, tow_bytes bytes, tow_record *record)
{
    record_head head;
    char *data = bytes.data;
    if (bytes.size <= sizeof head.magic || memcmp(data, "TOWM", sizeof head.magic) != 0)
        return damaged(name);
    unsigned version = (uint8_t)data[sizeof head.magic];
    if (version > TOW_RECORD_VERSION)
        return tow_fail(TOW_UNSUPPORTED,
                        "the record of the member \"%s\" has format %u, and this towline reads %d. "
                        "Upgrade towline, or use another scope",
                        name, version, TOW_RECORD_VERSION);
    if (bytes.size < sizeof head)
        return damaged(name);
    memcpy(&head, data, sizeof head);
    *record = (tow_record){head.id, head.lease, .transports = head.transports};
    if (bytes.size != sizeof head + head.address_size + head.topology_size + head.metadata_size ||
        !version || !head.id || head.lease < TOW_LEASE_MIN || head.lease > TOW_LEASE_MAX ||
        tow_address_decode(data + sizeof head, head.address_size, &record->address) != TOW_OK)
        return damaged(name);
    char *topology = data + sizeof head + head.address_size;
    record->topology = (tow_bytes){topology, head.topology_size};
    record->metadata = (tow_bytes){topology + head.topology_size, head.metadata_size};
    return TOW_OK;
}

char *tow_key_of(const char *scope, const char *folder, const char *name, tow_key key)
{
    snprintf(key, sizeof(tow_key), TOW_DIRECTORY_ROOT "%zu:%s/%s%s", strlen(scope), scope, folder,
             name);
    return key;
}

char *tow_marker_key(const char *scope, tow_key_kind kind, const char *name, uint64_t incarnation,
                     tow_key key)
{
    char folder[sizeof TOW_UPDATED_KEYS + TOW_STAMP_TEXT + 1];
    snprintf(folder, sizeof folder, "%s%016" PRIx64 "%016" PRIx64 "/",
             kind == TOW_JOINED_MARKER ? TOW_JOINED_KEYS : TOW_UPDATED_KEYS,
             tow_clock(CLOCK_REALTIME), incarnation);
    return tow_key_of(scope, folder, name, key);
}

static bool skip(const char **text, const char *start)
{
    bool found = strncmp(*text, start, strlen(start)) == 0;
    *text += found ? strlen(start) : 0;
    return found;
}

bool tow_key_parse(const char *key, tow_key_parts *parts)
{
    char *end;
    if (!skip(&key, TOW_DIRECTORY_ROOT))
        return false;
    size_t length = strtoul(key, &end, 10);
    if (*end != ':' || length > TOW_MEMBER_NAME_MAX || strnlen(end + 1, length) != length)
        return false;
    *(char *)mempcpy(parts->scope, end + 1, length) = 0;
    key = end + 1 + length;
    parts->kind = skip(&key, "/" TOW_JOINED_KEYS)    ? TOW_JOINED_MARKER
                  : skip(&key, "/" TOW_UPDATED_KEYS) ? TOW_UPDATED_MARKER
                                                     : TOW_RECORD_KEY;
    if (parts->kind != TOW_RECORD_KEY) {
        if (strspn(key, "0123456789abcdef") != TOW_STAMP_TEXT || key[TOW_STAMP_TEXT] != '/')
            return false;
        parts->incarnation = strtoull(key + TOW_STAMP_TEXT / 2, NULL, 16);
        key += TOW_STAMP_TEXT + 1;
    } else if (!skip(&key, "/" TOW_MEMBER_KEYS)) {
        return false;
    }
    parts->name = key;
    return *key && strlen(key) <= TOW_MEMBER_NAME_MAX;
}
