/* One listing of keys tells most: who is there, and who has joined of late, be it for a moment or
 * in another's place. Records are read only where it differs from the view. That also covers for
 * stores whose listings can miss a key that is being written. */
#include "discovery/view.h"

#include "discovery/directory.h"

#include <search.h>

/* Keys must be listed again well within TOW_JOINED_LIFE, however many records are left to read. */
#define READING_TIME TOW_SECOND

/* Begins with its name, so that a pointer to any name can be looked up in the tree. */
typedef struct known {
    const char *name;
    tow_list link;
    uint64_t incarnation, lease;
    bool present; /* As far as the events have told. */
    bool listed, unread;
    char text[];
} known;

static int compare(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void tow_view_init(tow_view *view, const char *scope, const char *own_name)
{
    *view = (tow_view){.scope = scope, .own_name = own_name};
    tow_list_init(&view->members);
}

void tow_view_free(tow_view *view)
{
    tdestroy(view->tree, free);
    free(view->keys.data);
}

/* Makes it if need be, or returns NULL. */
static known *member_of(tow_view *view, const char *name)
{
    known **found = (known **)tfind((const void *)&name, &view->tree, compare);
    if (found)
        return *found;
    known *made = malloc(sizeof *made + strlen(name) + 1);
    if (!made)
        return NULL;
    *made = (known){.name = made->text, .unread = true};
    stpcpy(made->text, name);
    if (!tsearch(made, &view->tree, compare)) {
        free(made);
        return NULL;
    }
    tow_list_append(&view->members, &made->link);
    return made;
}

static tow_status tell(known *member, bool present, tow_list *events)
{
    if (member->present == present)
        return TOW_OK;
    tow_event *event = malloc(sizeof *event);
    if (!event)
        return tow_fail_memory();
    event->change.joined = member->present = present;
    stpcpy(event->change.name, member->name);
    tow_list_append(events, &event->link);
    return TOW_OK;
}

static tow_status meet(known *member, uint64_t incarnation, tow_list *events)
{
    tow_status status = member->incarnation == incarnation ? TOW_OK : tell(member, false, events);
    if (status != TOW_OK)
        return status;
    member->incarnation = incarnation;
    return tell(member, true, events);
}

/* Both listings are sorted, so `*old` only moves forward. */
static bool is_new(const tow_view *view, const char *key, const char **old)
{
    while (*old && strcmp(*old, key) < 0)
        *old = tow_listing_next(view->keys, *old);
    return !*old || strcmp(*old, key) != 0;
}

static tow_status take_in(tow_view *view, tow_bytes keys, bool *forgotten, tow_list *events)
{
    const char *old = tow_listing_next(view->keys, NULL);
    TOW_LIST_EACH (entry, &view->members)
        TOW_CONTAINER_OF(entry, known, link)->listed = false;
    for (const char *key = NULL; (key = tow_listing_next(keys, key));) {
        tow_key_parts parts;
        if (!tow_key_parse(key, &parts) || (parts.joined && !is_new(view, key, &old)))
            continue;
        known *member = member_of(view, parts.name);
        if (!member)
            return tow_fail_memory();
        if (!parts.joined) {
            member->listed = true;
            *forgotten &= strcmp(parts.name, view->own_name) != 0;
        } else if (parts.incarnation != member->incarnation) {
            member->unread = true;
            tow_status status = meet(member, parts.incarnation, events);
            if (status != TOW_OK)
                return status;
        }
    }
    return TOW_OK;
}

static tow_status read_again(tow_view *view, tow_store *store, known *member, uint64_t doubted_at,
                             tow_list *events)
{
    tow_bytes bytes;
    tow_record record;
    tow_status status = tow_record_read(store, view->scope, member->name, &bytes, &record);
    free(bytes.data);
    member->unread = status != TOW_OK;
    if (status == TOW_OK) {
        member->lease = record.lease;
        return meet(member, tow_record_incarnation(&record), events);
    }
    if (status != TOW_NOT_FOUND && status != TOW_MISMATCH && status != TOW_UNSUPPORTED)
        return status;
    if (doubted_at && tow_now() < doubted_at + member->lease)
        return TOW_OK;
    status = tell(member, false, events);
    if (status == TOW_OK) {
        tdelete(member, &view->tree, compare);
        tow_list_remove(&member->link);
        free(member);
    }
    return status;
}

static tow_status read_records(tow_view *view, tow_store *store, const uint64_t *doubted_at,
                               tow_list *events)
{
    uint64_t until = view->kept_by ? tow_now() + READING_TIME : TOW_NEVER;
    TOW_LIST_EACH (entry, &view->members) {
        known *member = TOW_CONTAINER_OF(entry, known, link);
        if (member->listed && !member->unread)
            continue;
        if (tow_now() > until) {
            /* The next look begins here. */
            tow_list_remove(&view->members);
            tow_list_append(entry, &view->members);
            view->behind = true;
            break;
        }
        if (view->kept_by)
            tow_lease_thread_attend(view->kept_by);
        tow_status status = read_again(view, store, member, *doubted_at, events);
        if (status != TOW_OK)
            return status;
    }
    return TOW_OK;
}

static tow_status look(tow_view *view, tow_store *store, uint64_t *doubted_at, tow_list *events)
{
    tow_key prefix;
    tow_bytes keys;
    bool forgotten = true;
    uint64_t began = tow_now();
    view->behind = false;
    tow_status status = tow_store_keys(store, tow_key_of(view->scope, "", "", prefix), &keys);
    if (status != TOW_OK)
        return status;
    status = take_in(view, keys, &forgotten, events);
    free(view->keys.data);
    view->keys = keys;
    if (forgotten)
        *doubted_at = tow_now();
    if (status != TOW_OK)
        return status;
    /* The signs of a restart may have been lost, or have come and gone. */
    if (*doubted_at >= view->looked_at || tow_now() - view->looked_at > TOW_JOINED_LIFE / 2)
        TOW_LIST_EACH (entry, &view->members)
            TOW_CONTAINER_OF(entry, known, link)->unread = true;
    view->looked_at = began;
    return read_records(view, store, doubted_at, events);
}

tow_status tow_view_look(tow_view *view, tow_store *store, uint64_t *doubted_at, tow_list *events)
{
    tow_status status = look(view, store, doubted_at, events);
    if (status != TOW_OK)
        *doubted_at = tow_now();
    return status;
}
