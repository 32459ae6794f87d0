/* Forming the group of a launcher's ranks, in a store that all of them can reach. */
#include "collective/group.h"
#include "node/launcher.h"
#include "node/node.h"
#include "store/store.h"

#include <stdio.h>

typedef struct bootstrap {
    tow_node *node;
    const tow_group_options *options;
    tow_store_options store_options;
    tow_launcher launcher;
} bootstrap;

static tow_status form_in(const bootstrap *f, tow_store *store, tow_group **group)
{
    const tow_launcher *launcher = &f->launcher;
    char prefix[32] = "";
    tow_store *part = NULL;
    if (*launcher->job_text)
        tow_format(prefix, sizeof prefix, "%016llx/", (unsigned long long)launcher->job);
    tow_status status = tow_store_prefixed(store, prefix, &part);
    if (status == TOW_OK)
        status = tow_group_create(f->node, part, launcher->launch.rank, launcher->launch.size,
                                  f->options, group);
    if (status == TOW_TIMEOUT && *launcher->job_text)
        tow_set_error("%s. Only ranks of one job meet, and this one has %s", tow_last_error(),
                      launcher->job_text);
    tow_store_release(part);
    return status;
}

static tow_status pass_barrier(tow_group *group)
{
    tow_op *barrier;
    tow_status status = tow_group_barrier(group, NULL, &barrier);
    if (status != TOW_OK)
        return status;
    status = tow_store_await(barrier);
    tow_op_cancel(barrier);
    tow_op_release(barrier);
    return status;
}

/* Rank 0 serves the store. The first barrier keeps it serving until all ranks are done with it. The
 * second holds them until it has stopped, so that the port is free for torch or for the next group.
 */
static tow_status form_at_first_rank(const bootstrap *f, tow_group **group)
{
    char url[TOW_SETTING_MAX + 32] = "tcp://", why[TOW_TEXT_MAX];
    tow_store *store = NULL;
    tow_group *made = NULL;
    if (f->launcher.port_taken)
        return tow_fail(TOW_UNSUPPORTED, "torchrun's own store is reached only from Python: give "
                                         "every rank TOWLINE_STORE, a store's URL");
    tow_status status =
        tow_launcher_address(&f->launcher, url + strlen(url), sizeof url - strlen(url));
    /* A node that advertises is reached by an address that none of its interfaces has. */
    if (status == TOW_OK && f->launcher.launch.rank)
        status = tow_store_open(url, &f->store_options, &store);
    else if (status == TOW_OK)
        status = tow_store_serve(f->node->config.advertise ? strrchr(url, ':') : url,
                                 &f->store_options, &store);
    if (status == TOW_OK)
        status = form_in(f, store, &made);
    if (status == TOW_OK)
        status = pass_barrier(made);
    tow_store_release(store);
    if (status == TOW_OK)
        status = pass_barrier(made);
    if (status == TOW_OK) {
        *group = made;
        return TOW_OK;
    }
    tow_format(why, sizeof why, "%s", tow_last_error());
    tow_group_release(made);
    return tow_fail(status, "%s", why);
}

/* Gives NULL if the ranks share no store, in which case rank 0 has to serve one. */
static tow_status open_store(const bootstrap *f, tow_store **store)
{
    const tow_launcher *launcher = &f->launcher;
    const char *url = launcher->launch.size == 1 ? "memory://" : getenv("TOWLINE_STORE");
    char path[sizeof launcher->directory + sizeof "/towline"];
    *store = NULL;
    if (!tow_blank(url))
        return tow_store_open(url, &f->store_options, store);
    if (!launcher->launch.one_host || !*launcher->directory)
        return TOW_OK;
    (void)snprintf(path, sizeof path, "%s/towline", launcher->directory);
    return tow_file_store_open(path, path, tow_from_seconds(f->store_options.timeout), store);
}

tow_status tow_group_from_env(tow_node *node, tow_store *store, const tow_group_options *options,
                              tow_group **group)
{
    bootstrap f = {node, options, .store_options = TOW_STORE_OPTIONS_INIT};
    bool timed = options && options->size >= sizeof *options && options->timeout > 0;
    f.store_options.timeout = timed ? options->timeout : TOW_GROUP_TIMEOUT;
    f.store_options.token = node->config.token;
    f.store_options.allow_anyone = node->config.allow_anyone ? 1 : -1;
    f.store_options.encrypt = node->config.encrypt ? 1 : -1;
    f.store_options.ucx_fallback = node->config.ucx_fallback;
    tow_status status = tow_launcher_read(&f.launcher);
    if (status != TOW_OK)
        return status;
    if (store)
        return form_in(&f, store, group);
    status = open_store(&f, &store);
    if (status == TOW_OK)
        status = store ? form_in(&f, store, group) : form_at_first_rank(&f, group);
    tow_store_release(store);
    return status;
}
