/* The owner's side of a window: a region's registration, once for each context, and its key.
 *
 * Pinning takes time, during which the node is locked, or for GPU memory UCX's context. So a large
 * region is registered a slice at a time, and peers are served in between.
 *
 * UCX caches registrations. Left alone, it would give a region the key of any wider range that was
 * ever sent, and keep that key working after the region has closed. No flag turns that off for one
 * call, and messages need the cache. So it is told that the range was unmapped, both before and
 * after registering: the registration is then the region's alone, and ends when we release it. */
#include "link/ucx/keys.h"

#include <stdalign.h>

enum { SLICE_MIN = 64 << 20, SLICE_ALIGNMENT = 2 << 20 };

static ucs_status_t map_uncached(const tow_ucx_context *context, struct iovec place,
                                 ucs_memory_type_t type, ucp_mem_h *handle)
{
    tow_ucx_api.ucm_vm_munmap(place.iov_base, place.iov_len);
    ucs_status_t status = tow_ucx_map(context->handle, place, type, handle);
    tow_ucx_api.ucm_vm_munmap(place.iov_base, place.iov_len);
    return status;
}

/* The cache may defer an invalidation until it next registers something, so this makes it. */
static void flush_cache(const tow_ucx_context *context)
{
    static alignas(64) char anything[64];
    ucp_mem_h handle;
    struct iovec place = {anything, sizeof anything};
    if (map_uncached(context, place, UCS_MEMORY_TYPE_HOST, &handle) == UCS_OK)
        tow_ucx_api.ucp_mem_unmap(context->handle, handle);
}

static void deregister(tow_ucx_registration *old)
{
    if (old->count)
        flush_cache(old->context);
    while (old->count)
        tow_ucx_api.ucp_mem_unmap(old->context->handle, old->slices[--old->count].handle);
    free(old->key);
    old->key = NULL;
}

void tow_ucx_registration_unref(tow_ucx_registration *old)
{
    if (--old->references)
        return;
    deregister(old);
    tow_ucx_context_release(old->context);
    free(old);
}

static void release(tow_registration *base)
{
    tow_ucx_registration *old = (tow_ucx_registration *)base;
    for (size_t i = 0; old->memory != TOW_UCX_HOST && i < old->count; i++)
        tow_ucx_gpu_memory_remove(old->context, &old->slices[i]);
    tow_ucx_registration_unref(old);
}

static ucs_status_t extend_key(tow_ucx_registration *made, struct iovec place, const void *packed,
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

static ucs_status_t register_piece(tow_ucx_registration *made, struct iovec place)
{
    void *packed;
    size_t size;
    ucp_mem_h handle;
    bool on_gpu = made->memory != TOW_UCX_HOST;
    ucs_status_t status = map_uncached(
        made->context, place, on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST, &handle);
    if (status != UCS_OK)
        return status;
    made->slices[made->count++] = (tow_ucx_slice){place, handle, made};
    status = tow_ucx_api.ucp_rkey_pack(made->context->handle, handle, &packed, &size);
    if (status != UCS_OK)
        return status;
    status = on_gpu && !tow_ucx_has_card(packed) ? UCS_ERR_UNSUPPORTED
                                                 : extend_key(made, place, packed, size);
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

static tow_ucx_registration *find(const tow_ucx_link *link, const tow_mr *mr)
{
    TOW_LIST_EACH (entry, &mr->registrations) {
        tow_ucx_registration *one = TOW_CONTAINER_OF(entry, tow_ucx_registration, base.link);
        if (one->base.release == release && one->context == link->worker->context)
            return one;
    }
    return NULL;
}

tow_ucx_registration *tow_ucx_registration_begin(tow_ucx_context *context, const tow_span *span,
                                                 tow_ucx_memory memory)
{
    if (!span->size || span->count > TOW_UCX_PIECES_MAX)
        return NULL;
    size_t most = span->count + span->size / slice_size(span);
    tow_ucx_registration *made = malloc(sizeof *made + most * sizeof *made->slices);
    tow_ucx_key_head *head = made ? malloc(sizeof *head) : NULL;
    if (!head) {
        free(made);
        return NULL;
    }
    *head = (tow_ucx_key_head){.memory = memory};
    *made = (tow_ucx_registration){.base.release = release,
                                   .context = context,
                                   .memory = memory,
                                   .references = 1,
                                   .key = (char *)head,
                                   .key_size = sizeof *head};
    context->references++;
    return made;
}

ucs_status_t tow_ucx_registration_extend(tow_ucx_registration *made, const tow_span *span)
{
    struct iovec place = next_piece(span, made->done);
    ucs_status_t status = register_piece(made, place);
    made->done += place.iov_len;
    if (status != UCS_OK)
        deregister(made);
    return status;
}

static void warn(tow_engine *engine, size_t size, ucs_status_t status)
{
    tow_log(engine, TOW_LOG_WARNING,
            "a region of %zu bytes cannot be registered for RDMA (%s), so this process serves its "
            "accesses. %s",
            size, tow_ucx_explain(status),
            status == UCS_ERR_EXCEEDS_LIMIT
                ? "Expose it in fewer pieces"
                : "Check `ulimit -l`, and that its memory is not mapped read-only");
}

bool tow_ucx_prepare_key(tow_link *base, tow_mr *mr)
{
    const tow_ucx_link *link = (tow_ucx_link *)base;
    const tow_span *span = &mr->span;
    tow_ucx_registration *made = find(link, mr);
    if (!made) {
        made = tow_ucx_registration_begin(link->worker->context, span, TOW_UCX_HOST);
        if (!made)
            return true;
        tow_list_append(&mr->registrations, &made->base.link);
    }
    for (size_t from = made->done; made->key && made->done < span->size;) {
        if (made->done - from >= SLICE_MIN)
            return false;
        ucs_status_t status = tow_ucx_registration_extend(made, span);
        if (status != UCS_OK)
            warn(base->engine, span->size, status);
    }
    return true;
}

size_t tow_ucx_grant_key(tow_link *base, tow_mr *mr, uint32_t *number, char *key)
{
    const tow_ucx_registration *found = find((tow_ucx_link *)base, mr);
    *number = 0;
    if (!found || !found->key || found->done < mr->span.size)
        return 0;
    memcpy(key, found->key, found->key_size);
    return found->key_size;
}
