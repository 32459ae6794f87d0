/* Finding a peer's region, and the handle that stands for it. */
#include "region/lookup.h"
#include "core/io.h"
#include "region/access.h"

typedef struct lookup {
    tow_op op;
    tow_list link;
    tow_peer *peer;
    tow_remote *remote;
    uint64_t id;
    char *name;
} lookup;

static void free_remote(tow_remote *remote)
{
    tow_peer_unref(remote->peer);
    free(remote->members);
    free(remote);
}

void tow_remote_unref(tow_remote *remote)
{
    if (--remote->references)
        return;
    for (size_t i = 0; i < remote->member_count; i++)
        if (!--remote->members[i].remote->references)
            free_remote(remote->members[i].remote);
    free_remote(remote);
}

static tow_remote *find_remote(tow_region_peer *region_peer, uint64_t id)
{
    tow_keyed *found = tow_index_find(&region_peer->regions->remotes, region_peer, id);
    return found ? TOW_CONTAINER_OF(found, tow_remote, by_id) : NULL;
}

/* The window closes with the last of its `users`. Those are the accesses that go through it, and
 * the peer's list of `remotes`, until the region or the peer has gone. */
void tow_remote_leave_window(tow_remote *remote)
{
    tow_window *window = remote->window;
    if (--remote->users || !window)
        return;
    remote->window = NULL;
    window->methods->close(window);
    tow_region_peer_say(tow_region_peer_of(remote->peer),
                        (tow_frame){.revoke = {TOW_FRAME_RELEASED, .region = remote->id}});
}

static void forget_remote(tow_region_peer *region_peer, tow_remote *remote)
{
    tow_list_remove(&remote->link);
    tow_index_remove(&region_peer->regions->remotes, &remote->by_id);
    tow_remote_leave_window(remote);
    tow_remote_unref(remote);
}

static tow_remote *add_remote(tow_region_peer *region_peer, const tow_frame *frame,
                              const char *name)
{
    size_t name_size = strlen(name) + 1;
    tow_remote *made = malloc(sizeof *made + name_size);
    if (!made)
        return NULL;
    *made = (tow_remote){.peer = tow_peer_ref(region_peer->peer),
                         .references = 1,
                         .id = frame->found.region,
                         .size = frame->found.size,
                         .writable = frame->found.traits & TOW_REGION_WRITABLE,
                         .on_gpu = frame->found.traits & TOW_REGION_ON_GPU,
                         .device = frame->found.traits >> TOW_REGION_DEVICE_SHIFT,
                         .users = 1};
    memcpy(made->name, name, name_size);
    tow_list_append(&region_peer->initiator.remotes, &made->link);
    tow_index_add(&region_peer->regions->remotes, &made->by_id, region_peer, made->id, 0);
    return made;
}

static void open_window(tow_remote *remote, const char *key, size_t key_size)
{
    tow_link *link = remote->peer->link;
    const tow_window_methods *windows = tow_windows_for(link, remote->on_gpu);
    if (!key_size || !windows || remote->window)
        return;
    remote->window = windows->open(link, remote->id, remote->size, key, key_size);
    if (remote->window)
        remote->window->methods = windows;
    if (remote->window && !remote->on_gpu && tow_link_has(link, TOW_LINK_SAME_HOST))
        remote->threads = tow_io_width(link->engine);
}

/* Returns the op, for the caller to end. */
static tow_op *detach(lookup *one)
{
    tow_list_remove(&one->link);
    tow_region_peer_of(one->peer)->initiator.lookup_count--;
    return &one->op;
}

/* NULL if it was cancelled. */
static lookup *find_lookup(tow_region_peer *region_peer, uint64_t id)
{
    TOW_LIST_EACH (entry, &region_peer->initiator.lookups)
        if (TOW_CONTAINER_OF(entry, lookup, link)->id == id)
            return TOW_CONTAINER_OF(entry, lookup, link);
    return NULL;
}

static void on_found(tow_region_peer *region_peer, const tow_frame *frame, const char *payload,
                     size_t size)
{
    char name[TOW_REGION_NAME_MAX + 1];
    size_t length = tow_name_read(payload, size, name);
    if (!length || frame->found.lookup > region_peer->initiator.last_id ||
        frame->found.size > PTRDIFF_MAX) {
        tow_peer_lose(region_peer->peer, "it described a region wrongly");
        return;
    }
    tow_remote *remote = find_remote(region_peer, frame->found.region);
    if (!remote)
        remote = add_remote(region_peer, frame, name);
    if (remote)
        open_window(remote, payload + length + 1, size - length - 1);
    lookup *one = find_lookup(region_peer, frame->found.lookup);
    if (!remote) {
        tow_region_peer_out_of_memory(region_peer);
    } else if (one) {
        one->remote = remote;
        remote->references++;
        tow_op_finish(detach(one), TOW_OK);
    }
}

static void on_missing(tow_region_peer *region_peer, uint64_t id)
{
    lookup *one = find_lookup(region_peer, id);
    if (one)
        tow_op_fail(
            detach(one), TOW_NOT_FOUND,
            "the peer %s exposes no region named \"%.300s\": check the name, or ask to wait "
            "for it (wait=True)",
            region_peer->peer->peer_info.name, one->name);
}

