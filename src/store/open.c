/* From a URL and options to a store. */
#include "core/config.h"
#include "peer/net.h"
#include "store/store.h"

#include <ctype.h>

#define DEFAULT_TIMEOUT (10 * TOW_SECOND)

static tow_status read_options(const tow_store_options *options, tow_store_settings *settings)
{
    *settings = (tow_store_settings){DEFAULT_TIMEOUT, TOW_NODE_OPTIONS_INIT};
    if (!options)
        return TOW_OK;
    if (options->size < offsetof(tow_store_options, allow_anyone))
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_STORE_OPTIONS_INIT");
    if (!(options->timeout >= 0))
        return tow_fail(TOW_INVALID, "the timeout is %g: give seconds", options->timeout);
    if (options->timeout > 0)
        settings->timeout = tow_from_seconds(options->timeout);
    settings->node.token = options->token;
    settings->node.ucx_fallback = options->ucx_fallback;
    if (options->size >= sizeof *options) {
        settings->node.allow_anyone = options->allow_anyone;
        settings->node.encrypt = options->encrypt;
    }
    return TOW_OK;
}

/* Returns the rest of `url` if it begins with `start`, and otherwise NULL. */
static char *after(char *url, const char *start)
{
    return strncasecmp(url, start, strlen(start)) == 0 ? url + strlen(start) : NULL;
}

static char *without_slash(char *text)
{
    size_t length = strlen(text);
    if (length && text[length - 1] == '/')
        text[length - 1] = 0;
    return text;
}

/* Decodes percent escapes in place. A "%" that begins no escape is kept. */
static char *unescape(char *text)
{
    char *to = text;
    for (const char *from = text; *from; from++) {
        bool escape =
            *from == '%' && isxdigit((unsigned char)from[1]) && isxdigit((unsigned char)from[2]);
        long code = escape ? strtol((char[]){from[1], from[2], 0}, NULL, 16) : 0;
        *to++ = (char)(code ? code : *from);
        from += code ? 2 : 0;
    }
    *to = 0;
    return text;
}

static tow_status open_file(const char *url, const char *rest, uint64_t timeout, tow_store **store)
{
    if (strncasecmp(rest, "localhost/", 10) == 0)
        rest += 9;
    if (*rest != '/')
        return tow_fail(TOW_INVALID,
                        "\"%.200s\" has no absolute path: write three slashes, as in "
                        "file:///shared/store",
                        url);
    char *path = strdup(rest);
    tow_status status =
        path ? tow_file_store_open(url, unescape(path), timeout, store) : tow_fail_memory();
    free(path);
    return status;
}

static bool is_host_and_port(const char *text)
{
    tow_host_port target;
    return tow_host_port_parse(text, &target) == TOW_OK && target.port;
}

static tow_status open_url(char *url, const tow_store_settings *settings, tow_store **store)
{
    char *memory = after(url, "memory://"), *file = after(url, "file://");
    char *tcp = after(url, "tcp://");
    if (memory && !*memory)
        return tow_memory_store_open(TOW_STORE_CAPACITY, store);
    if (file)
        return open_file(url, file, settings->timeout, store);
    /* A password may come before an "@", or after a "?". */
    bool secret = strpbrk(url, "@?") != NULL;
    if (!secret && (tcp || is_host_and_port(url)))
        return tow_client_open(tcp ? without_slash(tcp) : url, settings, store);
    if (after(url, "redis://") || after(url, "rediss://") || after(url, "valkey://") ||
        after(url, "valkeys://"))
        return tow_fail(TOW_UNSUPPORTED, "Redis is reached from Python. In C, give "
                                         "tow_store_create() methods that use a Redis client");
    if (secret)
        url[strcspn(url, ":@?")] = 0;
    return tow_fail(TOW_INVALID,
                    "\"%.200s%s\" is not a store's URL: write memory://, file:///directory, "
                    "tcp://host:port or redis://host:port",
                    url, secret ? "..." : "");
}

tow_status tow_store_open(const char *url, const tow_store_options *options, tow_store **store)
{
    tow_store_settings settings;
    tow_status status = read_options(options, &settings);
    if (status != TOW_OK)
        return status;
    char *copy = strdup(url ? url : "");
    status = copy ? open_url(tow_trim(copy), &settings, store) : tow_fail_memory();
    free(copy);
    return status;
}

tow_status tow_store_serve(const char *address, const tow_store_options *options, tow_store **store)
{
    tow_store_settings settings;
    tow_status status = read_options(options, &settings);
    if (status != TOW_OK || !address)
        return status == TOW_OK ? tow_server_open(NULL, &settings, store) : status;
    char *copy = strdup(address);
    if (!copy)
        return tow_fail_memory();
    char *text = tow_trim(copy), *rest = after(text, "tcp://");
    status = tow_server_open(rest ? without_slash(rest) : text, &settings, store);
    free(copy);
    return status;
}
