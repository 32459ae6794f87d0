/* UCX contexts: which devices and settings a link gets. */
#include "link/ucx/state.h"
#include "link/ucx/survey.h"

#include <net/if.h>

void tow_ucx_init(tow_ucx *ucx, tow_engine *engine, const tow_config *config)
{
    *ucx = (tow_ucx){.engine = engine, .config = config};
    tow_list_init(&ucx->contexts);
}

void tow_ucx_context_release(tow_ucx_context *context)
{
    if (--context->references)
        return;
    tow_ucx_forget_gpu_places(context);
    tow_ucx_api.ucp_cleanup(context->handle);
    free(context);
}

void tow_ucx_shut_down(tow_ucx *ucx)
{
    for (tow_list *entry; (entry = tow_list_pop(&ucx->contexts));)
        tow_ucx_context_release(TOW_CONTAINER_OF(entry, tow_ucx_context, link));
}

bool tow_ucx_is_wanted(const tow_config *config)
{
    tow_rdma_ports ports = {0};
    if (config->transports & TOW_USE_RDMA)
        tow_ucx_list_ports(config, &ports);
    return *ports.active || config->ucx || config->emulates_rma;
}

static void add_device(char *devices, const char *name)
{
    size_t length = strlen(devices);
    tow_format(devices + length, TOW_UCX_DEVICES_MAX - length, "%s%s", length ? "," : "", name);
}

static void add_interfaces(const tow_config *config, const tow_route *route, char *devices)
{
    const char *list = config->interfaces;
    if (!route->loopback && !tow_config_allows(config, route->interface))
        for (char word[IF_NAMESIZE]; tow_next_word(&list, word, sizeof word);)
            if (if_nametoindex(word) && strcmp(word, "lo") != 0)
                add_device(devices, word);
    if (!*devices)
        add_device(devices, route->interface);
}

static tow_status choose_devices(const tow_config *config, const tow_route *route,
                                 tow_ucx_context *context)
{
    tow_rdma_ports ports = {0};
    if (route->transports & TOW_USE_TCP) {
        add_interfaces(config, route, context->devices);
        context->transports |= TOW_USE_TCP;
    }
    if (route->transports & TOW_USE_RDMA)
        tow_ucx_list_ports(config, &ports);
    context->short_of_lock = *ports.active && !tow_ucx_may_lock();
    if (*ports.active && !context->short_of_lock) {
        add_device(context->devices, ports.active);
        context->transports |= TOW_USE_RDMA;
    }
    if (context->transports)
        return TOW_OK;
    if (context->short_of_lock)
        return tow_fail(TOW_UNSUPPORTED,
                        "only rdma is allowed, and " TOW_LOCK_SHORTAGE ". " TOW_LOCK_CURE);
    if (*ports.others)
        return tow_fail(TOW_UNSUPPORTED,
                        "only rdma is allowed, and %s: bring a port up (`rdma link`), or add tcp "
                        "to the transports",
                        ports.others);
    return tow_fail(TOW_UNSUPPORTED, "only rdma is allowed, and this host has no RDMA device "
                                     "that the node may use: add tcp to the transports");
}

static ucs_status_t set(ucp_config_t *settings, const char *name, const char *value)
{
    /* Before 1.17, a transport's settings went by their names without its prefix. */
    if (tow_ucx_api.minor < 17 && !strncmp(name, "TCP_", 4))
        name += 4;
    return tow_ucx_api.ucp_config_modify(settings, name, value);
}

/* Sets one of our defaults, unless the environment has a say. UCX would take white space around a
 * variable's value for a part of it. */
static void suggest(ucp_config_t *settings, const char *name, const char *value)
{
    char variable[64];
    tow_format(variable, sizeof variable, "UCX_%s", name);
    const char *given = getenv(variable);
    if (!given || tow_blank(given)) {
        set(settings, name, value);
        return;
    }
    char *copy = strdup(given);
    if (copy && strcmp(tow_trim(copy), given) != 0)
        set(settings, name, tow_trim(copy));
    free(copy);
}

static tow_status apply_users_settings(const char *list, ucp_config_t *settings)
{
    for (char setting[1024], *value; tow_next_setting(&list, setting, sizeof setting, &value);) {
        const char *name = setting + (strncmp(setting, "UCX_", 4) ? 0 : 4);
        ucs_status_t status = set(settings, name, value);
        if (status != UCS_OK)
            return tow_fail(TOW_CONNECT_ERROR,
                            "UCX refuses the setting %s=%s (%s): `ucx_info -f` lists what it takes",
                            setting, value, tow_ucx_explain(status));
    }
    return TOW_OK;
}

