/* UCX only maps here: the bytes are copied by our own streams, which can be halted.
 *
 * UCX keeps one cache of mappings for each other process, and empties it when any endpoint to that
 * process closes. So the context, the worker and the endpoints belong to the process, not to a
 * node. They carry no message and open no port, but UCX makes no endpoint without a transport for
 * messages, which is why System V memory is among them. */
#include "link/ucx/ipc.h"

#include "link/ucx/state.h"

/* The first version that was seen to unmap an exporter's memory when its endpoint closes. */
enum { OLDEST_MINOR = 22 };

/* Memory that an exporter frees stays allocated while it is mapped, and UCX can only unmap all of
 * an exporter's memory at once. So that is done at least this often. */
#define MAPPING_LIFETIME (30 * TOW_SECOND)
enum { MAPPINGS_MAX = 1024 };

/* An export is this header, the worker's address, and for each allocation an item and its key. UCX
 * checks neither addresses nor keys, so they have a checksum. */
typedef struct ipc_export_head {
    uint32_t major, minor, count, address_size;
    uint64_t checksum;
} ipc_export_head;

typedef struct ipc_export_item {
    tow_gpu_allocation allocation;
    size_t key_size;
} ipc_export_item;

typedef struct mapping {
    tow_gpu_allocation theirs;
    int device;
    void *data;
} mapping;

struct tow_ucx_ipc_exporter {
    tow_list link;
    uint64_t id, expires_at;
    size_t references, count;
    ucp_ep_h endpoint;
    mapping mappings[MAPPINGS_MAX];
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tow_list exporters = {&exporters, &exporters};
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_worker_attr_t facts = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
static unsigned generation;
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

static bool lock_within(uint64_t time)
{
    struct timespec deadline = tow_timespec(tow_clock(CLOCK_REALTIME) + time);
    return pthread_mutex_timedlock(&mutex, &deadline) == 0;
}

/* UCX's destructors empty its caches too, and no ipc_close() may run beside them. */
static void stop_at_exit(void)
{
    if (generation != tow_generation || !lock_within(5 * TOW_SECOND))
        return;
    stpcpy(unfit, "this process is exiting");
    pthread_mutex_unlock(&mutex);
}

static tow_status start(const tow_config *config)
{
    ucp_context_attr_t kinds = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    tow_status status = tow_ucx_load(config);
    if (status != TOW_OK)
        return status;
    if (tow_ucx_api.shared || getenv("UCX_CUDA_IPC_CACHE_MAX_REGIONS") ||
        getenv("UCX_CUDA_IPC_CACHE_MAX_SIZE"))
        return tow_fail(TOW_UNSUPPORTED, "UCX might unmap memory under a copy, since another "
                                         "library uses it too, or its cache has a limit");
    if (tow_ucx_api.minor >= OLDEST_MINOR) {
        status = check(make_context(), "start");
        if (status != TOW_OK)
            return status;
        tow_ucx_api.ucp_context_query(context, &kinds);
    }
    if (!(kinds.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)))
        return tow_fail(TOW_UNSUPPORTED,
                        "%s is older than UCX 1.%d, or has no CUDA. Install towline[cuda] or "
                        "conda-forge's ucx, and name its libucp in TOWLINE_UCX_LIBRARY",
                        tow_ucx_api.path, OLDEST_MINOR);
    generation = tow_generation;
    if (atexit(stop_at_exit) != 0)
        return tow_fail_memory();
    status = check(tow_ucx_api.ucp_worker_create(context, &params, &worker), "make a worker");
    return status == TOW_OK ? check(tow_ucx_api.ucp_worker_query(worker, &facts), "make a worker")
                            : status;
}

