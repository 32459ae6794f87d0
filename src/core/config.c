#include "core/config.h"

#include "core/clock.h"
#include "core/engine.h"
#include "core/list.h"
#include "core/status.h"
#include "core/token.h"

#include <errno.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { UNEXPECTED_MIN = 64 << 10, SETTING_MAX = 1024 };

static const char *pick(const char *given, const char *variable)
{
    const char *text = tow_blank(given) ? getenv(variable) : given;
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
    for (const char *rest = list; rest && *rest; rest += strspn(rest, ";")) {
        size_t length = strcspn(rest, ";");
        if (length >= SETTING_MAX)
            return tow_fail(TOW_INVALID, "a UCX setting is too long: use at most %d bytes",
                            SETTING_MAX - 1);
        rest += length;
    }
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
    *limit = given ? given : 256 << 20;
    if (tow_text_is_infinity(text))
        *limit = UINT64_MAX;
    else if (text && tow_parse_size(text, limit) != TOW_OK)
        return tow_fail(TOW_INVALID, "TOWLINE_UNEXPECTED_LIMIT: %s", tow_last_error());
    *limit = TOW_MIN(*limit, UINT64_C(1) << 60);
    if (*limit < UNEXPECTED_MIN)
        return tow_fail(TOW_INVALID, "unexpected_limit is %llu bytes: give at least 64KiB",
                        (unsigned long long)*limit);
    return TOW_OK;
}

static tow_status read_ports(const char *text, tow_port_range *ports)
{
    if (!text)
        return TOW_OK;
    char *end;
    long first = strtol(text, &end, 10), last = first;
    bool valid = end != text;
    end += strspn(end, TOW_WHITE_SPACE);
    if (*end == '-')
        last = strtol(end + 1, &end, 10);
    if (!valid || !tow_blank(end) || first < (last != 0) || last < first || last > UINT16_MAX)
        return tow_fail(TOW_INVALID,
                        "port is \"%.80s\": give one up to 65535, or a range such as 7000-7015",
                        text);
    *ports = (tow_port_range){(uint16_t)first, (uint16_t)last};
    return TOW_OK;
}

static tow_status read_switch(const char *variable, bool *on)
{
    const char *text = pick(NULL, variable);
    if (text && !tow_parse_switch(text, on))
        return tow_fail(TOW_INVALID, "%s is \"%.80s\": use on or off", variable, text);
    return TOW_OK;
}

static tow_status read_single_copy(tow_config *config)
{
    const char *launcher = pick(NULL, "TOWLINE_LAUNCHER_PID");
    const char *text = pick(NULL, "TOWLINE_SINGLE_COPY");
    bool on;
    config->launcher = launcher ? (pid_t)strtol(launcher, NULL, 10) : 0;
    if (!text || tow_text_is(text, "auto"))
        config->single_copy = TOW_SINGLE_COPY_AUTO;
    else if (tow_text_is(text, "strict"))
        config->single_copy = TOW_SINGLE_COPY_STRICT;
    else if (tow_parse_switch(text, &on))
        config->single_copy = on ? TOW_SINGLE_COPY_ON : TOW_SINGLE_COPY_OFF;
    else
        return tow_fail(TOW_INVALID,
                        "TOWLINE_SINGLE_COPY is \"%.80s\": use auto, on, strict or off", text);
    return TOW_OK;
}

static tow_status read_log_level(int *level)
{
    const char *text = pick(NULL, "TOWLINE_LOG");
    for (int each = TOW_LOG_DEBUG; text && each <= TOW_LOG_ERROR; each += TOW_LOG_DEBUG)
        if (tow_text_is(text, tow_log_level_name((tow_log_level)each)))
            *level = each;
    if (text && !*level)
        return tow_fail(TOW_INVALID, "TOWLINE_LOG is \"%.80s\": use debug, info, warning or error",
                        text);
    return TOW_OK;
}

