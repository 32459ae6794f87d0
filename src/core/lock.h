/* A lock that is one inlined instruction to take and one to release. A small message takes it four
 * times, and the C library's mutex made up a seventh of its instructions. Zero is unlocked. */
#ifndef TOW_CORE_LOCK_H
#define TOW_CORE_LOCK_H

#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef _Atomic uint32_t tow_lock;

enum { TOW_LOCK_FREE, TOW_LOCK_HELD, TOW_LOCK_SLEPT_ON };

static inline bool tow_lock_try(tow_lock *lock)
{
    uint32_t expected = TOW_LOCK_FREE;
    return atomic_compare_exchange_strong_explicit(lock, &expected, TOW_LOCK_HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

static inline void tow_lock_wait(tow_lock *lock)
{
    while (atomic_exchange_explicit(lock, TOW_LOCK_SLEPT_ON, memory_order_acquire))
        syscall(SYS_futex, lock, FUTEX_WAIT_PRIVATE, TOW_LOCK_SLEPT_ON, NULL, NULL, 0);
}

/* The lock's memory may be gone by the time of the wake-up, which every futex user tolerates. */
static inline void tow_lock_release(tow_lock *lock)
{
    if (atomic_exchange_explicit(lock, TOW_LOCK_FREE, memory_order_release) == TOW_LOCK_SLEPT_ON)
        syscall(SYS_futex, lock, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

#endif
