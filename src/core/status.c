#include "core/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[TOW_TEXT_MAX];

const char *tow_version(void)
{
    return TOW_VERSION;
}

const char *tow_status_name(tow_status status)
{
    switch (status) {
#define NAME(code, value, name, meaning)                                                           \
    case code:                                                                                     \
        return name;
        TOW_STATUS_TABLE(NAME)
#undef NAME
    }
    return "Unknown";
}

const char *tow_last_error(void)
{
    return last_error;
}

void tow_scrub(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            *text = '?';
}

void tow_format(char *text, size_t capacity, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, capacity, format, arguments);
    va_end(arguments);
    tow_scrub(text);
}

void tow_set_error(const char *format, ...)
{
    char text[TOW_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    tow_format(last_error, sizeof last_error, "%s", text);
}

tow_status tow_explain_errno(const char *action)
{
    switch (errno) {
    case EMFILE:
    case ENFILE:
        return tow_fail(TOW_LIMIT_EXCEEDED,
                        "cannot %s: out of file descriptors. Close peers that are not needed, or "
                        "raise `ulimit -n`",
                        action);
    case ENOMEM:
    case ENOBUFS:
        return tow_fail(TOW_NO_MEMORY,
                        "cannot %s: out of memory. Free some, or raise this process's limit",
                        action);
    default:
        return tow_fail(TOW_SYSTEM, "cannot %s: %m", action);
    }
}