/* Takes the mutex, but does not wait for a thread that waits for the GPU. */
static tow_status enter(const tow_config *config)
{
    if (!lock_within(10 * TOW_MS))
        return tow_fail(TOW_TIMEOUT, "UCX is busy with another process's memory");
    tow_ucx_clear_warning();
    /* A shortage of descriptors passes, so it is not remembered in `unfit`. */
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

static bool append(char *ipc_export, size_t *size, const void *bytes, size_t count)
{
    if (count > TOW_PAYLOAD_MAX - *size)
        return false;
    memcpy(ipc_export + *size, bytes, count);
    *size += count;
    return true;
}

/* The key outlasts the registration: it holds the driver's handle, which nothing revokes. */
static ucs_status_t append_key(char *ipc_export, size_t *size, tow_gpu_allocation allocation)
{
    ipc_export_item item = {allocation, 0};
    struct iovec place = {(void *)(uintptr_t)allocation.start, allocation.size};
    ucp_mem_h handle;
    void *key;
    ucs_status_t result = tow_ucx_map(context, place, UCS_MEMORY_TYPE_CUDA, &handle);
    if (result != UCS_OK)
        return result;
    result = tow_ucx_api.ucp_rkey_pack(context, handle, &key, &item.key_size);
    if (result == UCS_OK) {
        if (!append(ipc_export, size, &item, sizeof item) ||
            !append(ipc_export, size, key, item.key_size))
            result = UCS_ERR_EXCEEDS_LIMIT;
        tow_ucx_api.ucp_rkey_buffer_release(key);
    }
    tow_ucx_api.ucp_mem_unmap(context, handle);
    return result;
}

tow_status tow_ucx_ipc_export(const tow_config *config, int device,
                              const tow_gpu_allocation *allocations, size_t count, char *ipc_export,
                              size_t *size)
{
    tow_status status = enter(config);
    if (status != TOW_OK)
        return status;
    ipc_export_head head = {tow_ucx_api.major, tow_ucx_api.minor, (uint32_t)count,
                            (uint32_t)facts.address_length, 0};
    size_t filled = sizeof head;
    ucs_status_t result = append(ipc_export, &filled, facts.address, head.address_size)
                              ? UCS_OK
                              : UCS_ERR_EXCEEDS_LIMIT;
    tow_gpu_visit visit = tow_gpu_enter(device);
    for (size_t i = 0; i < count && result == UCS_OK; i++)
        result = append_key(ipc_export, &filled, allocations[i]);
    tow_gpu_leave(visit);
    pthread_mutex_unlock(&mutex);
    head.checksum = tow_hash(ipc_export + sizeof head, filled - sizeof head);
    memcpy(ipc_export, &head, sizeof head);
    *size = result == UCS_OK ? filled : 0;
    return check(result, "export GPU memory");
}

static tow_status malformed(void)
{
    return tow_fail(TOW_UNSUPPORTED, "its export is malformed, or is from another version of UCX");
}

static tow_status find_or_add_exporter(const char *address, size_t size,
                                       tow_ucx_ipc_exporter **exporter)
{
    uint64_t id = tow_hash(address, size);
    if (*exporter)
        return (*exporter)->id == id ? TOW_OK : malformed();
    TOW_LIST_EACH (entry, &exporters) {
        if (TOW_CONTAINER_OF(entry, tow_ucx_ipc_exporter, link)->id != id)
            continue;
        *exporter = TOW_CONTAINER_OF(entry, tow_ucx_ipc_exporter, link);
        (*exporter)->references++;
        return TOW_OK;
    }
    tow_ucx_ipc_exporter *made = calloc(1, sizeof *made);
    if (!made)
        return tow_fail_memory();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (const ucp_address_t *)address};
    ucs_status_t result = tow_ucx_api.ucp_ep_create(worker, &params, &made->endpoint);
    if (result != UCS_OK) {
        free(made);
        return check(result, "reach the other process");
    }
    made->id = id;
    made->references = 1;
    made->expires_at = tow_now() + MAPPING_LIFETIME;
    tow_list_append(&exporters, &made->link);
    *exporter = made;
    return TOW_OK;
}

/* The mapping outlasts the key. */
static tow_status map(const tow_ucx_ipc_exporter *exporter, const char *packed, mapping *wanted)
{
    ucp_rkey_h key;
    ucs_status_t result = tow_ucx_api.ucp_ep_rkey_unpack(exporter->endpoint, packed, &key);
    if (result == UCS_OK) {
        result = tow_ucx_api.ucp_rkey_ptr(key, wanted->theirs.start, &wanted->data);
        tow_ucx_api.ucp_rkey_destroy(key);
    }
    if (result == UCS_OK && !tow_gpu_has(wanted->data, wanted->theirs.size))
        return malformed();
    return check(result, "map GPU memory");
}