static tow_status configure(const tow_config *config, const tow_ucx_context *context,
                            ucp_config_t *settings)
{
    static const char *const layers[] = {
        [TOW_USE_TCP] = "tcp", [TOW_USE_RDMA] = "ib", [TOW_USE_NETWORK] = "ib,tcp"};
    suggest(settings, "TLS", layers[context->transports]);
    suggest(settings, "NET_DEVICES", context->devices);
    /* The node's own options outrank the environment. */
    if (config->transports != TOW_USE_ALL)
        set(settings, "TLS", layers[context->transports]);
    if (config->interfaces)
        set(settings, "NET_DEVICES", context->devices);
    /* More rails would reorder frames. */
    set(settings, "MAX_EAGER_RAILS", "1");
    /* The node has heartbeats. For UCX's, an endpoint would send before it is connected, on verbs
     * through an added datagram lane, and 1.13 can abort while that message waits. */
    suggest(settings, "KEEPALIVE_INTERVAL", "inf");
    if (context->transports & TOW_USE_TCP) {
        /* Without this, a silent host blocks the caller. */
        suggest(settings, "TCP_CONN_NB", "y");
        /* No more than the receiver's default segment, which only an assertion of UCX guards. */
        suggest(settings, "TCP_TX_SEG_SIZE", "64k");
        /* Zero-copy sends complete twice if the peer resets the connection, which aborts UCX. */
        suggest(settings, "TCP_MAX_IOV", "0");
        /* UCX also aborts if one event of a batch closes the socket of a later one, as when a peer
         * dies while the two sides' connections cross. */
        suggest(settings, "TCP_MAX_POLL", "1");
        suggest(settings, "TCP_AF_PRIO", context->ipv6 ? "inet6,inet" : "inet,inet6");
    }
    /* Otherwise 1.13 aborts if a new worker is called at once, as by a peer of the port's last
     * owner. Beside RDMA the setting stays on, since it spares each poll a system call. */
    if (context->transports == TOW_USE_TCP)
        suggest(settings, "ADAPTIVE_PROGRESS", "n");
    if (context->transports & TOW_USE_RDMA) {
        /* As many as a rendezvous takes. Older versions put and get on one, whatever is set. */
        if (tow_ucx_api.minor >= 16)
            suggest(settings, "MAX_RMA_RAILS", "2");
        /* Without its CUDA transports, UCX cannot tell where a GPU's allocation ends. */
        suggest(settings, "MEMTYPE_REG_WHOLE_ALLOC_TYPES", "");
    }
    return apply_users_settings(config->ucx, settings);
}

static tow_status start(const tow_config *config, tow_ucx_context *context)
{
    ucp_config_t *settings;
    ucs_status_t result = tow_ucx_api.ucp_config_read(NULL, NULL, &settings);
    if (result != UCS_OK)
        return tow_fail(TOW_CONNECT_ERROR,
                        "UCX refuses its settings (%s): check the UCX_ variables",
                        tow_ucx_explain(result));
    tow_status status = configure(config, context, settings);
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP |
                                       (context->one_sided ? UCP_FEATURE_RMA : 0)};
    if (status == TOW_OK)
        result = tow_ucx_api.ucp_init_version(tow_ucx_api.major, tow_ucx_api.minor, &params,
                                              settings, &context->handle);
    tow_ucx_api.ucp_config_release(settings);
    return result == UCS_OK ? status : tow_ucx_fail("start", context->devices, result);
}

tow_status tow_ucx_context_get(tow_ucx *ucx, const tow_route *route, tow_ucx_context **context)
{
    tow_ucx_context wanted = {.references = 1, .ipv6 = route->ipv6};
    tow_status status = choose_devices(ucx->config, route, &wanted);
    if (status != TOW_OK)
        return status;
    wanted.one_sided = ucx->config->emulates_rma || (wanted.transports & TOW_USE_RDMA);
    TOW_LIST_EACH (entry, &ucx->contexts) {
        *context = TOW_CONTAINER_OF(entry, tow_ucx_context, link);
        if ((*context)->ipv6 == wanted.ipv6 && !strcmp((*context)->devices, wanted.devices))
            return TOW_OK;
    }
    *context = malloc(sizeof wanted);
    if (!*context)
        return tow_fail_memory();
    **context = wanted;
    status = start(ucx->config, *context);
    if (status != TOW_OK) {
        free(*context);
        return status;
    }
    tow_list_init(&(*context)->workers);
    tow_list_init(&(*context)->gpu_places);
    tow_list_append(&ucx->contexts, &(*context)->link);
    tow_log(ucx->engine, TOW_LOG_INFO, "started UCX %u.%u.%u (%s) on %s", tow_ucx_api.major,
            tow_ucx_api.minor, tow_ucx_api.release, tow_ucx_api.path, wanted.devices);
    if (wanted.short_of_lock)
        tow_log(ucx->engine, TOW_LOG_WARNING, TOW_LOCK_SHORTAGE ", so TCP is used. " TOW_LOCK_CURE);
    return TOW_OK;
}
