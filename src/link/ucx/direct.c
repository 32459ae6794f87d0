/* GPUDirect: UCX's get, between buffers on GPUs that the cards reach through nvidia_peermem.
 *
 * That needs no CUDA in UCX, and its CUDA transports stay off: with them, UCX would also pin every
 * region and message for the driver. So UCX cannot fall back to copying a GPU's bytes, and fails
 * the get instead. */
#include "link/ucx/keys.h"

/* A key is this header, and then UCX's packed key. UCX does not check that, so it has a checksum.
 */
typedef struct key_head {
    uint64_t address, size, checksum;
} key_head;

typedef struct gpu_buffer {
    tow_list link;
    tow_ucx_slice slice;
    size_t key_size;
    char key[];
} gpu_buffer;

typedef struct get_request {
    tow_ucx_link *link;
    tow_transfer *transfer;
    ucp_rkey_h key;
} get_request;

static gpu_buffer *find(const tow_ucx_context *context, const void *data)
{
    TOW_LIST_EACH (entry, &context->gpu_buffers)
        if (TOW_CONTAINER_OF(entry, gpu_buffer, link)->slice.place.iov_base == data)
            return TOW_CONTAINER_OF(entry, gpu_buffer, link);
    return NULL;
}

static ucs_status_t store_key(tow_ucx_context *context, struct iovec where, ucp_mem_h handle)
{
    void *packed;
    size_t size;
    ucs_status_t result = tow_ucx_api.ucp_rkey_pack(context->handle, handle, &packed, &size);
    if (result != UCS_OK)
        return result;
    key_head head = {(uintptr_t)where.iov_base, where.iov_len, tow_hash(packed, size)};
    bool reached = tow_ucx_has_card(packed);
    gpu_buffer *buffer = reached ? malloc(sizeof *buffer + sizeof head + size) : NULL;
    if (buffer) {
        *buffer = (gpu_buffer){.slice = {where, handle, NULL}, .key_size = sizeof head + size};
        memcpy(mempcpy(buffer->key, &head, sizeof head), packed, size);
        tow_list_append(&context->gpu_buffers, &buffer->link);
        tow_ucx_gpu_memory_add(context, &buffer->slice);
    }
    tow_ucx_api.ucp_rkey_buffer_release(packed);
    return buffer ? UCS_OK : reached ? UCS_ERR_NO_MEMORY : UCS_ERR_UNSUPPORTED;
}

static ucs_status_t register_buffer(tow_ucx_context *context, struct iovec where)
{
    ucp_mem_h handle;
    tow_ucx_clear_warning();
    ucs_status_t result = tow_ucx_map(context->handle, where, UCS_MEMORY_TYPE_CUDA, &handle);
    if (result != UCS_OK)
        return result;
    result = store_key(context, where, handle);
    if (result != UCS_OK)
        tow_ucx_api.ucp_mem_unmap(context->handle, handle);
    return result;
}

static bool reach(tow_link *link, struct iovec where, struct iovec *key)
{
    tow_ucx_context *context = ((tow_ucx_link *)link)->worker->context;
    ucs_status_t result = find(context, where.iov_base) ? UCS_OK : register_buffer(context, where);
    gpu_buffer *buffer = find(context, where.iov_base);
    if (buffer)
        *key = (struct iovec){buffer->key, buffer->key_size};
    else
        tow_set_error("the card cannot reach GPU memory (%s). Run `modprobe nvidia-peermem`, or "
                      "leave cuda out of the transports",
                      tow_ucx_explain(result));
    return buffer;
}

void tow_ucx_forget_gpu_buffers(tow_ucx_context *context)
{
    for (tow_list *entry; (entry = tow_list_pop(&context->gpu_buffers));) {
        gpu_buffer *old = TOW_CONTAINER_OF(entry, gpu_buffer, link);
        tow_ucx_gpu_memory_remove(context, &old->slice);
        tow_ucx_api.ucp_mem_unmap(context->handle, old->slice.handle);
        free(old);
    }
}

static void end(get_request *one, ucs_status_t status)
{
    tow_ucx_link *link = one->link;
    tow_transfer *transfer = one->transfer;
    tow_ucx_api.ucp_rkey_destroy(one->key);
    free(one);
    link->accesses--;
    link->worker->chunks--;
    if (status != UCS_OK) {
        tow_ucx_link_fail(link, status);
        stpcpy(link->ending_why, "its process ended, or GPUDirect failed: check PCIe's ACS and the "
                                 "IOMMU, or leave cuda out of the transports");
    } else if (!link->link.broken && !link->link.closing) {
        link->heard++;
        link->link.events->released(link->link.user, transfer);
    }
}

static void on_fetched(void *request, ucs_status_t status, void *one)
{
    tow_ucx_api.ucp_request_free(request);
    end(one, status);
}

static void post(get_request *one, uint64_t address)
{
    tow_ucx_link *link = one->link;
    tow_span *into = &one->transfer->span;
    const gpu_buffer *buffer = find(link->worker->context, into->data);
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL |
                        (buffer ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .cb.send = on_fetched,
        .user_data = one,
        .memory_type = buffer ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
        .memh = buffer ? buffer->slice.handle : NULL};
    link->accesses++;
    link->worker->chunks++;
    void *request =
        tow_ucx_api.ucp_get_nbx(link->endpoint, into->data, into->size, address, one->key, &params);
    if (UCS_PTR_IS_ERR(request))
        end(one, UCS_PTR_STATUS(request));
    tow_poller_disarm(link->link.engine, link->link.poller);
}

static void fetch(tow_link *base, tow_transfer *transfer, const void *key, size_t size)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    key_head head = {0};
    if (link->failed)
        return;
    if (size > sizeof head)
        memcpy(&head, key, sizeof head);
    if (head.size < transfer->size ||
        head.checksum != tow_hash((const char *)key + sizeof head, size - sizeof head)) {
        tow_link_break(base, "it described its buffer wrongly");
        return;
    }
    get_request *one = malloc(sizeof *one);
    ucs_status_t result = UCS_ERR_NO_MEMORY;
    if (one) {
        *one = (get_request){.link = link, .transfer = transfer};
        result = tow_ucx_api.ucp_ep_rkey_unpack(link->endpoint, (const char *)key + sizeof head,
                                                &one->key);
    }
    if (result == UCS_OK) {
        post(one, head.address);
        return;
    }
    free(one);
    tow_ucx_link_fail(link, result);
}

const tow_direct_methods tow_ucx_direct = {reach, fetch};
