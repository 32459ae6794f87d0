/* A thread may flush denormals or round otherwise, as torch.set_flush_denormal() makes it do. A
 * result must not depend on which thread computes it. */
#ifndef TOW_CORE_FLOAT_MODE_H
#define TOW_CORE_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { TOW_USUAL_MODE = 0x1f80, TOW_MODE_BITS = 0xffc0 };
#define TOW_GET_MODE() _mm_getcsr()
#define TOW_SET_MODE(mode) _mm_setcsr(mode)
#elif defined(__aarch64__)
enum { TOW_USUAL_MODE = 0, TOW_MODE_BITS = 0x7c80000 };
#define TOW_GET_MODE()                                                                             \
    __extension__({                                                                                \
        uint64_t mode_;                                                                            \
        __asm__ volatile("mrs %0, fpcr" : "=r"(mode_));                                            \
        (unsigned)mode_;                                                                           \
    })
#define TOW_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)) : "memory")
#else
enum { TOW_USUAL_MODE = 0, TOW_MODE_BITS = 0 };
#define TOW_GET_MODE() 0
#define TOW_SET_MODE(mode) (void)(mode)
#endif

/* Gives this thread the usual mode. Returns its own, for tow_float_mode_restore(). */
static inline unsigned tow_float_mode_reset(void)
{
    unsigned mode = TOW_GET_MODE();
    if ((mode & TOW_MODE_BITS) != TOW_USUAL_MODE)
        TOW_SET_MODE(TOW_USUAL_MODE);
    return mode;
}

static inline void tow_float_mode_restore(unsigned mode)
{
    if ((mode & TOW_MODE_BITS) != TOW_USUAL_MODE)
        TOW_SET_MODE(mode);
}

#endif
