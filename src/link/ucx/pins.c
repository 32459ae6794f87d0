/* Registration of the buffers that bulk data moves between.
 *
 * UCX would register each chunk by itself, and abort or fail the link if it could not: memory may
 * be mapped read-only, or lie past `ulimit -l`. So we try first, which leaves the registration in
 * UCX's cache, and copy the bytes if that fails.
 *
 * That cache replaces registrations that touch with one that covers both, so a long run of chunks
 * would pin its bytes over and over. So a transfer is registered an extent at a time. The last GAP
 * bytes of each extent go in a frame, which keeps the registrations apart on both sides. */
#include "link/ucx/state.h"

enum { EXTENT = 64 << 20, GAP = 16 << 10 };

ucs_status_t tow_ucx_map(ucp_context_h context, struct iovec place, ucs_memory_type_t type,
                         ucp_mem_h *handle)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                   .address = place.iov_base,
                                   .length = place.iov_len,
                                   .memory_type = type};
    return tow_ucx_api.ucp_mem_map(context, &params, handle);
}

size_t tow_ucx_until_gap(uint64_t offset)
{
    return EXTENT - GAP - TOW_MIN(offset % EXTENT, EXTENT - GAP);
}

bool tow_ucx_pin(const tow_ucx_link *link, tow_ucx_pinned *last, const tow_transfer *transfer,
                 uint64_t offset, size_t size)
{
    if (last->id == transfer->id && offset + size <= last->end)
        return true;
    struct iovec place;
    ucp_mem_h handle;
    size = TOW_MAX(size, TOW_MIN(tow_ucx_until_gap(offset), transfer->size - offset));
    tow_span_slice(&transfer->span, offset, &size, &place, 1);
    ucs_status_t status =
        tow_ucx_map(link->worker->context->handle, place, UCS_MEMORY_TYPE_HOST, &handle);
    if (status != UCS_OK) {
        tow_log(link->link.engine, TOW_LOG_DEBUG,
                "%zu bytes cannot be registered for RDMA (%s), so they are copied", size,
                tow_ucx_explain(status));
        return false;
    }
    tow_ucx_api.ucp_mem_unmap(link->worker->context->handle, handle);
    *last = (tow_ucx_pinned){transfer->id, offset + size};
    return true;
}
