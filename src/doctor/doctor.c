/* The order of the examination, and the settings that it starts from. */
#include "doctor/doctor.h"

#include "core/list.h"
#include "core/token.h"
#include "link/tls/tls.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

void tow_doctor_report(tow_doctor *doctor, tow_verdict verdict, const char *topic, const char *cure,
                       const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tow_scrub(text);
    doctor->failed |= verdict == TOW_VERDICT_FAILED;
    doctor->handler(&(tow_finding){verdict, topic, text, verdict == TOW_VERDICT_OK ? NULL : cure},
                    doctor->context);
}

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

/* Whether an entry of the environment is one that the library, its Python package or `towline run`
 * reads. */
static bool is_known(const char *entry)
{
    static const char *const known[] = {"TOWLINE_ADVERTISE=",
                                        "TOWLINE_ALLOW_ANYONE=",
                                        "TOWLINE_CUDA_LIBRARY=",
                                        "TOWLINE_ENCRYPT=",
                                        "TOWLINE_INTERFACES=",
                                        "TOWLINE_JOB=",
                                        "TOWLINE_LAUNCHER_PID=",
                                        "TOWLINE_LOG=",
                                        "TOWLINE_OPENSSL_LIBRARY=",
                                        "TOWLINE_PEER_TIMEOUT=",
                                        "TOWLINE_PORT=",
                                        "TOWLINE_RUN_DIRECTORY=",
                                        "TOWLINE_SINGLE_COPY=",
                                        "TOWLINE_STORE=",
                                        "TOWLINE_TOKEN=",
                                        "TOWLINE_TRACE=",
                                        "TOWLINE_TRANSPORTS=",
                                        "TOWLINE_UCX=",
                                        "TOWLINE_UCX_LIBRARY=",
                                        "TOWLINE_UNEXPECTED_LIMIT="};
    for (size_t i = 0; i < TOW_COUNT(known); i++)
        if (starts_with(entry, known[i]))
            return true;
    return false;
}

/* Reports get pasted in public, so the token stays out, and so does what may be a misspelt one. */
static void list_variables(tow_doctor *doctor)
{
    char list[1024] = "";
    for (char **entry = environ; entry && *entry; entry++) {
        size_t length = strlen(list);
        if (is_known(*entry) || starts_with(*entry, "UCX_"))
            tow_format(list + length, sizeof list - length, "%s%s", length ? " " : "",
                       starts_with(*entry, "TOWLINE_TOKEN") ? "TOWLINE_TOKEN=(hidden)" : *entry);
        else if (!strncasecmp(*entry, "TOWLINE_", strlen("TOWLINE_")))
            tow_doctor_report(
                doctor, TOW_VERDICT_WARNING, "variable",
                "Check its spelling against the manual's table of variables, or unset it",
                "%.*s is set, but towline reads no such variable", (int)strcspn(*entry, "="),
                *entry);
    }
    tow_doctor_report(doctor, TOW_VERDICT_OK, "settings", NULL, "%s",
                      *list ? list : "no TOWLINE_ or UCX_ variable is set");
}

/* It makes no token file, since the doctor changes nothing. */
static void examine_token(tow_doctor *doctor)
{
    const tow_config *config = &doctor->config;
    char token[TOW_TOKEN_MAX + 1];
    tow_status status = config->token ? TOW_OK : tow_token_read(config->token_path, false, token);
    if (config->allow_anyone)
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "token", "Unset TOWLINE_ALLOW_ANYONE",
                          "not asked for: whoever reaches a listener becomes a peer");
    else if (config->token)
        tow_doctor_report(doctor, TOW_VERDICT_OK, "token", NULL,
                          "given; every peer needs the same");
    else if (status == TOW_OK || status == TOW_NOT_FOUND)
        tow_doctor_report(doctor, TOW_VERDICT_OK, "token", NULL, "in %s%s", config->token_path,
                          status == TOW_OK ? "" : ", which is made when it is first needed");
    else
        tow_doctor_report(doctor, TOW_VERDICT_WARNING, "token",
                          "Set the same TOWLINE_TOKEN for all processes",
                          "none, since %s. So a listener takes only this user, on shared memory",
                          tow_last_error());
}

static void examine_openssl(tow_doctor *doctor)
{
    bool needed = doctor->config.encrypt;
    if (tow_tls_load(&doctor->config) == TOW_OK)
        tow_doctor_report(doctor, TOW_VERDICT_OK, "openssl", NULL, "%s; %s", tow_tls_version(),
                          needed ? "all that leaves this host is encrypted"
                                 : "a link is encrypted only if the other side asks");
    else
        tow_doctor_report(doctor, needed ? TOW_VERDICT_FAILED : TOW_VERDICT_NOTE, "openssl",
                          needed ? "Make OpenSSL 3 available, or unset TOWLINE_ENCRYPT"
                                 : "Make OpenSSL 3 available, if this node or a peer is to encrypt",
                          "%s", tow_last_error());
}

static void examine(tow_doctor *doctor)
{
    unsigned transports = doctor->config.transports;
    list_variables(doctor);
    examine_token(doctor);
    if (transports & TOW_USE_TCP)
        examine_openssl(doctor);
    if (transports & TOW_USE_RDMA)
        tow_examine_rdma(doctor);
    tow_examine_devices(doctor);
    if (transports & TOW_USE_SHM)
        tow_examine_copies(doctor);
    tow_examine_limits(doctor);
    if (transports & TOW_USE_SHM)
        tow_examine_link(doctor, TOW_USE_SHM);
    if (transports & TOW_USE_TCP)
        tow_examine_link(doctor, TOW_USE_TCP);
    if (*doctor->rdma_devices)
        tow_doctor_report(doctor, TOW_VERDICT_NOTE, "test-rdma",
                          "Run `towline bench` with --listen on one host and --connect on another",
                          "not tried, since it would leave loopback");
}

bool tow_doctor_examine(const tow_node_options *options, tow_finding_handler handler, void *context)
{
    tow_doctor doctor = {.options = options, .handler = handler, .context = context};
    if (tow_config_read(options, &doctor.config) == TOW_OK)
        examine(&doctor);
    else
        tow_doctor_report(&doctor, TOW_VERDICT_FAILED, "settings",
                          "Correct or unset that TOWLINE_ variable: no node starts with it", "%s",
                          tow_last_error());
    tow_config_free(&doctor.config);
    return !doctor.failed;
}
