#include "core/engine.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

typedef struct sink {
    tow_log_handler handler;
    void *context;
} sink;

typedef struct record {
    tow_task task;
    tow_log_level level;
    char text[TOW_TEXT_MAX];
} record;

void tow_print_error(const char *text)
{
    (void)fprintf(stderr, "towline: %s\n", text);
}

static void print(tow_log_level level, const char *text, void *context)
{
    (void)level;
    (void)context;
    tow_print_error(text);
}

static _Atomic int threshold = TOW_LOG_ERROR, echo_threshold = INT_MAX;
static pthread_mutex_t sink_mutex = PTHREAD_MUTEX_INITIALIZER;
static sink current = {print, NULL};

static void lock_sink(void)
{
    pthread_mutex_lock(&sink_mutex);
}

static void unlock_sink(void)
{
    pthread_mutex_unlock(&sink_mutex);
}

static void guard_forks(void)
{
    pthread_atfork(lock_sink, unlock_sink, unlock_sink);
}

static void enter_sink(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    lock_sink();
}

void tow_log_set_handler(tow_log_level level, tow_log_handler handler, void *context)
{
    enter_sink();
    current = (sink){handler, context};
    threshold = handler ? (int)level : INT_MAX;
    unlock_sink();
}

void tow_log_set_echo(int level)
{
    echo_threshold = level ? level : INT_MAX;
}

const char *tow_log_level_name(tow_log_level level)
{
    return level >= TOW_LOG_ERROR     ? "error"
           : level >= TOW_LOG_WARNING ? "warning"
           : level >= TOW_LOG_INFO    ? "info"
                                      : "debug";
}

bool tow_log_echoes(tow_log_level level)
{
    return (int)level >= echo_threshold;
}

/* The time is UTC, which needs no lock and compares between hosts. */
void tow_log_echo(tow_log_level level, const char *text)
{
    if (!tow_log_echoes(level))
        return;
    char line[TOW_TEXT_MAX];
    tow_format(line, sizeof line, "%s", text);
    uint64_t ms = tow_clock(CLOCK_REALTIME) / TOW_MS % (24 * UINT64_C(3600000));
    (void)fprintf(stderr, "towline[%d] %02d:%02d:%02d.%03dZ %s: %s\n", getpid(),
                  (int)(ms / 3600000), (int)(ms / 60000 % 60), (int)(ms / 1000 % 60),
                  (int)(ms % 1000), tow_log_level_name(level), line);
}

static void emit(tow_task *task)
{
    record *entry = TOW_CONTAINER_OF(task, record, task);
    enter_sink();
    sink to = current;
    unlock_sink();
    tow_log_echo(entry->level, entry->text);
    bool shown = to.handler == print && tow_log_echoes(entry->level);
    if (to.handler && (int)entry->level >= threshold && !shown)
        to.handler(entry->level, entry->text, to.context);
    free(entry);
}

void tow_log(tow_engine *engine, tow_log_level level, const char *format, ...)
{
    record *entry = (int)level >= threshold || tow_log_echoes(level) ? malloc(sizeof *entry) : NULL;
    if (!entry)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(entry->text, sizeof entry->text, format, arguments);
    va_end(arguments);
    tow_scrub(entry->text);
    entry->level = level;
    tow_engine_defer(engine, &entry->task, emit);
}