static void on_revoke(tow_region_peer *region_peer, uint64_t id)
{
    tow_remote *remote = find_remote(region_peer, id);
    if (!remote || !remote->window)
        tow_region_peer_say(region_peer, (tow_frame){.revoke = {TOW_FRAME_RELEASED, .region = id}});
    if (!remote)
        return;
    remote->revoked = true;
    tow_access_progress_all(region_peer);
    forget_remote(region_peer, remote);
}

void tow_lookup_on_frame(tow_region_peer *region_peer, const tow_frame *frame, const void *payload,
                         size_t size)
{
    if (frame->kind == TOW_FRAME_FOUND)
        on_found(region_peer, frame, payload, size);
    else if (frame->kind == TOW_FRAME_MISSING)
        on_missing(region_peer, frame->lookup.id);
    else
        on_revoke(region_peer, frame->revoke.region);
}

void tow_lookup_on_change(tow_region_peer *region_peer)
{
    TOW_LIST_EACH (entry, &region_peer->initiator.lookups)
        tow_peer_fail(region_peer->peer, detach(TOW_CONTAINER_OF(entry, lookup, link)));
    if (region_peer->peer->state == TOW_PEER_GONE)
        TOW_LIST_EACH (entry, &region_peer->initiator.remotes)
            forget_remote(region_peer, TOW_CONTAINER_OF(entry, tow_remote, link));
}

static void stop(tow_op *op)
{
    lookup *one = (lookup *)op;
    tow_region_peer_say(tow_region_peer_of(one->peer),
                        (tow_frame){.lookup = {TOW_FRAME_FORGET, .id = one->id}});
    detach(one);
    if (op->stopping == TOW_CANCELLED)
        tow_op_stopped(op);
    else
        tow_op_fail(op, TOW_TIMEOUT,
                    "the peer %s did not expose \"%.300s\" within %g s: check the name, or allow "
                    "more time",
                    one->peer->peer_info.name, one->name, tow_to_seconds(op->timeout));
}

static void dispose(tow_op *op)
{
    lookup *one = (lookup *)op;
    free(one->name);
    if (one->remote)
        tow_remote_unref(one->remote);
    tow_peer_unref(one->peer);
}

static void awaits(const tow_op *op, char *text, size_t capacity)
{
    tow_format(text, capacity, "%s to expose \"%s\"", op->peer_info->name,
               ((const lookup *)op)->name);
}

static const tow_op_kind kind = {
    .name = "region", .stop = stop, .dispose = dispose, .awaits = awaits};

static tow_op *start(tow_peer *peer, const char *name, const tow_op_settings *settings)
{
    tow_region_peer *region_peer = tow_region_peer_get(peer);
    char *copy = region_peer ? strdup(name) : NULL;
    lookup *one = copy ? (lookup *)tow_op_begin(peer->engine, &kind, settings) : NULL;
    if (!one) {
        free(copy);
        return NULL;
    }
    one->op.peer_info = &peer->peer_info;
    one->peer = tow_peer_ref(peer);
    one->remote = NULL;
    one->id = ++region_peer->initiator.last_id;
    one->name = copy;
    tow_list_append(&region_peer->initiator.lookups, &one->link);
    region_peer->initiator.lookup_count++;
    tow_frame frame = {
        .lookup = {TOW_FRAME_LOOKUP, .id = one->id, .waits = settings->flags & TOW_WAIT}};
    if (tow_peer_state_of(peer) != TOW_PEER_OPEN)
        tow_peer_fail(peer, detach(one));
    else if (region_peer->initiator.lookup_count > TOW_LOOKUPS_MAX)
        tow_op_fail(detach(one), TOW_LIMIT_EXCEEDED,
                    "%d lookups are pending on the peer %s, which is the most: wait for some",
                    TOW_LOOKUPS_MAX, peer->peer_info.name);
    else
        tow_peer_signal(peer, &frame, name, strlen(name) + 1);
    return &one->op;
}

tow_status tow_peer_region(tow_peer *peer, const char *name, const tow_op_options *options,
                           tow_op **op)
{
    tow_op_settings settings;
    tow_status status = tow_name_check(name);
    if (status == TOW_OK)
        status = tow_op_enter(peer->engine, options, &settings);
    return status == TOW_OK ? tow_op_leave(peer->engine, start(peer, name, &settings), op) : status;
}

tow_remote *tow_op_remote(const tow_op *op)
{
    return op->kind == &kind && tow_op_status(op) == TOW_OK ? ((const lookup *)op)->remote : NULL;
}

tow_remote *tow_remote_retain(tow_remote *remote)
{
    tow_engine *engine = remote->peer->engine;
    if (tow_engine_inherited(engine))
        return remote;
    tow_engine_lock(engine);
    remote->references++;
    tow_engine_unlock(engine);
    return remote;
}

void tow_remote_release(tow_remote *remote)
{
    tow_engine *engine = remote ? remote->peer->engine : NULL;
    if (!engine || tow_engine_inherited(engine))
        return;
    tow_engine_lock(engine);
    tow_remote_unref(remote);
    tow_engine_unlock(engine);
}

const char *tow_remote_name(const tow_remote *remote)
{
    return remote->name;
}

uint64_t tow_remote_size(const tow_remote *remote)
{
    return remote->size;
}

bool tow_remote_writable(const tow_remote *remote)
{
    return remote->writable;
}

tow_memory tow_remote_memory(const tow_remote *remote)
{
    return remote->on_gpu ? TOW_MEMORY_CUDA : TOW_MEMORY_HOST;
}
