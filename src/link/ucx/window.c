/* Regions on RDMA: UCX's get and put, on memory that keys.c has registered.
 *
 * UCX checks neither bounds nor whether a key is still valid, and a bad access breaks the endpoint.
 * So a grant is never simply revoked: the owner waits until the other side has closed its window,
 * or until the link has closed, which destroys the connection that accesses came through.
 * Transports without such a connection get no windows (endpoint.c).
 *
 * Atomics are left to the owner. A card's atomics and the processor's do not exclude each other,
 * and UCX 1.22 breaks an endpoint that handles errors rather than do an atomic on it. */
#include "link/ucx/keys.h"

enum { REQUESTS_MAX = 64, POSTS_PER_STEP = 256, POST_MAX = 4 << 20 };

/* A card hands a very short get to the processor, so UCX has no way to put that in GPU memory. */
enum { GPU_POST_MIN = 512 };

typedef struct piece {
    uint64_t start, size, address;
    ucp_rkey_h key;
} piece;

typedef struct ucx_window {
    tow_window base;
    tow_ucx_memory memory;
    uint64_t last_written; /* An offset. */
    size_t count;
    piece pieces[];
} ucx_window;

/* A get or a put whose local buffer is on a GPU. It keeps that registered, also if the region that
 * it lies in closes. */
typedef struct gpu_request {
    tow_batch *batch;
    tow_ucx_registration *registration;
} gpu_request;

static void end_gpu_request(gpu_request *old)
{
    if (old->registration)
        tow_ucx_registration_unref(old->registration);
    free(old);
}

static bool revoke_grant(tow_link *link, uint32_t number)
{
    (void)link, (void)number;
    return false;
}

static void close_window(tow_window *base)
{
    ucx_window *window = (ucx_window *)base;
    while (window->count)
        tow_ucx_api.ucp_rkey_destroy(window->pieces[--window->count].key);
    free(window);
}

static tow_window *open_window(tow_link *base, uint64_t id, uint64_t size, const char *key,
                               size_t key_size)
{
    (void)id;
    tow_ucx_link *link = (tow_ucx_link *)base;
    tow_ucx_key_head head = {.count = UINT32_MAX};
    if (key_size >= sizeof head)
        memcpy(&head, key, sizeof head);
    bool fits = head.count <= TOW_UCX_PIECES_MAX + TOW_UCX_SLICES_MAX;
    ucx_window *window = fits ? malloc(sizeof *window + head.count * sizeof(piece)) : NULL;
    if (!window)
        return NULL;
    *window = (ucx_window){.base.link = base, .memory = head.memory};
    uint64_t start = 0;
    tow_ucx_key_piece entry;
    for (size_t at = sizeof head; window->count < head.count && key_size - at >= sizeof entry;) {
        piece *next = &window->pieces[window->count];
        memcpy(&entry, key + at, sizeof entry);
        at += sizeof entry;
        *next = (piece){start, entry.size, entry.address, NULL};
        if (entry.packed_size > key_size - at || entry.size > size - start || link->failed ||
            tow_ucx_api.ucp_ep_rkey_unpack(link->endpoint, key + at, &next->key) != UCS_OK)
            break;
        at += entry.packed_size;
        start += entry.size;
        window->count++;
    }
    if (start == size)
        return &window->base;
    close_window(&window->base);
    return NULL;
}

static int compare(const void *offset, const void *element)
{
    const piece *one = element;
    uint64_t wanted = *(const uint64_t *)offset;
    return wanted < one->start ? -1 : wanted - one->start >= one->size;
}

static const piece *piece_at(const ucx_window *window, uint64_t offset)
{
    return bsearch(&offset, window->pieces, window->count, sizeof(piece), compare);
}

static bool has_one_device(const tow_link *link)
{
    for (size_t i = 1; i < link->transport_count; i++)
        if (strcmp(link->transports[i].device, link->transports[0].device) != 0)
            return false;
    return true;
}

