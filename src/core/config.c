#include "core/config.h"

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"

#include <errno.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { TOKEN_MAX = 1024, UNEXPECTED_MIN = 64 << 10, SETTING_MAX = 1024 };

static const char *pick(const char *given, const char *variable)
{
    const char *text = given ? given : getenv(variable);
    return tow_blank(text) ? NULL : text;
}

static bool keep(char **kept, const char *text)
{
    if (!text)
        return true;
    *kept = strdup(text + strspn(text, TOW_WHITE_SPACE));
    return *kept && tow_trim(*kept);
}

static tow_status read_transports(const char *list, unsigned *transports)
{
    static const char *const names[] = {"shm", "tcp", "rdma", "cuda"};
    *transports = list ? 0 : TOW_USE_ALL;
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        unsigned bits = strcasecmp(word, "all") ? 0 : TOW_USE_ALL;
        for (unsigned i = 0; i < TOW_COUNT(names); i++)
            bits |= strcasecmp(word, names[i]) ? 0 : 1U << i;
        if (!bits)
            return tow_fail(TOW_INVALID,
                            "\"%s\" is not one of the transports: choose from shm, tcp, rdma and "
                            "cuda",
                            word);
        *transports |= bits;
    }
    if (!(*transports & (TOW_USE_SHM | TOW_USE_NETWORK)))
        return tow_fail(TOW_INVALID, "these transports reach no peer: add shm, tcp or rdma");
    return TOW_OK;
}

static tow_status check_interfaces(const char *list)
{
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        char path[2 * TOW_WORD_MAX];
        tow_format(path, sizeof path, "/sys/class/infiniband/%.*s/ports", (int)strcspn(word, ":"),
                   word);
        if (if_nametoindex(word))
            continue;
        if (errno != ENODEV) {
            errno = errno == ENOENT ? EMFILE : errno; /* glibc's word for getting no socket. */
            return tow_fail_errno("look an interface up");
        }
        if (strchr(word, '/') || access(path, F_OK) != 0)
            return tow_fail(TOW_INVALID,
                            "\"%s\" in interfaces is no network interface or RDMA device here: "
                            "`ip link` and `rdma link` list them",
                            word);
    }
    return TOW_OK;
}

static tow_status check_ucx(const char *list)
{
    char setting[SETTING_MAX], *value;
    while (tow_next_setting(&list, setting, sizeof setting, &value))
        if (!value || !*setting)
            return tow_fail(TOW_INVALID,
                            "\"%.80s\" is not a UCX setting: write NAME=value, with ; between two",
                            setting);
    return TOW_OK;
}

static tow_status read_timeout(double seconds, uint64_t *timeout)
{
    const char *text = seconds == 0 ? pick(NULL, "TOWLINE_PEER_TIMEOUT") : NULL;
    if (text && !tow_parse_seconds(text, &seconds))
        return tow_fail(TOW_INVALID, "TOWLINE_PEER_TIMEOUT is \"%.80s\": give seconds, like 10",
                        text);
    if (!text && seconds == 0)
        seconds = 10;
    if (!(seconds >= 0.01))
        return tow_fail(TOW_INVALID, "peer_timeout is %g: give seconds, at least 0.01", seconds);
    *timeout = tow_from_seconds(seconds);
    return TOW_OK;
}

static tow_status read_limit(uint64_t given, uint64_t *limit)
{
    const char *text = given ? NULL : pick(NULL, "TOWLINE_UNEXPECTED_LIMIT");
    *limit = given ? TOW_MIN(given, UINT64_C(1) << 60) : 256 << 20;
    if (text && tow_parse_size(text, limit) != TOW_OK)
        return tow_fail(TOW_INVALID, "TOWLINE_UNEXPECTED_LIMIT: %s", tow_last_error());
    if (*limit < UNEXPECTED_MIN)
        return tow_fail(TOW_INVALID, "unexpected_limit is %llu bytes: give at least 64KiB",
                        (unsigned long long)*limit);
    return TOW_OK;
}

static tow_status read_single_copy(tow_single_copy *mode)
{
    static const char *const spellings[] = {[TOW_SINGLE_COPY_ON] = "on yes true 1",
                                            [TOW_SINGLE_COPY_STRICT] = "strict",
                                            [TOW_SINGLE_COPY_OFF] = "off no false 0"};
    char given[TOW_WORD_MAX], word[TOW_WORD_MAX];
    const char *text = getenv("TOWLINE_SINGLE_COPY");
    if (!tow_next_word(&text, given, sizeof given))
        return TOW_OK;
    for (*mode = 0; *mode < TOW_COUNT(spellings); ++*mode)
        for (const char *list = spellings[*mode]; tow_next_word(&list, word, sizeof word);)
            if (!strcasecmp(word, given))
                return TOW_OK;
    return tow_fail(TOW_INVALID, "TOWLINE_SINGLE_COPY is \"%s\": use on, strict or off", given);
}

tow_status tow_config_read(const tow_node_options *options, tow_config *config)
{
    static const tow_node_options defaults = TOW_NODE_OPTIONS_INIT;
    *config = (tow_config){0};
    options = options ? options : &defaults;
    if (options->size < sizeof *options)
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_NODE_OPTIONS_INIT");
    const char *interfaces = pick(options->interfaces, "TOWLINE_INTERFACES");
    if (interfaces && !strcasecmp(interfaces, "all"))
        interfaces = NULL;
    if (!keep(&config->token, pick(options->token, "TOWLINE_TOKEN")) ||
        !keep(&config->interfaces, interfaces) ||
        !keep(&config->ucx, pick(options->ucx, "TOWLINE_UCX")) ||
        !keep(&config->ucx_library, pick(NULL, "TOWLINE_UCX_LIBRARY")) ||
        !keep(&config->ucx_fallback,
              tow_blank(options->ucx_fallback) ? NULL : options->ucx_fallback))
        return tow_fail_memory();
    if (config->token && strlen(config->token) > TOKEN_MAX)
        return tow_fail(TOW_INVALID, "the token is too long: use at most %d bytes", TOKEN_MAX);
    config->emulates_rma = pick(NULL, "TOWLINE_EMULATE_RMA");
    tow_status status =
        read_transports(pick(options->transports, "TOWLINE_TRANSPORTS"), &config->transports);
    if (status == TOW_OK)
        status = check_interfaces(config->interfaces);
    if (status == TOW_OK)
        status = check_ucx(config->ucx);
    if (status == TOW_OK)
        status = read_timeout(options->peer_timeout, &config->peer_timeout);
    if (status == TOW_OK)
        status = read_limit(options->unexpected_limit, &config->unexpected_limit);
    return status == TOW_OK ? read_single_copy(&config->single_copy) : status;
}

void tow_config_free(tow_config *config)
{
    free(config->token);
    free(config->interfaces);
    free(config->ucx);
    free(config->ucx_library);
    free(config->ucx_fallback);
}

bool tow_config_allows(const tow_config *config, const char *device)
{
    const char *list = config->interfaces;
    for (char word[TOW_WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        size_t length = strlen(word);
        if (!strncmp(word, device, length) && (!device[length] || device[length] == ':'))
            return true;
    }
    return !config->interfaces;
}
