/* The order of the examination, and the settings that it starts from. */
#include "doctor/exam.h"

#include "core/token.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void tow_exam_report(tow_exam *exam, tow_verdict verdict, const char *topic, const char *cure,
                     const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tow_scrub(text);
    exam->failed |= verdict == TOW_VERDICT_FAILED;
    exam->handler(&(tow_finding){verdict, topic, text, verdict == TOW_VERDICT_OK ? NULL : cure},
                  exam->context);
}

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

/* Reports get pasted in public, so the token stays out. */
static void list_variables(tow_exam *exam)
{
    char list[1024] = "";
    for (char **entry = environ; entry && *entry; entry++) {
        size_t length = strlen(list);
        if (starts_with(*entry, "TOWLINE_") || starts_with(*entry, "UCX_"))
            tow_format(list + length, sizeof list - length, "%s%s", length ? " " : "",
                       starts_with(*entry, "TOWLINE_TOKEN") ? "TOWLINE_TOKEN=(hidden)" : *entry);
    }
    tow_exam_report(exam, TOW_VERDICT_OK, "settings", NULL, "%s",
                    *list ? list : "no TOWLINE_ or UCX_ variable is set");
}

/* It makes no token file, since the doctor changes nothing. */
static void examine_token(tow_exam *exam)
{
    const tow_config *config = &exam->config;
    char token[TOW_TOKEN_MAX + 1];
    tow_status status = config->token ? TOW_OK : tow_token_read(config->token_path, false, token);
    if (config->allow_anyone)
        tow_exam_report(exam, TOW_VERDICT_WARNING, "token", "Unset TOWLINE_ALLOW_ANYONE",
                        "not asked for: whoever reaches a listener becomes a peer");
    else if (config->token)
        tow_exam_report(exam, TOW_VERDICT_OK, "token", NULL, "given; every peer needs the same");
    else if (status == TOW_OK || status == TOW_NOT_FOUND)
        tow_exam_report(exam, TOW_VERDICT_OK, "token", NULL, "in %s%s", config->token_path,
                        status == TOW_OK ? "" : ", which is made when it is first needed");
    else
        tow_exam_report(exam, TOW_VERDICT_WARNING, "token",
                        "Set the same TOWLINE_TOKEN for all processes",
                        "none, since %s. So a listener takes only this user, on shared memory",
                        tow_last_error());
}

static void examine(tow_exam *exam)
{
    unsigned transports = exam->config.transports;
    list_variables(exam);
    examine_token(exam);
    bool has_ucx = (transports & TOW_USE_NETWORK) && tow_examine_ucx(exam);
    if (!(transports & TOW_USE_NETWORK))
        tow_exam_report(exam, TOW_VERDICT_NOTE, "ucx", "Add tcp or rdma to reach other hosts",
                        "not loaded, since the transports allow only this host");
    if (transports & TOW_USE_SHM)
        tow_examine_copies(exam);
    tow_examine_limits(exam);
    if (transports & TOW_USE_SHM)
        tow_examine_link(exam, TOW_USE_SHM);
    if (has_ucx && (transports & TOW_USE_TCP))
        tow_examine_link(exam, TOW_USE_TCP);
    if (exam->has_rdma)
        tow_exam_report(exam, TOW_VERDICT_NOTE, "test-rdma",
                        "Run `towline bench` with --listen on one host and --connect on another",
                        "not tried, since it would leave loopback");
}

bool tow_doctor_examine(const tow_node_options *options, tow_finding_handler handler, void *context)
{
    tow_exam exam = {.options = options, .handler = handler, .context = context};
    if (tow_config_read(options, &exam.config) == TOW_OK)
        examine(&exam);
    else
        tow_exam_report(&exam, TOW_VERDICT_FAILED, "settings",
                        "Correct or unset that TOWLINE_ variable: no node starts with it", "%s",
                        tow_last_error());
    tow_config_free(&exam.config);
    return !exam.failed;
}
