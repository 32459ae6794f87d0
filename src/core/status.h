/* How a failure gets its text. Every text says what failed, with whom, and what to do. */
#ifndef TOW_CORE_STATUS_H
#define TOW_CORE_STATUS_H

#include <towline/base.h>

/* Whatever makes a text is off the quick path. */
#define TOW_PRINTF(at) __attribute__((cold, noinline, format(printf, at, (at) + 1)))

enum { TOW_TEXT_MAX = 640 };

/* Sets this thread's last error. The arguments may include tow_last_error(). */
void tow_set_error(const char *format, ...) TOW_PRINTF(1);

/* The same, as an expression whose value is `status`. */
#define tow_fail(status, ...) (tow_set_error(__VA_ARGS__), (status))

/* Reports errno, after "cannot <action>". Exhausted resources get their own status and cure. */
tow_status tow_explain_errno(const char *action);

static inline tow_status tow_fail_errno(const char *action)
{
    tow_status status = tow_explain_errno(action);
    if (status == TOW_OK)
        __builtin_unreachable();
    return status;
}

static inline tow_status tow_fail_memory(void)
{
    return tow_fail(TOW_NO_MEMORY, "out of memory: free some, or raise this process's limit");
}

/* snprintf for texts that may be cut short. Control characters become '?', so that text from users
 * and peers stays one line. */
void tow_format(char *text, size_t capacity, const char *format, ...) TOW_PRINTF(3);
void tow_scrub(char *text);

#endif
