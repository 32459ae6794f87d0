/* Regions on RDMA: UCX's get, put and atomics, on memory that is registered once for each context.
 *
 * UCX checks neither bounds nor whether a key still stands, and a bad access breaks the endpoint.
 * So a grant is never simply revoked: the owner waits until the other side has closed its window,
 * or until the link has closed, which destroys the connection that accesses came through.
 * Transports without such a connection get no windows (endpoint.c). */
#include "link/ucx/state.h"

enum { REQUESTS_MAX = 64, POSTS_PER_STEP = 256, POST_MAX = 4 << 20, PIECES_MAX = 768 };

/* A key is this, and then for each piece of the region a key_piece and UCX's packed key. */
typedef struct key_head {
    uint32_t count, atomics;
} key_head;

typedef struct key_piece {
    uint64_t address, size, packed_size;
} key_piece;

typedef struct registration {
    tow_registration base;
    tow_ucx_context *context;
    char *key;
    size_t key_size, count;
    ucp_mem_h handles[];
} registration;

typedef struct piece {
    uint64_t start, size, address;
    ucp_rkey_h key;
} piece;

typedef struct ucx_window {
    tow_window base;
    bool atomics;
    size_t count;
    piece pieces[];
} ucx_window;

static void release(tow_registration *base)
{
    registration *old = (registration *)base;
    while (old->count)
        tow_ucx_api.ucp_mem_unmap(old->context->handle, old->handles[--old->count]);
    tow_ucx_context_release(old->context);
    free(old->key);
    free(old);
}

static ucs_status_t register_piece(registration *made, struct iovec place, bool writable, char *key)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = place.iov_base,
        .length = place.iov_len,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ |
                (writable ? UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE : 0),
        .memory_type = UCS_MEMORY_TYPE_HOST};
    ucp_context_h context = made->context->handle;
    void *packed;
    size_t size;
    ucs_status_t status = tow_ucx_api.ucp_mem_map(context, &params, &made->handles[made->count]);
    if (status == UCS_OK)
        status = tow_ucx_api.ucp_rkey_pack(context, made->handles[made->count++], &packed, &size);
    if (status != UCS_OK)
        return status;
    key_piece entry = {(uintptr_t)place.iov_base, place.iov_len, size};
    bool fits = sizeof entry + size <= TOW_KEY_MAX - made->key_size;
    if (fits) {
        memcpy(key + made->key_size, &entry, sizeof entry);
        memcpy(key + made->key_size + sizeof entry, packed, size);
        made->key_size += sizeof entry + size;
    }
    tow_ucx_api.ucp_rkey_buffer_release(packed);
    return fits ? UCS_OK : UCS_ERR_EXCEEDS_LIMIT;
}

/* `key` is room to work in. */
static registration *register_all(tow_ucx_link *link, const tow_exposure *exposure, char *key)
{
    const tow_span *span = &exposure->span;
    tow_ucx_context *context = link->worker->context;
    registration *made = malloc(sizeof *made + span->count * sizeof(ucp_mem_h));
    if (!made)
        return NULL;
    key_head head = {(uint32_t)span->count, context->atomics};
    *made = (registration){.base.release = release, .context = context, .key_size = sizeof head};
    context->references++;
    memcpy(key, &head, sizeof head);
    ucs_status_t status = UCS_OK;
    struct iovec place;
    for (size_t at = 0; at < span->size && status == UCS_OK; at += place.iov_len) {
        tow_span_slice(span, at, &(size_t){span->size - at}, &place, 1);
        status = register_piece(made, place, exposure->writable, key);
    }
    made->key = status == UCS_OK ? malloc(made->key_size) : NULL;
    if (made->key) {
        memcpy(made->key, key, made->key_size);
        return made;
    }
    tow_log(link->link.engine, TOW_LOG_WARNING,
            "a region of %zu bytes cannot be registered for RDMA (%s), so this process serves its "
            "accesses. Check `ulimit -l`",
            span->size, tow_ucx_explain(status == UCS_OK ? UCS_ERR_NO_MEMORY : status));
    release(&made->base);
    return NULL;
}