/* Given new memory at an old address, UCX would unmap the old then and there: perhaps under a copy,
 * and waiting for the whole GPU. So the exporter's mappings expire instead. */
static tow_status find_or_map(tow_ucx_ipc_exporter *exporter, const char *packed, mapping *wanted)
{
    const tow_gpu_allocation *asked = &wanted->theirs;
    bool fits = exporter->count < MAPPINGS_MAX;
    for (const mapping *old = exporter->mappings; old < exporter->mappings + exporter->count;
         old++) {
        bool same = !memcmp(&old->theirs, asked, sizeof *asked);
        if (same && old->device == wanted->device)
            wanted->data = old->data;
        fits &= same || old->theirs.start >= asked->start + asked->size ||
                asked->start >= old->theirs.start + old->theirs.size;
    }
    if (!wanted->data && !fits)
        exporter->expires_at = 0;
    if (tow_now() >= exporter->expires_at)
        return tow_fail(TOW_UNSUPPORTED, "its memory is being unmapped, since some may be freed");
    if (wanted->data)
        return TOW_OK;
    tow_status status = map(exporter, packed, wanted);
    if (status == TOW_OK)
        exporter->mappings[exporter->count++] = *wanted;
    return status;
}

static tow_status read_ipc_export(const char *ipc_export, size_t size, int device,
                                  tow_ucx_ipc_exporter **exporter, tow_span *mapped)
{
    ipc_export_head head = {0};
    if (size > sizeof head)
        memcpy(&head, ipc_export, sizeof head);
    if (head.major != tow_ucx_api.major || head.minor != tow_ucx_api.minor || !head.count ||
        head.count > TOW_IPC_EXPORT_MAX || head.address_size > size - sizeof head ||
        head.checksum != tow_hash(ipc_export + sizeof head, size - sizeof head))
        return malformed();
    *mapped = (tow_span){.pieces = malloc(head.count * sizeof(tow_piece))};
    if (!mapped->pieces)
        return tow_fail_memory();
    tow_status status = find_or_add_exporter(ipc_export + sizeof head, head.address_size, exporter);
    size_t at = sizeof head + head.address_size;
    while (status == TOW_OK && mapped->count < head.count) {
        ipc_export_item item;
        if (size - at < sizeof item)
            return malformed();
        memcpy(&item, ipc_export + at, sizeof item);
        at += sizeof item;
        if (item.key_size > size - at)
            return malformed();
        mapping one = {item.allocation, device, NULL};
        status = find_or_map(*exporter, ipc_export + at, &one);
        mapped->pieces[mapped->count++] = (tow_piece){one.data, one.theirs.start, one.theirs.size};
        at += item.key_size;
    }
    return status;
}

tow_status tow_ucx_ipc_import(const tow_config *config, int device, const void *ipc_export,
                              size_t size, tow_ucx_ipc_exporter **exporter, tow_span *mapped)
{
    tow_status status = enter(config);
    if (status != TOW_OK)
        return status;
    char copy[TOW_PAYLOAD_MAX]; /* The peer can change its own. */
    tow_gpu_visit visit = tow_gpu_enter(device);
    status = read_ipc_export(memcpy(copy, ipc_export, size), size, device, exporter, mapped);
    tow_gpu_leave(visit);
    pthread_mutex_unlock(&mutex);
    if (status != TOW_OK)
        tow_span_free(mapped);
    return status;
}

static void *ipc_close(void *argument)
{
    tow_ucx_ipc_exporter *exporter = argument;
    pthread_mutex_lock(&mutex);
    if (!--exporter->references && !*unfit) {
        void *request = tow_ucx_api.ucp_ep_close_nbx(exporter->endpoint, &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(request))
            tow_ucx_api.ucp_request_free(request);
        /* Nothing was sent, so the close needs no answer. */
        while (tow_ucx_api.ucp_worker_progress(worker))
            continue;
        tow_list_remove(&exporter->link);
        free(exporter);
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void tow_ucx_ipc_close(tow_ucx_ipc_exporter *exporter)
{
    tow_run_aside(ipc_close, exporter);
}
