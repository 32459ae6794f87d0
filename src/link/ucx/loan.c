/* UCX only maps here: the bytes are copied by our own streams, which can be halted.
 *
 * UCX keeps one cache of mappings for each other process, and empties it when any endpoint to that
 * process closes. So the context, the worker and the endpoints belong to the process, not to a
 * node. They carry no message and open no port, but UCX makes no endpoint without a transport for
 * messages, which is why System V memory is among them. */
#include "link/ucx/loan.h"

#include "core/gpu/gpu.h"
#include "link/ucx/state.h"

/* The first that was seen to unmap a lender's memory when its endpoint closes. */
enum { OLDEST_MINOR = 22 };

/* A loan is this, the worker's address, and for each allocation a tow_ucx_key_piece and its key. */
typedef struct loan_head {
    uint32_t major, minor, count, address_size;
} loan_head;

struct tow_ucx_lender {
    tow_list link;
    uint64_t id;
    size_t references;
    ucp_ep_h endpoint;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tow_list lenders = {&lenders, &lenders};
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_worker_attr_t facts = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
static char unfit[TOW_TEXT_MAX]; /* Why UCX cannot do this. */

static tow_status check(ucs_status_t result, const char *action)
{
    if (result == UCS_OK)
        return TOW_OK;
    return tow_fail(TOW_UNSUPPORTED, "UCX could not %s (%s)", action, tow_ucx_explain(result));
}

static ucs_status_t make_context(void)
{
    ucp_config_t *settings;
    ucs_status_t result = tow_ucx_api.ucp_config_read(NULL, NULL, &settings);
    if (result != UCS_OK)
        return result;
    tow_ucx_api.ucp_config_modify(settings, "TLS", "sysv,cuda_copy,cuda_ipc");
    /* UCX learns of freed memory only through hooks, which miss some programs' calls. */
    tow_ucx_api.ucp_config_modify(settings, "RCACHE_ENABLE", "n");
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    result = tow_ucx_api.ucp_init_version(tow_ucx_api.major, tow_ucx_api.minor, &params, settings,
                                          &context);
    tow_ucx_api.ucp_config_release(settings);
    return result;
}

static tow_status start(const tow_config *config)
{
    ucp_context_attr_t kinds = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    tow_status status = tow_ucx_load(config);
    if (status != TOW_OK)
        return status;
    if (tow_ucx_api.minor >= OLDEST_MINOR) {
        status = check(make_context(), "start");
        if (status != TOW_OK)
            return status;
        tow_ucx_api.ucp_context_query(context, &kinds);
    }
    if (!(kinds.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)))
        return tow_fail(TOW_UNSUPPORTED,
                        "%s is older than UCX 1.%d, or has no CUDA. Name the libucp of the "
                        "libucx-cu12 wheel, or of conda-forge's ucx, in TOWLINE_UCX_LIBRARY",
                        tow_ucx_api.path, OLDEST_MINOR);
    status = check(tow_ucx_api.ucp_worker_create(context, &params, &worker), "make a worker");
    return status == TOW_OK ? check(tow_ucx_api.ucp_worker_query(worker, &facts), "make a worker")
                            : status;
}

/* Takes the mutex, but does not wait for a thread that waits for the GPU. */
static tow_status enter(const tow_config *config)
{
    struct timespec deadline = tow_timespec(tow_clock(CLOCK_REALTIME) + 10 * TOW_MS);
    if (pthread_mutex_timedlock(&mutex, &deadline))
        return tow_fail(TOW_TIMEOUT, "UCX is busy with another process's memory");
    tow_ucx_forget_complaint();
    /* A shortage of descriptors passes, so it is not held against UCX. */
    bool untried = !facts.address && !*unfit;
    tow_status status = untried ? tow_ucx_check_descriptors() : TOW_OK;
    if (untried && status == TOW_OK && start(config) != TOW_OK)
        tow_format(unfit, sizeof unfit, "%s", tow_last_error());
    if (*unfit)
        status = tow_fail(TOW_UNSUPPORTED, "%s", unfit);
    if (status != TOW_OK)
        pthread_mutex_unlock(&mutex);
    return status;
}

static bool append(char *loan, size_t *size, const void *bytes, size_t count)
{
    if (count > TOW_PAYLOAD_MAX - *size)
        return false;
    memcpy(loan + *size, bytes, count);
    *size += count;
    return true;
}

/* The key outlasts the registration: it holds the driver's handle, which nothing revokes. */
static ucs_status_t append_key(char *loan, size_t *size, struct iovec allocation)
{
    tow_ucx_key_piece piece = {(uintptr_t)allocation.iov_base, allocation.iov_len, 0};
    ucp_mem_h handle;
    void *key;
    ucs_status_t result = tow_ucx_map(context, allocation, UCS_MEMORY_TYPE_CUDA, &handle);
    if (result != UCS_OK)
        return result;
    result = tow_ucx_api.ucp_rkey_pack(context, handle, &key, &piece.packed_size);
    if (result == UCS_OK) {
        if (!append(loan, size, &piece, sizeof piece) ||
            !append(loan, size, key, piece.packed_size))
            result = UCS_ERR_EXCEEDS_LIMIT;
        tow_ucx_api.ucp_rkey_buffer_release(key);
    }
    tow_ucx_api.ucp_mem_unmap(context, handle);
    return result;
}

