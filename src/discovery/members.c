/* Listing members. */
#include "discovery/members.h"

#include "store/store.h"

tow_status tow_record_read(tow_store *store, const char *scope, const char *name, tow_bytes *bytes,
                           tow_record *record)
{
    tow_key key;
    *bytes = (tow_bytes){0};
    tow_status status =
        tow_store_get(store, tow_key_of(scope, TOW_MEMBER_KEYS, name, key), 0, bytes);
    return status == TOW_OK ? tow_record_decode(name, *bytes, record) : status;
}

static char *append(char **end, tow_bytes bytes)
{
    char *start = *end;
    *end = mempcpy(start, bytes.data, bytes.size);
    *(*end)++ = 0;
    return start;
}

static tow_bytes bytes_of(const char *text)
{
    return (tow_bytes){(char *)text, strlen(text)};
}

/* Leaves `*member` NULL if the member has just left, or if its key holds no record. */
static tow_status read_member(tow_store *store, const tow_key_parts *key, tow_member **member)
{
    tow_bytes bytes, scope = bytes_of(key->scope), name = bytes_of(key->name);
    tow_record record;
    tow_status status = tow_record_read(store, key->scope, key->name, &bytes, &record);
    if (status == TOW_OK) {
        size_t size = scope.size + name.size + record.topology.size + record.metadata.size + 4;
        *member = malloc(sizeof **member + size);
        status = *member ? TOW_OK : tow_fail_memory();
    }
    if (status == TOW_OK) {
        char *end = (char *)(*member + 1);
        (*member)->scope = append(&end, scope);
        (*member)->name = append(&end, name);
        (*member)->metadata = (tow_bytes){append(&end, record.metadata), record.metadata.size};
        (*member)->topology = append(&end, record.topology);
    }
    free(bytes.data);
    return status == TOW_NOT_FOUND || status == TOW_MISMATCH ? TOW_OK : status;
}

static tow_status read_members(tow_store *store, tow_bytes keys, tow_member ***members)
{
    size_t count = 0;
    for (const char *key = NULL; (key = tow_listing_next(keys, key));)
        count++;
    tow_member **all = (tow_member **)calloc(count + 1, sizeof(tow_member *)), **next = all;
    tow_status status = all ? TOW_OK : tow_fail_memory();
    const char *key = tow_listing_next(keys, NULL);
    for (; key && status == TOW_OK; key = tow_listing_next(keys, key)) {
        tow_key_parts parts;
        if (tow_key_parse(key, &parts) && parts.kind == TOW_RECORD_KEY)
            status = read_member(store, &parts, next);
        next += *next != NULL;
    }
    if (status == TOW_OK)
        *members = all;
    else
        tow_members_free(all);
    return status;
}

tow_status tow_store_members(tow_store *store, const char *scope, tow_member ***members)
{
    tow_key prefix = TOW_DIRECTORY_ROOT;
    tow_bytes keys;
    tow_status status = scope ? tow_member_name_check("scope", scope) : TOW_OK;
    if (status == TOW_OK && scope)
        tow_key_of(scope, TOW_MEMBER_KEYS, "", prefix);
    if (status == TOW_OK)
        status = tow_store_keys(store, prefix, &keys);
    if (status != TOW_OK)
        return status;
    status = read_members(store, keys, members);
    free(keys.data);
    return status;
}

void tow_members_free(tow_member **members)
{
    for (tow_member **each = members; each && *each; each++)
        free(*each);
    free((void *)members);
}