/* UCX's flush says that the other card has a put, not that its bytes are in memory. A later frame
 * through the same card cannot overtake them, but one through another can. With several, the owner
 * therefore fetches what is written, and answers when it has the bytes. */
static bool suits(const tow_window *window, const tow_batch *batch)
{
    tow_ucx_memory memory = ((const ucx_window *)window)->memory;
    if (memory == TOW_UCX_HOST && tow_span_on_gpu(&batch->local))
        return false;
    return batch->opcode == TOW_READ ||
           (batch->opcode == TOW_WRITE && memory != TOW_UCX_GPU_READ_ONLY &&
            has_one_device(window->link));
}

static void on_complete(void *request, ucs_status_t status, void *user)
{
    tow_batch *batch = user;
    tow_ucx_link *link = (tow_ucx_link *)batch->window->link;
    tow_ucx_api.ucp_request_free(request);
    batch->requests--;
    link->accesses--;
    link->worker->chunks--;
    if (status != UCS_OK)
        tow_ucx_link_fail(link, status);
    else
        link->link.heard = true;
    batch->resume(batch);
}

static ucp_request_param_t params_for(tow_batch *batch)
{
    return (ucp_request_param_t){.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = on_complete,
                                 .user_data = batch};
}

static void track(tow_ucx_link *link, tow_batch *batch, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        tow_ucx_link_fail(link, UCS_PTR_STATUS(request));
    batch->requests += UCS_PTR_IS_PTR(request);
    link->accesses += UCS_PTR_IS_PTR(request);
    link->worker->chunks += UCS_PTR_IS_PTR(request);
    tow_poller_disarm(link->link.engine, link->link.poller);
}

static void *get_or_put(const tow_ucx_link *link, const tow_batch *batch, struct iovec here,
                        uint64_t address, const piece *one, const ucp_request_param_t *params)
{
    if (batch->opcode == TOW_READ)
        return tow_ucx_api.ucp_get_nbx(link->endpoint, here.iov_base, here.iov_len, address,
                                       one->key, params);
    return tow_ucx_api.ucp_put_nbx(link->endpoint, here.iov_base, here.iov_len, address, one->key,
                                   params);
}

/* These two may shorten `here`, and return UCX's request. */
static void *post_from_host(const tow_ucx_link *link, tow_batch *batch, struct iovec *here,
                            uint64_t address, const piece *one)
{
    ucp_request_param_t params = params_for(batch);
    /* Parts that shared a page would be registered again and again (see pins.c). */
    if (here->iov_len > POST_MAX)
        here->iov_len = POST_MAX - (uintptr_t)here->iov_base % POST_MAX;
    return get_or_put(link, batch, *here, address, one, &params);
}

static void on_gpu_complete(void *request, ucs_status_t status, void *user)
{
    gpu_request *old = user;
    on_complete(request, status, old->batch);
    end_gpu_request(old);
}

static void *post_from_gpu(const tow_ucx_link *link, tow_batch *batch, struct iovec *here,
                           uint64_t address, const piece *one)
{
    const tow_ucx_slice *slice = tow_ucx_gpu_memory_at(link->worker->context, here->iov_base);
    if (!slice || (batch->opcode == TOW_READ && slice->registration &&
                   slice->registration->memory == TOW_UCX_GPU_READ_ONLY))
        return UCS_STATUS_PTR(UCS_ERR_UNSUPPORTED);
    size_t skip = (uintptr_t)here->iov_base - (uintptr_t)slice->place.iov_base;
    here->iov_len = TOW_MIN(here->iov_len, slice->place.iov_len - skip);
    if (here->iov_len >= POST_MAX + GPU_POST_MIN)
        here->iov_len = POST_MAX;
    gpu_request *made = here->iov_len >= GPU_POST_MIN ? malloc(sizeof *made) : NULL;
    if (!made)
        return UCS_STATUS_PTR(UCS_ERR_UNSUPPORTED);
    *made = (gpu_request){batch, slice->registration};
    if (made->registration)
        made->registration->references++;
    /* Without NO_IMM_CMPL, UCX would copy a short put with the processor. */
    ucp_request_param_t params = {.op_attr_mask =
                                      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                      UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH |
                                      UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                  .cb.send = on_gpu_complete,
                                  .user_data = made,
                                  .memory_type = UCS_MEMORY_TYPE_CUDA,
                                  .memh = slice->handle};
    void *request = get_or_put(link, batch, *here, address, one, &params);
    if (!UCS_PTR_IS_PTR(request))
        end_gpu_request(made);
    return request; // NOLINT(clang-analyzer-unix.Malloc): UCX has it as `user_data`.
}

