#include "core/config.h"

#include "core/clock.h"
#include "core/list.h"
#include "core/status.h"

#include <ctype.h>
#include <errno.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define SPACES " \t\r\n"

enum { TOKEN_MAX = 1024, UNEXPECTED_MIN = 64 << 10, WORD_MAX = 128, SETTING_MAX = 1024 };

char *tow_trim(char *text)
{
    text += strspn(text, SPACES);
    for (size_t end = strlen(text); end && isspace((unsigned char)text[end - 1]);)
        text[--end] = '\0';
    return text;
}

static bool next_item(const char **list, const char *skipped, const char *ends, char *item,
                      size_t capacity)
{
    if (!*list)
        return false;
    *list += strspn(*list, skipped);
    size_t length = strcspn(*list, ends);
    tow_format(item, capacity, "%.*s", (int)TOW_MIN(length, capacity), *list);
    *list += length;
    return length > 0;
}

bool tow_next_word(const char **list, char *word, size_t capacity)
{
    return next_item(list, "," SPACES, "," SPACES, word, capacity);
}

bool tow_next_setting(const char **list, char *setting, size_t capacity, char **value)
{
    if (!next_item(list, ";" SPACES, ";", setting, capacity))
        return false;
    *value = strchr(setting, '=');
    if (*value) {
        **value = '\0';
        *value = tow_trim(*value + 1);
    }
    for (char *letter = tow_trim(setting); *letter; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    return true;
}

/* Reads digits with an optional fraction. Unlike strtod it ignores the locale. */
static const char *read_number(const char *text, long double *number)
{
    long double digits = 0, divisor = 1;
    bool seen = false, fraction = false;
    for (text += strspn(text, SPACES);; text++) {
        if (isdigit((unsigned char)*text)) {
            digits = digits * 10 + (*text - '0');
            divisor *= fraction ? 10 : 1;
            seen = true;
        } else if (*text == '.' && !fraction) {
            fraction = true;
        } else if (*text != '_') {
            break;
        }
    }
    *number = digits / divisor;
    return seen ? text : NULL;
}

/* 0 for a unit that is none. */
static long double size_of_unit(const char *unit)
{
    static const char letters[] = "kmgt";
    if (!*unit || !strcasecmp(unit, "b"))
        return 1;
    const char *letter = strchr(letters, tolower((unsigned char)*unit));
    bool binary = !unit[1] || !strcasecmp(unit + 1, "i") || !strcasecmp(unit + 1, "ib");
    if (!letter || (!binary && strcasecmp(unit + 1, "b") != 0))
        return 0;
    long double size = 1;
    for (const char *power = letters; power <= letter; power++)
        size *= binary ? 1024 : 1000;
    return size;
}

tow_status tow_parse_size(const char *text, uint64_t *size)
{
    char unit[WORD_MAX];
    long double number = 0, factor = 0;
    const char *rest = text ? read_number(text, &number) : NULL;
    if (rest && strlen(rest) < sizeof unit) {
        memcpy(unit, rest, strlen(rest) + 1);
        factor = size_of_unit(tow_trim(unit));
    }
    if (factor == 0 || !(number * factor < 0x1p63L))
        return tow_fail(TOW_INVALID, "\"%.80s\" is not a size: write it like 4096, 64KiB or 1.5GB",
                        text ? text : "");
    *size = (uint64_t)(number * factor + 0.5L);
    return TOW_OK;
}

static bool blank(const char *text)
{
    return !text || !text[strspn(text, SPACES)];
}

static const char *pick(const char *given, const char *variable)
{
    const char *text = given ? given : getenv(variable);
    return blank(text) ? NULL : text;
}

static bool keep(char **kept, const char *text)
{
    if (!text)
        return true;
    *kept = strdup(text + strspn(text, SPACES));
    return *kept && tow_trim(*kept);
}

static tow_status read_transports(const char *list, unsigned *transports)
{
    static const char *const names[] = {"shm", "tcp", "rdma", "cuda"};
    *transports = list ? 0 : TOW_USE_ALL;
    for (char word[WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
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
    for (char word[WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        char path[2 * WORD_MAX];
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
    if (text) {
        char unit[WORD_MAX] = "";
        long double number;
        const char *rest = read_number(text, &number);
        bool has_unit = tow_next_word(&rest, unit, sizeof unit);
        bool milli = !strcasecmp(unit, "ms");
        if (!rest || !blank(rest) || (has_unit && !milli && strcasecmp(unit, "s") != 0))
            return tow_fail(TOW_INVALID, "TOWLINE_PEER_TIMEOUT is \"%.80s\": give seconds, like 10",
                            text);
        seconds = (double)number / (milli ? 1000 : 1);
    } else if (seconds == 0) {
        seconds = 10;
    }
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
    char given[WORD_MAX], word[WORD_MAX];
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
        !keep(&config->ucx_fallback, pick(options->ucx_fallback, "TOWLINE_UCX_FALLBACK")))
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
    for (char word[WORD_MAX]; tow_next_word(&list, word, sizeof word);) {
        size_t length = strlen(word);
        if (!strncmp(word, device, length) && (!device[length] || device[length] == ':'))
            return true;
    }
    return !config->interfaces;
}
