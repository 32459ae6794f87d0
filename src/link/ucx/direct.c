/* GPUDirect: UCX's get, between buffers on GPUs that the cards reach through nvidia_peermem.
 *
 * That needs no CUDA in UCX, and its CUDA transports stay off: with them, UCX would also pin every
 * region and message for the driver. So it cannot copy a GPU's bytes, and fails a get instead. */
#include "link/ucx/state.h"

/* A key is this, and UCX's packed key. UCX trusts that blindly, hence the checksum. */
typedef struct key_head {
    uint64_t address, size, checksum;
} key_head;

typedef struct gpu_place {
    tow_list link;
    void *data;
    ucp_mem_h handle;
    size_t key_size;
    char key[];
} gpu_place;

typedef struct fetching {
    tow_ucx_link *link;
    tow_transfer *transfer;
    ucp_rkey_h key;
} fetching;

static gpu_place *find(const tow_ucx_context *context, const void *data)
{
    TOW_LIST_EACH (entry, &context->gpu_places)
        if (TOW_CONTAINER_OF(entry, gpu_place, link)->data == data)
            return TOW_CONTAINER_OF(entry, gpu_place, link);
    return NULL;
}

/* UCX reports success if no card could be asked at all. Its key begins with the set of those that
 * have the memory. */
static ucs_status_t keep(tow_ucx_context *context, struct iovec where, ucp_mem_h handle)
{
    void *packed;
    size_t size;
    ucs_status_t result = tow_ucx_api.ucp_rkey_pack(context->handle, handle, &packed, &size);
    if (result != UCS_OK)
        return result;
    key_head head = {(uintptr_t)where.iov_base, where.iov_len, tow_hash(packed, size)};
    uint64_t cards;
    memcpy(&cards, packed, sizeof cards);
    gpu_place *place = cards ? malloc(sizeof *place + sizeof head + size) : NULL;
    if (place) {
        *place =
            (gpu_place){.data = where.iov_base, .handle = handle, .key_size = sizeof head + size};
        memcpy(mempcpy(place->key, &head, sizeof head), packed, size);
        tow_list_append(&context->gpu_places, &place->link);
    }
    tow_ucx_api.ucp_rkey_buffer_release(packed);
    return place ? UCS_OK : cards ? UCS_ERR_NO_MEMORY : UCS_ERR_UNSUPPORTED;
}

static ucs_status_t enrol(tow_ucx_context *context, struct iovec where)
{
    ucp_mem_h handle;
    tow_ucx_forget_complaint();
    ucs_status_t result = tow_ucx_map(context->handle, where, UCS_MEMORY_TYPE_CUDA, &handle);
    if (result != UCS_OK)
        return result;
    result = keep(context, where, handle);
    if (result != UCS_OK)
        tow_ucx_api.ucp_mem_unmap(context->handle, handle);
    return result;
}

static bool reach(tow_link *link, struct iovec where, struct iovec *key)
{
    tow_ucx_context *context = ((tow_ucx_link *)link)->worker->context;
    ucs_status_t result = find(context, where.iov_base) ? UCS_OK : enrol(context, where);
    gpu_place *place = find(context, where.iov_base);
    if (place)
        *key = (struct iovec){place->key, place->key_size};
    else
        tow_set_error("the card cannot reach GPU memory (%s). Run `modprobe nvidia-peermem`, or "
                      "leave cuda out of the transports",
                      tow_ucx_explain(result));
    return place;
}

void tow_ucx_forget_gpu_places(tow_ucx_context *context)
{
    for (tow_list *entry; (entry = tow_list_pop(&context->gpu_places));) {
        tow_ucx_api.ucp_mem_unmap(context->handle,
                                  TOW_CONTAINER_OF(entry, gpu_place, link)->handle);
        free(TOW_CONTAINER_OF(entry, gpu_place, link));
    }
}

static void end(fetching *one, ucs_status_t status)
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

static void post(fetching *one, uint64_t address)
{
    tow_ucx_link *link = one->link;
    tow_span *into = &one->transfer->span;
    const gpu_place *place = find(link->worker->context, into->data);
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL |
                        (place ? UCP_OP_ATTR_FIELD_MEMH : 0),
        .cb.send = on_fetched,
        .user_data = one,
        .memory_type = place ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST,
        .memh = place ? place->handle : NULL};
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
    fetching *one = malloc(sizeof *one);
    ucs_status_t result = UCS_ERR_NO_MEMORY;
    if (one) {
        *one = (fetching){.link = link, .transfer = transfer};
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