static size_t grant(tow_link *base, tow_exposure *exposure, uint32_t *number, char *key)
{
    tow_ucx_link *link = (tow_ucx_link *)base;
    registration *found = NULL;
    *number = 0;
    TOW_LIST_EACH (entry, &exposure->registrations)
        if (TOW_OWNER(entry, registration, base.link)->context == link->worker->context)
            found = TOW_OWNER(entry, registration, base.link);
    if (!found && exposure->span.size && exposure->span.count <= PIECES_MAX) {
        found = register_all(link, exposure, key);
        if (found)
            tow_list_append(&exposure->registrations, &found->base.link);
    }
    if (!found)
        return 0;
    memcpy(key, found->key, found->key_size);
    return found->key_size;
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
    key_head head = {.count = UINT32_MAX};
    if (key_size >= sizeof head)
        memcpy(&head, key, sizeof head);
    ucx_window *window =
        head.count > PIECES_MAX ? NULL : malloc(sizeof *window + head.count * sizeof(piece));
    if (!window)
        return NULL;
    *window = (ucx_window){{base}, .atomics = head.atomics && link->worker->context->atomics};
    uint64_t start = 0;
    key_piece entry;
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

/* The owner refuses an atomic that is out of line. */
static bool suits(const tow_window *base, const tow_batch *batch)
{
    const ucx_window *window = (const ucx_window *)base;
    if (batch->verb <= TOW_WRITE)
        return true;
    uint64_t offset = batch->blocks->remote_offset;
    const piece *one = piece_at(window, offset);
    return window->atomics && one->size - (offset - one->start) >= sizeof(uint64_t) &&
           (one->address + offset - one->start) % sizeof(uint64_t) == 0;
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
    tow_poller_warm(link->link.engine, link->link.poller);
}

/* For a swap, UCX compares with its buffer, and stores what is in the reply. */
static void *post_atomic(ucp_ep_h endpoint, tow_batch *batch, uint64_t address, ucp_rkey_h key)
{
    ucp_request_param_t params = params_for(batch);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    params.datatype = ucp_dt_make_contig(sizeof(uint64_t));
    params.reply_buffer = &batch->operands[0];
    bool adds = batch->verb == TOW_FETCH_ADD;
    if (adds)
        batch->operands[1] = batch->operands[0];
    return tow_ucx_api.ucp_atomic_op_nbx(endpoint, adds ? UCP_ATOMIC_OP_ADD : UCP_ATOMIC_OP_CSWAP,
                                         &batch->operands[1], 1, address, key, &params);
}

static void post(const ucx_window *window, tow_ucx_link *link, tow_batch *batch)
{
    const tow_block *block = &batch->blocks[batch->at];
    const piece *one = piece_at(window, block->remote_offset);
    uint64_t skip = block->remote_offset - one->start, address = one->address + skip;
    size_t length = TOW_MIN(TOW_MIN(block->length, one->size - skip), POST_MAX);
    ucp_request_param_t params = params_for(batch);
    struct iovec here;
    tow_span_slice(&batch->local, block->local_offset, &length, &here, 1);
    tow_batch_advance(batch, length);
    batch->unflushed = batch->verb == TOW_WRITE;
    ucp_ep_h endpoint = link->endpoint;
    if (batch->verb == TOW_READ)
        track(link, batch,
              tow_ucx_api.ucp_get_nbx(endpoint, here.iov_base, length, address, one->key, &params));
    else if (batch->verb == TOW_WRITE)
        track(link, batch,
              tow_ucx_api.ucp_put_nbx(endpoint, here.iov_base, length, address, one->key, &params));
    else
        track(link, batch, post_atomic(endpoint, batch, address, one->key));
}

static bool usable(const tow_ucx_link *link)
{
    return !link->failed && !link->link.broken && !link->link.closing;
}

/* A put ends when its buffer is free; only a flush says that it has landed. A failed endpoint can
 * report a flush as a success, so the link's own state decides. */
static tow_step step(tow_window *base, tow_batch *batch, bool halt)
{
    tow_ucx_link *link = (tow_ucx_link *)base->link;
    for (int posts = 0; !halt && usable(link) && batch->at < batch->count; posts++) {
        if (batch->requests == REQUESTS_MAX)
            return TOW_STEP_WAIT;
        if (posts == POSTS_PER_STEP)
            return TOW_STEP_AGAIN;
        post((ucx_window *)base, link, batch);
    }
    if (batch->unflushed && usable(link)) {
        ucp_request_param_t params = params_for(batch);
        batch->unflushed = false;
        track(link, batch, tow_ucx_api.ucp_ep_flush_nbx(link->endpoint, &params));
    }
    if (batch->requests || !usable(link))
        return TOW_STEP_WAIT;
    return batch->at == batch->count ? TOW_STEP_DONE : TOW_STEP_HALTED;
}

const tow_window_methods tow_ucx_windows = {grant, revoke_grant, open_window,
                                            suits, step,         close_window};