tow_status tow_ucx_lend(const tow_config *config, int device, const struct iovec *allocations,
                        size_t count, char *loan, size_t *size)
{
    tow_status status = enter(config);
    if (status != TOW_OK)
        return status;
    loan_head head = {tow_ucx_api.major, tow_ucx_api.minor, (uint32_t)count,
                      (uint32_t)facts.address_length};
    size_t filled = 0;
    append(loan, &filled, &head, sizeof head);
    ucs_status_t result =
        append(loan, &filled, facts.address, head.address_size) ? UCS_OK : UCS_ERR_EXCEEDS_LIMIT;
    tow_gpu_visit visit = tow_gpu_enter(device);
    for (size_t i = 0; i < count && result == UCS_OK; i++)
        result = append_key(loan, &filled, allocations[i]);
    tow_gpu_leave(visit);
    pthread_mutex_unlock(&mutex);
    *size = result == UCS_OK ? filled : 0;
    return check(result, "lend GPU memory");
}

static tow_status malformed(void)
{
    return tow_fail(TOW_UNSUPPORTED, "its loan is malformed, or is from another version of UCX");
}

static tow_status meet(const char *address, size_t size, tow_ucx_lender **lender)
{
    uint64_t id = tow_hash(address, size);
    if (*lender)
        return (*lender)->id == id ? TOW_OK : malformed();
    TOW_LIST_EACH (entry, &lenders) {
        if (TOW_OWNER(entry, tow_ucx_lender, link)->id != id)
            continue;
        *lender = TOW_OWNER(entry, tow_ucx_lender, link);
        (*lender)->references++;
        return TOW_OK;
    }
    tow_ucx_lender *made = malloc(sizeof *made);
    if (!made)
        return tow_fail_memory();
    *made = (tow_ucx_lender){.id = id, .references = 1};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)address};
    ucs_status_t result = tow_ucx_api.ucp_ep_create(worker, &params, &made->endpoint);
    if (result == UCS_OK) {
        tow_list_append(&lenders, &made->link);
        *lender = made;
    } else {
        free(made);
    }
    return check(result, "reach the other process");
}

/* The mapping outlasts the key. */
static tow_status map(const tow_ucx_lender *lender, const tow_ucx_key_piece *piece,
                      const char *packed, tow_piece *mapped)
{
    ucp_rkey_h key;
    void *data = NULL;
    ucs_status_t result = tow_ucx_api.ucp_ep_rkey_unpack(lender->endpoint, packed, &key);
    if (result == UCS_OK) {
        result = tow_ucx_api.ucp_rkey_ptr(key, piece->address, &data);
        tow_ucx_api.ucp_rkey_destroy(key);
    }
    if (result == UCS_OK && !tow_gpu_has(data, piece->size))
        return malformed();
    *mapped = (tow_piece){data, piece->address, piece->size};
    return check(result, "map GPU memory");
}

static tow_status read_loan(const char *loan, size_t size, tow_ucx_lender **lender,
                            tow_span *mapped)
{
    loan_head head = {0};
    if (size > sizeof head)
        memcpy(&head, loan, sizeof head);
    if (head.major != tow_ucx_api.major || head.minor != tow_ucx_api.minor || !head.count ||
        head.count > TOW_LOAN_MAX || head.address_size > size - sizeof head)
        return malformed();
    *mapped = (tow_span){.pieces = malloc(head.count * sizeof(tow_piece))};
    tow_status status =
        mapped->pieces ? meet(loan + sizeof head, head.address_size, lender) : tow_fail_memory();
    for (size_t at = sizeof head + head.address_size;
         status == TOW_OK && mapped->count < head.count;) {
        tow_ucx_key_piece piece;
        if (size - at < sizeof piece)
            return malformed();
        memcpy(&piece, loan + at, sizeof piece);
        at += sizeof piece;
        if (piece.packed_size > size - at)
            return malformed();
        status = map(*lender, &piece, loan + at, &mapped->pieces[mapped->count++]);
        at += piece.packed_size;
    }
    return status;
}

tow_status tow_ucx_borrow(const tow_config *config, int device, const void *loan, size_t size,
                          tow_ucx_lender **lender, tow_span *mapped)
{
    tow_status status = enter(config);
    if (status != TOW_OK)
        return status;
    tow_gpu_visit visit = tow_gpu_enter(device);
    status = read_loan(loan, size, lender, mapped);
    tow_gpu_leave(visit);
    pthread_mutex_unlock(&mutex);
    if (status != TOW_OK)
        tow_span_free(mapped);
    return status;
}

static void *repay(void *argument)
{
    tow_ucx_lender *lender = argument;
    pthread_mutex_lock(&mutex);
    if (!--lender->references) {
        void *request = tow_ucx_api.ucp_ep_close_nbx(lender->endpoint, &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(request))
            tow_ucx_api.ucp_request_free(request);
        /* Nothing was sent, so the close needs no answer. */
        while (tow_ucx_api.ucp_worker_progress(worker))
            continue;
        tow_list_remove(&lender->link);
        free(lender);
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void tow_ucx_repay(tow_ucx_lender *lender)
{
    tow_run_aside(repay, lender);
}
