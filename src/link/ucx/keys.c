/* The owner's side of a window: a region's registration, once for each context, and its key.
 *
 * Pinning takes time, during which the node is locked. So a large region is registered a slice at a
 * time, and peers are served in between.
 *
 * UCX caches registrations. Left alone, it would give a region the key of any wider range that was
 * ever sent, and keep that key working after the region has closed. No flag turns that off for one
 * call, and messages need the cache. So it is told that the range was unmapped, both before and
 * after registering: the registration is then the region's alone, and ends when we release it. */
#include "link/ucx/state.h"

#include <stdalign.h>

enum { SLICE_MIN = 64 << 20, SLICE_ALIGNMENT = 2 << 20 };

typedef struct registration {
    tow_registration base;
    tow_ucx_context *context;
    size_t done;
    char *key; /* NULL once it has failed. */
    size_t key_size, count;
    ucp_mem_h handles[];
} registration;

static ucs_status_t map_uncached(const tow_ucx_context *context, struct iovec place,
                                 ucp_mem_h *handle)
{
    tow_ucx_api.ucm_vm_munmap(place.iov_base, place.iov_len);
    ucs_status_t status = tow_ucx_map(context->handle, place, UCS_MEMORY_TYPE_HOST, handle);
    tow_ucx_api.ucm_vm_munmap(place.iov_base, place.iov_len);
    return status;
}

/* The cache may defer an invalidation until it next registers something, so this makes it. */
static void flush_cache(const tow_ucx_context *context)
{
    static alignas(64) char anything[64];
    ucp_mem_h handle;
    if (map_uncached(context, (struct iovec){anything, sizeof anything}, &handle) == UCS_OK)
        tow_ucx_api.ucp_mem_unmap(context->handle, handle);
}

static void deregister(registration *old)
{
    if (old->count)
        flush_cache(old->context);
    while (old->count)
        tow_ucx_api.ucp_mem_unmap(old->context->handle, old->handles[--old->count]);
    free(old->key);
    old->key = NULL;
}

static void release(tow_registration *base)
{
    registration *old = (registration *)base;
    deregister(old);
    tow_ucx_context_release(old->context);
    free(old);
}

static ucs_status_t extend_key(registration *made, struct iovec place, const void *packed,
                               size_t size)
{
    tow_ucx_key_piece entry = {(uintptr_t)place.iov_base, place.iov_len, size};
    if (sizeof entry + size > TOW_WINDOW_KEY_MAX - made->key_size)
        return UCS_ERR_EXCEEDS_LIMIT;
    char *key = realloc(made->key, made->key_size + sizeof entry + size);
    if (!key)
        return UCS_ERR_NO_MEMORY;
    memcpy(key + made->key_size, &entry, sizeof entry);
    memcpy(key + made->key_size + sizeof entry, packed, size);
    ((tow_ucx_key_head *)key)->count++;
    made->key = key;
    made->key_size += sizeof entry + size;
    return UCS_OK;
}

static ucs_status_t register_piece(registration *made, struct iovec place)
{
    void *packed;
    size_t size;
    ucs_status_t status = map_uncached(made->context, place, &made->handles[made->count]);
    if (status == UCS_OK)
        status = tow_ucx_api.ucp_rkey_pack(made->context->handle, made->handles[made->count++],
                                           &packed, &size);
    if (status != UCS_OK)
        return status;
    status = extend_key(made, place, packed, size);
    tow_ucx_api.ucp_rkey_buffer_release(packed);
    return status;
}

static size_t slice_size(const tow_span *span)
{
    return TOW_MAX(span->size / TOW_UCX_SLICES_MAX + 1, SLICE_MIN);
}

/* A large piece is cut at multiples of 2 MiB, so that no cut splits a word or a huge page. Only its
 * last slice may be shorter than slice_size(). */
static struct iovec next_piece(const tow_span *span, size_t at)
{
    struct iovec place;
    size_t slice = slice_size(span);
    tow_span_slice(span, at, &(size_t){span->size - at}, &place, 1);
    slice += -((uintptr_t)place.iov_base + slice) % SLICE_ALIGNMENT;
    place.iov_len = TOW_MIN(place.iov_len, slice);
    return place;
}

static registration *find(const tow_ucx_link *link, const tow_mr *mr)
{
    TOW_LIST_EACH (entry, &mr->registrations) {
        registration *one = TOW_CONTAINER_OF(entry, registration, base.link);
        if (one->base.release == release && one->context == link->worker->context)
            return one;
    }
    return NULL;
}

static registration *begin(const tow_ucx_link *link, tow_mr *mr)
{
    size_t most = mr->span.count + mr->span.size / slice_size(&mr->span);
    registration *made = malloc(sizeof *made + most * sizeof(ucp_mem_h));
    tow_ucx_key_head *head = made ? malloc(sizeof *head) : NULL;
    if (!head) {
        free(made);
        return NULL;
    }
    *head = (tow_ucx_key_head){0};
    *made = (registration){.base.release = release,
                           .context = link->worker->context,
                           .key = (char *)head,
                           .key_size = sizeof *head};
    made->context->references++;
    tow_list_append(&mr->registrations, &made->base.link);
    return made;
}

static void give_up(tow_engine *engine, registration *made, size_t size, ucs_status_t status)
{
    tow_log(engine, TOW_LOG_WARNING,
            "a region of %zu bytes cannot be registered for RDMA (%s), so this process serves its "
            "accesses. %s",
            size, tow_ucx_explain(status),
            status == UCS_ERR_EXCEEDS_LIMIT
                ? "Expose it in fewer pieces"
                : "Check `ulimit -l`, and that its memory is not mapped read-only");
    deregister(made);
}

bool tow_ucx_prepare_key(tow_link *base, tow_mr *mr)
{
    const tow_span *span = &mr->span;
    registration *made = find((tow_ucx_link *)base, mr);
    if (!made && span->size && span->count <= TOW_UCX_PIECES_MAX)
        made = begin((tow_ucx_link *)base, mr);
    if (!made)
        return true;
    for (size_t from = made->done; made->key && made->done < span->size;) {
        if (made->done - from >= SLICE_MIN)
            return false;
        struct iovec place = next_piece(span, made->done);
        ucs_status_t status = register_piece(made, place);
        made->done += place.iov_len;
        if (status != UCS_OK)
            give_up(base->engine, made, span->size, status);
    }
    return true;
}

size_t tow_ucx_grant_key(tow_link *base, tow_mr *mr, uint32_t *number, char *key)
{
    const registration *found = find((tow_ucx_link *)base, mr);
    *number = 0;
    if (!found || !found->key || found->done < mr->span.size)
        return 0;
    memcpy(key, found->key, found->key_size);
    return found->key_size;
}
