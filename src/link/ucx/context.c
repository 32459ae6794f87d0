/* UCX contexts: which devices and settings a link gets. */
#include "link/rdma/ports.h"
#include "link/ucx/state.h"

void tow_ucx_context_release(tow_ucx_context *context)
{
    if (--context->references)
        return;
    tow_ucx_forget_gpu_buffers(context);
    tow_ucx_api.ucp_cleanup(context->handle);
    free(context);
}

void tow_ucx_shut_down(tow_ucx *ucx)
{
    ucx->shut_down = true;
    for (tow_list *entry; (entry = tow_list_pop(&ucx->contexts));)
        tow_ucx_context_release(TOW_CONTAINER_OF(entry, tow_ucx_context, link));
}

static tow_status check_ports(const tow_rdma_ports *ports)
{
    if (*ports->active)
        return tow_rdma_may_lock()
                   ? TOW_OK
                   : tow_fail(TOW_UNSUPPORTED, TOW_LOCK_SHORTAGE ". " TOW_LOCK_CURE);
    if (*ports->others)
        return tow_fail(TOW_UNSUPPORTED,
                        "only rdma is allowed, and %s: bring a port up (`rdma link`), or add tcp "
                        "to the transports",
                        ports->others);
    return tow_fail(TOW_UNSUPPORTED, "only rdma is allowed, and this host has no RDMA device "
                                     "that the node may use: add tcp to the transports");
}

static ucs_status_t set(ucp_config_t *settings, const char *name, const char *value)
{
    return tow_ucx_api.ucp_config_modify(settings, name, value);
}

/* Sets one of our defaults, unless its UCX_ variable is set. Such a value is trimmed, since UCX
 * would take the white space for a part of it. */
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
    suggest(settings, "TLS", "ib");
    /* The node's own options outrank the environment. */
    if (config->transports != TOW_USE_ALL)
        set(settings, "TLS", "ib");
    /* More rails would reorder frames. */
    set(settings, "MAX_EAGER_RAILS", "1");
    /* The node has its own heartbeats. UCX's keepalive would send on an endpoint before it is
     * connected, and 1.13 can abort while that message waits. */
    suggest(settings, "KEEPALIVE_INTERVAL", "inf");
    /* A rendezvous uses two rails too. Older versions put and get on one, whatever is set. */
    if (tow_ucx_api.minor >= 16)
        suggest(settings, "MAX_RMA_RAILS", "2");
    /* Without its CUDA transports, UCX cannot tell where a GPU's allocation ends. */
    suggest(settings, "MEMTYPE_REG_WHOLE_ALLOC_TYPES", "");
    tow_status status = apply_users_settings(config->ucx, settings);
    /* This list has the user's choice of RDMA ports, and no IP interface. So UCX's TCP transport,
     * whose ports would take no token, gets no device even if TLS allows it. */
    set(settings, "NET_DEVICES", context->devices);
    /* Nor do its CUDA transports get a device, if another library has loaded them. They would call
     * the driver from any thread, and change the flags of the program's context. */
    set(settings, "ACC_DEVICES", "");
    return status;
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
                           .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP | UCP_FEATURE_RMA};
    /* GPU regions are registered without the node's lock. */
    params.mt_workers_shared = config->transports & TOW_USE_CUDA && tow_ucx_knows_gpus();
    if (status == TOW_OK)
        result = tow_ucx_api.ucp_init_version(tow_ucx_api.major, tow_ucx_api.minor, &params,
                                              settings, &context->handle);
    tow_ucx_api.ucp_config_release(settings);
    return result == UCS_OK ? status : tow_ucx_fail("start", context->devices, result);
}

static tow_status create(tow_ucx *ucx, const char *devices, tow_ucx_context **made)
{
    tow_ucx_context *context = calloc(1, sizeof *context + strlen(devices) + 1);
    if (!context)
        return tow_fail_memory();
    stpcpy(context->devices, devices);
    tow_status status = start(ucx->config, context);
    if (status != TOW_OK) {
        free(context);
        return status;
    }
    context->references = 1;
    tow_list_init(&context->workers);
    tow_list_init(&context->gpu_buffers);
    tow_list_append(&ucx->contexts, &context->link);
    tow_log(ucx->engine, TOW_LOG_INFO, "started UCX %u.%u.%u (%s) on %s", tow_ucx_api.major,
            tow_ucx_api.minor, tow_ucx_api.release, tow_ucx_api.path, devices);
    *made = context;
    return TOW_OK;
}

tow_status tow_ucx_context_get(tow_ucx *ucx, tow_ucx_context **context)
{
    tow_rdma_ports ports;
    tow_rdma_list_ports(ucx->config, &ports);
    tow_status status = check_ports(&ports);
    if (status == TOW_OK)
        status = tow_ucx_load(ucx->config);
    if (status != TOW_OK)
        return status;
    TOW_LIST_EACH (entry, &ucx->contexts) {
        *context = TOW_CONTAINER_OF(entry, tow_ucx_context, link);
        if (!strcmp((*context)->devices, ports.active))
            return TOW_OK;
    }
    return create(ucx, ports.active, context);
}
