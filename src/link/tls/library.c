#include "link/tls/library.h"

#include "core/status.h"

#include <dlfcn.h>
#include <pthread.h>

#define CURE                                                                                       \
    "Install OpenSSL 3 (libssl3 on Debian and Ubuntu, openssl-libs on Red Hat), or name its "      \
    "libssl in TOWLINE_OPENSSL_LIBRARY"

tow_openssl_library tow_openssl;

/* Threads share it while they are inside OpenSSL, and take no other lock of ours meanwhile. */
static pthread_rwlock_t usage = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static bool loaded, cleaned_up;

static void exclude_users(void)
{
    pthread_rwlock_wrlock(&usage);
}

void tow_openssl_leave(void)
{
    pthread_rwlock_unlock(&usage);
}

bool tow_openssl_enter(void)
{
    pthread_rwlock_rdlock(&usage);
    if (!cleaned_up)
        return true;
    tow_openssl_leave();
    return false;
}

static void reset_in_child(void)
{
    usage = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void watch_forks(void)
{
    pthread_atfork(exclude_users, tow_openssl_leave, reset_in_child);
}

static void on_clean_up(void)
{
    exclude_users();
    cleaned_up = true;
    tow_openssl_leave();
}

const char *tow_openssl_take_error(void)
{
    const char *reason = tow_openssl.ERR_reason_error_string(tow_openssl.ERR_peek_last_error());
    tow_openssl.ERR_clear_error();
    return reason ? reason : "no reason is given";
}

static tow_status find_functions(void *library, const char *path)
{
    /* Older versions have all the functions below, but some with other types. */
    if (!dlsym(library, "SSL_CTX_new_ex"))
        return tow_fail(TOW_UNSUPPORTED,
                        "encrypt needs OpenSSL 3, and %.200s is not its libssl. " CURE, path);
#define FIND(result, name, ...)                                                                    \
    *(void **)&tow_openssl.name = dlsym(library, #name);                                           \
    if (!tow_openssl.name)                                                                         \
        return tow_fail(TOW_UNSUPPORTED, "encrypt needs %s, which %.200s lacks. " CURE, #name,     \
                        path);
    TOW_OPENSSL_FUNCTIONS(FIND)
#undef FIND
    return TOW_OK;
}

/* A libssl.so.3 that the process already has, such as Python's, is the one that dlopen() gives.
 * If the program has started OpenSSL, it will be cleaned up at exit whatever is asked here. */
static tow_status load(const char *path, bool (*prepare)(void))
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return tow_fail(TOW_UNSUPPORTED,
                        "encrypt needs OpenSSL, which cannot be loaded (%.300s). " CURE, dlerror());
    tow_status status = find_functions(library, path);
    if (status != TOW_OK)
        return status;
    if (!tow_openssl.OPENSSL_init_ssl(TOW_OPENSSL_INIT_NO_ATEXIT, NULL) ||
        !tow_openssl.OPENSSL_atexit(on_clean_up) || !prepare())
        return tow_fail(TOW_UNSUPPORTED,
                        "encrypt needs TLS 1.3 with AES-128-GCM, which OpenSSL cannot set up (%s). "
                        "Check its configuration, which is openssl.cnf or what OPENSSL_CONF names",
                        tow_openssl_take_error());
    loaded = true;
    return TOW_OK;
}

tow_status tow_openssl_load(const tow_config *config, bool (*prepare)(void))
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_rwlock_rdlock(&usage);
    bool was_loaded = loaded;
    tow_openssl_leave();
    if (was_loaded)
        return TOW_OK;
    exclude_users();
    const char *path = config->openssl_library ? config->openssl_library : "libssl.so.3";
    tow_status status = loaded ? TOW_OK : load(path, prepare);
    tow_openssl_leave();
    return status;
}
