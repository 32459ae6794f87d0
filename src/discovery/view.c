/* A poll lists the keys of the scope once. The "member/" keys say who is there. The "joined/"
 * markers say who has joined recently, even for a moment or as a restart, and the "updated/"
 * markers whose metadata may have changed. A record is read only where the listing differs from the
 * view. That read also protects against a listing that has missed a key which was being written. */
#include "discovery/view.h"

#include "discovery/members.h"
#include "peer/hmac.h"
#include "store/store.h"

#include <search.h>

/* Keys must be listed again well within TOW_JOINED_LIFE, however many records are left to read. */
#define READING_TIME TOW_SECOND

/* `name` comes first, so that compare() takes both a member and a pointer to a name. */
typedef struct view_member {
    const char *name;
    tow_list link;
    uint64_t incarnation, lease;
    bool present; /* The last event said that it joined. */
    bool listed, unread;
    bool has_digest;   /* A record of this incarnation has been read. */
    bool marked;       /* A new "updated/" marker has been seen since the last read. */
    tow_digest digest; /* Of its metadata. */
    char text[];
} view_member;

static int compare(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void tow_view_init(tow_view *view, const char *scope, const char *own_name, bool updates)
{
    *view = (tow_view){.scope = scope, .own_name = own_name, .updates = updates};
    tow_list_init(&view->members);
}

void tow_view_free(tow_view *view)
{
    tdestroy(view->tree, free);
    free(view->keys.data);
}

/* Returns NULL if memory ran out. */
static view_member *find_or_add(tow_view *view, const char *name)
{
    view_member **found = (view_member **)tfind((const void *)&name, &view->tree, compare);
    if (found)
        return *found;
    view_member *made = malloc(sizeof *made + strlen(name) + 1);
    if (!made)
        return NULL;
    *made = (view_member){.name = made->text, .unread = true};
    stpcpy(made->text, name);
    if (!tsearch(made, &view->tree, compare)) {
        free(made);
        return NULL;
    }
    tow_list_append(&view->members, &made->link);
    return made;
}

static tow_status add_event(const view_member *member, tow_change change, tow_list *events)
{
    tow_event *event = malloc(sizeof *event);
    if (!event)
        return tow_fail_memory();
    event->change = change;
    stpcpy(event->change.name, member->name);
    tow_list_append(events, &event->link);
    return TOW_OK;
}

static tow_status set_present(view_member *member, bool present, tow_list *events)
{
    if (member->present == present)
        return TOW_OK;
    tow_status status = add_event(member, (tow_change){.joined = present}, events);
    if (status == TOW_OK)
        member->present = present;
    return status;
}

/* At the first read there is nothing to compare with, so a marker alone counts as an update. */
static tow_status set_metadata(view_member *member, tow_bytes metadata, tow_list *events)
{
    tow_digest digest = tow_sha256(metadata.data, metadata.size);
    bool changed =
        member->has_digest ? memcmp(&digest, &member->digest, sizeof digest) != 0 : member->marked;
    tow_status status = changed ? add_event(member, (tow_change){.updated = true}, events) : TOW_OK;
    if (status == TOW_OK) {
        member->digest = digest;
        member->has_digest = true;
        member->marked = false;
    }
    return status;
}

static tow_status set_incarnation(view_member *member, uint64_t incarnation, tow_list *events)
{
    tow_status status =
        member->incarnation == incarnation ? TOW_OK : set_present(member, false, events);
    if (status != TOW_OK)
        return status;
    if (member->incarnation != incarnation)
        member->has_digest = member->marked = false;
    member->incarnation = incarnation;
    return set_present(member, true, events);
}

/* Whether the previous listing lacks `key`. Both listings are sorted, so `*old` only moves forward.
 */
static bool is_new(const tow_view *view, const char *key, const char **old)
{
    while (*old && strcmp(*old, key) < 0)
        *old = tow_listing_next(view->keys, *old);
    return !*old || strcmp(*old, key) != 0;
}

static tow_status apply_listing(tow_view *view, tow_bytes keys, bool *own_key_missing,
                                tow_list *events)
{
    const char *old = tow_listing_next(view->keys, NULL);
    TOW_LIST_EACH (entry, &view->members)
        TOW_CONTAINER_OF(entry, view_member, link)->listed = false;
    for (const char *key = NULL; (key = tow_listing_next(keys, key));) {
        tow_key_parts parts;
        if (!tow_key_parse(key, &parts) ||
            (parts.kind != TOW_RECORD_KEY && !is_new(view, key, &old)) ||
            (parts.kind == TOW_UPDATED_MARKER && !view->updates))
            continue;
        view_member *member = find_or_add(view, parts.name);
        if (!member)
            return tow_fail_memory();
        if (parts.kind == TOW_RECORD_KEY) {
            member->listed = true;
            *own_key_missing &= strcmp(parts.name, view->own_name) != 0;
        } else if (parts.kind == TOW_UPDATED_MARKER) {
            member->unread = true;
            member->marked |= parts.incarnation == member->incarnation;
        } else if (parts.incarnation != member->incarnation) {
            member->unread = true;
            tow_status status = set_incarnation(member, parts.incarnation, events);
            if (status != TOW_OK)
                return status;
        }
    }
    return TOW_OK;
}

static tow_status read_record(tow_view *view, tow_store *store, view_member *member,
                              uint64_t outage_at, tow_list *events)
{
    tow_bytes bytes;
    tow_record record;
    tow_status status = tow_record_read(store, view->scope, member->name, &bytes, &record);
    if (status == TOW_OK) {
        member->lease = record.lease;
        status = set_incarnation(member, tow_record_incarnation(&record), events);
    }
    if (status == TOW_OK && view->updates)
        status = set_metadata(member, record.metadata, events);
    free(bytes.data);
    member->unread = status != TOW_OK;
    if (status != TOW_NOT_FOUND && status != TOW_MISMATCH && status != TOW_UNSUPPORTED)
        return status;
    if (outage_at && tow_now() < outage_at + member->lease)
        return TOW_OK;
    status = set_present(member, false, events);
    if (status == TOW_OK) {
        tdelete(member, &view->tree, compare);
        tow_list_remove(&member->link);
        free(member);
    }
    return status;
}

static tow_status read_records(tow_view *view, tow_view_source *source, tow_list *events)
{
    uint64_t until = source->between_reads ? tow_now() + READING_TIME : TOW_NEVER;
    TOW_LIST_EACH (entry, &view->members) {
        view_member *member = TOW_CONTAINER_OF(entry, view_member, link);
        if (member->listed && !member->unread)
            continue;
        if (tow_now() > until) {
            /* Rotate the list, so that the next poll begins with this member. */
            tow_list_remove(&view->members);
            tow_list_append(entry, &view->members);
            view->behind = true;
            break;
        }
        if (source->between_reads)
            source->between_reads(source);
        tow_status status = read_record(view, source->store, member, source->outage_at, events);
        if (status != TOW_OK)
            return status;
    }
    return TOW_OK;
}

static tow_status poll_store(tow_view *view, tow_view_source *source, tow_list *events)
{
    tow_key prefix;
    tow_bytes keys;
    bool own_key_missing = true;
    uint64_t began = tow_now();
    view->behind = false;
    tow_status status =
        tow_store_keys(source->store, tow_key_of(view->scope, "", "", prefix), &keys);
    if (status != TOW_OK)
        return status;
    status = apply_listing(view, keys, &own_key_missing, events);
    free(view->keys.data);
    view->keys = keys;
    if (own_key_missing)
        source->outage_at = tow_now();
    if (status != TOW_OK)
        return status;
    /* After an outage or a long pause, markers may have been lost or have expired unseen, so every
     * record is read again. */
    if (source->outage_at >= view->polled_at || tow_now() - view->polled_at > TOW_MARKER_TTL / 2)
        TOW_LIST_EACH (entry, &view->members)
            TOW_CONTAINER_OF(entry, view_member, link)->unread = true;
    view->polled_at = began;
    return read_records(view, source, events);
}

tow_status tow_view_poll(tow_view *view, tow_view_source *source, tow_list *events)
{
    tow_status status = poll_store(view, source, events);
    if (status != TOW_OK)
        source->outage_at = tow_now();
    return status;
}
