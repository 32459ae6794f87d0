/* One handle for several regions of a peer, laid end to end. */
#include "region/concat.h"

size_t tow_concat_member_at(const tow_remote *concat, uint64_t offset)
{
    size_t low = 0, high = concat->member_count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (concat->members[middle].start <= offset)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Gives the number of regions that the handles stand for. */
static tow_status check(tow_remote *const *remotes, size_t count, size_t *total)
{
    uint64_t size = 0;
    if (!count || !remotes)
        return tow_fail(TOW_INVALID, "there are no regions to concatenate: give at least one");
    for (size_t i = 0; i < count; i++) {
        if (!remotes[i])
            return tow_fail(TOW_INVALID, "region %zu of the concatenation is NULL", i);
        if (remotes[i]->peer != remotes[0]->peer)
            return tow_fail(TOW_INVALID,
                            "regions 0 and %zu were looked up on different peers: concatenate "
                            "those of each peer by themselves",
                            i);
        *total += TOW_MAX(remotes[i]->member_count, 1);
        if (*total > TOW_REGIONS_MAX || remotes[i]->size > PTRDIFF_MAX - size)
            return tow_fail(TOW_LIMIT_EXCEEDED,
                            "a concatenation has at most %d regions and 2^63 bytes: split it",
                            TOW_REGIONS_MAX);
        size += remotes[i]->size;
    }
    return TOW_OK;
}

static void add_member(tow_remote *concat, tow_remote *remote)
{
    concat->members[concat->member_count++] = (tow_concat_member){remote, concat->size};
    concat->size += remote->size;
    concat->writable &= remote->writable;
    concat->on_gpu |= remote->on_gpu;
    remote->references++;
}

tow_status tow_remote_concat(tow_remote *const *remotes, size_t count, tow_remote **remote)
{
    size_t total = 0;
    tow_status status = check(remotes, count, &total);
    if (status != TOW_OK)
        return status;
    tow_peer *peer = remotes[0]->peer;
    size_t name_size = strlen(remotes[0]->name) + 1;
    tow_remote *made = malloc(sizeof *made + name_size);
    tow_concat_member *members = reallocarray(NULL, total, sizeof *members);
    status = made && members ? tow_engine_enter(peer->engine) : tow_fail_memory();
    if (status != TOW_OK)
        goto free_all;
    *made = (tow_remote){
        .peer = tow_peer_ref(peer), .references = 1, .writable = true, .members = members};
    memcpy(made->name, remotes[0]->name, name_size);
    for (size_t i = 0; i < count; i++) {
        if (!remotes[i]->member_count)
            add_member(made, remotes[i]);
        for (size_t k = 0; k < remotes[i]->member_count; k++)
            add_member(made, remotes[i]->members[k].remote);
    }
    tow_engine_unlock(peer->engine);
    *remote = made;
    return TOW_OK;
free_all:
    free(members);
    free(made);
    return status;
}
