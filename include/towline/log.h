/* What the library has to say beyond its errors. Until a handler is set, it writes records of
 * TOW_LOG_ERROR to standard error, and drops the rest. */
#ifndef TOWLINE_LOG_H
#define TOWLINE_LOG_H

#include <towline/base.h>

/* The values are those of Python's logging module. */
typedef enum tow_log_level {
    TOW_LOG_DEBUG = 10,   /* A node starts; an op fails. */
    TOW_LOG_INFO = 20,    /* Peers come and go. */
    TOW_LOG_WARNING = 30, /* A peer was lost; a slower path had to be taken. */
    TOW_LOG_ERROR = 40,   /* A failure that no op can report: a caller lacked the token. */
} tow_log_level;

/* Runs on any thread, the background thread included, with no lock held. It must not wait for an
 * op or destroy a node. `text` is one line, valid during the call. */
typedef void (*tow_log_handler)(tow_log_level level, const char *text, void *context);

/* Sends records of `level` and above to `handler`, for the whole process; NULL silences them.
 * Records that are under way may still reach the previous handler. */
TOW_API void tow_log_set_handler(tow_log_level level, tow_log_handler handler, void *context);

/* The variable TOWLINE_LOG, as the latest node has read it, has records of that level and above
 * written to standard error, beside the handler. These two let a binding's own records follow it.
 */
TOW_API bool tow_log_echoes(tow_log_level level);
TOW_API void tow_log_echo(tow_log_level level, const char *text);

#endif