/* The file's place is settled here, since later another thread may be changing the environment. */
static tow_status read_access(const tow_node_options *options, tow_config *config)
{
    if (!keep(&config->token, pick(options->token, "TOWLINE_TOKEN")))
        return tow_fail_memory();
    if (config->token && strlen(config->token) > TOW_TOKEN_MAX)
        return tow_fail(TOW_INVALID, "the token is too long: use at most %d bytes", TOW_TOKEN_MAX);
    if (!config->token) {
        char path[PATH_MAX];
        tow_token_path(path);
        if (!keep(&config->token_path, path))
            return tow_fail_memory();
    }
    config->allow_anyone = options->allow_anyone > 0;
    return options->allow_anyone ? TOW_OK
                                 : read_switch("TOWLINE_ALLOW_ANYONE", &config->allow_anyone);
}

/* RDMA cannot be encrypted, so it is left out. */
static tow_status read_encryption(int given, tow_config *config)
{
    if (!keep(&config->openssl_library, pick(NULL, "TOWLINE_OPENSSL_LIBRARY")))
        return tow_fail_memory();
    config->encrypt = given > 0;
    tow_status status = given ? TOW_OK : read_switch("TOWLINE_ENCRYPT", &config->encrypt);
    if (status != TOW_OK || !config->encrypt)
        return status;
    if ((config->transports & TOW_USE_NETWORK) == TOW_USE_RDMA)
        return tow_fail(TOW_INVALID, "encrypt does not work over rdma: add tcp to the transports");
    config->transports &= ~(unsigned)TOW_USE_RDMA;
    return TOW_OK;
}

tow_status tow_config_read(const tow_node_options *given, tow_config *config)
{
    tow_node_options whole = TOW_NODE_OPTIONS_INIT;
    const tow_node_options *options = &whole;
    *config = (tow_config){0};
    if (given && given->size < offsetof(tow_node_options, allow_anyone))
        return tow_fail(TOW_INVALID, "the options have no size: start from TOW_NODE_OPTIONS_INIT");
    if (given)
        memcpy(&whole, given, TOW_MIN(given->size, sizeof whole));
    const char *interfaces = pick(options->interfaces, "TOWLINE_INTERFACES");
    if (tow_text_is(interfaces, "all"))
        interfaces = NULL;
    if (!keep(&config->interfaces, interfaces) ||
        !keep(&config->advertise, pick(options->advertise, "TOWLINE_ADVERTISE")) ||
        !keep(&config->ucx, pick(options->ucx, "TOWLINE_UCX")) ||
        !keep(&config->ucx_library, pick(NULL, "TOWLINE_UCX_LIBRARY")) ||
        !keep(&config->trace_folder, pick(NULL, "TOWLINE_TRACE")) ||
        !keep(&config->ucx_fallback,
              tow_blank(options->ucx_fallback) ? NULL : options->ucx_fallback))
        return tow_fail_memory();
    tow_status status = read_access(options, config);
    if (status == TOW_OK)
        status =
            read_transports(pick(options->transports, "TOWLINE_TRANSPORTS"), &config->transports);
    if (status == TOW_OK)
        status = read_encryption(options->encrypt, config);
    if (status == TOW_OK)
        status = check_interfaces(config->interfaces);
    if (status == TOW_OK)
        status = read_ports(pick(options->port, "TOWLINE_PORT"), &config->ports);
    if (status == TOW_OK)
        status = check_ucx(config->ucx);
    if (status == TOW_OK)
        status = read_timeout(options->peer_timeout, &config->peer_timeout);
    if (status == TOW_OK)
        status = read_limit(options->unexpected_limit, &config->unexpected_limit);
    if (status == TOW_OK)
        status = read_log_level(&config->echo_level);
    return status == TOW_OK ? read_single_copy(config) : status;
}

void tow_config_free(tow_config *config)
{
    free(config->token);
    free(config->token_path);
    free(config->interfaces);
    free(config->advertise);
    free(config->ucx);
    free(config->ucx_library);
    free(config->ucx_fallback);
    free(config->openssl_library);
    free(config->trace_folder);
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
