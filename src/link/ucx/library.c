#include "link/ucx/library.h"

#include "core/list.h"
#include "core/process.h"
#include "core/status.h"
#include "link/rdma/ports.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <ucs/config/types.h>
#include <unistd.h>

#define INSTALL_HINT "Install UCX 1.13 or later (Debian: libucx0; conda-forge: ucx)"
#define HOOKS "UCX_MEM_EVENTS"
#define MODULES "UCX_MODULES"

tow_ucx_library tow_ucx_api;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned started_in; /* The fork generation that began to load UCX, plus one. */
static _Thread_local char last_warning[256];

/* A ucs_log_func_t, whose header not every UCX installs whole. It keeps the last warning for
 * tow_ucx_explain(), and returns 0 to stop UCX from printing. */
static int keep_warning(const char *file, unsigned line, const char *function,
                        ucs_log_level_t level, const void *component, const char *format,
                        va_list arguments)
{
    (void)file, (void)line, (void)function, (void)component;
    if (level == UCS_LOG_LEVEL_FATAL)
        return 1;
    if (level <= UCS_LOG_LEVEL_WARN)
        (void)vsnprintf(last_warning, sizeof last_warning, format, arguments);
    return 0;
}

void tow_ucx_clear_warning(void)
{
    last_warning[0] = '\0';
}

const char *tow_ucx_explain(ucs_status_t status)
{
    static _Thread_local char text[sizeof last_warning + 64];
    tow_format(text, sizeof text, "%s%s%s", tow_ucx_api.ucs_status_string(status),
               *last_warning ? "; " : "", last_warning);
    tow_ucx_clear_warning();
    return text;
}

tow_status tow_ucx_fail(const char *action, const char *devices, ucs_status_t status)
{
    return tow_fail(TOW_CONNECT_ERROR,
                    "UCX could not %s on %s (%s). `towline doctor` shows what is in the way",
                    action, devices, tow_ucx_explain(status));
}

tow_status tow_ucx_check_descriptors(void)
{
    int fds[16];
    size_t count = 0;
    while (count < TOW_COUNT(fds) && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    tow_status status = count == TOW_COUNT(fds) ? TOW_OK : tow_fail_errno("make a UCX connection");
    while (count)
        close(fds[--count]);
    return status;
}

static const char *file_of(void *library, const char *symbol)
{
    Dl_info info;
    void *address = library ? dlsym(library, symbol) : NULL;
    return address && dladdr(address, &info) ? info.dli_fname : NULL;
}

static const char *name_of(void *library)
{
    struct link_map *map;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "the UCX that was found";
}

static bool same_folder(const char *a, const char *b)
{
    char first[PATH_MAX], second[PATH_MAX];
    if (!realpath(a, first) || !realpath(b, second))
        return false;
    *strrchr(first, '/') = *strrchr(second, '/') = '\0';
    return !strcmp(first, second);
}

/* Loading UCX installs handlers for these signals, which are the program's to handle. It also
 * rewrites libc's mmap() and its like, which can crash a thread that is allocating. Only RDMA needs
 * that, and only the environment can turn it off. The same holds for two modules that we never
 * use. cma opens the process to every process of its user under Yama. cuda starts the driver, which
 * a later fork would not survive, and changes the flags of the program's context. */
static void *open_contained(const char *path)
{
    static const int signals[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction before[TOW_COUNT(signals)];
    for (size_t i = 0; i < TOW_COUNT(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    bool unhooked = !getenv(HOOKS) && !tow_rdma_host_has_ports() && setenv(HOOKS, "no", 0) == 0;
    bool fewer_modules = !getenv(MODULES) && setenv(MODULES, "^cma,cuda", 0) == 0;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (fewer_modules)
        unsetenv(MODULES);
    if (unhooked)
        unsetenv(HOOKS);
    for (size_t i = 0; i < TOW_COUNT(signals); i++)
        sigaction(signals[i], &before[i], NULL);
    return library;
}

/* The parts of two UCX versions do not work together, and the loader would mix them by name. */
static tow_status open_library(const tow_config *config, const char *present, void **library)
{
    char beside[PATH_MAX];
    const char *path = config->ucx_library;
    if (present && path && access(path, F_OK) == 0 && !same_folder(present, path))
        return tow_fail(TOW_UNSUPPORTED,
                        "TOWLINE_UCX_LIBRARY asks for %s, but this process has already loaded the "
                        "UCX of %s. Unset it, or give both the same UCX",
                        path, present);
    /* By its soname, since a wheel holds one library as several files. */
    *library = present ? dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (*library)
        return TOW_OK;
    if (present && !path && strrchr(present, '/')) {
        tow_format(beside, sizeof beside, "%.*s/libucp.so.0",
                   (int)(strrchr(present, '/') - present), present);
        path = beside;
    }
    *library = open_contained(path ? path : "libucp.so.0");
    if (!*library && !path && config->ucx_fallback)
        *library = open_contained(config->ucx_fallback);
    if (!*library)
        return tow_fail(TOW_UNSUPPORTED,
                        "UCX cannot be loaded: %s. " INSTALL_HINT
                        ", or name its libucp in TOWLINE_UCX_LIBRARY",
                        dlerror());
    return TOW_OK;
}

static tow_status bind_functions(void *library, tow_ucx_library *api)
{
    const char *missing = NULL;
#define BIND(name)                                                                                 \
    api->name = (__typeof__(name) *)dlsym(library, #name);                                         \
    missing = api->name ? missing : #name;
    TOW_UCX_FUNCTIONS(BIND)
#undef BIND
    if (missing)
        return tow_fail(TOW_UNSUPPORTED, "%s lacks %s. " INSTALL_HINT, name_of(library), missing);
    api->path = file_of(library, "ucp_get_version");
    api->ucp_get_version(&api->major, &api->minor, &api->release);
    if (api->major != 1 || api->minor < 13)
        return tow_fail(TOW_UNSUPPORTED, "%s is UCX %u.%u. " INSTALL_HINT, api->path, api->major,
                        api->minor);
    return TOW_OK;
}

static tow_status load(const tow_config *config)
{
    void *library;
    tow_ucx_library api;
    const char *present =
        file_of(dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucs_status_string");
    tow_status status = open_library(config, present, &library);
    if (status == TOW_OK)
        status = bind_functions(library, &api);
    if (status != TOW_OK)
        return status;
    /* UCX would print every lost peer. Its log is left alone if another library loaded it, or if
     * the user has set a level. */
    void (*push_handler)(__typeof__(keep_warning) *) =
        (__typeof__(push_handler))dlsym(library, "ucs_log_push_handler");
    if (push_handler && !present && !getenv("UCX_LOG_LEVEL"))
        push_handler(keep_warning);
    tow_ucx_api = api;
    return TOW_OK;
}

tow_status tow_ucx_load(const tow_config *config)
{
    unsigned ours = tow_watch_forks() + 1, first = 0;
    if (!atomic_compare_exchange_strong(&started_in, &first, ours) && first != ours)
        return tow_fail(TOW_UNSUPPORTED,
                        "UCX does not work in a process that was forked after it had started. "
                        "Start processes with spawn or exec");
    pthread_mutex_lock(&loading);
    tow_status status = tow_ucx_api.path ? TOW_OK : load(config);
    pthread_mutex_unlock(&loading);
    return status;
}