static void post(ucx_window *window, tow_ucx_link *link, tow_batch *batch)
{
    const tow_block *block = &batch->blocks[batch->at];
    const piece *one = piece_at(window, block->remote_offset);
    uint64_t skip = block->remote_offset - one->start;
    struct iovec here;
    tow_span_slice(&batch->local, block->local_offset,
                   &(size_t){TOW_MIN(block->length, one->size - skip)}, &here, 1);
    void *request = (tow_span_on_gpu(&batch->local) ? post_from_gpu : post_from_host)(
        link, batch, &here, one->address + skip, one);
    /* Our buffer cannot be registered. If it is the endpoint that has failed, UCX tells us so. */
    batch->refused = UCS_PTR_IS_ERR(request);
    if (batch->refused) {
        tow_ucx_clear_warning();
        return;
    }
    if (batch->opcode == TOW_WRITE) {
        window->last_written = block->remote_offset + here.iov_len - 1;
        batch->unflushed = true;
        batch->unconfirmed = window->memory != TOW_UCX_HOST;
    }
    tow_batch_advance(batch, here.iov_len);
    track(link, batch, request);
}

/* PCIe keeps a card's writes in order only for one destination, so a later frame could reach the
 * host before the puts reach the GPU. But a read from that GPU cannot pass them. */
static void confirm_puts(const ucx_window *window, tow_ucx_link *link, tow_batch *batch)
{
    const piece *one = piece_at(window, window->last_written);
    ucp_request_param_t params = params_for(batch);
    batch->unconfirmed = false;
    track(link, batch,
          tow_ucx_api.ucp_get_nbx(link->endpoint, &link->read_back, 1,
                                  one->address + (window->last_written - one->start), one->key,
                                  &params));
}

static bool usable(const tow_ucx_link *link)
{
    return !link->failed && !link->link.broken && !link->link.closing;
}

/* A put ends when its buffer is free; only a flush says that it has arrived. A failed endpoint can
 * report a flush as a success, so the link's own state decides. */
static tow_batch_result step(tow_window *base, tow_batch *batch, bool halt)
{
    tow_ucx_link *link = (tow_ucx_link *)base->link;
    for (int posts = 0; !halt && !batch->refused && usable(link) && batch->at < batch->count;
         posts++) {
        if (batch->requests == REQUESTS_MAX)
            return TOW_BATCH_WAIT;
        if (posts == POSTS_PER_STEP)
            return TOW_BATCH_AGAIN;
        post((ucx_window *)base, link, batch);
    }
    if (batch->unflushed && usable(link)) {
        ucp_request_param_t params = params_for(batch);
        batch->unflushed = false;
        track(link, batch, tow_ucx_api.ucp_ep_flush_nbx(link->endpoint, &params));
    }
    if (batch->unconfirmed && !batch->requests && usable(link))
        confirm_puts((ucx_window *)base, link, batch);
    if (batch->requests || !usable(link))
        return TOW_BATCH_WAIT;
    if (batch->at == batch->count)
        return TOW_BATCH_DONE;
    return halt ? TOW_BATCH_HALTED : TOW_BATCH_REFUSED;
}

const tow_window_methods tow_ucx_windows = {.prepare = tow_ucx_prepare_key,
                                            .grant = tow_ucx_grant_key,
                                            .revoke = revoke_grant,
                                            .open = open_window,
                                            .suits = suits,
                                            .step = step,
                                            .close = close_window};
