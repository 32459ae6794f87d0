/* Monotonic time, in nanoseconds. */
#ifndef TOW_CORE_CLOCK_H
#define TOW_CORE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define TOW_US UINT64_C(1000)
#define TOW_MS UINT64_C(1000000)
#define TOW_SECOND UINT64_C(1000000000)
/* Far enough to never come, and small enough to add a time to. */
#define TOW_NEVER (UINT64_C(1) << 62)

static inline uint64_t tow_clock(clockid_t id)
{
    struct timespec time;
    clock_gettime(id, &time);
    return (uint64_t)time.tv_sec * TOW_SECOND + (uint64_t)time.tv_nsec;
}

static inline uint64_t tow_now(void)
{
    return tow_clock(CLOCK_MONOTONIC);
}

static inline uint64_t tow_from_seconds(double seconds)
{
    if (!(seconds > 0))
        return 0;
    return seconds < 1e9 ? (uint64_t)(seconds * 1e9) : TOW_NEVER;
}

static inline double tow_to_seconds(uint64_t time)
{
    return (double)time / 1e9;
}

/* The pause before the next try, given the last one, which begins as 0. The pauses start at `first`
 * and grow up to `longest`. */
static inline uint64_t tow_backoff(uint64_t pause, uint64_t first, uint64_t longest)
{
    uint64_t next = pause + pause / 2 + first;
    return next < longest ? next : longest;
}

static inline struct timespec tow_timespec(uint64_t time)
{
    return (struct timespec){(time_t)(time / TOW_SECOND), (long)(time % TOW_SECOND)};
}

#endif
